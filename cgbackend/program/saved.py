"""Compiled pieces in the cache folder, and which pieces another process can compile or use."""

import logging
import pickle
from collections.abc import Callable
from typing import Any

from cgbackend import _torch, scope
from cgbackend.cache_dir.describe import NotPortable, check_targets, describe_target
from cgbackend.cache_dir.folder import Folder, describe_device
from cgbackend.cache_dir.root import Root
from cgbackend.passes.pieces import Piece
from cgbackend.program.recipe import as_entry
from cgbackend.scope import signals

Compiled = tuple[Callable[..., Any], Callable[..., bool]]
"""A function, and the test of whether it holds for some sizes."""


def portable_key(root: Root | None, piece: Piece, settings: Any) -> Any:
    """Plain data for all that shapes a piece's code, or None if that takes in Python code of this process."""
    try:
        steps = [(step.op, describe_target(step.target), step.scope, step.text) for step in piece.steps]
        check_targets([step.target for step in piece.steps], [step.body for step in piece.steps if step.body])
        inductor = _torch.inductor_settings()
        if any(map(callable, _torch.tree_leaves((settings, inductor)))):
            raise NotPortable("Python code among Inductor's settings, such as a custom pass")
    except NotPortable as error:
        scope.log.log(level_for(root), "A piece is not saved to cache_dir, since it has %s", error)
        return None
    devices = sorted({str(describe_device(spec.device)) for spec in piece.inputs if spec})
    symbols = [(symbol.name, symbol.is_positive) for symbol in piece.symbols]
    return symbols, piece.inputs, steps, piece.outputs, piece.storages, piece.linears, devices, settings, inductor


def level_for(root: Root | None) -> int:
    """At which to log that something is not saved. Whoever names a folder counts on it."""
    return logging.INFO if root is None or root.is_default else logging.WARNING


def load(folder: Folder) -> list[Compiled]:
    found = []
    for name in folder.names():
        if (contents := folder.read(name)) and (compiled := loads(contents)):
            found.append(compiled)
            folder.touch(name)
    return found


@signals.passing_on_errors
def loads(contents: bytes) -> Compiled | None:
    try:
        code, condition = pickle.loads(contents)
        return _torch.loads_compiled(code), _torch.size_test(condition)
    except Exception:
        scope.log.warning("A saved piece does not load, and is compiled again", exc_info=True)
        return None


@signals.passing_on_errors
def save(folder: Folder, function: Callable[..., Any], condition: str) -> None:
    try:
        name, contents = as_entry(function, condition)
    except Exception:
        message = "A piece is not saved to cache_dir, since torch cannot serialise it"
        scope.log.log(level_for(folder.root), message, exc_info=True)
    else:
        folder.write(name, contents)
