"""Undoing changes to torch and to the process, wherever a KeyboardInterrupt arrives."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def run_and_undo(work: Callable[[], T], undo: Callable[[], None]) -> T:
    """`undo` must be right after any part of `work`, and harmless to repeat.

    A `with` block is not enough, as an interrupt may arrive inside its `__enter__` or `__exit__`. One that cuts the
    first `undo` short leaves the second to finish the job.
    """
    try:
        try:
            return work()
        finally:
            undo()
    finally:
        undo()
