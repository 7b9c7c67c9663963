"""What is known about ops from outside ATen: our own kernels, and those that users declare."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from cgbackend.modes import AttentionSupport


@dataclass(frozen=True)
class OpInfo:
    split: bool = True
    """Graphs are cut here: the op runs between pieces, and is never handed to the compiler."""
    support: AttentionSupport = AttentionSupport.ALWAYS
    filler_safe: bool = True
    """Given a Runner's filler values, no filler row reaches a real row or any state."""
    collective: bool = False
    """The op talks to other ranks."""
    plain: Callable[..., Any] | None = None
    """For our own kernels, the PyTorch form. The CPU engine replays it as one launch."""


OPS: dict[str, OpInfo] = {}
"""By qualified name without the overload, such as `cgbackend::paged_attention`."""

_LIBRARY = torch.library.Library("cgbackend", "FRAGMENT")


def define_kernel(
    schema: str, *, plain: Callable[..., Any], cuda: Callable[..., Any], fake: Callable[..., Any], split: bool
) -> Callable[..., Any]:
    """Define `torch.ops.cgbackend.<name>` with its PyTorch form for the CPU and its Triton launcher for CUDA."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, plain, "CPU")
    _LIBRARY.impl(name, cuda, "CUDA")
    torch.library.register_fake(f"cgbackend::{name}", fake, lib=_LIBRARY)
    OPS[f"cgbackend::{name}"] = OpInfo(split=split, plain=plain)
    return getattr(torch.ops.cgbackend, name).default
