"""What Dynamo reads and changes while it traces one block.

Two equal blocks are traced alike unless their code can tell them apart. It has two ways to: by the identity of an
object, and by a number such as `layer_idx`. So each instruction is watched for both.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx
from torch._dynamo import variables
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._guards import ChainedSource

from cgbackend._torch.bytecode import name_of

_MOVES = (
    *("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE", "STORE_FAST", "STORE_DEREF", "RETURN_", "POP_TOP", "SWAP", "COPY"),
    *("BUILD_TUPLE", "BUILD_LIST", "BUILD_CONST_KEY_MAP", "LIST_", "DICT_", "UNPACK_", "MAKE_FUNCTION", "PRECALL"),
    *("SET_FUNCTION_ATTRIBUTE", "END_FOR"),
)
"""The beginnings of the names of instructions that only hand a value on."""
_BLIND = ("_ATTR", "_METHOD", "_ITER", "_NONE", "_TRUE", "_FALSE", "_OR_POP", "TO_BOOL", "UNARY_NOT")
"""The endings of those that look into a value, and not at its identity."""
_BLIND_BUILTINS = (getattr, hasattr, isinstance, type, super, callable, bool, len, iter, enumerate, zip, reversed)
_COMPARED_BY_CONTENTS = (variables.ListVariable, variables.ConstDictVariable, variables.SetVariable)
_COMPARISONS = {
    "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip


@dataclass
class Number:
    """A whole number that differs between blocks, and what the code has asked about it."""

    origin: Any
    """The source of the attribute that held it, or the key of the argument."""
    value: int
    is_read: bool = False
    """It has had some other use, so the recording holds for this value alone."""
    tests: list[Callable[[int], bool]] = field(default_factory=list)
    """Each gives the same answer for a number that the recording holds for."""
    lookups: list[tuple[Any, Any]] = field(default_factory=list)
    """Each list that it has indexed, with the item."""


class Recording:
    """Sets of variables hold Dynamo's stand-ins, of which each object has one."""

    def __init__(self, module: Any, arguments: dict[Any, Any], numbered: Collection[str], start: int) -> None:
        """`numbered` has the names of the attributes to follow. `start` is the time, by the caller's count."""
        self.module, self.arguments, self.numbered, self.start = module, arguments, numbered, start
        self.path: list[tuple[Any, int]] = []
        """Each instruction that was traced."""
        self.touched: dict[int, Any] = {}
        """By id, the variables that instructions have taken."""
        self.recognised: dict[int, Any] = {}
        """Those among them whose identity may have mattered."""
        self.numbers: dict[int, tuple[Any, Number]] = {}
        """By the id of a constant that stands for nothing else."""
        self.writes: dict[tuple[Any, str], tuple[Any, ...]] = {}
        """For an older object and the name of an attribute: the last value, and Dynamo's further arguments."""
        self.writes_before: dict[Any, dict[str, Any]] = {}
        """The attributes that the trace had set before this block, by object."""
        self.nodes: list[fx.Node] = []
        self.inputs: dict[fx.Node, Any] = {}
        """The older nodes that those take, each with the layout that its tensor had."""
        self.outputs: dict[fx.Node, Any] = {}
        """Those that it returns or keeps, likewise."""
        self.graph_inputs: list[tuple[Any, fx.Node]] = []
        """All of the graph's by the block's end, with their sources. Some are read only for their shapes."""
        self.result: Any = None
        self.is_sealed = True
        """No frame from outside it has run, as a generator's may."""
        self._frames: set[Any] = set()
        self._is_asking = False

    def follow(self, origin: Any, variable: Any) -> Any:
        """Returns what the code is to be given in place of the variable."""
        if type(variable := variable.realize()) is not variables.ConstantVariable:
            return variable
        fresh = variables.ConstantVariable(variable.value)
        self.numbers[id(fresh)] = fresh, Number(origin, variable.value)
        return fresh

    def note_read(self, constant: Any) -> None:
        """Dynamo has looked at a constant's value, for whatever reason."""
        if id(constant) in self.numbers and not self._is_asking:
            self.numbers[id(constant)][1].is_read = True

    def step(self, step: Callable[[Any], bool], frame: Any) -> bool:
        if frame.instruction_pointer is None:
            return step(frame)
        if frame not in self._frames:
            self._frames.add(frame)
            self.is_sealed &= frame.instruction_pointer == 0
        instruction = frame.instructions[frame.instruction_pointer]
        self.path.append((frame.f_code, frame.instruction_pointer))
        if name_of(instruction).startswith(_MOVES):
            return step(frame)
        if self.numbers and self._is_question(instruction, frame.stack):
            return self._answer(step, frame, instruction)

        before, steps, nodes = list(frame.stack), len(self.path), len(frame.output.graph.nodes)
        try:
            goes_on = step(frame)
        finally:
            kept = 0
            while kept < min(len(before), len(frame.stack)) and before[kept] is frame.stack[kept]:
                kept += 1
            operands = [variable.unwrap() for variable in before[kept:]]
            self._note_uses(instruction, operands, len(self.path) > steps, len(frame.output.graph.nodes) > nodes)
        if len(frame.stack) > kept and self._is_numbered(frame.stack[-1]):
            frame.stack[-1] = self.follow(frame.stack[-1].source, frame.stack[-1])
        return goes_on

    def _is_numbered(self, variable: Any) -> bool:
        return variable.source is not None and self._leads_to_number(variable.source) and is_whole_number(variable)

    def _leads_to_number(self, source: Any) -> bool:
        path = source.name if self.numbered and isinstance(source, ChainedSource) else ""
        return path.startswith(self.module.source.name) and path.removesuffix("']").endswith(tuple(self.numbered))

    def has_followed_all(self, guards: Iterable[Any]) -> bool:
        """False if Dynamo has read one of the numbers in some way that never brought it onto the stack."""
        followed = {getattr(number.origin, "name", None) for _, number in self.numbers.values()}
        return all(guard.name in followed for guard in guards if self._leads_to_number(guard.originating_source))

    def _note_uses(self, instruction: Any, operands: list[Any], has_called: bool, has_added_ops: bool) -> None:
        name = name_of(instruction)
        asks_identity = name == "IS_OP"
        self.touched |= {id(variable): variable for variable in operands}
        if name.startswith("CALL"):
            callee, *operands = [each for each in operands if type(each) is not variables.misc.NullVariable]
            builtin = _builtin(callee)
            if builtin in _BLIND_BUILTINS or (has_called and builtin is None) or _is_append(callee):
                return
            operands.append(vars(callee).get("obj", callee))  # the receiver of a method
            is_about_tensors = has_added_ops or _is_of_torch(callee)
            asks_identity = builtin in (id, operator.is_, operator.is_not)
        elif (name.endswith(_BLIND) and instruction.argval != "__dict__") or (
            name == "IS_OP" and any(type(each) is variables.ConstantVariable for each in operands)
        ):
            return
        else:
            is_about_tensors = has_added_ops
            if name.endswith("_SUBSCR"):  # only the key counts, and neither its container nor a value
                operands = operands[-1:]
            elif name in ("CONTAINS_OP", "MAP_ADD", "BUILD_MAP"):
                operands = operands[::2]
        for variable in _with_members(operands):
            is_data = type(variable) is variables.TensorVariable and is_about_tensors
            if asks_identity or not (is_data or type(variable) in _COMPARED_BY_CONTENTS):
                self.recognised[id(variable)] = variable

    def _number(self, variable: Any) -> Number | None:
        return self.numbers[id(variable)][1] if id(variable) in self.numbers else None

    def _is_question(self, instruction: Any, stack: list[Any]) -> bool:
        """An instruction that asks something of a number, which can be asked of another."""
        name = name_of(instruction)
        if name.endswith("_NONE"):
            return self._number(stack[-1]) is not None
        if name == "BINARY_SUBSCR" and self._number(stack[-1]):
            return type(stack[-2].realize()) in (variables.ListVariable, variables.TupleVariable)
        if name in ("COMPARE_OP", "IS_OP"):
            others = [each for each in stack[-2:] if not self._number(each)]
            kind = int if name == "COMPARE_OP" else type(None)
            return len(others) == 1 and type(vars(others[0].realize()).get("value", self)) is kind
        return False

    def _answer(self, step: Callable[[Any], bool], frame: Any, instruction: Any) -> bool:
        operands = [variable.realize() for variable in frame.stack[-2:]] if "JUMP" not in instruction.opname else []
        self._is_asking = True
        try:
            goes_on = step(frame)
        finally:
            self._is_asking = False
        if name_of(instruction) == "BINARY_SUBSCR":
            items, number = operands[0], self.numbers[id(operands[1])][1]
            number.is_read |= not -len(items.items) <= number.value < len(items.items)
            if not number.is_read:
                number.lookups.append((items, items.items[number.value]))
        elif instruction.opname == "COMPARE_OP":
            compare, (left, right) = _COMPARISONS[instruction.argval], (vars(each)["value"] for each in operands)
            if first := self._number(operands[0]):
                first.tests.append(lambda value: compare(value, right))
            else:
                self.numbers[id(operands[1])][1].tests.append(lambda value: compare(left, value))
        return goes_on


def is_whole_number(variable: Any) -> bool:
    variable = variable.unwrap()
    if issubclass(type(variable), LazyVariableTracker):
        return variable.peek_type() is int
    return type(variable) is variables.ConstantVariable and type(vars(variable)["value"]) is int


def _builtin(callee: Any) -> Any:
    """Releases of torch differ in which builtins have a class of their own."""
    if type(callee).__name__.endswith("BuiltinVariable"):
        return callee.as_python_constant()
    return None


def _is_append(callee: Any) -> bool:
    fields = vars(callee)
    name = fields.get("method_name", fields.get("name"))  # by the release of torch
    return name == "append" and type(fields.get("obj", callee).unwrap()) is variables.ListVariable


def _is_of_torch(callee: Any) -> bool:
    receiver = vars(callee).get("obj", callee)
    return type(receiver.unwrap()) in (variables.TensorVariable, variables.TorchInGraphFunctionVariable)


def _with_members(operands: list[Any]) -> Iterator[Any]:
    """A tuple's members take part in its hash and its equality."""
    for variable in operands:
        if isinstance(variable, VariableTracker):
            yield (variable := variable.unwrap())
            if type(variable) in (variables.TupleVariable, variables.ListVariable):
                yield from _with_members(vars(variable)["items"])
