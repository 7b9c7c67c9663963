"""`stats()`, `release()`, `reset()` and `suggest_sizes()`."""

import contextlib
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from cgbackend import counters
from cgbackend.dispatch.sizes import best_sizes
from cgbackend.graphs import cache
from cgbackend.graphs.executor import EXECUTORS
from cgbackend.program.compile import forget_code
from cgbackend.replay import engine_for, engines


class Reasons(Counter[str]):
    """`dataclasses.asdict` rebuilds a dict from its pairs, and a plain Counter would count the pairs."""

    def __init__(self, items: Mapping[str, int] | Iterable[tuple[str, int]] = ()) -> None:
        super().__init__(dict(items))


@dataclass(frozen=True)
class Stats:
    steps: dict[str, int]
    """Calls by the mode that really ran: "FULL", "PIECEWISE" or "NONE". A graph's first call or a fallback is NONE."""
    captures: int
    """Graphs captured. A PIECEWISE capture makes one for each piece."""
    live_graphs: int
    compiles: int
    """Pieces given to the compiler, whose own cache may have had them. Equal pieces count once."""
    reasons: Counter[str]
    """How often each cause kept a step from a replay, or from FULL."""
    traces: int
    """Graphs received from Dynamo. A trace or a piece that `cache_dir` had is not counted."""
    pool_bytes: int
    """The pools of all devices, which all models share."""
    graph_bytes: int = 0
    """The pools, and the live graphs' records of their launches."""
    evictions: int = 0
    """Graphs that were dropped to stay within `max_graphs` or `max_graph_bytes`."""


def stats(of: Any = None) -> Stats:
    """A snapshot since the last `reset()`: for the whole process, or for one model or Runner."""
    parts = [counters.COUNTERS] if of is None else _counters_of(of)
    live = [pair for pair in cache.live_entries() if of is None or any(each in parts for each in pair[0].owners)]
    pool_bytes = sum(engine.pool_bytes() for engine in engines())
    now = counters.total(parts)
    return Stats(
        steps=counters.steps_by_mode(now),
        captures=now.events["captures"],
        live_graphs=sum(graphs.count for _, graphs in live),
        compiles=now.events["compiles"],
        reasons=Reasons(counters.fallbacks(now)),
        traces=now.events["traces"],
        pool_bytes=pool_bytes,
        graph_bytes=pool_bytes + sum(entry.nbytes for entry, _ in live),
        evictions=now.events["evictions"],
    )


def _counters_of(owner: Any) -> list[counters.Counters]:
    if isinstance(owner, torch.nn.Module):
        return counters.found_among([*owner.modules(), *owner.parameters()])
    if found := counters.found_among([owner] if hasattr(owner, "__weakref__") else []):
        return found
    raise TypeError(f"stats() takes a model or a Runner, or nothing for the whole process; got {type(owner).__name__}")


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

    def __init__(self) -> None:
        self.start, self.captures = time.perf_counter(), counters.COUNTERS.events["captures"]

    def report(self, device: torch.device, skipped: str | None = None) -> CaptureReport:
        graphs = counters.COUNTERS.events["captures"] - self.captures
        return CaptureReport(graphs, time.perf_counter() - self.start, engine_for(device).pool_bytes(), skipped)


class Keeper(Protocol):
    def release(self) -> None:
        """Free the memory that is kept between calls."""


KEEPERS: weakref.WeakSet[Keeper] = weakref.WeakSet()


def release() -> None:
    """Free every graph, the pools and the kept caches. Counters, traces and compiled code stay."""
    if any(engine.unavailable() for engine in engines()):
        raise RuntimeError("graphs cannot be freed from inside a step or a capture; do it between calls")
    with contextlib.ExitStack() as stack:
        for engine in engines():
            stack.enter_context(engine.lock)
        for keeper in list(KEEPERS):
            keeper.release()
        cache.clear_all()
        for engine in engines():
            engine.release()


def reset() -> None:
    """As `release()`, and also drop the counters and the compiled code. Models keep working, and warm up again."""
    release()
    for executor in list(EXECUTORS.values()):
        executor.is_in_use = False
    forget_code()
    counters.clear()


def suggest_sizes(n: int) -> list[int]:
    """The at most `n` capture sizes that hold every step seen so far with the least padding."""
    with counters.LOCK:
        traffic = dict(counters.COUNTERS.traffic)
    return best_sizes(traffic, n)
