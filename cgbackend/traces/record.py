"""Ask Dynamo for a trace, and sort what it assumed by how often that must be checked."""

import contextlib
import functools
import re
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import fx

from cgbackend import _torch, scope
from cgbackend._torch import Check, Compare
from cgbackend.config import Config
from cgbackend.graphs.watch.op_state import stale_read, stale_read_in_whole
from cgbackend.passes.probe import Unsupported
from cgbackend.passes.trace import Trace, facts
from cgbackend.program.whole import Whole
from cgbackend.scope import progress
from cgbackend.traces.script import Script, write_script

STEP = "L['step']"
_WEIGHT_TABLE = re.compile(r"\._(parameters|buffers)\b")
_WHOLE_REGISTRY = re.compile(r"(len\()?G\['\w+'\]\._CAN_RECORD_REGISTRY\)?")
"""transformers adds to it each class of model that is built, and a step looks up its own. Each entry that it reads
has a check. One of the whole would cost a model its traces whenever another kind is loaded."""


class Frontend(Protocol):
    """What differs between `enable` and a Runner."""

    config: Config
    limit: int
    """The most traces of one model."""

    def identity(self, model: Any) -> Any:
        """Plain data for whatever shapes a trace and is not among its checks. It also keeps models apart on disk."""

    def settings(self, step: Any) -> contextlib.AbstractContextManager[Any]:
        """In force while Dynamo traces this step."""

    def lower(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Trace | None:
        """None if the graph has shown that the call must be traced again, under what `settings` now gives."""

    def plan(self, trace: Trace) -> Any:
        """What the caller runs for this trace."""


@dataclass
class Record:
    """One trace, with no reference to the model that it was made from."""

    graph: Trace | Whole
    step: Script
    """Reads the step's own values and the thread's settings."""
    model: Script
    """Reads all else: the model's settings, its weights, and the functions that it calls."""
    weights: Script
    """The part of `model` that is about tensors."""
    num_inputs: int
    """The graph's. The scripts read them, and after them the lists that the model appends to."""
    finish: types.CodeType
    globals: dict[str, Any]
    changes: list[str]
    """The expressions of the Python objects that a call changes, other than by appending."""
    appends: list[str]
    sources: list[str]
    """For the traced functions: the names of their modules, or the paths of the files that are no module's."""
    unguarded: Script | str | None
    """For `cache_dir`: reads what the trace took without a check, or says why nothing can."""

    @property
    def model_changes(self) -> list[str]:
        return [text for text in self.changes if STEP not in text]

    @functools.cached_property
    def has_side_effects(self) -> bool:
        """Whether the call may change anything but the step's own arguments."""
        if isinstance(self.graph, Whole):
            return True
        written, inputs = self.graph.written_roots(), self.graph.inputs
        writes = any(inputs[index].node in written for index in self.model.inputs if index < len(inputs))
        return writes or bool(self.model_changes or self.appends)

    @functools.cached_property
    def can_be_repeated(self) -> bool:
        """Whether a call that stopped halfway has changed nothing. Python's side effects come after the graph."""
        if isinstance(self.graph, Whole) or self.is_random or self.runs_user_code:
            return False
        return not any(root.op == "placeholder" for root in self.graph.written_roots())

    @functools.cached_property
    def is_random(self) -> bool:
        if isinstance(self.graph, Whole):
            return True
        return any(probe.random for node in self.graph.nodes if (probe := facts(node).probe))

    @functools.cached_property
    def runs_user_code(self) -> bool:
        return isinstance(self.graph, Whole) or any(facts(node).runs_user_code for node in self.graph.nodes)


def make_record(frontend: Frontend, code: types.CodeType, names: dict[str, Any], to_save: bool) -> Record:
    """The caller holds the compile lock. Raises as `_torch.trace` does."""
    with progress.doing("Tracing the model"):
        record = None
        while record is None:
            with frontend.settings(names["step"]):
                record = _try_to_record(frontend, code, names, to_save)
    scope.count("traces")
    return record


def _try_to_record(frontend: Frontend, code: types.CodeType, names: dict[str, Any], to_save: bool) -> Record | None:
    def backend(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Trace | Whole | None:
        try:
            trace = frontend.lower(gm, example_inputs)
        except Unsupported as unsupported:
            if refuse := stale_read_in_whole(gm):
                refuse()
            return Whole(gm, example_inputs, frontend.config, unsupported)
        if trace is not None and (refuse := stale_read(trace)):
            refuse()
        return trace

    tracing = _torch.trace(code, names, backend)
    if tracing.graph is None:
        return None
    # A trace that appends to a list assumes the list's length, and so would serve one call only.
    lists = {text: value for text, value in tracing.changed.items() if _torch.is_list(value) and STEP not in text}
    blind = _without_reading(lists, tracing, code, names, backend) if lists else None
    return _record(tracing, [], to_save) if blind is None else _record(blind, list(lists), to_save)


def _without_reading(
    lists: dict[str, Any], first: _torch.Tracing, code: types.CodeType, names: dict[str, Any], backend: _torch.Backend
) -> _torch.Tracing | None:
    """A trace that holds for any contents of the lists, unless the model does more with them than append."""
    try:
        second = _torch.trace(code, names, backend, list(lists.values()))
    except _torch.TracingError:
        return None
    # A stand-in is no list, which a model could notice with `isinstance`.
    fills_all = all(f"L['appended'][{index}]" in second.changed for index in range(len(lists)))
    return second if fills_all and second.ops == first.ops else None


def _record(tracing: _torch.Tracing, lists: list[str], to_save: bool) -> Record:
    checks = [check for check in _with_real_lists(tracing.checks, lists) if _matters(check.text)]
    inner = tracing.graph.inner if isinstance(tracing.graph, Trace) else []
    graph_inputs = [*tracing.inputs, *(tracing.inputs[index] + path for index, path in inner)]
    inputs = dict(enumerate([*graph_inputs, *lists]))
    step_inputs = {index: text for index, text in inputs.items() if STEP in text}
    model_inputs = {index: text for index, text in inputs.items() if STEP not in text}
    model = [check for check in checks if STEP not in check.text]
    scripts = (
        write_script([*_torch.ambient_checks(), *(check for check in checks if STEP in check.text)], step_inputs),
        write_script(model, model_inputs),
        write_script(_about_tensors(model), model_inputs),
    )
    unguarded = _unguarded_script(tracing.unguarded) if to_save else None
    used = {name for script in (*scripts, unguarded) if isinstance(script, Script) for name in script.code.co_consts}
    used.update(tracing.finish.co_names)
    return Record(
        tracing.graph,
        *scripts,
        len(graph_inputs),
        tracing.finish,
        {name: value for name, value in (tracing.globals | tracing.unguarded.operands).items() if name in used},
        [text for text in tracing.changed if not _is_about_stand_ins(text)],
        lists,
        _sources({code.co_filename for code in tracing.code}),
        unguarded,
    )


def _sources(paths: set[str]) -> list[str]:
    """A lazy module imports at any look-up of its own, so that is gone around."""
    loaded = {name: module for name, module in sys.modules.copy().items() if issubclass(type(module), types.ModuleType)}
    files = {name: object.__getattribute__(module, "__dict__").get("__file__") for name, module in loaded.items()}
    modules = {path: name for name, path in reversed(files.items()) if isinstance(path, str)}
    return sorted(modules.get(path, path) for path in paths)


def _unguarded_script(unguarded: _torch.Unguarded) -> Script | str:
    checks = [Check(text) for text in unguarded.texts if _matters(text)]
    return unguarded.obstacle or write_script(checks, {})


def _with_real_lists(checks: list[Check], lists: list[str]) -> list[Check]:
    """Dynamo noted each path that led to a stand-in. Those paths must go on leading to one list, of its own."""
    for index, text in enumerate(lists):
        stand_in = f" is L['lists'][{index}]"
        checks = [c._replace(text=c.text.replace(stand_in, f" is {text}")) for c in checks]
        checks += [Check(f"type({text})"), *(Check(f"{text} is {other}") for other in lists[:index])]
    return checks


def _matters(text: str) -> bool:
    return not _is_about_stand_ins(text) and not _WHOLE_REGISTRY.fullmatch(text)


def _is_about_stand_ins(text: str) -> bool:
    return "L['lists']" in text or "L['appended']" in text


def _about_tensors(checks: list[Check]) -> list[Check]:
    """Tensors, the other names that they have, such as a tied weight's, and the absent ones, such as a bias."""
    tensors = {check.text for check in checks if check.compare is Compare.TENSOR}
    return [c for c in checks if _WEIGHT_TABLE.search(c.text) or not tensors.isdisjoint(c.text.split(" is "))]
