"""Whose call is running in this thread.

Compiled pieces and engines are shared among models, so they cannot hold one model's options or counters. Each way in
puts its session's Scope here for the length of its call, and the layers below count through this module.
"""

import contextlib
import logging
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from cgbackend.scope.counters import Counters, Event, Tally

log = logging.getLogger("cgbackend")


@dataclass(eq=False)
class Scope:
    """All that the lower layers see of a session."""

    session_id: int = 0
    strict: bool = False
    progress: bool = True
    counters: Counters = field(default_factory=Counters)
    has_peers: bool = False
    """Other ranks take part in its steps, and must round as this one does."""
    was_warmed_up: bool = False
    """Its attention has run in a warm-up, so its callers count on meeting no stall."""

    def count(self, event: Event, times: int = 1) -> None:
        with self.counters.lock:
            self.counters.events[event] += times


NOBODY = Scope()
"""For work outside any session's call, such as a direct use of a kernel."""
_CURRENT: ContextVar[Scope] = ContextVar("cgbackend_scope", default=NOBODY)
_WARMING_UP: ContextVar[bool] = ContextVar("cgbackend_warming_up", default=False)
_PREPARING: ContextVar[bool] = ContextVar("cgbackend_preparing", default=False)
current = _CURRENT.get
is_warming_up = _WARMING_UP.get


class entered:
    """A class, since each step enters one and `contextmanager` costs several times as much."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def __enter__(self) -> None:
        self.token = _CURRENT.set(self.scope)

    def __exit__(self, *error: Any) -> None:
        _CURRENT.reset(self.token)


@contextlib.contextmanager
def warming_up() -> Iterator[None]:
    """This thread's calls in the block prepare for later ones.

    They may trace and compile under `strict=True`, their graphs are captured at the first call and not the second, and
    `stats().steps` leaves them out. Otherwise they are ordinary calls, with their usual results and effects.
    """
    token = _WARMING_UP.set(True)
    try:
        yield
    finally:
        _WARMING_UP.reset(token)


@contextlib.contextmanager
def preparing() -> Iterator[None]:
    """Count the block's time as spent on tracing, loading, compiling or capturing."""
    start, token = time.perf_counter_ns(), _PREPARING.set(True)
    try:
        yield
    finally:
        _PREPARING.reset(token)
        if not _PREPARING.get():
            count("nanoseconds", time.perf_counter_ns() - start)


def count(event: Event, times: int = 1) -> None:
    current().count(event, times)


def count_step(tally: Tally, length: int | None = None) -> None:
    """`length` is the step's real one, if the capture sizes apply to it."""
    if is_warming_up():
        return
    counters = current().counters
    with counters.lock:
        counters.steps[tally] += 1
        if length is not None:
            counters.traffic[length] += 1


def count_uncaptured(reason: str | None, length: int | None = None) -> None:
    count_step(("NONE", reason, 0, 0), length)


def count_reason(reason: str | None) -> None:
    counters = current().counters
    if reason is not None:
        with counters.lock:
            counters.other_reasons[reason] += 1


def count_executor(executor: Any) -> None:
    """So that `explain()` shows it."""
    counters = current().counters
    with counters.lock:
        counters.executors[executor] = None


def note(reason: str, text: str) -> None:
    counters = current().counters
    if counters.details.get(reason) != text:
        with counters.lock:
            counters.details[reason] = text
        log.info("%s: %s", reason, text)


def detail(reason: str) -> str:
    """What was last noted of the reason in this session."""
    return current().counters.details.get(reason, "")
