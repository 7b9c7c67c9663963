"""What capturing ahead of time has cost."""

import time
from dataclasses import dataclass

import torch

from cgbackend.engines import engine_for
from cgbackend.scope import Scope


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
        self.events = scope.counters.events
        self.start, self.captures = time.perf_counter(), self.events["captures"]

    def report(self, device: torch.device, skipped: str | None = None) -> CaptureReport:
        graphs = self.events["captures"] - self.captures
        return CaptureReport(graphs, time.perf_counter() - self.start, engine_for(device).pool_bytes(), skipped)
