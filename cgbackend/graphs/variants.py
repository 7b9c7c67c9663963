"""The programs that one traced graph needs: one for each way of cutting it and each overlap among its inputs."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.nn import Parameter

from cgbackend import _torch, scope
from cgbackend.config import Config
from cgbackend.config.modes import CUDAGraphMode
from cgbackend.graphs.store import PATIENCE, GraphTable, store_for
from cgbackend.passes.mutation import localize_writes, merge_inputs
from cgbackend.passes.padding import Proof, prove
from cgbackend.passes.partition import partition
from cgbackend.passes.rewrites import rewrite_attention, spare_attention_plans
from cgbackend.passes.trace import Trace, facts
from cgbackend.program.interpret import Program
from cgbackend.program.schedule import picker
from cgbackend.scope import collector, signals
from cgbackend.scope.reasons import Reason

Overlaps = tuple[tuple[int, ...], ...]
"""Each group has the positions of inputs that share a storage which the graph writes."""


@dataclass(frozen=True)
class Padding:
    """What the way in knows of a graph's token axes."""

    key_symbols: Collection[sympy.Symbol]
    """The sizes that select a PIECEWISE graph."""
    padded_symbol: sympy.Symbol | None = None
    """The size that is padded inside captured pieces. None where the inputs come padded."""
    staged_inputs: Collection[int] = ()
    """The positions of the inputs that come padded, in buffers with fixed addresses."""
    staged_storages: Collection[torch.UntypedStorage] = ()
    """All such buffers, which split ops may use without taking them as arguments."""


@dataclass
class Variant:
    """A program in one mode, with the inputs that its graphs hold by address and those that they copy."""

    program: Program
    held: Callable[[Sequence[Any]], Sequence[Any]]
    copied: list[int]
    table: GraphTable
    overlaps: Overlaps
    too_many_tokens: float = math.inf
    """The fewest tokens at which its PIECEWISE graphs have passed `max_graph_bytes` by themselves."""


class Variants:
    def __init__(self, trace: Trace, config: Config, padding: Padding) -> None:
        self.trace, self.config, self.padding = trace, config, padding
        self.by_mode: dict[tuple[CUDAGraphMode, bool, Overlaps], Variant] = {}
        self.programs: dict[tuple[bool, Overlaps], Program] = {}
        self.tensors = [index for index, item in enumerate(trace.inputs) if facts(item.node).spec]
        roots = trace.written_roots()
        self.written = [index for index, item in enumerate(trace.inputs) if item.node in roots]
        self.static = {index for index in self.tensors if trace.inputs[index].static}
        self.given = [index for index in self.tensors if not trace.numbers or index not in trace.numbers.positions]
        """The tensors that come from the caller."""

    def get(self, mode: CUDAGraphMode, whole: bool, args: Sequence[Any]) -> Variant:
        """With `whole`, the program is cut at attention only."""
        key = mode, whole, self._overlaps(args)
        if key not in self.by_mode:
            with _torch.compile_lock(), collector.paused():
                self.by_mode.setdefault(key, self._variant(*key))
        return self.by_mode[key]

    def _overlaps(self, args: Sequence[Any]) -> Overlaps:
        """No guard of a trace covers these."""
        groups: dict[int, list[int]] = {}
        for index in self.given if self.written else ():
            groups.setdefault(id(args[index].untyped_storage()), []).append(index)
        shared = (group for group in groups.values() if len(group) > 1)
        return tuple(tuple(group) for group in shared if any(index in self.written for index in group))

    @signals.passing_on_errors
    @scope.preparing()
    def _variant(self, mode: CUDAGraphMode, whole: bool, overlaps: Overlaps) -> Variant:
        if (whole, overlaps) not in self.programs:
            self.programs[whole, overlaps] = self._program(whole, overlaps)
        program = self.programs[whole, overlaps]
        used = {slot for stage in program.stages for slot in stage.input_slots}.intersection(self.tensors)
        held = program.held
        if mode is CUDAGraphMode.FULL:
            held = used & self.static.union(self.padding.staged_inputs, self.written, *overlaps)
        table = GraphTable(store_for(self.trace.device))
        return Variant(program, picker(sorted(held)), sorted(used - held), table, overlaps)

    def _program(self, whole: bool, overlaps: Overlaps) -> Program:
        trace, padding = self.trace.copy(), self.padding
        merge_inputs(trace, overlaps)
        localize_writes(trace)
        if self.config.rewrites:
            rewrite_attention(trace, decode=whole)
        held = {trace.inputs[index].node for index in self.static.union(padding.staged_inputs)}
        if whole:
            return Program(trace, partition(trace), self.config, held)
        spare_attention_plans(trace)
        proof = Proof() if padding.padded_symbol is None else prove(trace, [padding.padded_symbol])
        segments = partition(trace, proof, padding.key_symbols)
        return Program(trace, segments, self.config, held, proof, padding.key_symbols, padding.padded_symbol)

    def copy_what_moves(self, variant: Variant, args: Sequence[Any]) -> None:
        """Dynamo calls every tensor on a module static, even one that each call replaces. Stop holding those."""
        held, deaths = variant.held(range(len(args))), variant.table.deaths
        moving = {index for position, index in enumerate(held) if deaths[position] >= PATIENCE}
        scope.note(Reason.GIVEN_UP, ", ".join(self.trace.inputs[index].name for index in sorted(moving)[:3]))
        moving = {i for i in moving & self.static if i not in self.written and not isinstance(args[i], Parameter)}
        if moving:
            for old in self.by_mode.values():
                old.table.clear()
            self.static -= moving
            self.by_mode, self.programs = {}, {}
