"""See what the code that Dynamo traces does with each value, one instruction at a time.

A value is reported as the fake tensor or symbolic number that stands for it, or else as the real object.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.lazy import LazyVariableTracker

from cgbackend._torch.blocks import copy_origin
from cgbackend._torch.bytecode import name_of
from cgbackend._torch.dynamo import _is_new
from cgbackend._torch.graphs import example
from cgbackend._torch.ops import tree_leaves

_ONLY_MOVE = ("STORE_", "BUILD_", "LIST_", "DICT_", "SET_", "MAP_", "RETURN_", "YIELD_", "POP_TOP", "SWAP", "COPY")


@dataclass
class Use:
    """One instruction. Storing a value, or passing it to a function that is traced too, is no use of it."""

    author: Any
    module: str
    line: tuple[str, int]
    operands: list[Any]
    """What it took from the stack."""
    attribute: str | None
    """The one that it read, set or deleted."""
    changed: Any
    """The object whose attribute it set or deleted, if any."""
    is_identity_test: bool
    ops: list[fx.Node]
    """The nodes with tensor results that it added to the graph."""
    assumed: set[sympy.Symbol]
    """The sizes on which it made the trace depend, other than through those ops."""


class Watch:
    """The latest trace that was made inside `watching()`.

    `author_of(module, is_hook, caller)` is given the name of a function's module, whether torch calls the function as
    a hook, and its own answer for the calling function. Uses are kept wherever the answer is not None.
    """

    def __init__(self, author_of: Callable[[str, bool, Any], Any]) -> None:
        self.author_of = author_of
        self._start(None)

    def _start(self, root: Any) -> None:
        self.root = root
        self.uses: list[Use] = []
        self.fakes: dict[int, Any] = {}
        """For the id of each real tensor that the trace has looked at."""
        self._authors: dict[Any, Any] = {None: None}
        self._steps = 0
        self._result = None

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of the traced function."""
        return self.root.f_locals

    def op_names(self, graph: fx.Graph) -> set[str]:
        """Those of the uses' ops in the finished graph, and of their copies in other blocks."""
        ops = {node for use in self.uses for node in use.ops}
        return {node.name for node in graph.nodes if node in ops or copy_origin(node) in ops}

    def result(self, skipping: Collection[int]) -> list[Any]:
        """Every value inside the result, but for the objects with these ids and what lies inside them."""
        skipped = [each for key, each in self.root.output.side_effects.id_to_variable.items() if key in skipping]
        return [value for value in self._inside([self._result], skipped) if id(value) not in skipping]

    def position_in_result(self, name: str, graph: fx.Graph) -> int | None:
        """Which of the finished graph's outputs the result has as this attribute."""
        variable = self.root.output.side_effects.store_attr_mutations.get(self._result, {}).get(name)
        node = None if variable is None else getattr(vars(variable.unwrap()).get("proxy"), "node", None)
        outputs: Any = graph.output_node().args[0]
        return outputs.index(node) if node is not None and node in outputs else None

    def kept(self, skipping: Collection[int]) -> list[Any]:
        """Every value inside the older objects that the call changes, other than the objects with these ids."""
        effects = self.root.output.side_effects
        older = [each for key, each in effects.id_to_variable.items() if not _is_new(each) and key not in skipping]
        return self._inside([each for each in older if effects.is_modified(each)], [])

    def _inside(self, variables: list[Any], skipped: list[Any]) -> list[Any]:
        stores, found = self.root.output.side_effects.store_attr_mutations, []
        seen = {id(each): each for each in skipped}

        def take(variable: Any) -> None:
            if not any(variable is each for each in skipped):
                found.append(_value(variable))
                VariableTracker.visit(take, list(stores.get(variable, {}).values()), seen)

        VariableTracker.visit(take, variables, seen)
        return found

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The caller holds the compile lock."""
        step = InstructionTranslatorBase.step
        try:
            with mock.patch.object(InstructionTranslatorBase, "step", lambda frame: self._step(step, frame)):
                yield
        finally:
            self._start(None)

    def _author(self, frame: Any) -> Any:
        if frame not in self._authors:
            module, caller = frame.f_globals.get("__name__", ""), frame.parent
            self._authors[frame] = self.author_of(module, _is_calling_a_hook(caller), self._author(caller))
        return self._authors[frame]

    def _step(self, step: Callable[[Any], bool], frame: Any) -> bool:
        if frame.instruction_pointer is None:
            return step(frame)
        instruction = frame.instructions[frame.instruction_pointer]
        name = name_of(instruction)
        if frame.parent is None and frame is not self.root:
            self._start(frame)
        if frame is self.root and name == "RETURN_VALUE":  # from here on, Dynamo drops the inputs that no op reads
            self._result = frame.stack[-1]
            self.fakes = {id(each.example): each.fake_tensor for each in frame.output.graphargs if each.is_tensor}
        self._steps += 1
        author = self._author(frame)
        if author is None:
            return step(frame)

        graph, guards = frame.output.current_tracer.graph, frame.output.shape_env.guards
        stack, steps, nodes, known = list(frame.stack), self._steps, len(graph.nodes), len(guards)
        goes_on = step(frame)
        has_copied = len(graph.nodes) > nodes and copy_origin(next(iter(reversed(graph.nodes)))) is not None
        has_called = self._steps > steps or has_copied
        if has_called and name.startswith("CALL"):
            return goes_on
        ops = [] if has_called else _tensor_ops(graph, len(graph.nodes) - nodes)
        assumed = [] if has_called or ops else [guard.expr.free_symbols for guard in guards[known:]]
        use = Use(
            author=author,
            module=frame.f_globals.get("__name__", ""),
            line=(frame.f_code.co_filename, frame.lineno),
            operands=[] if name.startswith(_ONLY_MOVE) else _taken(stack, frame.stack),
            attribute=instruction.argval if name.endswith(("_ATTR", "_METHOD")) else None,
            changed=_value(stack[-1]) if name in ("STORE_ATTR", "DELETE_ATTR") else None,
            is_identity_test=name == "IS_OP" or name.endswith("_NONE"),
            ops=ops,
            assumed=set().union(*assumed),
        )
        self.uses.append(use)
        return goes_on


def _is_calling_a_hook(frame: Any) -> bool:
    """`Module.__call__` keeps each in a variable of that name."""
    if frame is None or frame.f_globals is not vars(torch.nn.modules.module):
        return False
    line = (each for each in frame.instructions if each.positions and each.positions.lineno == frame.lineno)
    return any(each.argval == "hook" for each in line)


def _taken(before: list[Any], after: list[Any]) -> list[Any]:
    pairs = itertools.zip_longest(before, after[: len(before)])
    return [_value(old) for old, _ in itertools.dropwhile(lambda pair: pair[0] is pair[1], pairs)]


def _tensor_ops(graph: fx.Graph, count: int) -> list[fx.Node]:
    """Among the graph's last `count` nodes."""
    calls = [node for node in itertools.islice(reversed(graph.nodes), max(count, 0)) if node.op != "placeholder"]
    return [node for node in calls if any(isinstance(leaf, Tensor) for leaf in tree_leaves(example(node)))]


def _value(variable: Any) -> Any:
    """With no `isinstance` or `getattr`, either of which would make Dynamo guard on a value that it has not read."""
    variable = variable.unwrap()
    if issubclass(type(variable), LazyVariableTracker):
        return variable.peek_value()
    fields = vars(variable)
    proxy = fields.get("proxy")  # a context manager, such as autocast, has a bare node there
    return proxy.node.meta.get("example_value") if issubclass(type(proxy), fx.Proxy) else fields.get("value")


def size_symbols(size: Any) -> set[sympy.Symbol]:
    """Those that a symbolic number was made from, and those that Dynamo has since found equal to them."""
    if not issubclass(type(size), torch.SymInt | torch.SymFloat | torch.SymBool):
        return set()
    return size.node._expr.free_symbols | size.node.expr.free_symbols
