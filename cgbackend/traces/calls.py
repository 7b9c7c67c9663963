"""Call a model's forward through its table of traces. Dynamo makes the calls that are not one graph."""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cgbackend import _torch, scope
from cgbackend.graphs import limits
from cgbackend.program.whole import Whole
from cgbackend.scope import signals, sources, strict
from cgbackend.scope.reasons import Reason
from cgbackend.traces.budget import SHARE_WHILE_UNTRACED
from cgbackend.traces.record import Frontend
from cgbackend.traces.table import Hit, Names, Table, Traced

_IN_PARTS = (Reason.GRAPH_BREAK, Reason.UNCHECKABLE)


def _call(forward: Callable[..., Any], step: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    return forward(*step[0], **step[1])


def run_untraced(table: Table, names: Names, reason: str) -> Any:
    table.budget.earn(SHARE_WHILE_UNTRACED)
    result = names["call"](names["model"], names["step"])
    scope.count_uncaptured(reason)
    return result


def defers_prompts() -> bool:
    """A prompt is one step, which cannot repay a trace. So the first of each kind runs as it is, as its warm-up."""
    return not (scope.is_warming_up() or scope.current().strict or _torch.why_not_trace())


class Found(NamedTuple):
    """A call with its trace. Nothing has run yet."""

    names: Names
    hit: Hit

    @property
    def traced(self) -> Traced:
        return self.hit.traced

    def run(self, is_prompt: bool = False, has_warmed_up: bool = False) -> Any:
        graph, args = self.hit.traced.graph, self.hit.args
        options = {} if isinstance(graph, Whole) else {"is_prompt": is_prompt, "has_warmed_up": has_warmed_up}
        outputs = graph(*args, **options)
        return self.hit.result(self.names, outputs)


class NeedsGradients(Exception):
    """A frontend raises it to have such calls run uncompiled."""


class TracedCalls:
    """Give one `checked` dict, empty at first, to a run of steps between which nothing can change the model."""

    def __init__(self, model: torch.nn.Module, frontend: Frontend, backend: _torch.Backend) -> None:
        """`backend` gets the parts of the calls that Dynamo makes."""
        self.model, self.table = model, Table(frontend)
        self.not_one_graph: dict[Hashable, tuple[Reason, str]] = {}
        """The kinds of call that have no trace, why, and where."""
        self.prompts_seen: set[Hashable] = set()
        self.code = _call.__code__.replace(co_name=self.table.code.co_name)
        self.backend = backend

    @functools.cached_property
    def in_parts(self) -> Callable[..., Any]:
        function = types.FunctionType(self.code, {"__name__": __name__, "__builtins__": __builtins__})
        in_parts = _torch.compile_in_parts(function, self.backend, self.table.frontend.limit)
        return signals.passing_on_errors(lambda *args: in_parts(*args))

    def __call__(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        checked: dict[Any, Any] | None = None,
        prompt_kind: Hashable = None,
        free_memory: Callable[[], None] = limits.give_memory_back,
    ) -> Any:
        """A prompt has a `prompt_kind`: what tells it from others, besides its arguments' types."""
        traces = len(self.table.traces)
        found = self.find(forward, args, kwargs, checked, prompt_kind)
        if isinstance(found, Found):
            has_warmed_up = prompt_kind is not None and len(self.table.traces) > traces and defers_prompts()
            try:
                return found.run(prompt_kind is not None, has_warmed_up)
            except torch.OutOfMemoryError:  # padding and buffers take memory that eager does without
                if not found.traced.record.can_be_repeated:
                    raise
            found = Reason.STEP_OUT_OF_MEMORY
            strict.refuse_fallback(found)
            free_memory()
        if found not in _IN_PARTS or torch.is_grad_enabled():
            return self.run_untraced(forward, args, kwargs, found)
        strict.refuse_fallback(found)
        with _torch.compile_lock():
            pass  # torch 2.11 refuses to enter a compiled function while another thread is inside Inductor
        result = self.in_parts(forward, (args, kwargs))
        if found == Reason.GRAPH_BREAK:
            scope.count_reason(found)
        return result

    def run_untraced(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], reason: Reason
    ) -> Any:
        strict.refuse_fallback(reason)
        if reason == Reason.COMPILER_OFF:  # the user's choice, and no step of ours
            return forward(*args, **kwargs)
        return run_untraced(self.table, {"call": _call, "model": forward, "step": (args, kwargs)}, reason)

    def find(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        checked: dict[Any, Any] | None = None,
        prompt_kind: Hashable = None,
    ) -> Found | Reason:
        """The call's trace, made now if need be, or the reason that it has none."""
        names = {"call": _call, "model": forward, "step": (args, kwargs)}
        if hit := self.table.find(names, None, checked):
            return Found(names, hit)
        if checked:
            checked.clear()  # what runs next may change the model
        kind = _kind(self.model, args, kwargs)
        if kind in self.not_one_graph:
            scope.note(*self.not_one_graph[kind])
            return self.not_one_graph[kind][0]
        if prompt_kind is not None and defers_prompts() and (kind, prompt_kind) not in self.prompts_seen:
            self.prompts_seen.add((kind, prompt_kind))
            return Reason.WARM_UP
        added = self._add(names)
        if isinstance(added, Hit):
            return Found(names, added)
        if added in (*_IN_PARTS, Reason.GRADIENTS):
            self.not_one_graph[kind] = added, scope.detail(added)
        return added

    def find_again(self, last: Found, checked: dict[Any, Any] | None) -> Found | None:
        hit = self.table.find(last.names, None, checked)
        return hit and Found(last.names, hit)

    def _add(self, names: Names) -> Hit | Reason:
        try:
            return self.table.add(names)
        except NeedsGradients:
            return Reason.GRADIENTS
        except _torch.TracingError as error:
            cause = str(error).strip().partition("\n")[0]
            scope.note(Reason.GRAPH_BREAK, f"{sources.model_line(_torch.frames_of(error))}: {cause}".lstrip(": "))
            return Reason.GRAPH_BREAK

    def forget(self) -> None:
        self.table = Table(self.table.frontend)
        _torch.forget_frames(self.code)


def _kind(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """What a graph break may depend on: a prompt or a decode step, the type of cache, autograd, and the hooks."""
    values: dict[Any, Any] = dict(enumerate(args)) | kwargs
    inputs = [(name, type(v), isinstance(v, Tensor) and v.shape[1:2] == (1,)) for name, v in values.items()]
    hooks = [hook for module in model.modules() for hook in _torch.forward_hooks(module)]
    caches = [type(getattr(value, "self_attention_cache", None)) for value in values.values()]
    return (
        *inputs,
        *caches,
        torch.is_grad_enabled(),
        *(getattr(hook, "__code__", type(hook)) for hook in (*hooks, *_torch.global_forward_hooks())),
    )
