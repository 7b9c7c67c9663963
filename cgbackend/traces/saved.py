"""Traces in `cache_dir`.

A saved trace keeps its checks. Where they compared objects of the process that made it, such as classes and code, the
entry holds their descriptions. The trace is loaded only if this process's objects have the same ones.
"""

import dataclasses
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cgbackend import _torch, scope
from cgbackend.cache_dir.contents import Contents
from cgbackend.cache_dir.describe import NotPortable, check_targets, describe, is_namespace
from cgbackend.cache_dir.folder import Folder, describe_device, digest
from cgbackend.cache_dir.root import find_root
from cgbackend.ops import registry
from cgbackend.ops.split import describe_split_op, split_op_key
from cgbackend.passes.trace import Trace
from cgbackend.program import pickling
from cgbackend.program.saved import level_for
from cgbackend.traces.op_shapes import op_shapes
from cgbackend.traces.record import Frontend, Record
from cgbackend.traces.script import Script


class SavedTrace(NamedTuple):
    record: Record
    """Without its graph, which is unpickled only for a hit."""
    graph: bytes
    fingerprint: str
    split_ops: list[str]
    """The keys of the split ops that the checks come across, in their order."""
    unguarded: str
    """A digest of what the trace took without a check."""
    op_shapes: str


class SavedTraces:
    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.read: dict[Path, SavedTrace | None] = {}

    def matching(self, folder: Folder, names: dict[str, Any]) -> Iterator[tuple[str, Record]]:
        """The records that describe this call, with their entries' names. Its sizes have still to be checked."""
        for name in folder.names():
            path = folder.path / name
            try:
                if path not in self.read:
                    data = folder.read(name)
                    self.read[path] = None if data is None else pickling.loads(data)
                entry = self.read[path]
                record = entry and _load(entry, names)
            except Exception as error:  # it names a module, an op or an attribute that this process lacks
                scope.log.debug("%s does not fit: %r", path, error)
                continue
            if record:
                yield name, record

    def save(self, folder: Folder, record: Record, names: dict[str, Any]) -> None:
        level = level_for(folder.root)
        try:
            entry = _entry(record, names)
            contents = pickling.dumps(entry)
        except NotPortable as error:
            scope.log.log(level, "A trace is not saved to cache_dir, since it depends on %s", error)
        except Exception:
            scope.log.log(
                level, "A trace is not saved to cache_dir, since it cannot be described or pickled", exc_info=True
            )
        else:
            # Dynamo numbers some globals by how much it has traced before.
            texts = re.sub(r"___\d+", "", repr([(s.values, s.layouts) for s in (record.step, record.model)]))
            folder.write(digest((entry.fingerprint, entry.unguarded, entry.op_shapes, texts))[:32], contents)

    def folder(self, names: dict[str, Any]) -> Folder | None:
        config = self.frontend.config
        if (root := find_root(config.cache_dir)) is None:
            return None
        ops = sorted((name, i.support, i.filler_safe, i.collective) for name, i in registry.OPS.items())
        key = config.shared(), ops, _torch.dynamo_settings(), self.frontend.identity(names["model"])
        return Folder(root, "traces", key)


def _entry(record: Record, names: dict[str, Any]) -> SavedTrace:
    trace = record.graph
    if not isinstance(trace, Trace):
        raise NotPortable(f"a graph that runs whole: {trace.reason}")
    _check_portable(record, trace)
    fingerprint, split_ops = _fingerprint(record, names)
    if missing := pickling.split_op_keys(trace).difference(split_ops):
        raise NotPortable(f"the split op {registry.SPLIT_OPS[missing.pop()].name}")
    unguarded = _unguarded(record, names, split_ops)
    without_graph = dataclasses.replace(record, graph=None)  # type: ignore[arg-type]
    return SavedTrace(
        without_graph, pickling.dumps_trace(trace), fingerprint, split_ops, unguarded, digest(op_shapes(trace))
    )


def _check_portable(record: Record, trace: Trace) -> None:
    check_targets([node.target for node in trace.nodes], trace.modules.values())
    # A saved trace would read a copy of them. Those that Python makes for a named tuple never change.
    if any(is_namespace(v) and not v.get("__name__", "").startswith("namedtuple_") for v in record.globals.values()):
        raise NotPortable("the globals of a function that belongs to no imported module")


def _load(entry: SavedTrace, names: dict[str, Any]) -> Record | None:
    if not _fits(entry.record.step, entry.record, names):
        return None
    fingerprint, split_ops = _fingerprint(entry.record, names)
    # In this order, since the second calls functions that only a trace of this very model would have called.
    if fingerprint != entry.fingerprint or _unguarded(entry.record, names, split_ops) != entry.unguarded:
        return None
    trace = pickling.loads_trace(entry.graph, dict(zip(entry.split_ops, split_ops, strict=True)))
    return dataclasses.replace(entry.record, graph=trace) if digest(op_shapes(trace)) == entry.op_shapes else None


def _read(script: Script, record: Record, names: dict[str, Any]) -> Any:
    return types.FunctionType(script.code, _torch.guard_scope(record.globals))(names)


def _fits(script: Script, record: Record, names: dict[str, Any]) -> bool:
    """A quick look at the step's tensors, which tells a prompt's trace from a decode step's."""
    tensors = _read(script, record, names)[2]
    return all(_fixed_part(t, layout) == layout for t, layout in zip(tensors, script.layouts, strict=True))


def _fixed_part(tensor: Tensor, layout: _torch.Layout) -> Any:
    return tuple(
        [None if wanted is None else size for size, wanted in zip(sizes, pattern, strict=True)]
        for sizes, pattern in zip((tensor.shape, tensor.stride()), layout, strict=True)
    )


def _fingerprint(record: Record, names: dict[str, Any]) -> tuple[str, list[str]]:
    """A digest of all that the trace depends on, as it is now, and the keys of the split ops among that."""
    found: list[Any] = list(map(_source_digest, record.sources))
    found += [describe(value) for name, value in record.globals.items() if not name.startswith("__builtins")]
    describer = _Describer()
    for script in (record.step, record.model):
        values, objects, tensors, _ = _read(script, record, names)
        identities = list(map(id, objects))
        found += [*map(describer, (*values, *objects)), *map(identities.index, identities)]
        found += [describe_device(device) for device in sorted({tensor.device for tensor in tensors}, key=str)]
        for tensor, layout in zip(tensors, script.layouts, strict=True):
            found += [*map(describer, _torch.tensor_kind(tensor)), _fixed_part(tensor, layout)]
    return digest(found), describer.split_ops


def _unguarded(record: Record, names: dict[str, Any], split_ops: list[str]) -> str:
    """A digest of what the trace took without a check, and of all that its classes and functions hold."""
    if not isinstance(record.unguarded, Script):
        raise NotPortable(record.unguarded)
    found: list[Any] = []
    for script in (record.step, record.model, record.unguarded):
        values, objects, tensors, _ = _read(script, record, names)
        found += [*values, *map(type, tensors), *(value for value in objects if callable(value))]
    contents = Contents()
    portable = [value for value in found if type(value) is not str or value not in split_ops]
    return digest((contents.digest(portable), contents.subclass_tests()))


class _Describer:
    """Most values are the same few classes, so each is described once."""

    def __init__(self) -> None:
        self.seen: dict[int, tuple[Any, str]] = {}
        self.split_ops: list[str] = []

    def __call__(self, value: Any) -> str:
        if id(value) not in self.seen:
            self.seen[id(value)] = value, digest(self._describe(value))[:16]
        return self.seen[id(value)][1]

    def _describe(self, value: Any) -> Any:
        key = split_op_key(value) if isinstance(value, torch.nn.Module) else value
        if type(key) is not str or key not in registry.SPLIT_OPS:
            return describe(value)
        self.split_ops.append(key)
        declaration = describe_split_op(key) | {"module_id": None}
        return declaration, describe(registry.SPLIT_OPS[key].like)


def _source_digest(source: str) -> str | None:
    path = getattr(sys.modules.get(source), "__file__", None) or source
    return digest(Path(path).read_bytes()) if Path(path).is_file() else None
