"""What capturing ahead of time has cost."""

import time
from dataclasses import dataclass

import torch

from cgbackend.config import Config
from cgbackend.engines import engine_for
from cgbackend.scope import Scope
from cgbackend.scope.reasons import Reason


@dataclass(frozen=True)
class CaptureReport:
    graphs: int
    seconds: float
    """Tracing and compiling included."""
    pool_bytes: int
    """The device's whole pool, which all models share."""
    skipped: str | None = None
    """Why nothing could be captured ahead of time."""

    def __str__(self) -> str:
        done = (
            f"captured {self.graphs} graphs in {self.seconds:.1f} s; the pool holds {self.pool_bytes / 2**20:.1f} MiB"
        )
        return f"captured nothing ahead of time: {self.skipped}" if self.skipped else done


class Stopwatch:
    """Started before capturing ahead of time, for the report afterwards."""

    def __init__(self, scope: Scope) -> None:
        self.counters, self.start = scope.counters, time.perf_counter()
        self.events = self.counters.events.copy()
        self.refusals = self.counters.other_reasons[Reason.NO_ROOM]

    def refuse_if_short_of_room(self, config: Config) -> None:
        """Graphs that were dropped or left out would be missed in service."""
        if dropped := self.counters.events["evictions"] - self.events["evictions"]:
            cause = f"{dropped} were dropped"
        elif self.counters.other_reasons[Reason.NO_ROOM] > self.refusals:
            cause = Reason.NO_ROOM
        else:
            return
        raise ValueError(
            f"the graphs do not all fit: {cause}. Prepare for less, or raise "
            f"max_graphs={config.max_graphs} or max_graph_bytes={config.max_graph_bytes}"
        )

    def report(self, device: torch.device, skipped: str | None = None) -> CaptureReport:
        graphs = self.counters.events["captures"] - self.events["captures"]
        return CaptureReport(graphs, time.perf_counter() - self.start, engine_for(device).pool_bytes(), skipped)
