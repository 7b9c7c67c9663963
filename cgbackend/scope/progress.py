"""Say what a slow call is doing: on a terminal in one line that goes away afterwards, and otherwise in the log."""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator

from cgbackend import scope
from cgbackend.scope import forking

_TICK_SECONDS = 0.5
_LOCK = forking.new_lock()
_OPEN: dict[object, tuple[str, float]] = {}
"""The activities of all threads, oldest first, each with the time at which it began."""


@contextlib.contextmanager
def doing(text: str) -> Iterator[None]:
    if not scope.current().progress:
        yield
    elif not _has_terminal():
        scope.log.info("%s", text)
        yield
    else:
        with _shown(text):
            yield


def say(text: str) -> None:
    """A line that stays."""
    if scope.current().progress and _has_terminal():
        print(f"cgbackend: {text}", file=sys.stderr)
    elif scope.current().progress:
        scope.log.info("%s", text)


def _has_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def _shown(text: str) -> Iterator[None]:
    done = threading.Event()

    def tick() -> None:
        while not done.wait(_TICK_SECONDS):
            with _LOCK:
                if not done.is_set():
                    _draw()

    try:
        with _LOCK:
            _OPEN[done] = text, time.monotonic()
            _draw()
        threading.Thread(target=tick, daemon=True).start()
        yield
    finally:
        with _LOCK:
            done.set()
            _OPEN.pop(done, None)
            _draw()


def _draw() -> None:
    """Write below the cursor's line and go back, since that line may hold text that is being streamed."""
    line = ""
    if _OPEN:
        texts, starts = zip(*_OPEN.values(), strict=True)
        line = f"cgbackend [{time.monotonic() - starts[0]:.0f} s] {': '.join(texts)}"
    make_room, save, next_line_erased, restore = "\x1bD\x1b[A", "\x1b7", "\x1b[B\r\x1b[K", "\x1b8"
    sys.stderr.write(make_room + save + next_line_erased + line[: shutil.get_terminal_size().columns - 1] + restore)
    sys.stderr.flush()
