"""Capture each piece of a Program as a graph of its own, and replay them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cgbackend import scope
from cgbackend.engines import Buffer, Engine
from cgbackend.engines.engine import alias, data_ptr
from cgbackend.graphs import verify
from cgbackend.graphs.verify import Trim
from cgbackend.passes.trace import facts
from cgbackend.program import rows
from cgbackend.program.compile import Function
from cgbackend.program.interpret import PieceGraph, Program
from cgbackend.program.schedule import Sizes, Stage, picker
from cgbackend.scope import strict
from cgbackend.scope.reasons import Reason


class Piecewise:
    def __init__(self, engine: Engine, program: Program, args: Sequence[Any], padded: Sizes) -> None:
        self.program, self.padded, self.count = program, padded, program.num_graphs
        self.graphs: list[PieceGraph | None] = []
        # A value owns its block of the pool until its last use is captured. From then on its address is enough.
        values = [*args, *program.blank]
        follows_user_code = False
        for stage in program.stages:
            graph = self._prepare(engine, stage, values) if stage.captured else None
            self.graphs.append(self._checking(graph, stage, values) if graph and follows_user_code else graph)
            follows_user_code |= stage.foreign
            for slot in stage.frees:
                values[slot] = None

    def _prepare(self, engine: Engine, stage: Stage, values: list[Any]) -> PieceGraph:
        function = stage.code.at(stage.sizes(self.padded))
        try:
            return self._capture(engine, stage, function, values)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            self.count -= 1
            if not self.count:  # no piece is left to replay
                raise
            scope.note(Reason.PIECE_NOT_CAPTURED, f"{stage}: {type(error).__name__}: {error}".splitlines()[0])
            scope.log.debug("a piece's capture failed", exc_info=True)
            strict.refuse_fallback(Reason.PIECE_NOT_CAPTURED)
        return self._stand_in(engine, stage, function, values)

    def _capture(self, engine: Engine, stage: Stage, function: Function, values: list[Any]) -> PieceGraph:
        def piece(*buffers: Tensor) -> Sequence[Tensor]:
            for slot, buffer in zip(stage.staged, buffers, strict=True):
                values[slot.index] = buffer
            return stage.call_piece(function, self.padded, stage.inputs(values))

        captured = engine.capture(piece, [self.program.buffer(slot, self.padded) for slot in stage.staged])
        for slot, value in zip(stage.outputs, captured.result, strict=True):
            values[slot] = value
        return PieceGraph(captured.replay, list(map(alias, captured.buffers)), list(map(alias, captured.result)))

    def _stand_in(self, engine: Engine, stage: Stage, function: Function, values: list[Any]) -> PieceGraph:
        """Call the piece on each replay, and copy its results to fixed addresses, where later graphs read them."""
        program, padded = self.program, self.padded
        wanted = [program.buffer(slot, padded) for slot in stage.staged]
        for node in stage.output_nodes:
            spec = facts(node).spec
            assert spec is not None
            layout = program.evaluator((spec.shape, spec.dense(program.trace.hints).strides))
            wanted.append(Buffer(*layout(*padded), spec.dtype))  # type: ignore[call-arg]
        slots = [slot.index for slot in stage.staged] + stage.outputs
        for slot, buffer in zip(slots, engine.capture(lambda *buffers: None, wanted).buffers, strict=True):
            values[slot] = buffer
        call = functools.partial(stage.call_piece, function, padded, list(map(alias, stage.inputs(values))))
        outputs = [alias(values[slot]) for slot in stage.outputs]

        def replay() -> None:
            for output, value in zip(outputs, call(), strict=True):
                rows.copy_into(output, value)

        return PieceGraph(replay, [alias(values[slot.index]) for slot in stage.staged], outputs)

    def _checking(self, graph: PieceGraph, stage: Stage, values: list[Any]) -> PieceGraph:
        """If a tensor that the graph holds by address has moved during the step, the piece is called in its place."""
        padded, function = self.padded, stage.code.at(stage.sizes(self.padded))
        held = sorted(self.program.held.intersection(stage.input_slots))
        pick = picker(held)
        addresses = list(map(data_ptr, pick(values)))
        others = {slot: alias(values[slot]) for slot in stage.input_slots if slot not in held}
        are_new = [facts(node).root.op != "placeholder" for node in stage.output_nodes]

        def replay_for(args: Sequence[Any]) -> None:
            if list(map(data_ptr, pick(args))) == addresses:
                return graph.replay()
            inputs = [args[slot] if slot in held else others[slot] for slot in stage.input_slots]
            results = stage.call_piece(function, padded, inputs)
            for output, value, is_new in zip(graph.outputs, results, are_new, strict=True):
                if is_new:
                    rows.copy_into(output, value)
            return None

        return graph._replace(replay_for=replay_for) if held else graph

    def is_stale(self) -> bool:
        return False

    def replay(self, args: Sequence[Any], sizes: Sizes, copy: bool) -> list[Any]:
        values = self.program.run(args, sizes, self.padded, self.graphs)
        self._count_stand_ins()
        if copy:
            self.program.own_outputs(values, sizes)
        return self.program.results(values, sizes)

    def verified(self, args: Sequence[Any], sizes: Sizes, copy: bool, trim: Trim) -> list[Any]:
        values = verify.piecewise(self.program, args, sizes, self.padded, self.graphs, trim)
        self._count_stand_ins()
        self.program.own_outputs(values, sizes)
        return self.program.results(values, sizes)

    def _count_stand_ins(self) -> None:
        if self.count < self.program.num_graphs:
            scope.count_reason(Reason.PIECE_NOT_CAPTURED)
