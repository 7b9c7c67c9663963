"""Dynamo itself: its settings, its guards and the frame that it is tracing."""

import contextlib
import importlib.metadata
import re
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import aot_compile_types
from torch._dynamo.exc import ShortenTraceback, TorchDynamoException

from cgbackend._torch.graphs import example
from cgbackend._torch.ops import tree_leaves

TracingError = TorchDynamoException
SerializableCallable = aot_compile_types.SerializableCallable
_LAST_STEP = re.compile(
    r"(?P<holder>.+?)(?:\.(?P<attribute>\w+)|(?:\.__dict__|\._buffers|\._parameters)?\['(?P<key>[^']*)'\])"
)


def frame_being_compiled() -> Any:
    """The code object that Dynamo is compiling, or None for a direct call to the backend."""
    context = torch._guards.TracingContext.try_get()
    return context.traced_code[0] if context is not None and context.traced_code else None


def names_in_traced_code() -> set[str]:
    """The globals and attributes that the functions of the frame being compiled mention."""
    context = torch._guards.TracingContext.try_get()
    return {name for code in (context.traced_code if context else ()) for name in code.co_names}


def passed_on_by_dynamo(kind: type[Exception], message: str) -> Exception:
    """An error of this kind for a backend to raise. Dynamo would wrap an ordinary one in its own."""
    return type(kind.__name__, (ShortenTraceback, kind), {})(message, first_useful_frame=None)


def trace_label() -> str:
    """Dynamo's name for the trace that it is making, such as "0/1"."""
    return str(torch._guards.CompileContext.current_compile_id())


def why_recompiling(labels: Collection[str]) -> str | None:
    """The guard that has just failed for the frame being compiled, in the last used of the traces with these labels."""
    first = torch._dynamo.utils.get_metrics_context()._metrics.get("recompile_reason")
    if first is None:
        return None
    failures = [first, *torch._dynamo.utils.guard_failures.get(frame_being_compiled(), ())]  # of earlier calls too
    start = max(index for index, text in enumerate(failures) if text == first)
    reasons = (text.partition(": ") for text in failures[start:])
    return next((reason.partition("\n")[0] for label, _, reason in reasons if label in labels), None)


def frames_of(error: Exception) -> list[tuple[str, int]]:
    """Where in the traced code Dynamo gave up, outermost first."""
    return [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]


def changed_objects() -> dict[str, Any]:
    """The Python objects that the frame being compiled changes, by the expression that leads to each."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects: Any = InstructionTranslator.current_tx().output.side_effects
    changed = [v for v in effects._get_modified_vars() if v.source is not None and not _is_new(v)]
    changed = [v for v in changed if not _is_restored(v, effects.store_attr_mutations.get(v))]
    kept = {id(value): value for value in effects.keepalive}
    objects = {id(variable): kept.get(identity) for identity, variable in effects.id_to_variable.items()}
    return {variable.source.name: objects[id(variable)] for variable in changed}


def deferred_writes() -> dict[tuple[int, str | None], str]:
    """What the frame being compiled writes after its graph: by the holder's id and the attribute, a name for people.

    A global's holder is its module's dict. A write to a container or a closure's cell has no attribute.
    """
    from torch._dynamo.source import GlobalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tx = InstructionTranslator.current_tx()
    effects: Any = tx.output.side_effects
    writes: dict[tuple[int, str | None], str] = {}
    for identity, variable in effects.id_to_variable.items():
        if variable.source is None or _is_new(variable) or not effects.is_modified(variable):
            continue
        label, kind = _label(variable.source), type(variable).__name__
        stores: list[Any] = list(effects.store_attr_mutations.get(variable, ()))
        if kind == "NewGlobalVariable" and isinstance(variable.source, GlobalSource):
            writes[id(tx.f_globals), variable.source.global_name] = label
        elif _is_container(variable):
            writes[identity, None] = label
        else:
            holder = id(vars(variable.value)) if kind == "PythonModuleVariable" else identity
            writes |= {(holder, name): f"{label}.{name}" for name in stores}
    return writes


def values_read() -> dict[tuple[int, str | None], str]:
    """What the frame being compiled has read, in the terms of `deferred_writes`. A dict's keys count as attributes."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output: Any = InstructionTranslator.current_tx().output
    read: dict[tuple[int, str | None], str] = {}
    for identity, variable in output.side_effects.id_to_variable.items():
        if variable.source is not None and _is_container(variable):
            read[identity, None] = _label(variable.source)
    scope = {"L": output.local_scope, "G": output.global_scope}
    for label in {guard.name for guard in output.guards}:
        if last_step := _LAST_STEP.fullmatch(label):
            try:
                holder = eval(last_step["holder"], scope)
            except (NameError, AttributeError, LookupError, TypeError, SyntaxError):  # a path of Dynamo's own making
                continue
            holder = vars(holder) if isinstance(holder, types.ModuleType) else holder
            name = last_step["attribute"] or last_step["key"]
            read[id(holder), name] = read[id(type(holder)), name] = label
    return read


def _label(source: Any) -> str:
    try:
        return source.name
    except NotImplementedError:  # no expression leads to a cell of the frame itself
        return getattr(source, "local_name", "a value")


def _is_container(variable: Any) -> bool:
    return any(word in type(variable).__name__ for word in ("Dict", "Mapping", "List", "Deque", "Set", "Cell"))


def _is_restored(variable: Any, stores: dict[str, Any] | None) -> bool:
    """A plain object's attributes end as they began, as after a flag that is set for the length of a call."""
    if not stores or type(variable).__name__ not in ("UserDefinedObjectVariable", "UnspecializedNNModuleVariable"):
        return False
    before, owner = getattr(variable.value, "__dict__", {}), variable.source.name

    def is_as_before(name: str, value: Any) -> bool:
        was_read_there = getattr(value.source, "name", None) in (f"{owner}.{name}", f"{owner}.__dict__[{name!r}]")
        return was_read_there or vars(value.unwrap()).get("value", before) is before[name]

    return all(name in before and is_as_before(name, value) for name, value in stores.items())


def _is_new(variable: Any) -> bool:
    return type(variable.mutation_type).__name__.endswith("New")


def version(tensor: Tensor) -> int:
    """How often the tensor has been written in place."""
    return tensor._version


def mark_dynamic(tensor: Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def varying_output_axes(gm: fx.GraphModule) -> list[tuple[int, int]]:
    """The position of an output, and an axis of it whose length is symbolic."""
    outputs: Any = gm.graph.output_node().args[0]
    values = [example(node) if isinstance(node, fx.Node) else None for node in outputs]
    shapes = [value.shape if isinstance(value, Tensor) and not value.is_nested else () for value in values]
    return [
        (index, axis)
        for index, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number
    ]


def mark_static(tensor: Tensor, axis: int) -> None:
    torch._dynamo.mark_static(tensor, axis)


def mark_static_address(tensor: Tensor) -> None:
    torch._dynamo.mark_static_address(tensor, guard=False)


def sizes_may_be_one(enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Trace so that one graph serves an axis of length 1 too."""
    return fx.experimental._config.patch(backed_size_oblivious=enabled)  # type: ignore[attr-defined]


def guard_on_length_one(gm: fx.GraphModule, but_for_batch: bool = False) -> bool:
    """Whether any size that may vary is 1 now. The trace then holds only while each is 1, or is not, as now.

    A batch is the first axis of an input.
    """
    inputs = list(map(example, gm.graph.find_nodes(op="placeholder")))
    tensors: list[Any] = [each for each in inputs if but_for_batch and isinstance(each, Tensor) and each.ndim > 1]
    firsts = [tensor.shape[0] for tensor in tensors]
    batches = {size.node.expr for size in firsts if isinstance(size, torch.SymInt)}
    sizes = [size for size in inputs if isinstance(size, torch.SymInt) and size.node.expr not in batches]
    return [bool(size != 1) for size in sizes if not size.node.expr.is_number].count(False) > 0


def squeezes_varying_axis(node: fx.Node) -> bool:
    """`squeeze` is the one op whose meaning changes with an axis of length 1."""
    if not getattr(node.target, "__name__", str(node.target)).startswith("squeeze") or not node.all_input_nodes:
        return False
    shape = getattr(example(node.all_input_nodes[0]), "shape", ())
    dims = [dim for dim in tree_leaves((node.args, node.kwargs)) if isinstance(dim, int)]
    return any(not isinstance(size, int) for size in ([shape[d] for d in dims] if dims and shape else shape))


def forget_frames(code: types.CodeType) -> None:
    torch._C._dynamo.eval_frame.reset_code(code)


def never_compile(*classes: type) -> None:
    """Dynamo leaves these classes' methods alone, with all that they call, also inside a compiled function."""
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    codes = [each.__code__ for kind in classes for each in vars(kind).values() if isinstance(each, types.FunctionType)]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        torch._C._dynamo.eval_frame.set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def code_as_written(code: types.CodeType) -> types.CodeType:
    """For code that Dynamo has rewritten, and runs as a function that lasts for one call: the original."""
    return torch._dynamo.utils.orig_code_map.get(code, code)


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
