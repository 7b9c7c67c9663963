"""Entries in the cache folder. Whatever cannot be read is a miss, and whatever cannot be written is left out."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import sys
from pathlib import Path
from typing import Any

import torch

from cgbackend import _torch, scope
from cgbackend.cache_dir.root import Root, trim, warn_once

FORMAT = 1
"""Raise it when the layout of the folder or the envelope changes. Contents need no version of their own, since the
envelope's checksum covers this package's source."""
_HEADER = f"cgbackend {FORMAT}\n".encode()
_SOURCE_SUFFIXES = (".py", ".cpp", ".h")


def digest(value: Any) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()


def seal(label: str, contents: bytes) -> bytes:
    """The envelope of all that is saved: a header, a checksum and the contents."""
    return _HEADER + digest(repr((label, _environment())).encode() + contents).encode() + contents


def unseal(label: str, data: bytes) -> bytes | None:
    """None if the data is damaged, or was sealed under another label or by another release of anything."""
    contents = data[len(seal(label, b"")) :]
    return contents if data == seal(label, contents) else None


class Folder:
    """The entries of one kind for one key. Each is sealed with its place, so one from elsewhere is refused."""

    def __init__(self, root: Root, kind: str, key: Any) -> None:
        self.root = root
        self.path = Path(root.path, kind, digest((key, _environment(), _cpu()))[:32])

    def names(self) -> list[str]:
        """The most recently used come first."""
        times = {}
        with contextlib.suppress(OSError):
            for path in self.path.glob("*.entry"):
                with contextlib.suppress(OSError):
                    times[path.stem] = path.stat().st_mtime_ns
        return sorted(times, key=lambda name: (-times[name], name))

    def touch(self, name: str) -> None:
        """Note that an entry has been of use."""
        if self.root.is_default:
            with contextlib.suppress(OSError):
                os.utime(self.path / f"{name}.entry")

    def make(self) -> None:
        mode = 0o700 if self.root.is_default else 0o777
        for path in (self.path.parent, self.path):
            path.mkdir(mode, parents=True, exist_ok=True)

    def read(self, name: str) -> bytes | None:
        path, contents = self.path / f"{name}.entry", None
        with contextlib.suppress(OSError):
            contents = unseal(f"{self.path.name}/{name}", path.read_bytes())
        if contents is None:
            scope.log.info("Ignoring %s, which is damaged or from another release", path)
        return contents

    def write(self, name: str, contents: bytes) -> None:
        """Readers see the old entry or the new one, and never a part."""
        try:
            self.make()
            _torch.write_atomic(self.path / f"{name}.entry", seal(f"{self.path.name}/{name}", contents))
        except OSError as error:
            warn_once(
                f"cgbackend cannot write to cache_dir {self.root.path}, so nothing new is saved: {error.strerror}"
            )
        if self.root.is_default:
            trim(self.root)


def _environment() -> tuple[Any, ...]:
    return sys.version, str(torch.__version__), _installed()


def _cpu() -> Any:
    """Inductor's C++ is built for the instructions of this very CPU."""
    return sorted(item for item in torch.cpu.get_capabilities().items() if isinstance(item[1], bool | str))


@functools.cache
def _installed() -> tuple[Any, ...]:
    libraries = [found.version for name in ("triton", "sympy") for found in importlib.metadata.distributions(name=name)]
    return source_digest(Path(__file__).parent.parent), *libraries


def source_digest(package: Path) -> str:
    """`kernels` and `passes` are inside the package once it is installed, and beside it in a checkout."""
    roots = {name: package / name for name in ("", "kernels", "passes")}
    roots = {name: root if root.is_dir() else package.parent / name for name, root in roots.items()}
    paths = {Path(name, path.relative_to(root)): path for name, root in roots.items() for path in root.rglob("*")}
    sources = sorted(name for name, path in paths.items() if path.suffix in _SOURCE_SUFFIXES and path.is_file())
    return digest([(name.as_posix(), digest(paths[name].read_bytes())) for name in sources])


def describe_device(device: torch.device) -> Any:
    if device.type != "cuda":
        return device.type
    return torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device), torch.version.cuda
