"""Build the C++ in this folder once for this CPU, and load it."""

import ctypes
import platform
import tempfile
from pathlib import Path

from cgbackend import _torch, scope
from cgbackend.cache_dir.folder import Folder
from cgbackend.scope import forking, progress, signals

_SOURCES = sorted(path for pattern in ("*.cpp", "*.h") for path in Path(__file__).parent.glob(pattern))
_FOR_THIS_CPU = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_FLAGS = ("-std=c++20", "-O2", _FOR_THIS_CPU, "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math")
"""The kernels' `exp` rounds by adding and subtracting a constant, so no flag may let the compiler reorder sums."""
_LOCK = forking.new_lock()
_library: ctypes.CDLL | None = None
_contents: bytes | None = None
_tried: set[str | None] = set()


def load(cache_dir: str | None = None) -> ctypes.CDLL | None:
    """None if it cannot be built. It is kept in Inductor's cache, and in `cache_dir` if there is one."""
    if cache_dir not in _tried:
        with _LOCK:
            if cache_dir not in _tried:
                _load_and_keep(cache_dir)
                _tried.add(cache_dir)
    return _library


@signals.passing_on_errors
def _load_and_keep(cache_dir: str | None) -> None:
    global _library, _contents
    folders = [Folder(root, "native", _FLAGS) for root in (cache_dir, _torch.inductor_cache_folder()) if root]
    kept = [folder.read("library") if folder.names() else None for folder in folders]
    if _library is None:
        try:
            with tempfile.TemporaryDirectory(dir=_torch.inductor_cache_folder()) as scratch:
                _contents = next(filter(None, kept), None) or _build(Path(scratch))
                path = Path(scratch, "loaded.so")
                path.write_bytes(_contents)
                _library = _open(path)
        except Exception as error:
            # Without a compiler this is the expected way, and Inductor says so where it matters.
            log = scope.log.warning if _torch.has_cpp_compiler() else scope.log.info
            log("cgbackend's CPU kernels cannot be built, so slower PyTorch forms run: %s", error)
            return
    for folder, contents in zip(folders, kept, strict=True):
        if contents is None and _contents is not None:
            folder.write("library", _contents)


def _open(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    library.run_launches.argtypes = ctypes.c_void_p, ctypes.c_int64
    library.last_error.restype = ctypes.c_char_p
    return library


def _build(scratch: Path) -> bytes:
    whole = scratch / "native.cpp"  # one unit, so that the compiler reads the headers once
    whole.write_text("".join(f'#include "{path}"\n' for path in _SOURCES if path.suffix == ".cpp"))
    with progress.doing("Compiling the CPU kernels"):
        return _torch.build_library(whole, _FLAGS).read_bytes()
