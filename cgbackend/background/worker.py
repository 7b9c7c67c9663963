"""The compiler's process. It is run as a script, and imports torch only for a job that needs it.

It takes `<number>.job` files from a folder, and leaves a `<number>.done` for each: a pickle of the result or the error.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from typing import Any

IDLE_SECONDS = 5
"""It ends after this long without a job, and gives its memory back."""
LAST_START_SECONDS = 90
"""It starts no job later than this after its parent's end."""
MOST_SECONDS = 120
"""It is gone this long after its parent's end, whatever it is doing."""
_POLL_SECONDS = 0.1


def build(source: str, command: list[str], folder: str) -> None:
    """Run a compiler on the source. The library that it makes goes into the folder, named by its checksum."""
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        Path(scratch, "source.cpp").write_text(source)
        finished = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
        if finished.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{finished.stderr}")
        library = Path(scratch, "library.so")
        library.replace(Path(folder, f"{hashlib.sha256(library.read_bytes()).hexdigest()}.so"))


def _do(job: Path) -> None:
    """A job is the arguments of `build`, or else a pickled function that takes none."""
    outcome: tuple[Any, str | None]
    try:
        request = pickle.loads(job.read_bytes())
        outcome = (request if callable(request) else functools.partial(build, *request))(), None
    except Exception:
        outcome = None, traceback.format_exc()
    job.with_suffix(".part").write_bytes(pickle.dumps(outcome))
    job.with_suffix(".part").replace(job.with_suffix(".done"))
    job.unlink(missing_ok=True)


def _end_after(parent: int, spool: Path, seconds: float, should_stop: threading.Event) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    time.sleep(seconds * LAST_START_SECONDS / MOST_SECONDS)
    should_stop.set()
    time.sleep(seconds * (1 - LAST_START_SECONDS / MOST_SECONDS))
    shutil.rmtree(spool, ignore_errors=True)
    os.killpg(0, signal.SIGTERM)  # the C++ compilers too, which then remove what they had half written
    os._exit(1)


def main(spool: Path, parent: int, seconds: float) -> None:
    """`seconds` is how long it may outlive its parent."""
    os.nice(19)
    with contextlib.suppress(AttributeError, OSError):  # Linux then gives up its core to any other thread at once
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    should_stop = threading.Event()
    threading.Thread(target=_end_after, args=(parent, spool, seconds, should_stop), daemon=True).start()
    last_job = time.monotonic()
    while not should_stop.is_set():
        if jobs := sorted(spool.glob("*.job")):
            _do(jobs[0])
            last_job = time.monotonic()
        elif os.getppid() != parent or time.monotonic() - last_job > IDLE_SECONDS:
            break
        else:
            time.sleep(_POLL_SECONDS)
    (spool / "idle").touch()
    if os.getppid() != parent:
        shutil.rmtree(spool, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
