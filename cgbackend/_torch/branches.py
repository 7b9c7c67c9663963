"""Let Dynamo follow a branch on a count in a tensor, where every value that the count can have goes the same way."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, TensorVariable

from cgbackend._torch.graphs import example

Range = tuple[Any, Any]
"""The least and the greatest value. Either may be symbolic, and a test of it then becomes a check of the trace."""

_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
_TESTS: dict[Any, Callable[..., Any]] = {test: test for test in (*_ORDERS, operator.eq, operator.ne)}
_TESTS["__eq__"] = operator.eq  # as older releases trace it
_ONLY_READ = (*_TESTS, operator.add, operator.sub)


def branching_on_count(count: Tensor, slots: Tensor, axis: int) -> contextlib.AbstractContextManager[Any]:
    """The input `count` is known to be positive, and less than the length of this axis of the input `slots`.

    The caller holds the compile lock.
    """
    original = InstructionTranslatorBase.step

    def step(frame: Any) -> bool:
        if _is_about_to_test_a_tensor(frame):
            inputs = {id(each.example): each.fake_tensor for each in frame.output.graphargs if each.is_tensor}
            if id(count) in inputs and id(slots) in inputs:
                ranges = _Ranges(inputs[id(count)], (1, inputs[id(slots)].shape[axis] - 1))
                if (truth := ranges.truth(frame.stack[-1].as_proxy().node)) is not None:
                    frame.stack[-1] = ConstantVariable.create(truth)
        return original(frame)

    return mock.patch.object(InstructionTranslatorBase, "step", step)


def _is_about_to_test_a_tensor(frame: Any) -> bool:
    name = "" if frame.instruction_pointer is None else frame.instructions[frame.instruction_pointer].opname
    is_test = name == "TO_BOOL" or (name.startswith("POP_JUMP") and name.endswith(("_TRUE", "_FALSE")))
    return is_test and type(frame.stack[-1].unwrap()) is TensorVariable


def _may_be_written(node: fx.Node) -> bool:
    """So far. A fake tensor counts its writes, unless it was made in inference mode."""
    if not example(node).is_inference():
        return example(node)._version > 0
    return any(user.target not in _ONLY_READ for user in node.users)


class _Ranges:
    """Those of the sums and differences of the count and whole numbers."""

    def __init__(self, count: Tensor, bounds: Range) -> None:
        self.count, self.bounds = count, bounds

    def truth(self, node: fx.Node) -> bool | None:
        """None if it depends on the count's value, or on anything else."""
        test: Callable[..., Any] = operator.ne
        sides: Any = node, 0
        if node.target in _TESTS:
            test, sides = _TESTS[node.target], node.args
        if (difference := self._combined(operator.sub, *sides)) is None:
            return None
        low, high = difference
        if test in _ORDERS:
            at_low, at_high = bool(test(low, 0)), bool(test(high, 0))
            return at_low if at_low == at_high else None
        return bool(test(1, 0)) if low > 0 or high < 0 else None

    def _of(self, node: Any) -> Range | None:
        value = example(node) if isinstance(node, fx.Node) else node
        if type(value) in (int, torch.SymInt):
            return value, value
        if not isinstance(value, Tensor) or value.dtype != torch.long or _may_be_written(node):
            return None
        if value is self.count:  # also after `to`, where that has nothing to do
            return self.bounds
        return self._combined(node.target, *node.args) if node.target in (operator.add, operator.sub) else None

    def _combined(self, op: Any, first: Any, second: Any) -> Range | None:
        left, right = self._of(first), self._of(second)
        if left is None or right is None:
            return None
        if op is operator.sub:
            return left[0] - right[1], left[1] - right[0]
        return left[0] + right[0], left[1] + right[1]
