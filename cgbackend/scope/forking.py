"""A child of `os.fork()` has only the thread that forked, and must not wait for any other."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from cgbackend import _torch

MOST_SECONDS_TO_WAIT = 60
_OMP_PAUSE_SOFT = 1
_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet()
_FORKER = threading.local()


def new_lock() -> threading.RLock:
    """A child finds it free, unless the thread that forked holds it."""
    lock = threading.RLock()
    _LOCKS.add(lock)
    return lock


def in_child(function: Callable[[], None]) -> Callable[[], None]:
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=function)
    return function


def _before() -> None:
    # While torch traces or compiles, much of it is patched, and a child would keep it so.
    _FORKER.has_compile_lock = _torch.compile_lock().acquire(timeout=MOST_SECONDS_TO_WAIT)
    # A child would wait for this thread's OpenMP workers. They start again when either process next needs them.
    if end_workers := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        end_workers(_OMP_PAUSE_SOFT)


def _after() -> None:
    if _FORKER.has_compile_lock:
        _torch.compile_lock().release()


def _free_locks() -> None:
    _after()
    for lock in (*_LOCKS, _torch.compile_lock()):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_free_locks)
