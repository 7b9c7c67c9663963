"""One compilation of a piece by Inductor, which this process or the compiler's can carry out."""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from cgbackend import _torch
from cgbackend.cache_dir.folder import Folder, digest
from cgbackend.passes.pieces import Piece
from cgbackend.passes.shapes import evaluator


class Recipe(NamedTuple):
    piece: Piece
    fixed: dict[Any, int]
    """The symbols that become constants."""
    hints: list[int]
    """A value for each of the others."""
    rewrites: bool
    options: dict[str, Any]

    def compile(self, to_save: bool) -> tuple[Callable[..., Any], str]:
        """A function, and the Python text of the condition on its sizes."""
        piece = self.piece
        specs = [spec.replace(self.fixed) for spec in piece.inputs if spec is not None]
        free = [symbol for symbol in piece.symbols if symbol not in self.fixed]
        layouts = evaluator(free, tuple((spec.shape, spec.strides) for spec in specs), symbolic=True)

        def make_inputs(*symbols: Any) -> list[Any]:
            pairs = zip(specs, layouts(*symbols), strict=True)
            return [*symbols, *(torch.empty_strided(*layout, dtype=s.dtype, device=s.device) for s, layout in pairs)]

        with _torch.serializable(to_save):
            module = piece.module(self.fixed, self.rewrites)
            return _torch.compile_piece(module, self.hints, make_inputs, piece.storages, self.options)


def as_entry(function: Callable[..., Any], condition: str) -> tuple[str, bytes]:
    """The name and the contents under which compiled code is saved."""
    return digest(condition)[:32], pickle.dumps((_torch.dumps_compiled(function), condition))


def compile_for_parent(recipe: Recipe, state: Any, folder: Folder | None) -> bytes | None:
    """The job of the compiler's process. Returns an entry's contents, or None if the parent must do it itself."""
    if not _torch.adopt_compiler_state(state):
        return None
    for device in {spec.device for spec in recipe.piece.inputs if spec and spec.device.type == "cuda"}:
        torch.cuda.set_device(device)  # or each rank's compiler would take memory on the first GPU
    with _alone_in(folder):
        for contents in filter(None, map(folder.read, folder.names())) if folder else ():
            if _torch.size_test(pickle.loads(contents)[1])(*recipe.hints):
                return contents
        compiled = recipe.compile(to_save=True)
        try:
            name, contents = as_entry(*compiled)
        except Exception:
            return None
        if folder is not None:
            folder.write(name, contents)
        return contents


@contextlib.contextmanager
def _alone_in(folder: Folder | None) -> Iterator[None]:
    """Another rank's compiler, or that of a run which has ended, may be at the same piece."""
    import fcntl

    with contextlib.ExitStack() as stack:
        if folder is not None:
            with contextlib.suppress(OSError):
                folder.make()
                stack.callback(os.close, descriptor := os.open(folder.path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
