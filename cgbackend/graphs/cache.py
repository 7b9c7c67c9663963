"""Which graphs exist, for which storage, and for how long. Callers hold the engine's lock."""

import enum
import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from cgbackend import counters, scope
from cgbackend.graphs.full import Full
from cgbackend.graphs.piecewise import Piecewise
from cgbackend.replay.engine import Engine, data_ptr

PATIENCE = 8
"""After this many of a key's entries in a row were dropped unused, an entry must be seen this often to be captured."""
MAX_KEYS = 4096
"""For each store, the most bindings, and for each binding the most entries that have no graphs."""

CLOCK = itertools.count()
"""Orders the entries by their last use."""


class State(enum.Enum):
    COLD = "the next call is the warm-up"
    WARM = "the next call captures"
    CAPTURED = "calls replay"
    FAILED = "the capture failed, so calls take the next mode down"


@dataclass(eq=False)
class Entry:
    """The graphs for one key and one set of addresses."""

    store: "weakref.ref[Store]"
    key: Hashable
    state: State = State.COLD
    graphs: Piecewise | Full | None = None
    """Set while CAPTURED."""
    failure: str | None = None
    """The reason, while FAILED."""
    num_tokens: int = 0
    sightings: int = 0
    """The calls that found no graphs here."""
    replays: int = 0
    used: int = 0
    """The clock at its last use."""
    uses: int = 0
    """Its rank when graphs must go for their bytes: the replays, added to a count that `limits` starts it from."""
    nbytes: int = 0
    """The size of the graphs' records."""
    engine: Engine | None = None
    owners: tuple[counters.Counters, ...] = ()

    def warmed_up(self) -> None:
        with counters.LOCK:
            if self.state is State.COLD:
                self.state = State.WARM

    def capture(self, graphs: Piecewise | Full, num_tokens: int, engine: Engine, nbytes: int, uses: int) -> None:
        with counters.LOCK:
            self.state, self.graphs, self.failure = State.CAPTURED, graphs, None
            self.num_tokens, self.used = num_tokens, next(CLOCK)
            self.engine, self.nbytes, self.uses, self.owners = engine, nbytes, uses, scope.CURRENT.get().counters
            _LIVE.add(self)
            counters.count("captures", graphs.count)

    def fail(self, reason: str) -> None:
        self.state, self.failure = State.FAILED, reason

    def paid_off(self) -> None:
        """The graphs have been replayed twice, so capturing this key is worth while."""
        if store := self.store():
            store.wasted.pop(self.key, None)

    def drop(self) -> None:
        if self.replays < 2 and self.sightings and (store := self.store()):
            if len(store.wasted) >= MAX_KEYS:
                store.wasted.clear()
            store.wasted[self.key] = store.wasted.get(self.key, 0) + 1
        self.state, self.graphs, self.failure, self.sightings, self.replays = State.COLD, None, None, 0, 0
        _LIVE.discard(self)


@dataclass(eq=False)
class Binding:
    """The entries for one set of held addresses. It ends when any of that storage does."""

    home: "weakref.ref[Store]"
    addresses: tuple[int, ...]
    entries: dict[Hashable, Entry] = field(default_factory=dict)
    watchers: list[object] = field(default_factory=list)

    def drop(self) -> None:
        if (store := self.home()) and store.bindings.get(self.addresses) is self:
            del store.bindings[self.addresses]
        for entry in self.entries.values():
            entry.drop()
        self.entries, self.watchers = {}, []


class Store:
    def __init__(self) -> None:
        self.bindings: dict[tuple[int, ...], Binding] = {}
        self.wasted: dict[Hashable, int] = {}
        self.deaths: Counter[int] = Counter()
        """By position among the held tensors, how often its storage has been freed."""
        _STORES.add(self)

    def entry(self, held: Sequence[Tensor], key: Hashable) -> Entry:
        """Shapes, strides and types are in the key or among the trace's checks, so addresses say the rest."""
        addresses = tuple(map(data_ptr, held))
        binding = self.bindings.get(addresses) or self._bind(addresses, held)
        entry = binding.entries.get(key)
        if entry is None:
            if len(binding.entries) % MAX_KEYS == MAX_KEYS - 1:
                binding.entries = {key: entry for key, entry in binding.entries.items() if entry.graphs}
            entry = binding.entries[key] = Entry(weakref.ref(self), key)
        return entry

    def _bind(self, addresses: tuple[int, ...], held: Sequence[Tensor]) -> Binding:
        with counters.LOCK:
            if len(self.bindings) >= MAX_KEYS:
                next(iter(self.bindings.values())).drop()
            binding = self.bindings[addresses] = Binding(weakref.ref(self), addresses)
        reference, deaths = weakref.ref(binding), self.deaths

        def on_death(position: int, _: object) -> None:
            # A weakref callback must not take a lock, so queue the binding for `collect()`.
            deaths[position] += 1
            DEAD.append(reference)

        storages = enumerate(map(Tensor.untyped_storage, held))
        binding.watchers = [weakref.ref(storage, functools.partial(on_death, i)) for i, storage in storages]
        return binding

    def is_given_up(self, entry: Entry) -> bool:
        return self.wasted.get(entry.key, 0) >= PATIENCE > entry.sightings

    def clear(self) -> None:
        with counters.LOCK:
            for binding in list(self.bindings.values()):
                binding.drop()
            self.wasted.clear()
            self.deaths.clear()


_STORES: weakref.WeakSet[Store] = weakref.WeakSet()
_LIVE: weakref.WeakSet[Entry] = weakref.WeakSet()
DEAD: list[weakref.ref[Binding]] = []


def collect() -> None:
    with counters.LOCK:
        while DEAD:
            if binding := DEAD.pop()():
                binding.drop()


def live_entries() -> list[tuple[Entry, Piecewise | Full]]:
    with counters.LOCK:
        collect()
        return [(entry, entry.graphs) for entry in _LIVE if entry.graphs]


def clear_all() -> None:
    for store in list(_STORES):
        store.clear()
