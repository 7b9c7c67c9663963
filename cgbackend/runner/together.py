"""FULL graphs with collectives. Ranks capture them together, and replay them only while every rank has them all."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from cgbackend.config import Config
from cgbackend.config.modes import AttentionSupport
from cgbackend.dispatch import Dispatcher, Plan
from cgbackend.graphs.routes import Route
from cgbackend.graphs.store import Entry
from cgbackend.runner.filler import PaddedGraph
from cgbackend.runner.frontend import RunnerFrontend
from cgbackend.traces.table import Table, Traced


class Ahead(NamedTuple):
    """Graphs that `capture()` made."""

    plan: Plan
    traced: Traced
    route: Route
    entry: Entry


class Captures:
    """For each variant, the number of the latest `capture()`, and its FULL graphs."""

    def __init__(self, frontend: RunnerFrontend, table: Table, lock: Any) -> None:
        self.frontend, self.table, self.lock = frontend, table, lock
        self._latest: dict[Hashable, tuple[int, Sequence[Ahead]]] = {}
        self._numbers = itertools.count(1)

    def begin(self, variant: Hashable) -> None:
        """A capture has its number even if it fails, so that the ranks go on counting alike."""
        self._latest[variant] = next(self._numbers), []

    def finish(self, variant: Hashable, graphs: Sequence[Ahead]) -> None:
        self._latest[variant] = self._latest[variant][0], graphs

    def standing(self, variant: Hashable) -> int:
        """The capture's number, if its graphs are all there and the model's storage is where they expect it. Else 0."""
        with self.lock:
            number, graphs = self._latest.get(variant, (0, []))
            if not graphs:
                return 0
            store = graphs[0].entry.store
            with store.lock:
                store.collect()
                one_for_each_trace = {ahead.traced: ahead for ahead in graphs}.values()
                is_whole = all(ahead.entry.graphs for ahead in graphs)
                return number if is_whole and all(map(self._would_replay, one_for_each_trace)) else 0

    def _would_replay(self, ahead: Ahead) -> bool:
        with self.frontend.in_filler_step(ahead.plan) as names:
            hit = self.table.find_by_weights(ahead.traced, names)
            return hit is not None and ahead.traced.graph.executor.would_replay(ahead.entry, hit.args, ahead.route)


class RunnerDispatcher(Dispatcher):
    """It also knows what the Runner's trace and its captures allow."""

    def __init__(self, config: Config, graph: PaddedGraph | None, captures: Captures) -> None:
        support = graph.executor.support if graph else AttentionSupport.ALWAYS
        super().__init__(config, support, dcp_capturable=config.capture_collectives)
        self.blocker = graph.executor.blocker if graph else None
        self.captures = captures if graph and graph.executor.has_collective else None
        if self.blocker:
            self.not_ready_reason = self.blocker[0]

    def full_ready(self, variant: Hashable) -> int:
        if self.blocker:
            return 0
        return 1 if self.captures is None else self.captures.standing(variant)
