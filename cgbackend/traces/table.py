"""A model's traces. A call finds the one whose checks hold, and only a miss asks Dynamo."""

import functools
import itertools
import operator
import re
import reprlib
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from cgbackend import _torch, scope
from cgbackend.passes.trace import short_name
from cgbackend.program.schedule import picker
from cgbackend.program.whole import Whole
from cgbackend.scope import collector, signals, strict
from cgbackend.scope.reasons import Reason
from cgbackend.traces.budget import Budget
from cgbackend.traces.record import Frontend, Record, make_record
from cgbackend.traces.saved import SavedTraces
from cgbackend.traces.script import Script
from cgbackend.traces.snapshot import snapshot

Names = dict[str, Any]
"""What is traced is `call(model, step)`, and these are the three. The step holds all that each call brings anew."""

MAX_SPOILED = 4
"""After this many traces that their own side effects made invalid, no more of the kind are made."""
_MAX_KEYS = 4096


class Checks:
    """A script with what it read from the call that it was made for."""

    def __init__(self, script: Script, namespace: dict[str, Any], names: Names) -> None:
        self.script, self.read = script, types.FunctionType(script.code, namespace)
        values, objects, tensors, _ = self.read(names)
        self.values = snapshot(values)
        self.objects = [_reference(value) for value in objects]
        self.tensor_kinds = [(tensor.dtype, tensor.device) for tensor in tensors]
        self.tensors_match = _torch.tensor_checker(tensors, script.layouts)

    def match(self, names: Names) -> tuple[Any, ...] | None:
        """The script's inputs, or None if something has changed."""
        try:
            values, objects, tensors, inputs = self.read(names)
            same = values == self.values and all(map(operator.is_, objects, map(operator.call, self.objects)))
            return inputs if same and self.tensors_match(*tensors) else None
        except Exception as error:  # a path that no longer leads anywhere, or to something that cannot be compared
            if signals.is_from_handler(error):
                raise
            return None

    def changed_values(self, names: Names) -> list[str] | None:
        """The expressions whose values differ. None if they cannot all be read."""
        try:
            pairs = zip(self.script.values, self.read(names)[0], self.values, strict=True)
            return [text for text, found, wanted in pairs if found != wanted]
        except Exception:
            return None

    def differences(self, names: Names) -> list[str] | None:
        """What has changed, in words. None if the checks cannot all be read."""
        script = self.script
        try:
            values, objects, tensors, _ = self.read(names)
            found = [
                f"`{text}` {_change(now, then)}"
                for text, now, then in zip(script.values, values, self.values, strict=True)
                if now != then
            ]
            for text, now, then in zip(script.objects, objects, self.objects, strict=True):
                if now is not then():
                    found.append(f"`{text}` is another object")
            for text, tensor, kind, layout in zip(
                script.tensors, tensors, self.tensor_kinds, script.layouts, strict=True
            ):
                if (tensor.dtype, tensor.device) != kind:
                    found.append(f"`{text}` is {tensor.dtype} on {tensor.device}, and was {kind[0]} on {kind[1]}")
                elif not _fits(tensor.shape, layout[0]):
                    found.append(f"`{text}` has shape {list(tensor.shape)}, and had {layout[0]}".replace("None", "any"))
                elif not _fits(tensor.stride(), layout[1]):
                    found.append(f"`{text}` has strides {list(tensor.stride())}")
        except Exception:
            return None
        return [re.sub(r"\bstep\[1\]\['(\w+)'\]", r"\1", short_name(text)) for text in found]


def _change(now: Any, then: Any) -> str:
    if isinstance(now, set) and isinstance(then, set):
        return f"gained {list(now - then)} and lost {list(then - now)}"
    if isinstance(now, types.CodeType) and isinstance(then, types.CodeType):
        return f"is that of {now.co_qualname}, and was that of {then.co_qualname}"
    return f"is {reprlib.repr(now)}, and was {reprlib.repr(then)}"


def _fits(sizes: Sequence[int], pattern: Sequence[int | None]) -> bool:
    return len(sizes) == len(pattern) and all(want in (None, size) for size, want in zip(sizes, pattern, strict=True))


def _reference(value: Any) -> Callable[[], Any]:
    """A trace should not keep a replaced layer alive."""
    try:
        return weakref.ref(value)
    except TypeError:
        return itertools.repeat(value).__next__  # as `lambda: value`, which would cost each step a Python call


class Traced:
    """A record, bound to this process's objects."""

    def __init__(self, record: Record, frontend: Frontend, names: Names) -> None:
        self.record, namespace = record, _torch.guard_scope(record.globals)
        self.step, self.model, self.weights = (
            Checks(script, namespace, names) for script in (record.step, record.model, record.weights)
        )
        order = [*record.step.inputs, *record.model.inputs]
        positions = sorted(range(len(order)), key=order.__getitem__)
        self.pick_args, self.pick_lists = picker(positions[: record.num_inputs]), picker(positions[record.num_inputs :])
        self.finish = types.FunctionType(record.finish, record.globals)
        self.finish_names = {*record.finish.co_names, *(c for c in record.finish.co_consts if isinstance(c, str))}
        self.can_change_model = bool(record.model_changes) or record.runs_user_code
        self.graph: Any = record.graph if isinstance(record.graph, Whole) else frontend.plan(record.graph)

    def is_spoiled(self, names: Names) -> bool:
        """The trace would serve this call, but for what its own side effects have changed."""
        own = self.record.model_changes
        changed = self.model.changed_values(names) if own and self.step.match(names) is not None else None
        return bool(changed) and all(any(name in text for name in own) for text in changed or ())


class Hit(NamedTuple):
    traced: Traced
    args: Sequence[Any]
    """The graph's inputs."""
    lists: Sequence[Any]

    def result(self, names: Names, outputs: Sequence[Any]) -> Any:
        """The call's result, from the graph's outputs. This is also where Python side effects happen."""
        appended: list[list[Any]] = [[] for _ in self.lists]
        result = self.traced.finish(names["call"], names["model"], names["step"], self.lists, appended, outputs)
        for target, items in zip(self.lists, appended, strict=True):
            target.extend(items)
        return result


class _Recent:
    """The trace that last served one key."""

    traced: Traced | None = None


class Table:
    def __init__(self, frontend: Frontend) -> None:
        self.frontend, self.code = frontend, _torch.entry_code()
        self.traces: list[Traced] = []
        self.recent = functools.lru_cache(_MAX_KEYS)(lambda key: _Recent())
        self.saved = SavedTraces(frontend)
        self.budget = Budget()

    def find(self, names: Names, key: Hashable = None, checked: dict[Traced, Any] | None = None) -> Hit | None:
        """The trace that last served `key` is tried first.

        `checked` belongs to a run of calls between which nothing else can change the model. It has the traces that
        were found to fit the model, with the inputs that it gave them.
        """
        recent = self.recent(key)
        tried = recent.traced  # another thread may replace it
        if tried is not None and (hit := _match(tried, names, checked)):
            self.budget.earn()
            return hit
        for traced in self.traces:
            if traced is not tried and (hit := _match(traced, names, checked)):
                recent.traced = traced
                self.budget.earn()
                return hit
        return None

    def find_by_weights(self, traced: Traced, names: Names) -> Hit | None:
        """For a caller who vouches for the model's Python values."""
        step, model = traced.step.match(names), traced.weights.match(names)
        return None if step is None or model is None else _hit(traced, step + model)

    @signals.passing_on_errors
    @scope.preparing()
    def add(self, names: Names, key: Hashable = None) -> Hit | Reason:
        """After a miss: load the trace or make it. Returns the reason if the call must do without one.

        Raises `_torch.TracingError` if the call is not one graph.
        """
        if setting := _torch.why_not_trace():
            return _noted(Reason.COMPILER_OFF, setting)
        with _torch.compile_lock(), collector.paused():
            if hit := self.find(names, key):  # another thread has just added it
                return hit
            spoiled = [traced for traced in self.traces if traced.is_spoiled(names)]
            if len(spoiled) >= MAX_SPOILED:
                return _noted(Reason.SELF_CHANGING, ", ".join(map(short_name, spoiled[-1].record.model_changes[:3])))
            if len(self.traces) >= self.frontend.limit:
                return _noted(Reason.TOO_MANY_TRACES, f"the limit is {self.frontend.limit}")
            if not self._can_afford(names):
                known = scope.detail(Reason.KEEPS_CHANGING)  # finding it out takes as long as a step
                return _noted(Reason.KEEPS_CHANGING, known or _why_none_fits(self.traces[-2:], names))
            folder = self.saved.folder(names)
            for name, record in self.saved.matching(folder, names) if folder else ():
                if folder and (hit := self._keep(record, names, key)):
                    folder.touch(name)
                    return hit
            strict.refuse_preparing("trace the model", lambda: _why_none_fits(self.traces, names))
            try:
                record = make_record(self.frontend, self.code, names, to_save=folder is not None)
            except _torch.UnknownGuard as unknown:
                return _noted(Reason.UNCHECKABLE, str(unknown))
            if (hit := self._keep(record, names, key)) and folder:
                self.saved.save(folder, record, names)
            return hit or _noted(Reason.UNCHECKABLE, "they do not hold for the call that was traced")

    def _can_afford(self, names: Names) -> bool:
        """A trace for a new kind of call is free. One that replaces another, since the model has changed, is not."""
        if scope.is_warming_up() or scope.current().strict:
            return True
        return all(traced.step.match(names) is None for traced in self.traces) or self.budget.spend()

    def _keep(self, record: Record, names: Names, key: Hashable) -> Hit | None:
        traced = Traced(record, self.frontend, names)
        if hit := _match(traced, names, None):
            self.traces.append(traced)
            self.recent(key).traced = traced
        return hit


def _why_none_fits(traces: list[Traced], names: Names) -> str:
    if not traces:
        return "it has not been traced yet"
    pairs = [(traced.step.differences(names), traced.model.differences(names)) for traced in traces]
    readable = [step + model for step, model in pairs if step is not None and model is not None]
    nearest = min(readable, key=len, default=[])
    return "no trace fits this call" + (f". Against the nearest: {'; '.join(nearest[:3])}" if nearest else "")


def _match(traced: Traced, names: Names, checked: dict[Traced, Any] | None) -> Hit | None:
    step = traced.step.match(names)
    if step is None:
        return None
    model = None if checked is None else checked.get(traced)
    if model is None:
        model = traced.model.match(names)
        if model is None:
            return None
        if checked is not None and traced.can_change_model:
            checked.clear()
        elif checked is not None:
            checked[traced] = model
    return _hit(traced, step + model)


def _hit(traced: Traced, inputs: tuple[Any, ...]) -> Hit:
    return Hit(traced, traced.pick_args(inputs), traced.pick_lists(inputs))


def _noted(reason: Reason, detail: str) -> Reason:
    scope.note(reason, detail)
    return reason
