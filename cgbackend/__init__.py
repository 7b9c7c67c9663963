"""A torch.compile backend that replays decoders as PIECEWISE and FULL CUDA graphs."""

import os
from typing import TYPE_CHECKING, Any

from cgbackend import releases

# A checkout has `passes` and `kernels` beside this folder. Git on Windows does not make the symlinks to them.
if not os.path.isdir(os.path.join(__path__[0], "passes")):
    __path__.append(os.path.dirname(__path__[0]))

with releases.requiring("torch"):
    from cgbackend import _torch

from cgbackend.backend import backend as _backend
from cgbackend.config import Config
from cgbackend.config.modes import AttentionSupport, CUDAGraphMode
from cgbackend.dispatch import Batch, Dispatcher, Plan, agree
from cgbackend.kernels.merge import merge_attention, merge_embeddings
from cgbackend.kernels.paged import paged_attention, write_kv
from cgbackend.kernels.shards import local_lengths, local_slots
from cgbackend.ops.context import forward_context
from cgbackend.ops.split import split_op
from cgbackend.report.explanation import explain
from cgbackend.report.picture import draw
from cgbackend.report.statistics import stats, suggest_sizes
from cgbackend.runner.inputs import Live, PerRequest, PerToken, RequestOffsets
from cgbackend.runner.runner import Runner
from cgbackend.scope import warming_up
from cgbackend.scope.strict import StrictError
from cgbackend.session import release, reset

if TYPE_CHECKING:
    from cgbackend.integrations.transformers import disable, enable, warm_up  # noqa: F401

__all__ = [
    "AttentionSupport",
    "Batch",
    "CUDAGraphMode",
    "Config",
    "Dispatcher",
    "Live",
    "PerRequest",
    "PerToken",
    "Plan",
    "RequestOffsets",
    "Runner",
    "StrictError",
    "agree",
    "draw",
    "explain",
    "forward_context",
    "local_lengths",
    "local_slots",
    "merge_attention",
    "merge_embeddings",
    "paged_attention",
    "release",
    "reset",
    "split_op",
    "stats",
    "suggest_sizes",
    "warming_up",
    "write_kv",
]

_torch.register_backend(_backend)

_ON_DEMAND = ("disable", "enable", "warm_up")
"""These import transformers, which takes seconds and need not be installed."""


def __dir__() -> list[str]:
    return [*globals(), *_ON_DEMAND]


def __getattr__(name: str) -> Any:
    if name in _ON_DEMAND:
        from cgbackend.integrations import transformers

        return getattr(transformers, name)
    raise AttributeError(f"module 'cgbackend' has no attribute {name!r}")
