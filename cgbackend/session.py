"""The owner of one model's or one Runner's state, and `release()` and `reset()`."""

import contextlib
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from cgbackend import _torch, scope
from cgbackend.config import Config
from cgbackend.graphs import timing
from cgbackend.graphs.store import stores
from cgbackend.program.compile import forget_code
from cgbackend.scope import Scope, forking
from cgbackend.scope.counters import Counters, total


class Session:
    """One for each enabled model or Runner. Under `torch.compile`, one for each set of options."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.id = PROCESS.add_session(self)

    def new_scope(self, *owners: Any, only_with: Sequence[Any] = ()) -> Scope:
        """`stats(owner)` and its like will find it while an owner lives, if that has all the weights in `only_with`."""
        new = Scope(self.id, self.config.strict, self.config.progress)
        PROCESS.add_scope(new, owners, list(map(weakref.ref, only_with)))
        return new

    def release_memory(self) -> None:
        """Free what is kept between calls, other than graphs."""


class Process:
    """The live sessions, and whose each scope is."""

    def __init__(self) -> None:
        self.lock = forking.new_lock()
        self.sessions: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()
        self.frames_given_up = 0
        """Dynamo's count at the last reset."""
        self._ids = itertools.count(1)
        self._scopes_by_owner = WeakIdKeyDictionary()
        self._counters: dict[weakref.ref[Scope], Counters] = {}

    def add_session(self, session: Session) -> int:
        with self.lock:
            self.sessions[number := next(self._ids)] = session
        return number

    def add_scope(self, new: Scope, owners: tuple[Any, ...], weights: list[weakref.ref[Any]]) -> None:
        with self.lock:
            for ended in [reference for reference in self._counters if reference() is None]:
                with scope.NOBODY.counters.lock:  # the process's counts go on including it
                    scope.NOBODY.counters.add(self._counters.pop(ended))
            self._counters[weakref.ref(new)] = new.counters
            for owner in owners:
                self._scopes_by_owner.setdefault(owner, []).append((new, weights))

    def scopes_of(self, owner: Any) -> list[Scope]:
        """A model's are those of its modules, and of its weights, by which `torch.compile` knows it."""
        is_model = isinstance(owner, torch.nn.Module)
        parts = [*owner.modules(), *owner.parameters()] if is_model else [owner]
        with self.lock:
            known = [part for part in parts if hasattr(part, "__weakref__") and part in self._scopes_by_owner]
            found = dict(pair for part in known for pair in self._scopes_by_owner[part])
        present = {id(None), *map(id, parts)}  # a weight that has been freed is nobody's
        scopes = [each for each, weights in found.items() if all(id(weight()) in present for weight in weights)]
        if not scopes and not is_model:
            raise TypeError(f"expected a model or a Runner, or nothing for the process; got {type(owner).__name__}")
        return scopes

    def counters_of(self, owner: Any) -> list[Counters]:
        """With None, all of the process's."""
        if owner is not None:
            return [each.counters for each in self.scopes_of(owner)]
        with self.lock:
            return [scope.NOBODY.counters, *self._counters.values()]

    def counted(self, owner: Any) -> Counters:
        with self.lock:
            return total(self.counters_of(owner))


PROCESS = Process()


def release(of: Any = None) -> None:
    """Free the graphs and the kept caches: of the process, or of one model or Runner.

    A pool is freed with the last graph on its device. Counters, traces and compiled code stay.
    """
    scopes = None if of is None else PROCESS.scopes_of(of)
    if any(store.engine.unavailable() for store in stores()):
        raise RuntimeError("graphs cannot be freed from inside a step or a capture; do it between calls")
    with contextlib.ExitStack() as stack:
        for store in stores():
            stack.enter_context(store.lock)
        with PROCESS.lock:
            sessions = list(PROCESS.sessions.values())
        for session in sessions:
            if scopes is None or any(each.session_id == session.id for each in scopes):
                session.release_memory()
        for store in stores():
            store.release(None if scopes is None else [each.counters for each in scopes])


def reset(of: Any = None) -> None:
    """As `release()`, and also drop the counters. Models keep working, and warm up again.

    Models share compiled code, so it goes only with a reset of the whole process.
    """
    release(of)
    for counters in PROCESS.counters_of(of):
        counters.clear()
    if of is None:
        forget_code()
        timing.forget()
        PROCESS.frames_given_up = _torch.frames_given_up()
