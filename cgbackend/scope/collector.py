"""Pausing Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator

from cgbackend.scope import forking

_LOCK = forking.new_lock()
_OWNERS: set[object] = set()
"""One for each open pause, of any thread."""
_switched_off = False
"""The collector was on before the first of them."""


def pause(owner: object) -> None:
    global _switched_off
    with _LOCK:
        _OWNERS.add(owner)
        if gc.isenabled():
            _switched_off = True
            gc.disable()


def resume(owner: object) -> None:
    """End the owner's pause, if it has one."""
    global _switched_off
    with _LOCK:
        _OWNERS.discard(owner)
        if _switched_off and not _OWNERS:
            gc.enable()
            _switched_off = False


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Compiling and capturing make many lasting objects, which set off full collections of half a second each."""
    owner = object()
    try:
        pause(owner)
        yield
        resume(owner)
    finally:  # after an error, or a KeyboardInterrupt inside either call
        resume(owner)


@forking.in_child
def _end_all_pauses() -> None:
    for owner in list(_OWNERS):
        resume(owner)
