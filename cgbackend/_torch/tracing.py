"""Ask Dynamo for one trace, and keep nothing that needs Dynamo to run."""

import builtins
import collections
import contextlib
import itertools
import os
import random
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import convert_frame
from torch._dynamo.comptime import comptime
from torch._dynamo.source import GetItemSource, LocalSource, RandomValueSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    ConstDictVariable,
    TensorVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables.builder import GraphArg, VariableBuilder

from cgbackend._torch.blocks import Blocks
from cgbackend._torch.compat import hooks_in_order, properties_seeing_writes
from cgbackend._torch.dynamo import TracingError, changed_objects
from cgbackend._torch.graphs import source_name, wraps_scalar
from cgbackend._torch.guards import (
    Check,
    Compare,
    UnknownGuard,
    checks_of,
    name_autocast_dtypes,
    size_checks,
    split_guards,
    tensor_method_checks,
)
from cgbackend._torch.unguarded import Unguarded, watch_unguarded

Backend = Callable[[fx.GraphModule, Sequence[Any]], Any]
_SERIALS = itertools.count()


@dataclass
class Tracing:
    """What Dynamo found. Expressions read the locals of `_entry` from `L`, and `globals` from `G`."""

    graph: Any
    """Whatever the backend returned."""
    ops: list[Any]
    checks: list[Check]
    inputs: list[str]
    """An expression for each of the graph's inputs."""
    finish: types.CodeType
    """Takes the arguments of `_entry`. It builds the result from the graph's outputs, and applies the side effects."""
    globals: dict[str, Any]
    changed: dict[str, Any]
    """The Python objects that those side effects change, by expression."""
    code: list[types.CodeType]
    """Every function that was traced."""
    unguarded: Unguarded


def _entry(call: Any, model: Any, step: Any, lists: Any, appended: Any, outputs: Any) -> Any:
    if lists:
        comptime(_substitute_lists)
    return call(model, step)


class _AppendOnly:
    """Stands in for a list during a trace. Any look at its contents ends the trace."""

    def __init__(self, real: Any, appended: list[Any]) -> None:
        self.real, self.appended = real, appended

    def append(self, item: Any) -> None:
        self.appended.append(item)

    def extend(self, items: Any) -> None:
        self.appended.extend(items)

    def __iadd__(self, items: Any) -> "_AppendOnly":
        self.appended.extend(items)
        return self

    def _look(self, *_: Any) -> Any:
        torch._dynamo.graph_break()

    __bool__ = __len__ = __eq__ = __repr__ = _look


def _substitute_lists(_: Any) -> None:
    """Runs at the start of a trace. Dynamo finds the objects that it has seen by their ids, so enter the stand-ins."""
    tx = InstructionTranslator.current_tx()
    for index, stand_in in enumerate(tx.f_locals["lists"]):
        for name, value in (("appended", stand_in.appended), ("lists", stand_in)):
            variable = VariableBuilder(tx, GetItemSource(LocalSource(name), index))(value)
        tx.output.side_effects.id_to_variable[id(stand_in.real)] = variable


def entry_code() -> types.CodeType:
    """Dynamo remembers which sizes have changed by the name of the traced code, so each model needs its own."""
    return _entry.__code__.replace(co_name=f"step_{next(_SERIALS)}")


def trace(code: types.CodeType, names: dict[str, Any], backend: Backend, lists: Sequence[Any] = ()) -> Tracing:
    """Trace `call(model, step)`, which `names` gives, as one graph. Nothing runs. The caller holds the compile lock.

    What the trace adds to one of `lists` goes to `appended`, and it may not read them.
    Raises Dynamo's error for a call that is not one graph, UnknownGuard, or the backend's own error.
    """
    appended: list[list[Any]] = [[] for _ in lists]
    frame_locals = names | {"lists": list(map(_AppendOnly, lists, appended)), "appended": appended, "outputs": None}
    frame_globals = {name: globals()[name] for name in ("__name__", "__builtins__", "comptime", "_substitute_lists")}
    found: dict[str, Any] = {}
    blocks = Blocks()

    def compiler(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        found["inputs"] = list(map(_input_text, gm.graph.find_nodes(op="placeholder")))
        found["takes_draws"] = any(map(_is_draw, gm.graph.find_nodes(op="placeholder")))
        found["ops"] = [node.target for node in gm.graph.nodes if node.op != "placeholder"]
        found["name"], found["changed"] = gm.meta["backend_id"], changed_objects()
        unguarded.look_at_graph(gm)
        name_autocast_dtypes(gm.graph)
        try:
            found["graph"] = backend(gm, example_inputs)
        except Exception as error:  # Dynamo would wrap it
            found["error"] = error
        _take_outputs_as_argument()
        return lambda outputs: outputs

    try:
        with _settings(record_runtime_overhead=False), watch_unguarded() as unguarded, blocks.copying():
            output = _compile_frame(code, frame_globals, frame_locals, compiler)
    except TracingError as error:
        torch._dynamo.exc.augment_exc_message(error)  # with the user's lines
        raise
    except RuntimeError as error:  # a fault of Dynamo's own, which `torch.compile` wraps in the same way
        raise torch._dynamo.exc.InternalTorchDynamoError(f"{type(error).__name__}: {error}") from error
    if "error" in found:
        raise found.pop("error")
    graph = output.tracer_output.output_graph
    if not found or graph.pregraph_bytecode or found["takes_draws"]:
        raise UnknownGuard("the graph's inputs are made by Python code, such as the `random` module's")
    if graph.random_calls:
        name = next(name for name in output.bytecode.co_names if name.startswith("__gen_rand_values"))
        frame_globals[name] = Draws.of(graph.random_calls)
        found["changed"]["random.getstate()"] = None
    kept, dropped = split_guards(graph)
    checks = checks_of(graph, kept, frame_locals, frame_globals)
    for how in (Compare.VALUE, Compare.OBJECT):  # a copy's tensors have guards of their own
        texts = [check.text for check in checks if check.compare is how]
        checks += [Check(text, how) for text in blocks.copies_of(graph, texts)]
    checks += [*size_checks(graph), *tensor_method_checks(op for op in found["ops"] if isinstance(op, str))]
    try:
        unguarded.texts |= dict.fromkeys(check.text for check in checks_of(graph, dropped, frame_locals, frame_globals))
    except UnknownGuard as unknown:
        unguarded.obstacle = f"a guard that has no check, {unknown}"
    unguarded.texts |= dict.fromkeys(blocks.copies_of(graph, unguarded.texts))
    unguarded.texts = {text: None for text in unguarded.texts if not _is_about_entry(text)}
    frame_globals[found["name"]] = tuple
    del frame_globals["comptime"], frame_globals["_substitute_lists"]
    return Tracing(
        found.pop("graph"),
        found["ops"],
        [check for check in checks if not _is_about_entry(check.text)],
        found["inputs"],
        output.bytecode.replace(co_filename="<finish>"),  # its line numbers match no file
        frame_globals,
        found.pop("changed"),
        list(graph.traced_code),
        unguarded,
    )


def _is_draw(node: fx.Node) -> bool:
    return isinstance(getattr(node.meta.get("grapharg"), "source", None), RandomValueSource)


class Draws(tuple[tuple[str, tuple[Any, ...], dict[str, Any]], ...]):
    """A call's draws from `random` that its graph does not use, as layer drop makes at inference. It can be saved."""

    @classmethod
    def of(cls, calls: Sequence[Any]) -> "Draws":
        if any(function != getattr(random, function.__name__, None) for function, _, _ in calls):
            raise UnknownGuard("the call draws from a `random.Random` of its own")
        return cls((function.__name__, tuple(args), kwargs) for function, args, kwargs in calls)

    def __call__(self) -> list[Any]:
        return [getattr(random, name)(*args, **kwargs) for name, args, kwargs in self]


def _is_about_entry(text: str) -> bool:
    return "G['comptime']" in text or "G['_substitute" in text


def _input_text(node: fx.Node) -> str:
    return f"___as_tensor({source_name(node)})" if wraps_scalar(node) else source_name(node)


def _take_outputs_as_argument() -> None:
    """Dynamo now writes code that loads the graph's inputs and calls it. Make that code call `tuple(outputs)`."""
    output = InstructionTranslator.current_tx().output
    output.graph = fx.Graph()
    output.graph.placeholder("outputs").meta["grapharg"] = GraphArg(LocalSource("outputs"), None, False, None, False)


def _compile_frame(code: types.CodeType, frame_globals: Any, frame_locals: Any, compiler: Any) -> Any:
    from torch._dynamo.utils import dynamo_timed, get_metrics_context
    from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
    from torch._guards import CompileContext, compile_context

    with (
        get_metrics_context(),
        dynamo_timed("cgbackend_trace"),
        torch_function_mode_stack_state_mgr,
        compile_context(CompileContext(convert_frame.get_compile_id({}))),
    ):
        closure: Any = ()
        return convert_frame.compile_frame(
            code, frame_globals, frame_locals, vars(builtins), closure, compiler, one_graph=True, restart_reasons=set()
        )


@contextlib.contextmanager
def _settings(**changes: Any) -> Iterator[None]:
    """For the length of one trace. The caller holds the compile lock, so no other thread's trace sees them."""
    original = TensorVariable.call_method

    def call_method(tensor: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        # Gradient checkpointing hooks this onto the embeddings. With gradients off it changes no value.
        if name == "requires_grad_" and tensor.source is None and not torch.is_grad_enabled():
            return tensor
        return original(tensor, tx, name, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_guarding_absent_keys())
        stack.enter_context(_seeing_writes_to_classes())
        stack.callback(random.setstate, random.getstate())  # Dynamo draws examples from it
        stack.enter_context(mock.patch.object(TensorVariable, "call_method", call_method))
        stack.enter_context(torch._dynamo.config.patch(**changes))
        if hasattr(torch._dynamo.config, "skip_guards_on_constant_func_defaults"):
            # It would take `activations=[]` among a hook's defaults for a constant, and lose what is appended to it.
            stack.enter_context(torch._dynamo.config.patch(skip_guards_on_constant_func_defaults=False))
        stack.enter_context(hooks_in_order())
        stack.enter_context(properties_seeing_writes())
        yield


def _guarding_absent_keys() -> contextlib.AbstractContextManager[Any]:
    """Dynamo guards `key in table`, but not a KeyError that the model catches, as `os.getenv` does."""
    original = ConstDictVariable.getitem_const_raise_exception_if_absent

    def getitem(table: Any, tx: Any, key: Any) -> Any:
        try:
            return original(table, tx, key)
        except torch._dynamo.exc.ObservedKeyError:
            table.install_dict_contains_guard(tx, [key])
            raise

    return mock.patch.object(ConstDictVariable, original.__name__, getitem)


def _seeing_writes_to_classes() -> contextlib.AbstractContextManager[Any]:
    """After `Class.scale = 2` in the traced code, Dynamo would still give an instance the class's old value."""
    method = "tp_getattro_impl" if hasattr(UserDefinedObjectVariable, "tp_getattro_impl") else "var_getattr"
    original = getattr(UserDefinedObjectVariable, method)

    def get_attribute(instance: Any, tx: Any, name: str) -> Any:
        writes = tx.output.side_effects.store_attr_mutations
        written = {
            owner.value: stores[name]
            for owner, stores in writes.items()
            if name in stores and isinstance(owner, UserDefinedClassVariable)
        }
        if written and name not in writes.get(instance, ()) and name not in getattr(instance.value, "__dict__", ()):
            owner = next((base for base in type(instance.value).__mro__ if base in written or name in vars(base)), None)
            if owner in written and not hasattr(written[owner].python_type(), "__get__"):
                return written[owner]
        return original(instance, tx, name)

    return mock.patch.object(UserDefinedObjectVariable, method, get_attribute)


class _WithSettings:
    """Dynamo's step from a frame to its trace, which it takes under the compile lock."""

    def __init__(self, convert: Callable[..., Any], changes: dict[str, Any]) -> None:
        self._torchdynamo_orig_backend, self.changes = convert, changes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _settings(**self.changes):
            return self._torchdynamo_orig_backend(*args, **kwargs)


def compile_in_parts(function: Callable[..., Any], backend: Backend, recompile_limit: int) -> Callable[..., Any]:
    """As `torch.compile`, with a limit of its own."""
    context: Any = torch._dynamo.optimize(backend)
    if callback := getattr(context, "callback", None):  # none if Dynamo is turned off
        limits = {"recompile_limit": recompile_limit, "accumulated_recompile_limit": 32 * recompile_limit}
        callback._torchdynamo_orig_backend = _WithSettings(callback._torchdynamo_orig_backend, limits)
    return context(function)


def is_list(value: Any) -> bool:
    return type(value) in (list, collections.deque)


def why_not_trace() -> str | None:
    """The setting under which `torch.compile` would run a new kind of call eagerly."""
    stance = torch._dynamo.eval_frame._stance.stance
    if stance == "fail_on_recompile":
        raise RuntimeError("this call needs a new trace, but torch.compiler's stance is 'fail_on_recompile'")
    if stance in ("force_eager", "eager_on_recompile"):
        return f"torch.compiler's stance is {stance!r}"
    if torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "Dynamo is disabled"
    return "a dispatch mode is active" if torch._C._len_torch_dispatch_stack() else None
