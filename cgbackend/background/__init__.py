"""Hand work to a compiler in another process, and take its results between calls.

Nothing here waits for that process. A caller who must have the result, such as a warm-up, does the work itself.
"""

import atexit
import contextlib
import itertools
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cgbackend import scope
from cgbackend.background import worker
from cgbackend.scope import forking


@dataclass(eq=False)
class Job:
    request: bytes = b""
    number: int = -1
    has_ended: bool = False
    """With neither a result nor an error, it was withdrawn."""
    result: Any = None
    error: str | None = None
    """A traceback."""

    def file(self, spool: Path, suffix: str) -> Path:
        return spool / f"{self.number:08}.{suffix}"


class _Compiler:
    def __init__(self) -> None:
        self.lock = forking.new_lock()
        self.numbers = itertools.count()
        self.waiting: list[Job] = []
        self.spool: Path | None = None
        self.process: subprocess.Popen[bytes] | None = None
        self.is_lost = False
        """It died or could not start, and is not tried again."""
        self.saves = False
        """A result goes into a cache folder, so the process is worth keeping after this one's end."""
        self.pauses = 0

    def submit(self, request: bytes, saves: bool) -> Job:
        with self.lock:
            job = Job(request, next(self.numbers))
            self.waiting.append(job)
            self.saves |= saves
            self.send([job])
        return job

    def send(self, jobs: list[Job]) -> None:
        if self.is_lost:
            return
        try:
            if self.spool is None:
                self.spool, jobs = Path(tempfile.mkdtemp(prefix="cgbackend-")), self.waiting
            for job in jobs:
                job.file(self.spool, "new").write_bytes(job.request)
                job.file(self.spool, "new").replace(job.file(self.spool, "job"))
            self._keep_running(self.spool)
        except OSError as error:
            self._give_up(f"could not start: {error}")

    def _keep_running(self, spool: Path) -> None:
        if self.pauses or (self.process is not None and self.process.poll() is None):
            return
        if self.process is not None and not (spool / "idle").exists():
            self._give_up(f"ended with status {self.process.returncode}")
            return
        (spool / "idle").unlink(missing_ok=True)
        seconds = worker.MOST_SECONDS if self.saves else 0
        self.process = subprocess.Popen(
            [sys.executable or "python", "-P", worker.__file__, str(spool), str(os.getpid()), str(seconds)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # or whoever reads our output would wait for its end
            stderr=subprocess.DEVNULL,
            process_group=0,  # out of the reach of Ctrl-C. In a session of its own, its low priority would not count
        )

    def _give_up(self, cause: str) -> None:
        self.is_lost = True
        self.signal(signal.SIGTERM)
        warnings.warn(
            f"cgbackend's compiler process {cause}. Results are right, but slower: what it had not compiled stays "
            "uncompiled, unless a call is made inside `with cgbackend.warming_up():`",
            stacklevel=1,
        )

    def collect(self) -> None:
        with self.lock:
            for job in list(self.waiting) if self.spool else ():
                try:
                    job.result, job.error = pickle.loads(job.file(self.spool, "done").read_bytes())  # type: ignore[arg-type]
                except OSError:
                    break  # they end in order
                self.end(job)
            if self.waiting:
                self.send([])

    def end(self, job: Job) -> None:
        with self.lock:
            job.has_ended, job.request = True, b""
            if job in self.waiting:
                self.waiting.remove(job)
            with contextlib.suppress(OSError):
                for suffix in ("job", "done") if self.spool else ():
                    job.file(self.spool, suffix).unlink(missing_ok=True)  # type: ignore[arg-type]

    def signal(self, number: int) -> None:
        if self.process is not None and self.process.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, number)

    def let_go(self) -> None:
        """Of a process that is another's child, or is about to be."""
        if self.process is not None:
            self.process.returncode = 0  # or Python would warn that it is still running
        self.process, self.spool, self.pauses = None, None, 0

    def leave(self) -> None:
        """At exit. A process that is still running removes its folder itself."""
        if self.spool is not None and (self.process is None or self.process.poll() is not None):
            shutil.rmtree(self.spool, ignore_errors=True)
        self.let_go()


_LOOKING_AHEAD = ContextVar("cgbackend_looking_ahead", default=False)
_COMPILER = _Compiler()
atexit.register(lambda: _COMPILER.leave())
forking.in_child(lambda: _COMPILER.let_go())


def must_wait() -> bool:
    """Whether the current call needs its final code, and may not run what stands in for it."""
    now = scope.current()
    needs_final_code = scope.is_warming_up() or now.strict or now.has_peers
    return (needs_final_code and not _LOOKING_AHEAD.get()) or os.name != "posix"


@contextlib.contextmanager
def looking_ahead() -> Iterator[None]:
    """For a warm-up: code that is asked for in the block is only ordered, so that two processes share the work."""
    token = _LOOKING_AHEAD.set(True)
    try:
        yield
    finally:
        _LOOKING_AHEAD.reset(token)


def submit(request: bytes, saves: bool) -> Job:
    """`request` is a pickle that `worker.py` takes. `saves` says that a later process can use the result."""
    return _COMPILER.submit(request, saves)


def withdraw(job: Job) -> None:
    _COMPILER.end(job)


def collect() -> None:
    """End the jobs that are done. Call it between calls, since code is swapped as soon as its job has ended."""
    if _COMPILER.waiting and not _COMPILER.is_lost:
        _COMPILER.collect()


def has_news(jobs: Collection[Job]) -> bool:
    """Whether a graph that was captured without these jobs' code should be captured again."""
    return any(job.has_ended for job in jobs) or must_wait()


def is_lost() -> bool:
    return _COMPILER.is_lost


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Compiling for a GPU uses it. Nothing in the block may compile, since the process may hold Inductor's locks."""
    try:
        with _COMPILER.lock:
            _COMPILER.pauses += 1
            if _COMPILER.process is not None:
                _COMPILER.signal(signal.SIGSTOP)
        yield
    finally:
        with _COMPILER.lock:
            _COMPILER.pauses -= 1
            if _COMPILER.process is not None and not _COMPILER.pauses:
                _COMPILER.signal(signal.SIGCONT)
