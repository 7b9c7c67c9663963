"""Whose call is running in this thread.

Compiled pieces and engines are shared among models, so they cannot hold one model's options or counters. Each way in
puts those here for the length of its call.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from cgbackend.counters import Counters


class Scope(NamedTuple):
    counters: tuple["Counters", ...] = ()
    """The model's own. The process's counters are updated as well."""
    strict: bool = False
    progress: bool = True


_NOBODY = Scope()
CURRENT: ContextVar[Scope] = ContextVar("cgbackend_scope", default=_NOBODY)
WARMING_UP: ContextVar[bool] = ContextVar("cgbackend_warming_up", default=False)


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = CURRENT.set(scope)
    try:
        yield
    finally:
        CURRENT.reset(token)


@contextlib.contextmanager
def warming_up() -> Iterator[None]:
    """This thread's calls in the block prepare for later ones.

    They may trace and compile under `strict=True`, their graphs are captured at the first call and not the second, and
    `stats().steps` leaves them out. Otherwise they are ordinary calls, with their usual results and effects.
    """
    token = WARMING_UP.set(True)
    try:
        yield
    finally:
        WARMING_UP.reset(token)
