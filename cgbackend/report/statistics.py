"""`stats()` and `suggest_sizes()`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cgbackend.dispatch.sizes import best_sizes
from cgbackend.graphs.store import live_entries, stores
from cgbackend.session import PROCESS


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
    preparing_seconds: float = 0.0
    """How long callers have waited for tracing, loading, compiling and capturing."""


def stats(of: Any = None) -> Stats:
    """A snapshot since the last `reset()`: for the whole process, or for one model or Runner."""
    owners, now = PROCESS.counters_of(of), PROCESS.counted(of)
    live = [entry for entry in live_entries() if of is None or entry.owner.counters in owners]
    pool_bytes = sum(store.engine.pool_bytes() for store in stores())
    return Stats(
        steps=now.steps_by_mode(),
        captures=now.events["captures"],
        live_graphs=sum(entry.num_graphs for entry in live),
        compiles=now.events["compiles"],
        reasons=Reasons(now.fallbacks()),
        traces=now.events["traces"],
        pool_bytes=pool_bytes,
        graph_bytes=pool_bytes + sum(entry.nbytes for entry in live),
        evictions=now.events["evictions"],
        preparing_seconds=now.events["nanoseconds"] / 1e9,
    )


def suggest_sizes(n: int, of: Any = None) -> list[int]:
    """The at most `n` capture sizes that hold every step so far with the least padding: of all models, or of one."""
    return best_sizes(PROCESS.counted(of).traffic, n)
