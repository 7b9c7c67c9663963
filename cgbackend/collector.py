"""Pausing Python's garbage collector."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_LOCK = threading.RLock()
_WAS_ON: list[bool] = []
"""One for each open pause, of any thread. The last to close finds the state from before the first."""


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Compiling and capturing make many lasting objects, which set off full collections of half a second each."""
    with _LOCK:
        _WAS_ON.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _LOCK:
            if _WAS_ON.pop():
                gc.enable()
