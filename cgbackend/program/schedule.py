"""A partitioned graph as a table of stages over numbered values: what each takes, stages, publishes and frees."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from cgbackend.cache_dir.root import find_root
from cgbackend.config import Config
from cgbackend.passes.padding import Proof
from cgbackend.passes.partition import Place, Segment, is_item
from cgbackend.passes.pieces import make_piece
from cgbackend.passes.shapes import evaluator, symbols_in
from cgbackend.passes.trace import Kind, Trace, View, describe, facts
from cgbackend.program import rows
from cgbackend.program.compile import TUNING_SIZE, Code, Function, code_for

Sizes = tuple[int, ...]
"""A value for each of the trace's symbols."""


def picker(indices: Sequence[int]) -> Callable[[Any], Any]:
    """A function from a sequence to its items at these positions, which runs no Python."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


@dataclass(frozen=True)
class Slot:
    """What the loop needs to know about one value."""

    index: int
    strides: Callable[..., Sizes] | None
    """If set, the value is given these before anything uses it."""
    axes: Callable[..., tuple[tuple[int, int], ...]] | None
    """Each padded axis with the elements in its rows."""
    buffer: Callable[..., tuple[Sizes, Sizes]] | None = None
    dtype: torch.dtype = torch.uint8
    filler: bool = False


@dataclass
class Stage:
    segment: Segment
    code: Code
    captured: bool
    sizes: Callable[[Sizes], Sizes]
    input_slots: list[int]
    output_nodes: list[fx.Node]
    outputs: list[int]
    staged: list[Slot] = field(default_factory=list)
    """Inputs that are copied into buffers just before this stage."""
    strides: list[tuple[int, Callable[..., Sizes]]] = field(default_factory=list)
    """For a captured stage, the strides that its code expects of the inputs at these positions."""
    published: list[Slot] = field(default_factory=list)
    """Outputs that need cutting to their real rows, or other strides, before uncaptured code or the caller has them."""
    pooled: list[int] = field(default_factory=list)
    """For an uncaptured stage, the positions of the inputs that live in the pool."""
    keeps_inputs: bool = False
    foreign: bool = False
    unwritten: list[int] = field(default_factory=list)
    """For a foreign stage, the positions of the inputs that it is taken not to write."""
    audits: int = 3
    """How many more of its calls are checked for that."""
    frees: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.inputs = picker(self.input_slots)

    def call_piece(self, function: Function, sizes: Sizes, inputs: Sequence[Any]) -> Sequence[Any]:
        inputs = list(inputs)
        for position, strides in self.strides:
            inputs[position] = rows.conform(inputs[position], strides(*sizes))
        return function(*inputs)

    def __str__(self) -> str:
        nodes = self.segment.nodes
        return describe(nodes[0]) if len(nodes) == 1 else f"from {describe(nodes[0])} to {describe(nodes[-1])}"


class StageTable:
    """With `padded`, that symbol is larger inside captured stages than outside. `held` inputs are never copied."""

    def __init__(
        self,
        trace: Trace,
        segments: list[Segment],
        config: Config,
        held: Collection[fx.Node],
        proof: Proof | None = None,
        key: Collection[sympy.Symbol] = (),
        padded: sympy.Symbol | None = None,
    ) -> None:
        self.trace, self.symbols = trace, list(trace.symbols)
        self.padded_index = None if padded is None else self.symbols.index(padded)
        self.layouts = proof.layouts if proof and padded is not None else {}
        self.evaluator = functools.cache(functools.partial(evaluator, self.symbols))
        self.slots = {item.node: index for index, item in enumerate(trace.inputs)}
        self.stages: list[Stage] = []
        self.written = trace.written_roots()
        self.producers: dict[fx.Node, Stage] = {}
        self.held: set[int] = set()
        self._add_stages(segments, config, held, frozenset(key))
        self._connect()
        self.num_graphs = sum(stage.captured for stage in self.stages)
        self.blank: list[Any] = [None] * (len(self.slots) - len(trace.inputs))

    def _add_stages(
        self, segments: list[Segment], config: Config, held: Collection[fx.Node], key: frozenset[sympy.Symbol]
    ) -> None:
        trace, root = self.trace, find_root(config.cache_dir)
        wanted = set(trace.output_nodes())
        for segment in segments:
            wanted.update({arg for node in segment.nodes for arg in node.all_input_nodes} - set(segment.nodes))
        needs_filler, staged = self._needs_filler(segments), set[fx.Node]()
        for segment in segments:
            inside, captured = set(segment.nodes), segment.place is Place.CAPTURED
            taken = [arg for node in segment.nodes for arg in node.all_input_nodes if arg not in inside]
            inputs = {arg: spec and spec.normal() for arg in taken for spec in [facts(arg).spec]}
            outputs = [node for node in segment.nodes if node in wanted and node not in self.slots]
            to_stage, strides = [], []
            if facts(segment.nodes[0]).runs_user_code:  # it may write an input that it was not given, such as its cache
                staged = {node for node in staged if node.op != "placeholder"}
            for position, (arg, spec) in enumerate(inputs.items() if captured else ()):
                assert spec is not None
                keyed = key.issuperset(symbols_in(spec.strides))
                padded = any(self.layouts.get(arg, ())) or (bool(self.layouts) and bool(symbols_in(spec.strides)))
                if arg in held and keyed and not padded:
                    self.held.add(self.slots[arg])
                    continue
                from_graph = arg in self.producers and self.producers[arg].captured
                inputs[arg] = spec = spec if from_graph and keyed else spec.dense(trace.hints)
                strides.append((position, self.evaluator(spec.strides)))
                if not from_graph and (arg not in staged or facts(arg).root in self.written):
                    staged.add(arg)
                    layout = self.evaluator((spec.shape, spec.strides))
                    filler = facts(arg).root in needs_filler
                    to_stage.append(Slot(self.slots[arg], None, self.axes(arg), layout, spec.dtype, filler))
            piece, symbols = make_piece(trace, segment.nodes, inputs, outputs)
            free = frozenset(i for i, symbol in enumerate(symbols) if captured and self._is_free(symbol, key))
            code = code_for(piece, config, root, segment.place is not Place.EAGER, free)
            self.slots |= {node: len(self.slots) + index for index, node in enumerate(outputs)}
            sizes = picker([self.symbols.index(symbol) for symbol in symbols])
            input_slots, output_slots = ([self.slots[node] for node in nodes] for nodes in (inputs, outputs))
            stage = Stage(segment, code, captured, sizes, input_slots, outputs, output_slots, to_stage, strides)
            self.stages.append(stage)
            code.place = str(stage)
            self.producers |= dict.fromkeys(outputs, stage)

    def _is_free(self, symbol: sympy.Symbol, key: frozenset[sympy.Symbol]) -> bool:
        if self.padded_index is not None and symbol != self.symbols[self.padded_index]:
            return False
        about = (c for c in self.trace.conditions if symbol in c.free_symbols and c.free_symbols <= key)
        tuned = self.trace.hints | {symbol: TUNING_SIZE}
        return symbol in key and all(condition.subs(tuned) is sympy.true for condition in about)

    def axes(self, node: fx.Node) -> Callable[..., Any] | None:
        axes = tuple((dim, axis.inner) for dim, axis in enumerate(self.layouts.get(node, ())) if axis)
        return self.evaluator(axes) if axes else None

    def _needs_filler(self, segments: list[Segment]) -> set[fx.Node]:
        """The storages whose padding rows must be reset, because they feed an integer.

        Garbage there could index out of range or divide by zero. A value can get there by a write to any view of a
        tensor, so this follows storages and not nodes.
        """
        captured = [node for segment in segments if segment.place is Place.CAPTURED for node in segment.nodes]
        specs = {node: facts(node).spec for node in self.layouts}
        found = {facts(node).root for node, spec in specs.items() if spec and not spec.dtype.is_floating_point}
        for node in reversed(captured):
            calls = probe.calls if (probe := facts(node).probe) else ()
            makes_integer = any(not out.dtype.is_floating_point for call in calls for out in call.outputs)
            if makes_integer or any(facts(result).root in found for result in (node, *facts(node).writes)):
                found.update(facts(arg).root for arg in node.all_input_nodes)
        return found

    def _connect(self) -> None:
        nodes = {index: node for node, index in self.slots.items()}
        returned = {self.slots[node] for node in self.trace.output_nodes()}
        strict = {self.slots[out.base] for out in self.trace.outputs if isinstance(out, View)}
        self.view_bases = set(strict)
        outside = set(returned)
        last_use: dict[int, Stage] = {}
        for stage in self.stages:
            last_use |= dict.fromkeys((*stage.input_slots, *stage.outputs), stage)
            if stage.captured:
                continue
            outside.update(stage.input_slots)
            if not self._takes_any_strides(stage.segment):
                strict.update(stage.input_slots)
            about = facts(stage.segment.nodes[0])
            if about.kind is Kind.ATTENTION:  # a rewrite may have given its result other strides than eager's
                strict.update(set(stage.outputs).intersection(returned))
            stage.foreign = about.runs_user_code
            if stage.foreign:
                roots = {facts(target).root for target in about.writes}
                stage.unwritten = [
                    i for i, slot in enumerate(stage.input_slots) if facts(nodes[slot]).root not in roots
                ]
            stage.keeps_inputs = stage.foreign and not (about.info and about.info.filler_safe)
            if stage.foreign or about.kind not in (Kind.ATTENTION, Kind.DECLARED):
                sources = (self.producers.get(nodes[slot]) for slot in stage.input_slots)
                stage.pooled = [position for position, source in enumerate(sources) if source and source.captured]
        for stage in self.stages:
            for node, slot in zip(stage.output_nodes, stage.outputs, strict=True):
                spec = facts(node).spec
                fixed = slot in strict and (stage.captured or self._may_be_copied(node, stage))
                strides = self.evaluator(spec.strides) if spec and fixed else None
                if strides or (stage.captured and slot in outside):
                    stage.published.append(Slot(slot, strides, self.axes(node) if stage.captured else None))
        for slot, stage in last_use.items():
            if slot not in returned:
                stage.frees.append(slot)
        self.pool_outputs = [
            (slot, self.evaluator(spec.strides if slot in self.view_bases else spec.dense(self.trace.hints).strides))
            for slot in sorted(returned)
            if (spec := facts(nodes[slot]).spec) and nodes[slot] in self.producers
            if self.producers[nodes[slot]].captured
        ]

    def _may_be_copied(self, node: fx.Node, stage: Stage) -> bool:
        """A view of written storage may not, unless it is all that leaves the stage of that storage."""
        root = facts(node).root
        if root is node or root not in self.written:
            return True
        made_here = stage.segment.place is Place.COMPILED and root in stage.segment.nodes
        return made_here and [facts(other).root for other in stage.output_nodes].count(root) == 1

    def _takes_any_strides(self, segment: Segment) -> bool:
        def lenient(node: fx.Node) -> bool:
            about = facts(node)
            if about.kind is Kind.DECLARED:
                return about.info is not None and about.info.plain is not None
            names = about.probe.names if about.probe else frozenset()
            plain = about.kind is Kind.PLAIN and about.root not in self.written and bool(names)
            return (
                about.kind is Kind.ATTENTION or is_item(node) or (plain and not any("view" in name for name in names))
            )

        return segment.place is Place.EAGER and all(map(lenient, segment.nodes))
