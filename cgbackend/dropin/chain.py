"""A trace that spans several GPUs: each device's parts have graphs of their own, with plain copies between them."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from cgbackend.passes.devices import Part, split_by_device
from cgbackend.passes.shapes import Sym, evaluator
from cgbackend.passes.trace import Trace, View, facts
from cgbackend.program import rows


class Chain:
    def __init__(self, trace: Trace, plan_part: Callable[[Trace], Callable[..., list[Any]]]) -> None:
        self.trace = trace = trace.copy()
        self.steps = [(step, isinstance(step, Part) and plan_part(step.trace)) for step in split_by_device(trace)]
        self.read_sizes = trace.size_reader()
        self.evaluator = functools.cache(functools.partial(evaluator, list(trace.symbols)))

    def __call__(self, *args: Any, **options: bool) -> list[Any]:
        args = self.trace.with_inner_inputs(args)
        sizes = self.read_sizes(args)
        values = {item.node: value for item, value in zip(self.trace.inputs, args, strict=True)}

        def keep(node: fx.Node, value: Tensor) -> None:
            spec: Any = facts(node).spec
            values[node] = rows.conform(value, self.evaluator(spec.strides)(*sizes))

        step: Any
        for step, run in self.steps:
            if run:
                outputs = run(*args, *(values[node] for node in step.takes), **options)
                for node, value in zip(step.gives, outputs, strict=True):
                    keep(node, value)
            else:
                spec: Any = facts(step).spec
                keep(step, values[step.all_input_nodes[0]].detach().to(spec.device, spec.dtype))
        return [self._output(out, values, sizes) for out in self.trace.outputs]

    def _output(self, out: Any, values: dict[fx.Node, Any], sizes: tuple[int, ...]) -> Any:
        if isinstance(out, View):
            shape, strides, offset = self.evaluator((out.spec.shape, out.spec.strides, out.offset))(*sizes)
            base = values[out.base]
            return base.as_strided(shape, strides, base.storage_offset() + offset)
        if isinstance(out, Sym):
            return self.evaluator(out.expr)(*sizes)
        return values[out] if isinstance(out, fx.Node) else out
