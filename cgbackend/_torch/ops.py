"""Ops, their schemas and dispatch modes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator
tree_leaves, tree_flatten, tree_unflatten = pytree.tree_leaves, pytree.tree_flatten, pytree.tree_unflatten
tree_map_only = pytree.tree_map_only
outside_modes = _disable_current_modes
unseen_by_modes = torch._C._DisableTorchDispatch
"""As `outside_modes`, but no mode can be entered inside it. It is C++, so an interrupt cannot leave it half done."""
count_modes = torch._C._len_torch_dispatch_stack
bump_versions = torch._C._increment_version
no_autocast = torch._C._DisableAutocast
inference_mode = torch._C._InferenceMode
"""As `torch.inference_mode`, at a fraction of its cost."""
has_storage = torch._C._has_storage
copy_all = torch._foreach_copy_
_Key = torch._C.DispatchKey


class OpMode(TorchDispatchMode):
    """A dispatch mode under which compiled functions stay compiled."""

    supports_higher_order_operators = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the backend's callable already runs with Dynamo disabled

    # Torch's own versions also save and restore process-wide flags, which threads and interrupts would leave wrong.
    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.on_op(op, args, kwargs or {})

    def on_op(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def leave_modes(count: int) -> None:
    """Leave this thread's innermost dispatch modes until `count` remain."""
    while count_modes() > count:
        torch._C._pop_torch_dispatch_stack(None)


def is_triton_launch(target: Any) -> bool:
    """What Dynamo makes of `kernel[grid](...)`."""
    return isinstance(target, HigherOrderOperator) and target.name() == "triton_kernel_wrapper_mutation"


def written_by_triton(launch: dict[str, Any]) -> list[str]:
    """The names of the arguments that a launch's kernel stores to. All of its tensors, where torch cannot tell."""
    from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors

    keys = ("kernel_idx", "constant_args_idx", "kwargs", "tma_descriptor_metadata")
    return get_mutated_tensors(*(launch[key] for key in keys))


def is_triton_op(name: str) -> bool:
    """It was made with `torch.library.triton_op`, whose body must be one that a compiler may trace once."""
    return name in torch._library.triton.triton_ops_to_kernels


def op_name(op: OpOverload | OpOverloadPacket) -> str:
    """`namespace::op`, without the overload."""
    return op._schema.name if isinstance(op, OpOverload) else op._qualified_op_name


def is_custom_op(value: Any) -> bool:
    return isinstance(value, OpOverload | OpOverloadPacket | torch.library.CustomOpDef)


def op_overloads(name: str) -> list[OpOverload]:
    namespace, op = name.split("::")
    packet = getattr(getattr(torch.ops, namespace), op, None)
    return [] if packet is None else [getattr(packet, overload) for overload in packet.overloads()]


def named_args(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument under its name in the schema, defaults included."""
    return {
        arg.name: args[i] if i < len(args) else kwargs.get(arg.name, arg.default_value)
        for i, arg in enumerate(op._schema.arguments)
    }


def written_tensors(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    names = _written_names(op)
    if not names:
        return []
    named = named_args(op, args, kwargs)
    if "running_mean" in names and not named.get("training", named.get("use_input_stats", True)):
        return []
    return [leaf for leaf in tree_leaves([named[name] for name in names]) if isinstance(leaf, Tensor)]


@functools.cache
def _written_names(op: OpOverload) -> tuple[str, ...]:
    names = [arg.name for arg in op._schema.arguments]
    if "running_mean" in names and "no_" not in op_name(op):  # batch norm's schemas do not own up to these
        return ("running_mean", "running_var")
    return tuple(arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write)


@functools.cache
def returned_args(op: OpOverload) -> list[str | None]:
    """For each result, the name of the written argument that it is, if any."""
    schema: Any = op._schema
    by_alias = {min(a.alias_info.before_set): a.name for a in schema.arguments if _writes(a)}
    return [by_alias[min(r.alias_info.before_set)] if _writes(r) else None for r in schema.returns]


def _writes(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write and argument.alias_info.before_set)


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """The op is only a recipe of other ops."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return torch._C._dispatch_has_kernel(op.name()) and has(_Key.CompositeImplicitAutograd) and not has(_Key.CPU)


def expand_composite(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], symbolic: bool = False) -> Any:
    """Run a composite op's recipe. Torch has recipes in Python for those whose C++ needs concrete sizes."""
    return op.decompose(*args, **kwargs) if symbolic else op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def run_kernel(op: OpOverload, device: torch.device, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Enter the op's kernel for a device, so that the active mode sees the ops that it calls."""
    return op.redispatch(torch._C.DispatchKeySet(getattr(_Key, device.type.upper())), *args, **kwargs)


@functools.cache
def has_python_kernel(op: OpOverload, device: torch.device) -> bool:
    """The dispatcher's table gives the source file of each kernel."""
    lines = torch._C._dispatch_dump(op.name()).splitlines()
    own = [line for line in lines if line.startswith(f"{device.type.upper()}:")]
    own = own or [line for line in lines if line.startswith("CompositeExplicitAutograd")]
    return any(".py:" in line or "/dev/null" in line or " <" in line or "(none)" in line for line in own)


def fastest_call(op: OpOverload) -> Callable[..., Any]:
    return op._op


_BOUND_WITH_OUT = ("add", "sub", "mul", "div", "neg", "pow", "rsqrt", "mean", "cat")
"""A layer's commonest ops. Torch's own bindings read their arguments in half the time, but not all take an `out`."""


@functools.cache
def out_form(op: OpOverload) -> Callable[..., Any] | None:
    """The same op, writing its one result into `out`. Only for those that take an `out` of any layout as it is."""
    is_simple = torch.Tag.pointwise in op.tags or op_name(op) in ("aten::mean", "aten::cat")
    wanted = [(argument.name, str(argument.type)) for argument in op._schema.arguments] + [("out", "Tensor")]
    for other in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads() if is_simple):
        if [(argument.name, str(argument.type)) for argument in other._schema.arguments] == wanted:
            name = op_name(op).removeprefix("aten::")
            return getattr(torch._C._VariableFunctions, name) if name in _BOUND_WITH_OUT else other._op
    return None


def run_on_fakes(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def fake(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    with outside_modes(), FakeTensorMode():
        args, kwargs = tree_map_only(Tensor, fake, (args, kwargs))
        return op(*args, **kwargs)


def wait_tensor(tensor: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(tensor)


def python_kernels(name: str) -> list[Callable[..., Any]]:
    """The Python bodies of an op made with `torch.library.custom_op`."""
    definition = torch._library.custom_ops.OPDEFS.get(name)
    return [] if definition is None else [definition._init_fn, *definition._backend_fns.values()]


def finished_work() -> Any:
    """What a collective returns when it was recorded and not sent."""
    return torch._C._distributed_c10d.FakeWork().boxed()  # type: ignore[attr-defined]


def wait_for(work: Any) -> None:
    torch.distributed.Work.unbox(work).wait()


def assert_on_device(condition: Tensor, message: str) -> None:
    """Without a wait on a GPU, and so also inside a graph."""
    torch._assert_async(condition, message)


def pack_int4(values: Tensor) -> Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(values, 1)


def int4_product(x: Tensor, packed: Tensor, group_size: int, scales: Tensor) -> Tensor:
    return torch._weight_int4pack_mm_for_cpu(x, packed, group_size, scales)
