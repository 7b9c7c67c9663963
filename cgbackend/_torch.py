"""Every private torch API that cgbackend uses, so that a new torch release is one file's work."""

import contextlib
import functools
import importlib.metadata
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
import torch.utils._pytree as pytree
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import TorchDynamoException
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator
tree_leaves, tree_flatten, tree_unflatten = pytree.tree_leaves, pytree.tree_flatten, pytree.tree_unflatten
tree_map_only = pytree.tree_map_only
outside_modes = _disable_current_modes
bump_versions = torch._C._increment_version
no_autocast = torch._C._DisableAutocast
inference_mode = torch._C._InferenceMode
"""As `torch.inference_mode`, at a fraction of its cost."""
copy_all = torch._foreach_copy_
TracingError = TorchDynamoException
_Key = torch._C.DispatchKey

# ---- Ops and dispatch modes


class OpMode(TorchDispatchMode):
    """A dispatch mode under which compiled functions stay compiled."""

    supports_higher_order_operators = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the backend's callable already runs with Dynamo disabled

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.on_op(op, args, kwargs or {})

    def on_op(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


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


# ---- Memory


def tensor_at(
    pointer: int, nbytes: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A tensor over memory that it does not own."""
    with outside_modes(), inference_mode(False):
        storage = torch._C._construct_storage_from_data_pointer(pointer, device, nbytes)
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def over_storage(memory: Tensor, shape: Sequence[int]) -> Tensor:
    """A contiguous tensor at the start of `memory`. It is not a view, whose base Dynamo would trace as well."""
    with inference_mode(False):
        return memory.new_empty(0).set_(memory.untyped_storage(), 0, shape)  # type: ignore[call-overload]


def outside_inference(tensor: Tensor) -> Tensor:
    """The same memory as an ordinary tensor, which may be changed outside inference mode."""
    with inference_mode(False):
        result = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return result.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def clear_blas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    with contextlib.suppress(RuntimeError):  # some releases have done so already
        torch._C._cuda_endAllocateToPool(device.index, pool)


def profiler_enabled() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


# ---- Dynamo's graphs

AUTOCAST_ENTER, AUTOCAST_EXIT = torch.amp._enter_autocast, torch.amp._exit_autocast
INFERENCE_ENTER = torch.autograd.grad_mode._enter_inference_mode
INFERENCE_EXIT = torch.autograd.grad_mode._exit_inference_mode
SET_GRAD = torch._C._set_grad_enabled
NO_EFFECT = (torch._C._log_api_usage_once,)


def host_calls() -> tuple[Any, ...]:
    """Calls that touch no tensor and are harmless to run between pieces."""
    from torch.nn import attention

    checks = (torch._check, torch._check_is_size, torch.ops.aten._assert_scalar.default)
    return (attention._sdpa_kernel, attention._backend_from_string, *checks)


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def is_plain(value: Tensor) -> bool:
    """An ordinary dense tensor, as Dynamo saw it."""
    return (
        type(value) is FakeTensor
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
    )


def is_static_input(node: fx.Node, value: Any) -> bool:
    marks = node.meta.get("tensor_dict", {})
    marked = marks.get("_dynamo_static_input_type") or getattr(value, "_dynamo_static_input_type", None)
    return isinstance(value, torch.nn.Parameter) or bool(marked)


def source_name(node: fx.Node) -> str:
    """Python text that reads a placeholder's value from the frame's locals `L` and globals `G`."""
    source = getattr(node.meta.get("grapharg"), "source", None)
    return node.name if source is None else source.name


def wraps_scalar(node: fx.Node) -> bool:
    """Dynamo makes this input afresh for each call, from a Python number."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


def sympy_expr(value: Any) -> sympy.Basic:
    return value.node.expr


def hint(value: Any) -> Any:
    """A symbolic number's value in the traced call. Asking adds no guard."""
    return value.node.hint


def fake_mode_of(gm: fx.GraphModule) -> FakeTensorMode | None:
    leaves = (leaf for node in gm.graph.nodes for leaf in tree_leaves(example(node)))
    return next((leaf.fake_mode for leaf in leaves if is_fake(leaf)), None)


@contextlib.contextmanager
def probing(mode: FakeTensorMode) -> Iterator[None]:
    """Run ops on Dynamo's fake tensors and leave no guard or symbol behind. Composite ops arrive whole."""
    with contextlib.ExitStack() as stack:
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
            yield


def size_facts(mode: FakeTensorMode) -> tuple[list[sympy.Basic], dict[sympy.Symbol, Any]]:
    """The conditions on sizes under which the trace is valid, and each symbol's value when it was made."""
    env = mode.shape_env
    if env is None:
        return [], {}
    conditions = [env.replace(guard.expr) for guard in env.guards]
    hints = dict(env.backed_var_to_val)
    for symbol, bounds in env.var_to_range.items():
        if symbol in hints and symbol not in env.replacements and isinstance(bounds.upper, sympy.Integer):
            conditions.append(sympy.Le(symbol, bounds.upper))
        if symbol in hints and symbol not in env.replacements and bounds.lower == 2:  # assumed without a guard
            conditions.append(sympy.Ge(symbol, 2))
    return conditions, hints


def frame_being_compiled() -> Any:
    """The code object that Dynamo is compiling, or None for a direct call to the backend."""
    context = torch._guards.TracingContext.try_get()
    return context.traced_code[0] if context is not None and context.traced_code else None


def python_side_effects() -> list[str]:
    """The Python objects that the frame being compiled changes."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects: Any = InstructionTranslator.current_tx().output.side_effects
    changed = [v for v in effects._get_modified_vars() if v.source is not None and not _is_new(v)]
    return [v.source.name for v in changed if not _is_restored(v, effects.store_attr_mutations.get(v))]


def deferred_writes() -> dict[tuple[int, str | None], str]:
    """What the frame being compiled writes after its graph: by the holder's id and the attribute, a name for people.

    A global's holder is its module's dict. A write to a dict or a closure's cell has no attribute.
    """
    from torch._dynamo.source import GlobalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tx = InstructionTranslator.current_tx()
    effects: Any = tx.output.side_effects
    writes: dict[tuple[int, str | None], str] = {}
    for identity, variable in effects.id_to_variable.items():
        if variable.source is None or _is_new(variable) or not effects.is_modified(variable):
            continue
        label, kind = variable.source.name, type(variable).__name__
        stores: list[Any] = list(effects.store_attr_mutations.get(variable, ()))
        if kind == "NewGlobalVariable" and isinstance(variable.source, GlobalSource):
            writes[id(tx.f_globals), variable.source.global_name] = label
        elif "Dict" in kind or kind == "CellVariable":
            writes[identity, None] = label
        else:
            holder = id(vars(variable.value)) if kind == "PythonModuleVariable" else identity
            writes |= {(holder, name): f"{label}.{name}" for name in stores}
    return writes


def _is_restored(variable: Any, stores: dict[str, Any] | None) -> bool:
    """A plain object's attributes end as they began, as after a flag that is set for the length of a call."""
    if not stores or type(variable).__name__ not in ("UserDefinedObjectVariable", "UnspecializedNNModuleVariable"):
        return False
    before = getattr(variable.value, "__dict__", {})
    return all(
        name in before and type(value).__name__ == "ConstantVariable" and value.value is before[name]
        for name, value in stores.items()
    )


def _is_new(variable: Any) -> bool:
    return type(variable.mutation_type).__name__.endswith("New")


def source_globals() -> dict[str, Any]:
    from torch._dynamo.guards import _get_closure_vars

    return dict(_get_closure_vars())


def tensor_checker(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """One C++ call that says whether tensors still have these ones' types, shapes, strides and devices."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def mark_dynamic(tensor: Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def mark_static_address(tensor: Tensor) -> None:
    torch._dynamo.mark_static_address(tensor, guard=False)


def dynamo_settings(**changes: Any) -> Callable[[], Callable[[], None]]:
    """A function that applies the settings and returns their undo. It is cheap enough for every step."""
    return torch._dynamo.config._make_closure_patcher(**changes)  # type: ignore[attr-defined]


def sizes_may_be_one(enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Trace so that one graph serves an axis of length 1 too."""
    return fx.experimental._config.patch(backed_size_oblivious=enabled)  # type: ignore[attr-defined]


def sizes_may_be_one_setting() -> Callable[[], Callable[[], None]]:
    """`sizes_may_be_one` in the form of `dynamo_settings`."""
    return fx.experimental._config._make_closure_patcher(backed_size_oblivious=True)  # type: ignore[attr-defined]


def guard_against_length_one(gm: fx.GraphModule) -> None:
    for node in gm.graph.find_nodes(op="placeholder"):
        if isinstance(size := example(node), torch.SymInt):
            bool(size != 1)


def forget_frames(code: types.CodeType) -> None:
    torch._C._dynamo.eval_frame.reset_code(code)


def frames_given_up() -> int:
    """How often Dynamo has hit its recompile limit in this process."""
    counts = torch._dynamo.utils.counters["unimplemented"]
    return sum(count for text, count in counts.items() if "recompile" in text.lower() and "limit" in text.lower())


def faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def being_traced_for_another_backend() -> bool:
    return fx.experimental.proxy_tensor.get_proxy_mode() is not None


def register_backend(backend: Callable[..., Any]) -> None:
    """For a checkout that is not installed, and so has no entry point."""
    from torch._dynamo.backends import registry

    installed = importlib.metadata.entry_points(group="torch_dynamo_backends", name="cgbackend")
    if not installed and "cgbackend" not in registry._COMPILER_FNS:
        registry.register_backend(backend, name="cgbackend")


# ---- Inductor

_PATCHES = {
    "triton.cudagraphs": False,  # we capture, and Inductor's graphs cannot nest in ours
    "cpp_wrapper": False,  # the CPU engine records the Python wrapper's launches
    "freezing": False,  # layers share one piece, so weights stay inputs
    "fallback_random": True,  # eager's random stream
}
_GRAIN = 32768
"""ATen keeps a loop with less work than this on one thread. Inductor's default spends a small step in barriers."""


def compile_lock() -> Any:
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def plain_inductor(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(gm, list(example_inputs), config_patches={"triton.cudagraphs": False})  # type: ignore[return-value]


def stored(tensor: Tensor) -> Tensor:
    """In code that Inductor compiles, the tensor is written to memory and not inlined into its readers."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(tensor, tensor.stride())


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def inductor_cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def compile_piece(
    module: fx.GraphModule, hints: Sequence[int], make_inputs: Callable[..., list[Any]]
) -> tuple[Callable[..., Any], Callable[..., bool]]:
    """Compile with one fresh symbol for each hint. `make_inputs(*symbols)` gives the module's example inputs.

    Returns the compiled function, and a test of whether it is valid for given values of the symbols.
    """
    from torch._dynamo.source import LocalSource
    from torch._inductor.compile_fx import compile_fx
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv

    with outside_modes(), inference_mode(False), torch.no_grad(), sizes_may_be_one(False):
        env = ShapeEnv()
        mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
        symbols: list[Any] = []
        for index, size in enumerate(hints):
            source = LocalSource(f"t{index}")
            symbol = env.create_symbol(size, source, DimDynamic.DYNAMIC)
            symbols.append(env.create_symintnode(symbol, hint=size, source=source))
        with mode:
            inputs = make_inputs(*symbols)
        for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            node.meta["example_value"] = value
        for node in module.graph.nodes:  # the cache key asks only whether a method's receiver is a tensor
            if node.op == "call_method":
                node.args[0].meta.setdefault("example_value", inputs[-1] if inputs else None)
        with torch._guards.tracing(torch._guards.TracingContext(mode)):
            # Only where no size varies: code for a small hint may be given any amount of work.
            grain = {} if hints else {"cpp.min_chunk_size": max(_GRAIN // torch.get_num_threads(), 1)}
            compiled: Any = compile_fx(module, inputs, config_patches=_PATCHES | grain)
    guards = (env.produce_guards_expression(symbols) or "True").replace("L['", "").replace("']", "")
    names = ", ".join(f"t{index}" for index in range(len(symbols)))
    return compiled, eval(f"lambda {names}: {guards}", dict(SYMPY_INTERP))


_RECORDING = threading.local()


def inductor_call_patch() -> tuple[type, str, Callable[..., Any]]:
    """A stand-in for calling compiled code that, inside `recording_inductor`, records and does not launch."""
    from torch._inductor.output_code import CompiledFxGraph

    original = CompiledFxGraph.__call__

    def call(self: Any, inputs: list[Any]) -> Any:
        hooks = getattr(_RECORDING, "hooks", None)
        return original(self, inputs) if hooks is None else _redirected(self.current_callable, *hooks)(inputs)

    return CompiledFxGraph, "__call__", call


@contextlib.contextmanager
def recording_inductor(allocate: Callable[..., Tensor], launch: Callable[..., None]) -> Iterator[None]:
    """Inductor's CPU wrappers allocate and launch outside the dispatcher. Send this thread's to the two hooks."""
    _RECORDING.hooks = (allocate, launch)
    try:
        yield
    finally:
        _RECORDING.hooks = None


def _redirected(wrapper: Any, allocate: Callable[..., Tensor], launch: Callable[..., None]) -> Callable[..., Any]:
    """A copy of a generated wrapper with its own globals, as other threads may be running the original."""
    function = getattr(wrapper, "__func__", wrapper)
    old = getattr(function, "__globals__", {})
    if "empty_strided_cpu" not in old:
        raise NotImplementedError("compiled code without a Python wrapper cannot be recorded")
    new = old | {"empty_strided_cpu": allocate}
    for name, value in old.items():
        if name.startswith("cpp_") and callable(value):
            new[name] = functools.partial(launch, value)
        elif isinstance(value, types.FunctionType) and value.__globals__ is old:
            new[name] = types.FunctionType(value.__code__, new)
    copy = types.FunctionType(function.__code__, new)
    return copy if function is wrapper else types.MethodType(copy, wrapper.__self__)


def global_state() -> tuple[Any, ...]:
    """The settings that shape compiled code, other than autocast."""
    matmul = torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return torch.get_default_dtype(), torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), *matmul
