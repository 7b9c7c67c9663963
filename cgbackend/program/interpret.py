"""The loop that runs a table of stages, uncaptured or around PIECEWISE graphs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from cgbackend import _torch
from cgbackend.background import Job
from cgbackend.engines import Buffer
from cgbackend.engines.guard import capturing, tracked
from cgbackend.passes.shapes import Sym
from cgbackend.passes.trace import View, describe, facts
from cgbackend.program import rows
from cgbackend.program.audit import audited
from cgbackend.program.compile import Function, StandIn
from cgbackend.program.schedule import Sizes, Slot, Stage, StageTable


class PieceGraph(NamedTuple):
    replay: Callable[[], None]
    buffers: Sequence[Tensor]
    outputs: Sequence[Tensor]
    replay_for: Callable[[Sequence[Any]], None] | None = None
    """Stands in for `replay` after the user's code, which may have moved one of the step's arguments."""


class Program(StageTable):
    def buffer(self, slot: Slot, sizes: Sizes) -> Buffer:
        assert slot.buffer is not None
        return Buffer(*slot.buffer(*sizes), slot.dtype)

    def padded_axes(self, axes: Callable[..., Any] | None, sizes: Sizes, padded: Sizes) -> list[rows.PaddedAxis]:
        if axes is None or self.padded_index is None:
            return []
        return [(dim, sizes[self.padded_index], padded[self.padded_index], inner) for dim, inner in axes(*sizes)]

    def functions(self, sizes: Sizes, padded: Sizes) -> list[Function]:
        """Compiles what is missing, so that no step is left half done by a compiler's error."""
        return [stage.code.at(stage.sizes(padded if stage.captured else sizes)) for stage in self.stages]

    def awaited(self, sizes: Sizes, padded: Sizes, is_full: bool) -> set[Job]:
        """The jobs whose code a capture at these sizes would have to do without."""
        stages = [stage for stage in self.stages if is_full or stage.captured]
        functions = [stage.code.at(stage.sizes(padded if stage.captured else sizes)) for stage in stages]
        return {function.job for function in functions if isinstance(function, StandIn)}

    def run(
        self,
        args: Sequence[Any],
        sizes: Sizes,
        padded: Sizes | None = None,
        graphs: Sequence[PieceGraph | None] | None = None,
        observe: Callable[[Stage, Sequence[Any]], None] | None = None,
    ) -> list[Any]:
        """Returns the values by slot. Captured stages are replayed from `graphs`, or else called."""
        padded = padded or sizes
        pads = padded != sizes
        real = [*args, *self.blank]
        wide = list(real) if pads and graphs is None else real
        functions = self.functions(sizes, padded) if graphs is None else None
        for index, stage in enumerate(self.stages):
            graph = graphs and graphs[index]
            if graph:
                for slot, buffer in zip(stage.staged, graph.buffers, strict=True):
                    if pads and slot.axes:
                        rows.fill(buffer, real[slot.index], self.padded_axes(slot.axes, sizes, padded), slot.filler)
                    else:
                        rows.copy_into(buffer, real[slot.index])
                if graph.replay_for:
                    graph.replay_for(args)
                else:
                    graph.replay()
                outputs = graph.outputs
            elif stage.captured and functions:
                for slot in stage.staged if pads else ():
                    shape, strides, dtype = self.buffer(slot, padded)
                    wide[slot.index] = torch.empty_strided(shape, strides, dtype=dtype, device=self.trace.device)
                    rows.fill(wide[slot.index], real[slot.index], self.padded_axes(slot.axes, sizes, padded), True)
                outputs = stage.call_piece(functions[index], padded, stage.inputs(wide))
                for output, value in zip(stage.outputs, outputs, strict=True):
                    wide[output] = value
            else:
                function = functions[index] if functions else stage.code.at(stage.sizes(sizes))
                inputs = stage.inputs(real)
                if stage.unwritten and stage.audits > 0:
                    function = functools.partial(audited, stage.segment.nodes[0], stage.unwritten, function)
                if graphs and stage.pooled:
                    outputs = _beside_pool(stage, function, inputs)
                else:
                    outputs = tracked(function, *inputs) if stage.foreign else function(*inputs)
                if stage.foreign:
                    self._check_declared(stage, sizes, outputs)
                    if not capturing():
                        stage.audits -= 1
            for output, value in zip(stage.outputs, outputs, strict=True):
                real[output] = value
            for slot in stage.published:
                value = real[slot.index]
                if pads and slot.axes:
                    value = rows.cut(value, self.padded_axes(slot.axes, sizes, padded))
                real[slot.index] = rows.conform(value, slot.strides(*sizes)) if slot.strides else value
            if observe:
                observe(stage, outputs)
            for freed in stage.frees:
                real[freed] = wide[freed] = None
        return real

    def _check_declared(self, stage: Stage, sizes: Sizes, outputs: Sequence[Any]) -> None:
        for node, value in zip(stage.output_nodes, outputs, strict=True):
            spec = facts(node).spec
            if spec is not None:
                expected = self.evaluator(spec.shape)(*sizes), spec.dtype
                found = (tuple(value.shape), value.dtype) if isinstance(value, Tensor) else value
                if found != expected:
                    raise ValueError(
                        f"{describe(stage.segment.nodes[0])} returned {found}, but was declared to return {expected}; "
                        "correct its `like` or its fake implementation"
                    )

    def own_outputs(self, values: list[Any], sizes: Sizes) -> None:
        for slot, strides in self.pool_outputs:
            values[slot] = rows.copy_as(values[slot], strides(*sizes))

    @functools.cached_property
    def _results(self) -> list[Callable[[Sequence[Any], Sizes], Any]]:
        def result(out: Any) -> Callable[[Sequence[Any], Sizes], Any]:
            if isinstance(out, fx.Node):
                slot = self.slots[out]
                return lambda values, sizes: values[slot]
            if isinstance(out, View):
                return functools.partial(
                    _view, self.slots[out.base], self.evaluator((out.spec.shape, out.spec.strides, out.offset))
                )
            if isinstance(out, Sym):
                size = self.evaluator(out.expr)
                return lambda values, sizes: size(*sizes)
            return lambda values, sizes: out

        return [result(out) for out in self.trace.outputs]

    def results(self, values: Sequence[Any], sizes: Sizes) -> list[Any]:
        """The graph's outputs."""
        return [result(values, sizes) for result in self._results]


def _view(slot: int, layout: Callable[..., Any], values: Sequence[Any], sizes: Sizes) -> Tensor:
    shape, strides, offset = layout(*sizes)
    return values[slot].as_strided(shape, strides, values[slot].storage_offset() + offset)


def _beside_pool(stage: Stage, function: Function, inputs: Sequence[Any]) -> Sequence[Any]:
    """Run uncaptured code so that nothing which outlives the call points into the pool."""
    if stage.keeps_inputs:
        copies = [rows.copy_as(t, t.stride()) if i in stage.pooled else t for i, t in enumerate(inputs)]
        return function(*copies)
    pool = [inputs[position].untyped_storage() for position in stage.pooled]

    def owned(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return _torch.tree_map_only(Tensor, owned, value)
        return value.clone() if value.untyped_storage() in pool else value

    return [owned(value) for value in function(*inputs)]
