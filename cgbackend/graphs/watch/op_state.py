"""Replay a FULL graph only while every Python value that its split ops read during the capture is unchanged.

A graph freezes such values and addresses, and Dynamo has no guard on them. `reads.py` logs them.
"""

import contextvars
import functools
import operator
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from cgbackend import _torch
from cgbackend.engines import Captured
from cgbackend.engines.engine import data_ptr
from cgbackend.graphs.watch import reads
from cgbackend.graphs.watch.reach import Reach
from cgbackend.graphs.watch.reads import ABSENT, CONSTANTS, Read, Reads, Stop
from cgbackend.ops import registry
from cgbackend.ops.context import CURRENT, ForwardContext
from cgbackend.passes.shapes import Sym, substitute
from cgbackend.passes.trace import Kind, Trace, describe, facts
from cgbackend.scope import signals

Listen = Callable[[bool], None]
"""Turns watching on before a split op, and off after it."""
_WRITABLE = (reads.attribute, reads.named, reads.slot, reads.cell, reads.variable, reads.contents, operator.getitem)
_PATH_IS_GONE = (AttributeError, LookupError, TypeError, ValueError, RuntimeError)


class Unwatchable(Exception):
    pass


def watched(trace: Trace, args: Sequence[Any], capture: Callable[[Listen], Captured]) -> tuple[Captured, list[Read]]:
    """Capture, and log what the ops read. A replay would not repeat what they change, so that is undone and refused."""
    if not any(map(_bodies, trace.nodes)):
        return capture(lambda on: None), []
    seen = Reads()
    for arg in args:
        seen.places.note(arg)
    try:
        with _torch.compile_lock(), seen:  # Dynamo, in another thread, must not meet the hooks
            _note_roots(trace, seen)
            captured = capture(seen.listen)
    except Stop as stop:
        seen.fault = str(stop)
    finally:
        changed, has_moved = _undo(seen), seen.places.undo()
    if seen.fault:
        raise Unwatchable(f"{_ops(trace)} {seen.fault}")
    if has_moved:
        raise Unwatchable(f"{_ops(trace)} gives a tensor other memory or another shape on each call")
    if changed:
        name = next((read.key for read in changed if isinstance(read.key, str)), "a value")
        raise Unwatchable(f"{_ops(trace)} changes {name} on each call")
    return captured, list(seen.log.values())


def _bodies(node: fx.Node) -> list[Callable[[], Any]]:
    """For a split op's node, functions that give its Python without keeping it alive."""
    about = facts(node)
    if about.kind is not Kind.DECLARED or about.info is None or about.info.hides_nothing:
        return []
    if node.target is registry.call_split_op:
        return [lambda: registry.SPLIT_OPS[str(node.args[0])].target()]
    kernels = [
        kernel for name in sorted(about.probe.names if about.probe else ()) for kernel in _torch.python_kernels(name)
    ]
    return [weakref.ref(kernel) for kernel in kernels] or [lambda: None]


def _ops(trace: Trace) -> str:
    return " or ".join(list(dict.fromkeys(describe(node) for node in trace.nodes if _bodies(node)))[:3])


def _note_roots(trace: Trace, seen: Reads) -> None:
    seen.note(None, reads.called, functools.partial(getattr, CURRENT, "context", None))
    for node in {
        node.args[0] if node.target is registry.call_split_op else node.target: node for node in trace.nodes
    }.values():
        for body in _bodies(node):
            seen.note(None, reads.called, body)


def _undo(seen: Reads) -> list[Read]:
    """Put back the values that the ops changed, and return the reads of those."""
    changes = []
    for read in seen.log.values():
        if read.get in _WRITABLE:
            try:
                new = read.get(read.holder, read.key)
            except LookupError:
                continue  # its container's contents have changed
            if read.get is reads.contents:
                same = len(new) == len(read.value) and (
                    isinstance(read.holder, reads.SEQUENCES) or list(new) == list(read.value)
                )
            else:
                same = new is read.value or (isinstance(new, CONSTANTS) and _constant(new) == _constant(read.value))
            if not same:
                changes.append(read)
    for read in changes:
        _put_back(read)
    return changes


def _put_back(read: Read) -> None:
    holder, get, key, value = read
    if get is reads.contents:
        holder.clear()
        refill = holder.extend if isinstance(holder, list | deque) else holder.update
        refill(value)
    elif get is reads.variable:
        holder.set(value)
    elif get is reads.cell:
        holder.__closure__[key].cell_contents = value
    elif get is reads.slot and value is ABSENT:
        object.__delattr__(holder, key)
    elif get is reads.slot:
        object.__setattr__(holder, key, value)
    elif isinstance(holder, type):
        type.__setattr__(holder, key, value)
    else:
        names = reads.home(holder, key) if get is reads.attribute else holder
        if value is ABSENT:
            del names[key]
        else:
            names[key] = value


class Watch:
    """Repeats a capture's reads, and compares fingerprints of the values. It keeps none of the user's objects alive."""

    def __init__(
        self,
        trace: Trace,
        log: list[Read],
        hidden: Mapping[torch.UntypedStorage, bool],
        fixed: Collection[torch.UntypedStorage],
    ) -> None:
        """`hidden` has the storages that the ops found for themselves, each with whether they write it.

        `fixed` has those that the graph's inputs and a Runner's buffers already hold in place.
        """
        self.steps: list[tuple[int, reads.Getter, Any, Callable[[Any], Any], Any]] = []
        self.twins: list[tuple[int, int]] = []
        self.state: list[int] = []
        positions, missing = {id(None): 0}, set(hidden)
        fingerprint: Callable[[Any], Any]
        for holder, get, key, value in log:
            storage: Any = (
                value.untyped_storage() if isinstance(value, Tensor) and value.layout is torch.strided else None
            )
            staged = isinstance(holder, ForwardContext) and storage in fixed  # the graph's key has its shape
            if get is reads.contents or staged or id(holder) not in positions:
                continue
            position = len(self.steps) + 1
            if isinstance(value, CONSTANTS):
                fingerprint = _constant
            elif positions.setdefault(id(value), position) != position:
                self.twins.append((position, positions[id(value)]))
                fingerprint = callable  # any will do
            elif storage in hidden or storage in fixed:
                fingerprint = _address
                missing.discard(storage)
                if hidden.get(storage):
                    self.state.append(position)
            else:
                fingerprint = _fingerprint_for(value, key)
            self.steps.append((positions[id(holder)], get, key, fingerprint, fingerprint(value)))
        self.objects = list(positions.values())
        if missing:
            raise Unwatchable(f"{_ops(trace)} uses a tensor of {missing.pop().nbytes()} bytes from an unseen place")

    def _read(self) -> list[Any] | None:
        values: list[Any] = [None]
        for holder, get, key, fingerprint, expected in self.steps:
            value = get(values[holder], key)
            if fingerprint(value) != expected:
                return None
            values.append(value)
        return values

    def changed(self) -> bool:
        if not self.steps:
            return False
        try:
            values = self._read()
        except _PATH_IS_GONE as error:
            if signals.is_from_handler(error):
                raise
            return True
        # An op may compare with `is`, so one object must still be one, and two must still be two.
        if values is None or any(values[a] is not values[b] for a, b in self.twins):
            return True
        return len(set(map(id, map(values.__getitem__, self.objects)))) != len(self.objects)

    def written(self) -> list[Tensor]:
        values = self._read() or []
        return [values[position] for position in self.state]


def _constant(value: Any) -> Any:
    return type(value), repr(value) if isinstance(value, float) else value  # repr tells -0.0 from 0.0, and nan is nan


def _address(tensor: Tensor) -> Any:
    return data_ptr(tensor), tensor.shape, tensor.stride(), tensor.dtype, len(tensor.__dict__)


def _fingerprint_for(value: Any, key: Any) -> Callable[[Any], Any]:
    """What can be seen of a value, besides its parts, which have reads of their own."""
    if key == "__globals__":
        return type
    if isinstance(value, Tensor):
        return lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, len(tensor.__dict__))
    if isinstance(value, types.FunctionType):
        return lambda function: (function.__code__, len(function.__dict__))
    if isinstance(value, type):
        return lambda cls: (weakref.ref(cls), len(cls.__dict__))
    if isinstance(value, reads.SEQUENCES):
        return lambda items: (weakref.ref(type(items)), len(items))
    if isinstance(value, reads.KEYED):
        return lambda items: (weakref.ref(type(items)), tuple(items))
    if isinstance(value, types.ModuleType | types.BuiltinFunctionType) or reads.is_library_object(value):
        return weakref.ref if type(value).__weakrefoffset__ else _constant
    return lambda value: weakref.ref(type(value))


def stale_read(trace: Trace) -> Callable[..., Any] | None:
    """While Dynamo compiles: what to call in the graph's place, if it shares a changing Python value with a split op.

    The compiled code reads such values before the graph runs and writes them afterwards, with every op in between.
    A rehearsal sees what an op does on the path that it takes, however it is spelled. `Reach` covers the other paths.
    """
    ops = [body() for node in trace.nodes for body in _bodies(node)]
    if not ops:
        return None
    reach = Reach([*ops, getattr(CURRENT, "context", None)])
    writes = _torch.deferred_writes()
    shared = {place: label for place, label in _torch.values_read().items() if reach.may_change(*place)}
    if not writes and not shared:
        return None
    log, changes = contextvars.copy_context().run(_rehearse, trace)  # a variable that it sets cannot be unset
    owners = {id(read.value): read.holder for read in log if read.key == "__dict__"}
    # A rehearsal takes a list to be read once the op holds its owner, so lists are left to `Reach`.
    seen = {_place(read, owners) for read in log if not isinstance(read.holder, list)}
    seen |= {(holder, None) for holder, _ in seen}
    for place, label in writes.items():
        if place in seen or reach.includes(*place):
            return functools.partial(_refuse_write, label)
    for read in changes:
        if changed := shared.get(_place(read, owners)):
            return functools.partial(_refuse_read, changed)
    return None


def stale_read_in_whole(gm: fx.GraphModule) -> Callable[..., Any] | None:
    """The same for a graph that has no Trace, and so cannot be rehearsed."""
    names = {str(node.args[0]) for node in gm.graph.nodes if node.target is registry.call_split_op}
    reach = Reach([registry.SPLIT_OPS[name].target() for name in names])
    written = (label for place, label in _torch.deferred_writes().items() if reach.includes(*place))
    return next((functools.partial(_refuse_write, label) for label in written), None) if names else None


def _place(read: Read, owners: Mapping[int, Any]) -> tuple[int, str | None]:
    """In the terms of `deferred_writes`. `owners` has, by the id of a `__dict__`, the object that it belongs to."""
    holder = owners.get(id(read.holder), read.holder)
    if read.get is reads.cell:
        holder = holder.__closure__[read.key]
    elif isinstance(holder, types.ModuleType):
        holder = vars(holder)
    return id(holder), read.key if isinstance(read.key, str) else None


def _rehearse(trace: Trace) -> tuple[list[Read], list[Read]]:
    """Run the ops on fake tensors, as far as they get. Returns their reads, and those of what they changed."""

    def fake(arg: Any) -> Any:
        if isinstance(arg, Sym):
            return substitute(arg.expr, trace.hints)
        if isinstance(arg, fx.Node) and (spec := facts(arg).spec):
            return torch.empty(spec.replace(trace.hints).shape, dtype=spec.dtype, device=spec.device)
        return arg

    with Reads(by_name=True) as seen:
        try:
            _note_roots(trace, seen)
            for node in trace.nodes:
                for body in _bodies(node)[-1:]:
                    with _torch.without_data():
                        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), fake)
                        seen.listen(True)
                        body()(*args[node.target is registry.call_split_op :], **kwargs)
                        seen.listen(False)
        except (Exception, Stop):
            seen.listen(False)
    seen.places.undo()
    return list(seen.log.values()), _undo(seen)


def _refuse_read(changed: str, *args: Any) -> None:
    raise ValueError(
        f"the compiled code reads {changed}, which a split op changes, but Dynamo makes that read before the op has "
        "run. Return the value from the op, keep it in a tensor that the op takes, or read it after calling the model"
    )


def _refuse_write(written: str, *args: Any) -> None:
    raise ValueError(
        f"the compiled code sets {written}, which a split op reads, but Dynamo makes that write only after the op has "
        "run. Set it before calling the model, pass it to the op as an argument, or read it from forward_context()"
    )
