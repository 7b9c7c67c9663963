"""Keep the live graphs within `max_graphs` and `max_graph_bytes`. Callers hold their store's lock.

Graph memory has two parts. The pool, in which graphs work, is as large as the hungriest of them needs, and can only be
given back as a whole. Each graph also has a record of its launches, which goes when the graph does.

No model evicts the graphs of another that is `strict`, since that one would capture again in service.
"""

from cgbackend import scope
from cgbackend.graphs.store import Entry, GraphStore, State, live_entries, stores
from cgbackend.passes.trace import launches
from cgbackend.program.interpret import Program

BYTES_FOR_A_GRAPH = 4096
BYTES_FOR_AN_OP = 1024
"""Drivers do not report the size of a record, so it is estimated. These are rounded up from the CPU engine's."""


def record_bytes(program: Program, is_full: bool) -> int:
    stages = [stage for stage in program.stages if is_full or stage.captured]
    ops = sum(launches(node) for stage in stages for node in stage.segment.nodes)
    return ops * BYTES_FOR_AN_OP + (1 if is_full else len(stages)) * BYTES_FOR_A_GRAPH


def protected_graphs() -> int:
    """Those that the current model may not evict."""
    return sum(entry.num_graphs for entry in live_entries() if _is_protected(entry))


def make_room(needed: int, limit: int) -> None:
    """Drop the least recently used graphs of the whole process until `needed` more fit."""
    live = live_entries()
    excess = sum(entry.num_graphs for entry in live) + needed - limit
    for entry in sorted(live, key=lambda entry: entry.last_used):
        if excess > 0 and not _is_protected(entry):
            excess -= entry.num_graphs
            _evict(entry)


def make_room_in_bytes(store: GraphStore, needed: int, limit: int) -> int | None:
    """Drop the device's least used graphs until a record of `needed` bytes fits. None if that cannot make such room.

    Returns the priority that the newcomer starts from: that of the last graph to go. So a graph that was busy long ago
    does not outrank new ones for ever.
    """
    live = store.live_entries()
    room = limit - store.engine.pool_bytes() - needed - sum(entry.nbytes for entry in live if _is_protected(entry))
    if room < 0:
        return None
    candidates = [entry for entry in live if not _is_protected(entry)]
    held, priority = sum(entry.nbytes for entry in candidates), 0
    for entry in sorted(candidates, key=lambda entry: (entry.priority, entry.last_used)):
        if held > room:
            held, priority = held - entry.nbytes, entry.priority
            _evict(entry)
    return priority


def start_afresh(store: GraphStore) -> bool:
    """Give the pool back, if that is allowed. Its graphs go with it, and each is captured again at its next call."""
    live = store.live_entries()
    if any(map(_is_protected, live)):
        return False
    for entry in live:
        _evict(entry)
        entry.state = State.WARM
    store.engine.release()
    return True


def give_memory_back() -> None:
    """For a step that has run out of memory. Here the caller holds no lock."""
    for store in stores():
        if not store.engine.unavailable():
            with store.lock:
                start_afresh(store)


def _is_protected(entry: Entry) -> bool:
    return entry.owner.strict and entry.owner.counters is not scope.current().counters


def _evict(entry: Entry) -> None:
    entry.owner.count("evictions", entry.num_graphs)
    entry.drop()
