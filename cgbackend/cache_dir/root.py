"""Which folder holds the entries: the one that `cache_dir` names, or else a private one of bounded size."""

import contextlib
import functools
import os
import warnings
from pathlib import Path
from typing import NamedTuple

from cgbackend.config import OFF

VARIABLE = "CGBACKEND_CACHE_DIR"
MOST_BYTES = 2**30
MOST_FOR_A_KEY = 64
"""A miss reads all of a key's entries, which must stay quicker than tracing."""
_KINDS = ("traces", "pieces", "native", "timings")
_WRITABLE_BY_OTHERS = 0o022


class Root(NamedTuple):
    path: str
    is_default: bool


def find_root(cache_dir: str | None) -> Root | None:
    """For the option's value. None if nothing is to be loaded or saved."""
    if cache_dir is not None:
        return None if cache_dir == OFF else Root(cache_dir, is_default=False)
    moved = os.environ.get(VARIABLE, "").strip()
    if moved.lower() in (OFF, "0", "false", "no", "none"):
        return None
    path = os.path.abspath(os.path.expanduser(moved or _usual_path()))
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        about = os.stat(path)
    except OSError as error:
        warn_once(f"cgbackend cannot make its cache folder, so nothing is saved: {error}. {VARIABLE} moves it")
        return None
    if os.name == "posix" and (about.st_uid != os.geteuid() or about.st_mode & _WRITABLE_BY_OTHERS):
        warn_once(
            f"cgbackend does not use its cache folder {path}, since another user owns it or can write to it, and "
            f"loading an entry runs code. Make it yours alone, move it with {VARIABLE}, or trust it as cache_dir"
        )
        return None
    return Root(path, is_default=True)


def _usual_path() -> str:
    import platformdirs  # only here, so that `make gpu-check` needs no package but torch, transformers and pytest's

    return platformdirs.user_cache_dir("cgbackend", appauthor=False)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def trim(root: Root) -> None:
    """Remove the least recently used entries of the default folder. Others may be doing the same."""
    entries = []
    for path in (path for kind in _KINDS for path in Path(root.path, kind).glob("*/*.entry")):
        with contextlib.suppress(OSError):
            entries.append((path.stat(), path))
    room, counts = MOST_BYTES, dict.fromkeys((path.parent for _, path in entries), 0)
    for about, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        room -= about.st_size
        counts[path.parent] += 1
        if room < 0 or counts[path.parent] > MOST_FOR_A_KEY:
            with contextlib.suppress(OSError):
                path.unlink()
                path.parent.rmdir()
