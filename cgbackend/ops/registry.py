"""What is known about ops: torch's, our own kernels, and those that users declare."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cgbackend import _torch
from cgbackend.config.modes import AttentionSupport

NATIVE_NAMESPACES = frozenset({"aten", "prim", "prims", "inductor", "mkldnn", "mkl", "onednn"})
"""Their ops hide no state."""
COLLECTIVE_NAMESPACES = frozenset({"c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd"})
STATELESS_OPS = frozenset(
    f"bitsandbytes::{name}"
    for name in (
        *("gemm_4bit", "gemv_4bit", "dequantize_4bit", "dequantize_blockwise"),
        *("int8_vectorwise_quant", "int8_scaled_mm", "int8_mixed_scaled_mm"),
    )
)
"""Other libraries' ops whose results follow from their arguments, each row's from that row, on the current stream."""
_HOST_READS = {"aten::_local_scalar_dense", "aten::equal", "aten::allclose", "aten::is_nonzero"}
_INDEXING = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}


def is_random(op: _torch.OpOverload, named: dict[str, Any]) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and named.get("dropout_p") != 0


def reads_host(op: _torch.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """The op needs a tensor's values on the host, to return them or to size its result."""
    name = _torch.op_name(op)
    if name in _INDEXING:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if name == "aten::repeat_interleave":
        return op.__name__.endswith(".Tensor") and kwargs.get("output_size") is None
    return name in _HOST_READS or (torch.Tag.dynamic_output_shape in op.tags and not _torch.is_composite(op))


@dataclass(frozen=True)
class OpInfo:
    """Graphs are cut at such an op: it runs between pieces, and is never handed to the compiler."""

    support: AttentionSupport = AttentionSupport.ALWAYS
    filler_safe: bool = True
    """Given a Runner's filler values, no filler row reaches a real row or any state."""
    collective: bool = False
    """The op talks to other ranks."""
    plain: Callable[..., Any] | None = None
    """For our own kernels, the form for the CPU."""
    bind: Callable[..., Sequence[Callable[[], Any]]] | None = None
    """Takes the outputs and then the arguments, all at fixed addresses, and gives the launches of `plain`."""
    is_stateless: bool = False

    @property
    def hides_nothing(self) -> bool:
        """Any other op is the user's code, and is watched for what it reads and writes."""
        return self.is_stateless or self.plain is not None


STATELESS = OpInfo(is_stateless=True)
OPS: dict[str, OpInfo] = {}
"""By qualified name without the overload, such as `cgbackend::paged_attention`."""

_LIBRARY = torch.library.Library("cgbackend", "FRAGMENT")


def define_kernel(
    schema: str,
    *,
    plain: Callable[..., Any],
    cuda: Callable[..., Any] | None,
    fake: Callable[..., Any],
    bind: Callable[..., Sequence[Callable[[], Any]]] | None = None,
) -> Callable[..., Any]:
    """Define `torch.ops.cgbackend.<name>` with its form for the CPU and its Triton launcher for CUDA."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, plain, "CPU")
    if cuda is not None:
        _LIBRARY.impl(name, cuda, "CUDA")
    torch.library.register_fake(f"cgbackend::{name}", fake, lib=_LIBRARY)
    OPS[f"cgbackend::{name}"] = OpInfo(plain=plain, bind=bind)
    return getattr(torch.ops.cgbackend, name).default


@dataclass(frozen=True)
class SplitOp:
    """A Python callable that appears in graphs as one `call_split_op` node."""

    name: str
    qualified_name: str
    target: Callable[[], Callable[..., Any]]
    """Gives the callable. A module is referred to weakly."""
    like: Callable[..., Any]
    info: OpInfo
    parameters: tuple[str, ...]
    mutates: tuple[str, ...] | None
    module_id: int | None = None

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any], is_state: Callable[[Any], bool]) -> list[Any]:
        """The FX nodes among the arguments that the op may change. Unless told, any state but the first argument."""
        if self.mutates is None:
            return [node for node in _nodes(([*args, *kwargs.values()])[1:]) if is_state(node)]
        extra = self.parameters[-1:] * len(args)  # the rest go to *args
        named = [*zip((*self.parameters, *extra), args, strict=False), *kwargs.items()]
        return _nodes([value for name, value in named if name in self.mutates])


def _nodes(values: list[Any]) -> list[Any]:
    found: list[Any] = []
    torch.fx.node.map_arg(values, found.append)
    return found


SPLIT_OPS: "weakref.WeakValueDictionary[str, SplitOp]" = weakref.WeakValueDictionary()
"""By a key that holds in this process only. An op may refer to its model, so whatever was declared owns it."""


def call_split_op(key: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run a declared callable or, on fake tensors, say what it would return."""
    op = SPLIT_OPS[key]
    if not _torch.faking():
        return op.target()(*args, **kwargs)
    if _torch.being_traced_for_another_backend():
        raise RuntimeError(f'{op.name} is declared with split_op, so it can be compiled only by backend="cgbackend"')
    return op.like(*args, **kwargs)


def check_ops_exist(names: Sequence[str]) -> None:
    for name in names:
        if not _torch.op_overloads(name):
            raise ValueError(f"splitting_ops names {name}, but torch.ops has no such op; import what defines it first")
