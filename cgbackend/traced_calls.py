"""Call a model's forward through our own table of traces, on the drop-in path. This is how `enable` calls it."""

import contextlib
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from cgbackend import _torch, counters, sources, strict
from cgbackend.config import Config
from cgbackend.disk.describe import outline
from cgbackend.dropin import DropIn, compile_graph
from cgbackend.passes.lower import lower
from cgbackend.passes.trace import Trace
from cgbackend.reasons import Reason
from cgbackend.traces.table import Hit, Table

_IN_PARTS = (Reason.GRAPH_BREAK, Reason.UNCHECKABLE)


def _call(forward: Callable[..., Any], step: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    return forward(*step[0], **step[1])


class _Frontend:
    limit = 128

    def __init__(self, config: Config) -> None:
        self.config = config

    def identity(self, model: Any) -> Any:
        return outline(model)

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def lower(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Trace:
        return lower(gm, example_inputs, self.config.splitting_ops)

    def plan(self, trace: Trace) -> DropIn:
        return DropIn(trace, self.config, "the model's forward")


class TracedCalls:
    """Calls a model's forward through its table of traces. Dynamo makes the calls that are not one graph."""

    def __init__(self, model: torch.nn.Module, config: Config) -> None:
        self.model, self.table = model, Table(_Frontend(config))
        self.not_one_graph: dict[Hashable, Reason] = {}
        """The kinds of call that Dynamo makes, and why."""
        self.code = _call.__code__.replace(co_name=self.table.code.co_name)
        function = types.FunctionType(self.code, {"__name__": __name__, "__builtins__": __builtins__})
        self.in_parts = _torch.compile_in_parts(function, _backend_for(config), _Frontend.limit)

    def __call__(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        checked: dict[Any, Any] | None = None,
    ) -> Any:
        """Give one `checked` dict, empty at first, to a run of steps between which nothing can change the model."""
        names = {"call": _call, "model": forward, "step": (args, kwargs)}
        hit = self.table.find(names, None, checked)
        if hit is None:
            if checked:
                checked.clear()  # what runs next may change the model
            return self._miss(names, _kind(self.model, args, kwargs))
        return hit.result(names, hit.traced.graph(*hit.args))

    def trace_only(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hit | Reason:
        """The call's trace, or the reason that it has none. Nothing runs."""
        names = {"call": _call, "model": forward, "step": (args, kwargs)}
        return self.table.find(names) or self._add(names, _kind(self.model, args, kwargs))

    def _add(self, names: dict[str, Any], kind: Hashable) -> Hit | Reason:
        try:
            return self.not_one_graph.get(kind) or self.table.add(names)
        except _torch.TracingError as error:
            cause = str(error).strip().partition("\n")[0]
            counters.note(Reason.GRAPH_BREAK, f"{sources.model_line(_torch.frames_of(error))}: {cause}".lstrip(": "))
            return Reason.GRAPH_BREAK

    def _miss(self, names: dict[str, Any], kind: Hashable) -> Any:
        found = self._add(names, kind)
        if not isinstance(found, str):
            return found.result(names, found.traced.graph(*found.args))
        strict.refuse_fallback(found)
        if found not in _IN_PARTS:
            result = _call(names["model"], names["step"])
            if found != Reason.COMPILER_OFF:
                counters.count_uncaptured(found)
            return result
        with _torch.compile_lock():
            pass  # torch 2.11 refuses to enter a compiled function while another thread is inside Inductor
        result = self.in_parts(names["model"], names["step"])
        self.not_one_graph[kind] = found  # only now, since a call that is simply wrong cannot be traced either
        if found == Reason.GRAPH_BREAK:
            counters.count_reason(found)
        return result

    def forget(self) -> None:
        self.table = Table(self.table.frontend)
        _torch.forget_frames(self.code)


@functools.lru_cache(64)
def _backend_for(config: Config) -> Callable[..., Any]:
    """Dynamo shares a function's traces only between callers with the same backend."""
    return functools.partial(compile_graph, config=config)


def _kind(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """What a graph break may depend on: a prompt or a decode step, the type of cache, and the model's hooks."""
    values: dict[Any, Any] = dict(enumerate(args)) | kwargs
    inputs = [(name, type(v), isinstance(v, Tensor) and v.shape[1:2] == (1,)) for name, v in values.items()]
    hooks = [hook for module in model.modules() for hook in _torch.forward_hooks(module)]
    return *inputs, *(getattr(hook, "__code__", type(hook)) for hook in (*hooks, *_torch.global_forward_hooks()))
