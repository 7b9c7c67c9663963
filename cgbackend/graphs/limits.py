"""Keep the live graphs within `max_graphs` and `max_graph_bytes`. Callers hold the engine's lock.

Graph memory has two parts. The pool, in which graphs work, is as large as the hungriest of them needs, and can only be
given back as a whole. Each graph also has a record of its launches, which goes when the graph does.
"""

from cgbackend import counters
from cgbackend.graphs import cache
from cgbackend.graphs.cache import Entry, State
from cgbackend.passes.trace import launches
from cgbackend.program.interpret import Program
from cgbackend.replay import Engine

BYTES_FOR_A_GRAPH = 4096
BYTES_FOR_AN_OP = 1024
"""Drivers do not report the size of a record, so it is estimated. These are rounded up from the CPU engine's."""


def record_bytes(program: Program, is_full: bool) -> int:
    steps = [step for step in program.steps if is_full or step.captured]
    ops = sum(launches(node) for step in steps for node in step.segment.nodes)
    return ops * BYTES_FOR_AN_OP + (1 if is_full else len(steps)) * BYTES_FOR_A_GRAPH


def make_room(needed: int, limit: int) -> None:
    """Drop the least recently used graphs of the whole process until `needed` more fit."""
    live = cache.live_entries()
    excess = sum(graphs.count for _, graphs in live) + needed - limit
    for entry, graphs in sorted(live, key=lambda pair: pair[0].used) if excess > 0 else ():
        _evict(entry, graphs.count)
        excess -= graphs.count
        if excess <= 0:
            break


def make_room_in_bytes(engine: Engine, needed: int, limit: int) -> int | None:
    """Drop the device's least used graphs until a record of `needed` bytes fits. None if the pool leaves no such room.

    Returns the count of uses that the newcomer starts from: that of the last graph to go. So a graph that was busy long
    ago does not outrank new ones for ever.
    """
    room = limit - engine.pool_bytes() - needed
    if room < 0:
        return None
    live = sorted(_live_on(engine), key=lambda pair: (pair[0].uses, pair[0].used))
    held, start = sum(entry.nbytes for entry, _ in live), 0
    for entry, count in live:
        if held <= room:
            break
        held, start = held - entry.nbytes, entry.uses
        _evict(entry, count)
    return start


def start_afresh(engine: Engine) -> None:
    """Give the pool back. Its graphs go with it, and each is captured again at its next call."""
    for entry, count in _live_on(engine):
        _evict(entry, count)
        entry.state = State.WARM
    engine.release()


def _live_on(engine: Engine) -> list[tuple[Entry, int]]:
    return [(entry, graphs.count) for entry, graphs in cache.live_entries() if entry.engine is engine]


def _evict(entry: Entry, count: int) -> None:
    with counters.LOCK:
        for each in (counters.COUNTERS, *entry.owners):
            each.events["evictions"] += count
        entry.drop()
