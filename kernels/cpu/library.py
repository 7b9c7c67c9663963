"""Build the C++ in this folder once for this CPU, and load it. It is kept in Inductor's cache, and in ours."""

import contextlib
import ctypes
import pickle
import platform
import tempfile
from pathlib import Path

from cgbackend import _torch, background, scope
from cgbackend.background import Job, worker
from cgbackend.cache_dir.folder import Folder, digest
from cgbackend.cache_dir.root import Root
from cgbackend.scope import forking, progress, signals, strict

_SOURCE = "".join(f'#include "{path}"\n' for path in sorted(Path(__file__).parent.glob("*.cpp")))
"""One unit, so that the compiler reads the headers once."""
_FOR_THIS_CPU = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_FLAGS: tuple[str, ...] = (
    "-std=c++20",
    "-O2",
    _FOR_THIS_CPU,
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-trapping-math",
)
_FLAGS += ("-fno-strict-aliasing",)
"""The kernels' `exp` rounds by adding and subtracting a constant, so no flag may let the compiler reorder sums."""


class _Library:
    def __init__(self) -> None:
        self.lock = forking.new_lock()
        self.loaded: ctypes.CDLL | None = None
        self.contents = b""
        self.is_settled = False
        """It is loaded, or cannot be built."""
        self.job: Job | None = None
        self.roots: set[Root] = set()
        self.kept_in: set[Path] = set()

    @signals.passing_on_errors
    @scope.preparing()
    def prepare(self, may_order: bool) -> None:
        """Load it, or build it, or have it built."""
        with self.lock:
            try:
                self._find_or_build(may_order)
            except strict.StrictError:
                raise
            except Exception as error:
                # Without a compiler this is the expected way, and Inductor says so where it matters.
                log = scope.log.warning if _torch.has_cpp_compiler() else scope.log.info
                log("cgbackend's CPU kernels cannot be built, so slower PyTorch forms run: %s", error)
                self.is_settled = True
            for folder in (Folder(root, "native", _FLAGS) for root in self.roots if self.contents):
                if folder.path not in self.kept_in:
                    self.kept_in.add(folder.path)
                    if not folder.names() or folder.read("library") is None:
                        folder.write("library", self.contents)
                    folder.touch("library")

    def _find_or_build(self, may_order: bool) -> None:
        if self.is_settled:
            return
        built = Folder(Root(_torch.inductor_cache_folder(), is_default=False), "cgbackend", _FLAGS).path
        contents = self._find(built)
        if contents is None and self.job is not None and self.job.error:
            raise RuntimeError(self.job.error)
        if contents is None and may_order:
            self.job = self.job or background.submit(pickle.dumps(_request(built)), saves=bool(self.roots))
            return
        if contents is None:
            request = _request(built)
            strict.refuse_preparing("compile", lambda: "cgbackend's CPU kernels have not been built")
            with progress.doing("Compiling the CPU kernels"):
                worker.build(*request)
            contents = self._find(built) or b""
        self.loaded = _open(contents)
        self.contents, self.is_settled = contents, True

    def _find(self, built: Path) -> bytes | None:
        for folder in (Folder(root, "native", _FLAGS) for root in self.roots):
            if folder.names() and (contents := folder.read("library")):
                return contents
        for path in built.glob("*.so"):
            with contextlib.suppress(OSError):
                if digest(contents := path.read_bytes()) == path.stem:
                    return contents
        return None


_LIBRARY = _Library()


def order(root: Root | None) -> None:
    """Load it if it has been built, and otherwise have that done in the background."""
    is_new = root is not None and root not in _LIBRARY.roots
    if is_new or not _LIBRARY.is_settled:
        _LIBRARY.roots |= {root} if root else set()
        _LIBRARY.is_settled = _LIBRARY.loaded is not None  # a new folder may have what could not be built
        _LIBRARY.prepare(may_order=not background.must_wait())


def load() -> ctypes.CDLL | None:
    """None if it cannot be built, or is still being built."""
    job = _LIBRARY.job
    if not _LIBRARY.is_settled and (job is None or background.has_news([job])):
        _LIBRARY.prepare(may_order=False)
    return _LIBRARY.loaded


def awaited() -> list[Job]:
    """The job that builds it, while calls must do without."""
    return [] if _LIBRARY.is_settled or _LIBRARY.job is None else [_LIBRARY.job]


def _request(folder: Path) -> tuple[str, list[str], str]:
    return _SOURCE, _torch.build_command("source.cpp", "library.so", _FLAGS), str(folder)


def _open(contents: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(dir=_torch.inductor_cache_folder()) as scratch:
        Path(scratch, "loaded.so").write_bytes(contents)
        library = ctypes.CDLL(str(Path(scratch, "loaded.so")))
    library.run_launches.argtypes = ctypes.c_void_p, ctypes.c_int64
    library.last_error.restype = ctypes.c_char_p
    return library
