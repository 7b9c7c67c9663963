"""A graph traced under a Runner. Its inputs come padded, so it is judged whole before it first runs."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
from torch import Tensor, fx

from cgbackend.config import Config
from cgbackend.config.modes import CUDAGraphMode
from cgbackend.dispatch import Plan
from cgbackend.dispatch.rules import FULL
from cgbackend.graphs import verify
from cgbackend.graphs.executor import Executor
from cgbackend.graphs.routes import Route, Step, plan_routes
from cgbackend.graphs.variants import Padding
from cgbackend.memo import remembered
from cgbackend.passes.last_tokens import wrap_last_tokens
from cgbackend.passes.padding import IRREGULAR, SIZE_AS_VALUE, Layout, Rows, prove
from cgbackend.passes.shapes import Sym, condition_test, evaluator, symbols_in
from cgbackend.passes.trace import Kind, Trace, View, describe, facts
from cgbackend.program import rows
from cgbackend.program.schedule import Sizes
from cgbackend.runner.staging import Column, Staging
from cgbackend.scope.reasons import Reason

TOKENS = sympy.Symbol("num_tokens", integer=True, positive=True)
REQS = sympy.Symbol("num_reqs", integer=True, positive=True)

Counts = tuple[int, int]
"""Tokens and requests."""


class Unpaddable(NamedTuple):
    """The graph would give other results on this step's padded rows than on its real ones."""

    reason: str
    detail: str


@dataclass(frozen=True, slots=True)
class PaddedStep:
    step: Step
    row_indices: frozenset[str]
    """The inputs that pick token rows, if the step has filler."""
    cuts: Sequence[tuple[int, Callable[[Tensor], Tensor]]]
    """For each output with filler, its position and what gives its real rows."""


class PaddedGraph:
    def __init__(self, trace: Trace, config: Config, staging: Staging, columns: dict[int, Column]) -> None:
        """`columns` has the step's tensors, by their position among the graph's inputs."""
        self.trace, self.config, symbols = trace, config, list(trace.symbols)
        storages = {column.memory.untyped_storage() for column in staging.columns}
        self.plan_step = remembered(self._plan_step)
        self.counts = [(symbols.index(s), which) for which, s in enumerate((TOKENS, REQS)) if s in trace.symbols]
        # The trace's checks see the padded sizes. One that made two axes the same symbol has left no condition.
        self.assumed = [c for c in trace.conditions if c.free_symbols & {TOKENS, REQS}]
        self.holds = condition_test(symbols, self.assumed)
        lengths = [(column, facts(trace.inputs[index].node).spec) for index, column in columns.items()]
        self.derived = [
            (column, evaluator(symbols, size))
            for column, spec in lengths
            if spec and (size := spec.shape[column.declared.axis]) != column.rows(TOKENS, REQS)
        ]
        self.tied = any(not c.per_token and TOKENS in _symbols(trace, i) for i, c in columns.items())
        """The graph needs as many requests as tokens."""
        step_inputs = {trace.inputs[index].node: bool(column.extra) for index, column in columns.items()}
        self.proof = prove(trace, {TOKENS, REQS}.intersection(trace.symbols), step_inputs, TOKENS)
        padding = Padding((TOKENS,), None, set(columns), storages)
        self.executor = Executor(wrap_last_tokens(trace, self.proof.last_tokens), config, padding, "a Runner's model")
        self.row_indices = [c for i, c in columns.items() if trace.inputs[i].node in self.proof.row_indices]
        self.layouts = {node.name: layout for node, layout in self.proof.layouts.items()}
        self.output_layouts = [self._output_layout(out) for out in trace.outputs]
        self.unsafe = self._judge(columns)

        roots = [_root(out) for out in trace.outputs]
        self.staged_outputs = [index for index, root in enumerate(roots) if root in step_inputs]
        """The outputs that are views of the step's buffers."""
        self.fresh_outputs = [
            index for index, root in enumerate(roots) if root and (root in step_inputs or root.op != "placeholder")
        ]
        written = self.executor.variants.written
        self.written_names = [columns[index].name for index in written if index in columns]
        plain = {facts(t).root for n in trace.nodes if facts(n).kind is not Kind.DECLARED for t in facts(n).writes}
        self.plain_state = [index for index in written if trace.inputs[index].node in plain]
        """Inputs that the graph writes whatever its rows hold, such as a step counter."""

    def _output_layout(self, out: Any) -> Layout | None:
        """None if the output cannot be cut back to the real rows."""
        if isinstance(out, View):
            plain = all(
                size in (TOKENS, REQS) or {TOKENS, REQS}.isdisjoint(symbols_in([size])) for size in out.spec.shape
            )
            return tuple(Rows(size) if size in (TOKENS, REQS) else None for size in out.spec.shape) if plain else None
        if isinstance(out, fx.Node) and facts(out).spec:
            return self.proof.layouts.get(out)
        return None if isinstance(out, Sym) and out.expr.free_symbols & {TOKENS, REQS} else ()

    def _judge(self, columns: dict[int, Column]) -> str | None:
        for node, why in self.proof.unsafe.items():
            return f"{describe(node)}: {why}"
        if self.trace.numbers and self.trace.numbers.symbols & {TOKENS, REQS}:
            return f"arithmetic on a Python float: {SIZE_AS_VALUE}"
        for index, column in columns.items():
            spec = facts(self.trace.inputs[index].node).spec
            size = spec.shape[column.declared.axis] if spec else None
            if size != 1 + column.extra and {TOKENS, REQS}.isdisjoint(symbols_in([size or 0])):
                return f"the graph fixes the length of {column.name}, or ties it to a tensor that is not declared"
        for out, layout in zip(self.trace.outputs, self.output_layouts, strict=True):
            if layout is None:
                return f"an output: {SIZE_AS_VALUE if isinstance(out, Sym) else IRREGULAR}"
        for index, item in enumerate(self.trace.inputs):
            if index not in columns and _symbols(self.trace, index) & {TOKENS, REQS}:
                return f"{item.name} has one row for each token or request, but is not among the Runner's inputs"
        return None

    def _plan_step(
        self, plan: Plan, sizes: Sizes, setting: CUDAGraphMode, copy_outputs: bool
    ) -> PaddedStep | Unpaddable:
        real, padded = (plan.batch.num_tokens, plan.batch.num_reqs), (plan.num_tokens, plan.num_reqs)
        if real != padded and (refusal := self._refusal(real, sizes)):
            return refusal
        route, trim = functools.partial(self.route, plan, sizes), functools.partial(_trim, self.layouts, real, padded)
        step = plan_routes(plan, setting, route, copy_outputs=copy_outputs, trim=trim)
        if real == padded:
            return PaddedStep(step, frozenset(), [])
        outputs = enumerate(zip(self.trace.outputs, self.output_layouts, strict=True))
        cuts = [(index, _cutter(layout, real, padded, _shape(out))) for index, (out, layout) in outputs if layout]
        return PaddedStep(step, frozenset(c.name for c in self.row_indices), cuts)

    def _refusal(self, real: Counts, sizes: Sizes) -> Unpaddable | None:
        if self.unsafe is not None:
            return Unpaddable(Reason.EXACT_SIZES, self.unsafe)
        if real[0] == 0:  # an idle rank has no rows to get wrong
            return None
        real_sizes = list(sizes)
        for index, which in self.counts:
            real_sizes[index] = real[which]
        if not self.holds(*real_sizes):
            return Unpaddable(Reason.SIZE_BRANCH, f"the graph assumes {' and '.join(map(str, self.assumed))}")
        for column, length in self.derived:
            if length(*real_sizes) != column.rows(*real):
                return Unpaddable(Reason.SIZE_BRANCH, f"the graph ties the length of {column.name} to another")
        return None

    def route(self, plan: Plan, sizes: Sizes, mode: CUDAGraphMode) -> Route:
        if mode is not FULL:
            return Route(mode, plan.num_tokens, plan.num_tokens, traffic=plan.batch.num_tokens)
        key = sizes, plan.num_tokens, plan.num_reqs, plan.query_len, plan.batch.variant
        # A graph that runs at exact sizes has no padded pieces to share with PIECEWISE.
        whole = self.unsafe is not None
        return Route(FULL, plan.num_tokens, key, whole=whole, closed=self._closed(plan), traffic=plan.batch.num_tokens)

    def _closed(self, plan: Plan) -> str | None:
        """Ranks capture graphs with collectives together, in `capture()`, and replay them together."""
        if not self.executor.has_collective or self.executor.blocker:
            return None
        if plan.tokens_across_ranks is None:
            return Reason.NOT_AGREED
        return None if plan.query_len in (None, 1, 1 + self.config.num_speculative_tokens) else Reason.NOT_CAPTURED

    def without_effect(self, args: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        """For a step that is all filler."""
        return verify.preserved([args[index] for index in self.plain_state], self.trace.device)


def _trim(layouts: dict[str, Layout], real: Counts, padded: Counts, node: fx.Node, value: Tensor) -> Tensor:
    return _cutter(layouts.get(node.name, ()), real, padded)(value)


def _cutter(layout: Layout, real: Counts, padded: Counts, shape: Sequence[Any] = ()) -> Callable[[Tensor], Tensor]:
    """A function that gives the real rows of a tensor with this layout."""
    axes = []
    for dim, axis in reversed(list(enumerate(layout))):
        if axis is not None:
            which = int(axis.symbol is not TOKENS)
            inner = axis.inner if isinstance(axis.inner, int) else evaluator((TOKENS, REQS), axis.inner)(*padded)
            axes.append((dim, real[which] + axis.extra, padded[which] + axis.extra, inner))
    if shape and all(shape[dim] in (TOKENS, REQS) for dim, *_ in axes):  # the usual case needs only slices
        ends = {dim: end for dim, end, *_ in axes}
        return operator.itemgetter(tuple(slice(ends.get(dim)) for dim in range(len(shape))))
    return functools.partial(rows.cut, axes=axes)


def _shape(out: fx.Node | View) -> Sequence[Any]:
    spec = out.spec if isinstance(out, View) else facts(out).spec
    return spec.shape if spec else ()


def _symbols(trace: Trace, index: int) -> frozenset[sympy.Symbol]:
    spec = facts(trace.inputs[index].node).spec
    return spec.shape_symbols if spec else frozenset()


def _root(out: Any) -> fx.Node | None:
    node = out.base if isinstance(out, View) else out
    return facts(node).root if isinstance(node, fx.Node) else None
