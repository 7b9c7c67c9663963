"""What a trace takes from its process without a guard.

Dynamo guards what it expects to change between calls. Between processes anything may change. A value gets into a
trace in one of three ways, whether or not it is guarded:

1. By a path, such as `os.environ._data[b'SCALE']`. Each is noted here, to be followed again on loading, with the
   names that each object on the way has, since a look-up that finds nothing is an answer too.
2. Out of a class or a function, as a default or a class attribute does. `cache_dir/contents.py` compares
   all that they hold.
3. From a function that Dynamo runs instead of tracing it. A question, such as `get_rank()`, is noted to be asked again.
   Any other answer keeps the trace from being saved, unless it follows from the arguments.
"""

import contextlib
import enum
import functools
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo import guards, variables
from torch._dynamo.source import is_constant_source
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import functions, lists, nn_module
from torch._dynamo.variables.builder import VariableBuilder
from torch._subclasses.fake_tensor import FakeTensor

_QUESTION = re.compile(r"_?(get|is|are|has|can|current|find)_|version$")
"""The names of torch's and Python's functions that only report, and so can be called again."""
_PURE_MODULES = ("builtins", "math", "_operator", "re", "torch.fx.experimental.symbolic_shapes", "torch._prims_common")
_PURE_NAMES = re.compile(
    r"is_tensor|_?has_torch_function|sym_|annotate|broadcast_shapes|_element_size|_(single|pair|triple|quadruple)$"
)
_HOOK_NUMBER = re.compile(r"_hooks\)\)\[\d+\]$")
"""The path to a key in a module's table of hooks. It tells only how many hooks the process had registered."""
_IN_GRAPH = (variables.TensorVariable, variables.SymNodeVariable)
_READ_IN_PARTS = (
    variables.UserDefinedObjectVariable,
    variables.ConstDictVariable,
    variables.SetVariable,
    variables.MappingProxyVariable,
    variables.FunctoolsPartialVariable,
    lists.BaseListVariable,
)
"""Whatever a trace takes from one of these has a longer path of its own."""


@dataclass
class Unguarded:
    """What another process must have in common with this one, besides a trace's checks."""

    texts: dict[str, None] = field(default_factory=dict)
    """Expressions, in the order in which they came up."""
    operands: dict[str, Any] = field(default_factory=dict)
    """The values in those expressions to which no path leads. They are found in `G`."""
    obstacle: str | None = None
    """Something that cannot be compared."""

    def look_at_graph(self, gm: fx.GraphModule) -> None:
        for node in gm.graph.nodes:
            value = node.meta.get("example_value")
            if isinstance(value, Tensor) and _has_own_dispatch(type(value)):
                self.obstacle = f"the __torch_dispatch__ of {type(value).__name__}, which runs without being traced"


def _has_own_dispatch(cls: type[Tensor]) -> bool:
    return cls is not FakeTensor and cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


@contextlib.contextmanager
def watch_unguarded() -> Iterator[Unguarded]:
    """For the length of one trace. The caller holds the compile lock."""
    watcher = _Watcher()
    # Releases of torch differ in which of these they have.
    module_reads = {"tp_getattro_impl", "var_getattr", "call_obj_hasattr"} & set(vars(variables.PythonModuleVariable))
    set_reads = [name for name in ("tp_iter_impl", "unpack_var_sequence") if hasattr(variables.SetVariable, name)]
    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (VariableBuilder, "_wrap", watcher.follow_path),
        *((variables.PythonModuleVariable, name, watcher.read_module) for name in module_reads),
        *((variables.SetVariable, name, watcher.iterate_set) for name in set_reads),
        (variables.ListVariable, "call_method", watcher.fill_list),
        (InstructionTranslatorBase, "load_builtin", watcher.miss_global),
        (variables.ConstDictVariable, "getitem_const_raise_exception_if_absent", watcher.look_up),
        (variables.TorchInGraphFunctionVariable, "call_function", watcher.call_untraced),
        (variables.SkipFunctionVariable, "call_function", watcher.call_untraced),
        (variables.BuiltinVariable, "call_function", watcher.call_builtin),
        (variables.UserDefinedClassVariable, "call_function", watcher.call_class),
        (functions, "invoke_and_store_as_constant", watcher.call_marked_constant),
        (nn_module, "invoke_and_store_as_constant", watcher.call_marked_constant),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, hook in hooks:
            stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), hook)))
        # Dynamo would drop its guards on the standard library's globals, such as `os.environ`.
        stack.enter_context(mock.patch.object(guards, "is_from_skip_guard_source", lambda source: False))
        yield watcher.found


def _around(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: hook(original, *args, **kwargs)


class _Watcher:
    """Each hook takes the function that it replaces, and then that function's arguments."""

    def __init__(self) -> None:
        self.found = Unguarded()
        self.paths: dict[int, tuple[Any, str]] = {}
        """By a value's id: the value, which keeps the id in use, and the path to it."""

    def follow_path(self, wrap: Any, builder: Any, value: Any) -> Any:
        variable, path = wrap(builder, value), builder.source.name
        if is_constant_source(builder.source) or issubclass(type(variable), variables.LazyVariableTracker):
            return variable  # a lazy value comes here again if it is ever used
        is_hook_number = type(value) is int and _HOOK_NUMBER.search(path)
        if isinstance(variable, _IN_GRAPH) or is_hook_number:
            return variable
        self.paths.setdefault(id(value), (value, path))
        if isinstance(variable, _READ_IN_PARTS) and not isinstance(value, enum.Enum):
            self._note(f"type({path})")
            self._note(f"names_in({path})")
        else:
            self._note(path)
        return variable

    def read_module(self, read: Any, module: Any, tx: Any, name: str) -> Any:
        has_no_path = module.source is None and hasattr(module.value, name)
        self._note_call(getattr if has_no_path else hasattr, [module.value, name], {})
        return read(module, tx, name)

    def iterate_set(self, iterate: Any, items: Any, *args: Any) -> Any:
        self._note_order(items)
        return iterate(items, *args)

    def fill_list(self, call: Any, target: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        """A list takes a set's items without iterating over it."""
        result = call(target, tx, name, args, kwargs)
        for argument in args:
            self._note_order(argument.unwrap())
        return result

    def _note_order(self, items: Any) -> None:
        """That of a set of strings differs from one process to the next, so a mere test of membership ignores it."""
        if issubclass(type(items), variables.SetVariable) and items.source and not is_constant_source(items.source):
            self._note(f"list({items.source.name})")

    def miss_global(self, load: Any, tx: Any, instruction: Any) -> Any:
        """The name is taken for a builtin's, or is an error, only while no global has it."""
        if module := sys.modules.get(tx.f_globals.get("__name__")):
            self._note(f"{instruction.argval!r} in {self._text(module)}.__dict__")
        return load(tx, instruction)

    def look_up(self, read: Any, owner: Any, *args: Any) -> Any:
        """A trace that never uses what it has found may still depend on having found it."""
        found = read(owner, *args)
        if issubclass(type(found), variables.LazyVariableTracker) and found.source is not None:
            self._note(f"{found.source.name} is None")
        return found

    def call_untraced(self, call: Any, callee: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        function = callee.value
        if getattr(function, "__module__", None) in _PURE_MODULES:
            return call(callee, tx, args, kwargs)
        is_folded = isinstance(callee, variables.TorchInGraphFunctionVariable) and callee.can_constant_fold_through()
        if (is_folded or _QUESTION.match(_name(function))) and self._ask_again(function, args, kwargs):
            return call(callee, tx, args, kwargs)
        result = call(callee, tx, args, kwargs)
        if _has_constant(result) and not _follows_from_arguments(function, [*args, *kwargs.values()]):
            self.found.obstacle = f"the result of {_name(function)}()"
        return result

    def call_builtin(self, call: Any, callee: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if callee.fn in (hash, dir) and not self._ask_again(callee.fn, args, kwargs):
            self.found.obstacle = f"the result of {_name(callee.fn)}()"
        return call(callee, tx, args, kwargs)

    def call_class(self, call: Any, callee: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if issubclass(callee.value, enum.Enum):  # its `_missing_` runs without being traced
            self._ask_again(callee.value, args, kwargs)
        return call(callee, tx, args, kwargs)

    def call_marked_constant(self, invoke: Any, tx: Any, function: Any, *rest: Any) -> Any:
        """For `assume_constant_result`."""
        if (getattr(function, "__module__", None) or "").startswith("cgbackend."):
            return invoke(tx, function, *rest)  # the key of a split op, which is compared by its declaration

        @functools.wraps(function)
        def noting(*args: Any, **kwargs: Any) -> Any:
            result, operands = function(*args, **kwargs), [*args, *kwargs.values()]
            has_address = any(type(operand) is int and operand in self.paths for operand in operands)
            has_tensor = any(isinstance(operand, Tensor) for operand in operands)
            if has_address or has_tensor or not variables.ConstantVariable.is_literal(result):
                self.found.obstacle = f"the result of {_name(function)}()"
            self._note_call(function, args, kwargs)
            return result

        return invoke(tx, noting, *rest)

    def _ask_again(self, function: Any, args: Any, kwargs: Any) -> bool:
        """Note a call with Dynamo's variables for arguments, if they are all constants."""
        if not all(argument.is_python_constant() for argument in (*args, *kwargs.values())):
            return False
        keywords = {name: argument.as_python_constant() for name, argument in kwargs.items()}
        self._note_call(function, [argument.as_python_constant() for argument in args], keywords)
        return True

    def _note_call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        operands = [*map(self._text, args), *(f"{name}={self._text(value)}" for name, value in kwargs.items())]
        self._note(f"{self._text(function)}({', '.join(operands)})")

    def _text(self, value: Any) -> str:
        if value is None or type(value) in (str, int, bool):
            return repr(value)
        if id(value) in self.paths:
            return self.paths[id(value)][1]
        if id(getattr(value, "__self__", self)) in self.paths and hasattr(value, "__func__"):
            return f"{self._text(value.__self__)}.{value.__name__}"
        name = f"operand_{len(self.found.operands)}"
        self.found.operands[name] = value
        self.paths[id(value)] = value, f"G[{name!r}]"
        return f"G[{name!r}]"

    def _note(self, text: str) -> None:
        self.found.texts[text] = None


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _has_constant(variable: Any) -> bool:
    """None is no answer: it is what setters and assertions return."""
    if issubclass(type(variable), lists.BaseListVariable):
        return any(map(_has_constant, variable.items))
    return issubclass(type(variable), variables.ConstantVariable) and variable.value is not None


def _follows_from_arguments(function: Any, arguments: list[Any]) -> bool:
    """Torch's functions of a tensor report on that tensor, which has checks. Its backends' read settings as well."""
    module = getattr(function, "__module__", None) or ""
    if _PURE_NAMES.match(_name(function)):
        return True
    is_about_tensor = any(isinstance(argument, _IN_GRAPH) for argument in arguments)
    return is_about_tensor and module.partition(".")[0] == "torch" and not module.startswith("torch.backends")


def dynamo_settings() -> list[tuple[str, Any]]:
    """Some of them turn guards off. The others, such as paths and tables of functions, shape no value."""
    settings = torch._dynamo.config.get_config_copy()  # type: ignore[attr-defined]
    return sorted((name, value) for name, value in settings.items() if isinstance(value, bool))
