"""Compiled pieces in `cache_dir`."""

import pickle
from collections.abc import Callable
from typing import Any

from cgbackend import _torch, scope
from cgbackend.cache_dir.describe import NotPortable, check_targets, describe_target
from cgbackend.cache_dir.folder import Folder, describe_device, digest
from cgbackend.passes.pieces import Piece
from cgbackend.scope import signals

Compiled = tuple[Callable[..., Any], str]
"""A function, and the Python text of the condition on its sizes."""


def folder_for(cache_dir: str | None, piece: Piece, settings: Any) -> Folder | None:
    """Where a piece's code is kept. `settings` has all else that shapes it."""
    if cache_dir is None:
        return None
    try:
        steps = [(step.op, describe_target(step.target), step.scope, step.text) for step in piece.steps]
        check_targets([step.target for step in piece.steps], [step.body for step in piece.steps if step.body])
        inductor = _torch.inductor_settings()
        if any(map(callable, _torch.tree_leaves((settings, inductor)))):
            raise NotPortable("Python code among Inductor's settings, such as a custom pass")
    except NotPortable as error:
        scope.log.warning("A piece is not saved to cache_dir, since it has %s", error)
        return None
    devices = sorted({str(describe_device(spec.device)) for spec in piece.inputs if spec})
    symbols = [(symbol.name, symbol.is_positive) for symbol in piece.symbols]
    key = symbols, piece.inputs, steps, piece.outputs, piece.storages, piece.linears
    return Folder(cache_dir, "pieces", (key, devices, settings, inductor))


@signals.passing_on_errors
def load(folder: Folder) -> list[Compiled]:
    found = []
    for data in filter(None, map(folder.read, folder.names())):
        try:
            code, condition = pickle.loads(data)
            found.append((_torch.loads_compiled(code), condition))
        except Exception:
            scope.log.warning("A piece in %s does not load, and is compiled again", folder.path, exc_info=True)
    return found


@signals.passing_on_errors
def save(folder: Folder, function: Callable[..., Any], condition: str) -> None:
    try:
        contents = pickle.dumps((_torch.dumps_compiled(function), condition))
    except Exception:
        scope.log.warning("A piece is not saved to cache_dir, since torch cannot serialise it", exc_info=True)
    else:
        folder.write(digest(condition)[:32], contents)
