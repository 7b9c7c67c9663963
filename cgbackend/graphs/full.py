"""Capture a whole Program as one graph, and replay it."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from cgbackend import _torch
from cgbackend.engines import Buffer, Captured, Engine
from cgbackend.engines.engine import alias
from cgbackend.graphs import verify
from cgbackend.graphs.verify import Trim
from cgbackend.graphs.watch.op_state import Listen, Unwatchable, Watch, watched
from cgbackend.passes.trace import facts
from cgbackend.program import rows
from cgbackend.program.interpret import Program
from cgbackend.program.schedule import Sizes, Stage, picker


class Full:
    count = 1

    def __init__(
        self,
        engine: Engine,
        program: Program,
        args: Sequence[Any],
        sizes: Sizes,
        copied: Sequence[int],
        written: Sequence[int],
        collectives: bool,
        known: Collection[torch.UntypedStorage],
        keep_stages: bool,
    ) -> None:
        """`known` has storages that split ops may use without taking them as arguments."""
        self.program, self.written = program, written
        program.functions(sizes, sizes)
        stages: list[list[Any]] = []

        def whole(listen: Listen, *buffers: Tensor) -> list[Any]:
            foreign = (stage.foreign for stage in program.stages)

            def after_stage(stage: Stage, outputs: Sequence[Any]) -> None:
                listen(False)
                if keep_stages:
                    stages.append(verify.snapshot(outputs))
                listen(next(foreign, False))

            inputs = list(args)
            for index, buffer in zip(copied, buffers, strict=True):
                inputs[index] = buffer
            stages.clear()
            try:
                listen(next(foreign, False))
                return program.run(inputs, sizes, observe=after_stage)
            finally:
                listen(False)

        def capture(listen: Listen) -> Captured:
            return engine.capture(functools.partial(whole, listen), buffers, collectives)

        buffers = [Buffer(args[index].shape, args[index].stride(), args[index].dtype) for index in copied]
        captured, log = watched(program.trace, args, capture)
        hidden = {storage: written for storage, written in captured.hidden.items() if storage not in known}
        for index in copied:
            if hidden.get(args[index].untyped_storage()):
                raise Unwatchable(f"it writes {program.trace.inputs[index].name}, of which the graph reads a copy")
        held = [arg for index, arg in enumerate(args) if log and isinstance(arg, Tensor) and index not in copied]
        watch = Watch(program.trace, log, hidden, {*known, *map(Tensor.untyped_storage, held)})
        self.watch = watch if watch.steps else None
        self.graph, self.buffers = captured.replay, list(map(alias, captured.buffers))
        self.stages = _torch.tree_map_only(Tensor, alias, stages)
        self.pick_written = picker(written)
        self._plan_copies([(buffer, index, args[index]) for buffer, index in zip(self.buffers, copied, strict=True)])
        self._plan_outputs(captured.result, sizes)

    def _plan_copies(self, copies: Sequence[tuple[Tensor, int, Tensor]]) -> None:
        """Most inputs go into their buffers in one call."""
        self.single_copies: list[tuple[Callable[[Tensor], Any], int]] = []
        self.joint_buffers, joint = [], []
        for buffer, index, given in copies:
            if given.device != buffer.device and given.ndim == 0:  # a copy from the host would wait for the device
                self.single_copies.append((functools.partial(_fill, buffer), index))
            elif 0 in buffer.stride():
                self.single_copies.append((functools.partial(rows.copy_into, buffer), index))
            else:
                self.joint_buffers.append(buffer)
                joint.append(index)
        self.pick_joint = picker(joint)

    def _plan_outputs(self, values: Sequence[Any], sizes: Sizes) -> None:
        program = self.program
        self.outputs: list[tuple[int, Any, Callable[[], Tensor] | None]] = []
        """Each output's slot, its value and, for a tensor in the pool, what copies it out."""
        for node in dict.fromkeys(program.trace.output_nodes()):
            slot, spec = program.slots[node], facts(node).spec
            if node.op != "placeholder" and spec is None:  # a number that follows from the sizes
                self.outputs.append((slot, values[slot], None))
            elif node.op != "placeholder" and spec is not None:
                layout = spec if slot in program.view_bases else spec.dense(program.trace.hints)
                value, strides = alias(values[slot]), program.evaluator(layout.strides)(*sizes)
                plain = value.is_contiguous() and value.stride() == strides
                copy_out = value.clone if plain else functools.partial(rows.copy_as, value, strides)
                self.outputs.append((slot, value, copy_out))
        self.pick_results = None
        if all(isinstance(out, fx.Node) for out in program.trace.outputs):
            self.pick_results = picker([program.slots[out] for out in program.trace.outputs])

    def is_stale(self) -> bool:
        return self.watch is not None and self.watch.changed()

    def replay(self, args: Sequence[Any], sizes: Sizes, copy: bool) -> list[Any]:
        if self.joint_buffers:
            _torch.copy_all(self.joint_buffers, self.pick_joint(args))
        for copy_in, index in self.single_copies:
            copy_in(args[index])
        self.graph()
        if self.written:
            _torch.bump_versions(self.pick_written(args))
        values = [*args, *self.program.blank]
        for slot, value, copy_out in self.outputs:
            values[slot] = copy_out() if copy and copy_out else value
        return self.program.results(values, sizes) if self.pick_results is None else list(self.pick_results(values))

    def verified(self, args: Sequence[Any], sizes: Sizes, copy: bool, trim: Trim) -> list[Any]:
        state = [*self.pick_written(args), *(self.watch.written() if self.watch else ())]
        replay = functools.partial(self.replay, args, sizes, copy)
        return verify.full(self.program, args, sizes, state, replay, self.stages, trim)


def _fill(buffer: Tensor, scalar: Tensor) -> None:
    buffer.fill_(scalar.item())
