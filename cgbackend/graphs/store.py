"""Which graphs exist on a device, whose they are, for which storage, and for how long."""

import enum
import functools
import time
import weakref
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cgbackend import scope
from cgbackend.background import Job
from cgbackend.engines import engine_for
from cgbackend.engines.engine import Engine, data_ptr
from cgbackend.graphs.full import Full
from cgbackend.graphs.piecewise import Piecewise
from cgbackend.scope import Scope, forking
from cgbackend.scope.counters import Counters

PATIENCE = 8
"""After this many of a key's entries in a row were dropped unused, an entry must be seen this often to be captured."""
MAX_KEYS = 4096
"""For each table, the most bindings, and for each binding the most entries that have no graphs."""


class State(enum.Enum):
    COLD = "the next call is the warm-up"
    WARM = "the next call captures"
    CAPTURED = "calls replay"
    FAILED = "the capture failed, so calls take the next mode down"


class GraphStore:
    """One device's graphs, and the pool that they share."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.lock = engine.lock
        """Held for a capture or a replay, and for a look-up in a table."""
        self.books = forking.new_lock()
        """Held briefly, for any change to the entries. Other devices' threads and `stats()` take only this one."""
        self.tables: weakref.WeakSet[GraphTable] = weakref.WeakSet()
        self.captured: weakref.WeakSet[Entry] = weakref.WeakSet()
        self.freed: list[weakref.ref[Binding]] = []
        """Bindings whose storage has died. A weakref's callback must not take a lock, so it queues them here."""

    def collect(self) -> None:
        while self.freed:
            with self.books:
                if self.freed and (binding := self.freed.pop()()):
                    binding.drop()

    def live_entries(self) -> list["Entry"]:
        with self.books:
            self.collect()
            return list(self.captured)

    def release(self, owners: Collection[Counters] | None) -> None:
        """Drop the graphs that count for these owners, or all. The caller holds `lock`."""
        with self.books:
            if owners is None:
                for table in list(self.tables):
                    table.clear()
            else:
                for entry in [entry for entry in self.live_entries() if entry.owner.counters in owners]:
                    entry.drop()
                    entry.forget_waste()
            if not self.captured:
                self.engine.release()


@dataclass(eq=False)
class Entry:
    """The graphs for one key and one set of addresses."""

    store: GraphStore
    table: "weakref.ref[GraphTable]"
    key: Hashable
    state: State = State.COLD
    graphs: Piecewise | Full | None = None
    """Set while CAPTURED."""
    failure: str | None = None
    """The reason, while FAILED."""
    awaited: Collection[Job] = ()
    """The compiler's jobs whose code the graphs do without."""
    owner: Scope = scope.NOBODY
    num_graphs: int = 0
    num_tokens: int = 0
    nbytes: int = 0
    """The size of the graphs' records."""
    sightings: int = 0
    """The calls that found no graphs here."""
    replays: int = 0
    last_used: int = 0
    priority: int = 0
    """For eviction under `max_graph_bytes`: its replays, plus those of the graph that it displaced."""

    def warmed_up(self) -> None:
        with self.store.books:
            if self.state is State.COLD:
                self.state = State.WARM

    def capture(self, graphs: Piecewise | Full, num_tokens: int, nbytes: int, priority: int) -> None:
        with self.store.books:
            self.state, self.graphs, self.failure = State.CAPTURED, graphs, None
            self.num_graphs, self.num_tokens, self.nbytes = graphs.count, num_tokens, nbytes
            self.owner, self.priority = scope.current(), priority
            self.last_used = time.perf_counter_ns()
            self.store.captured.add(self)
        scope.count("captures", graphs.count)

    def fail(self, reason: str) -> None:
        self.state, self.failure = State.FAILED, reason

    def try_again_in_time(self) -> None:
        """For a failure that may pass. The calls between two attempts double."""
        self.sightings += 1
        if self.sightings >= PATIENCE and self.sightings.bit_count() == 1:
            self.state, self.failure = State.WARM, None

    def count_replay(self) -> None:
        self.replays += 1
        self.priority += 1
        self.last_used = time.perf_counter_ns()
        if self.replays == 2:  # so capturing this key is worth while
            self.forget_waste()

    def forget_waste(self) -> None:
        if table := self.table():
            table.wasted.pop(self.key, None)

    def drop(self) -> None:
        with self.store.books:
            if self.replays < 2 and self.sightings and (table := self.table()):
                table.count_waste(self.key)
            self.forget_graphs()

    def forget_graphs(self) -> None:
        """As `drop`, for graphs that better ones are about to replace."""
        with self.store.books:
            self.state, self.graphs, self.failure = State.COLD, None, None
            self.sightings, self.replays, self.awaited = 0, 0, ()
            self.store.captured.discard(self)


@dataclass(eq=False)
class Binding:
    """The entries for one set of held addresses. It ends when any of that storage does."""

    table: "weakref.ref[GraphTable]"
    addresses: tuple[int, ...]
    entries: dict[Hashable, Entry] = field(default_factory=dict)
    watchers: list[object] = field(default_factory=list)

    def drop(self) -> None:
        if (table := self.table()) and table.bindings.get(self.addresses) is self:
            del table.bindings[self.addresses]
        for entry in self.entries.values():
            entry.drop()
        self.entries, self.watchers = {}, []


class GraphTable:
    """The entries of one program in one mode. Callers hold the store's lock."""

    def __init__(self, store: GraphStore) -> None:
        self.store = store
        self.bindings: dict[tuple[int, ...], Binding] = {}
        self.wasted: dict[Hashable, int] = {}
        """For a key, how many of its entries in a row were dropped unused."""
        self.deaths: Counter[int] = Counter()
        """By position among the held tensors, how often its storage has been freed."""
        with store.books:
            store.tables.add(self)

    def entry(self, held: Sequence[Tensor], key: Hashable) -> Entry:
        """Shapes, strides and types are in the key or among the trace's checks, so addresses say the rest."""
        addresses = tuple(map(data_ptr, held))
        binding = self.bindings.get(addresses) or self._bind(addresses, held)
        entry = binding.entries.get(key)
        if entry is None:
            if len(binding.entries) % MAX_KEYS == MAX_KEYS - 1:
                binding.entries = {key: entry for key, entry in binding.entries.items() if entry.graphs}
            entry = binding.entries[key] = Entry(self.store, weakref.ref(self), key)
        return entry

    def _bind(self, addresses: tuple[int, ...], held: Sequence[Tensor]) -> Binding:
        with self.store.books:
            if len(self.bindings) >= MAX_KEYS:
                next(iter(self.bindings.values())).drop()
            binding = self.bindings[addresses] = Binding(weakref.ref(self), addresses)
        reference, deaths, freed = weakref.ref(binding), self.deaths, self.store.freed

        def on_death(position: int, _: object) -> None:
            deaths[position] += 1
            freed.append(reference)

        storages = enumerate(map(Tensor.untyped_storage, held))
        binding.watchers = [weakref.ref(storage, functools.partial(on_death, i)) for i, storage in storages]
        return binding

    def count_waste(self, key: Hashable) -> None:
        self.wasted[key] = self.wasted.get(key, 0) + 1
        if len(self.wasted) > MAX_KEYS:
            del self.wasted[next(iter(self.wasted))]

    def is_given_up(self, entry: Entry) -> bool:
        keeps_dying = self.wasted.get(entry.key, 0) >= PATIENCE
        addresses_have_settled = entry.sightings >= PATIENCE
        return keeps_dying and not addresses_have_settled

    def clear(self) -> None:
        with self.store.books:
            for binding in list(self.bindings.values()):
                binding.drop()
            self.wasted.clear()
            self.deaths.clear()


_STORES: dict[Engine, GraphStore] = {}


def store_for(device: torch.device) -> GraphStore:
    engine = engine_for(device)
    return _STORES.get(engine) or _STORES.setdefault(engine, GraphStore(engine))


def stores() -> list[GraphStore]:
    return list(_STORES.values())


def live_entries() -> list[Entry]:
    """Those with graphs, on all devices."""
    return [entry for store in stores() for entry in store.live_entries()]
