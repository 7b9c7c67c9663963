"""The drop-in path: the batch is inferred from the graph, and the backend does the padding."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from cgbackend import _torch, counters, progress, signals, sources, strict
from cgbackend.config import Config
from cgbackend.disk.describe import outline
from cgbackend.dispatch import Batch, Dispatcher, Plan
from cgbackend.dispatch.rules import FULL, NONE
from cgbackend.dispatch.sizes import pad_tokens
from cgbackend.graphs.executor import Executor, Route, Step, routes_from
from cgbackend.graphs.op_state import stale_read, stale_read_in_whole
from cgbackend.graphs.variants import Padding
from cgbackend.modes import CUDAGraphMode
from cgbackend.passes.axes import find_token_axes
from cgbackend.passes.lower import lower
from cgbackend.passes.probe import Unsupported
from cgbackend.passes.shapes import condition_test, evaluator, symbols_in
from cgbackend.passes.trace import Trace, facts, node_symbols
from cgbackend.program.schedule import Sizes, picker
from cgbackend.program.whole import Whole
from cgbackend.reasons import Reason
from cgbackend.traces import pickling
from cgbackend.traces.table import Hit, Names, Table, Traced

_MAX_STEPS = 4096
_IN_PARTS = (Reason.GRAPH_BREAK, Reason.UNCHECKABLE)


class DropIn(_torch.SerializableCallable):
    """Runs one traced graph on unpadded inputs."""

    def __init__(self, trace: Trace, config: Config, name: str) -> None:
        self.trace, self.config = trace, config
        axes, symbols = find_token_axes(trace), list(trace.symbols)
        self.axes = axes
        self.executor = Executor(trace, config, Padding(axes.symbols, axes.padded), name)
        self.dispatcher = Dispatcher(config, self.executor.support)
        self.steps: dict[tuple[Sizes, bool, bool], Step] = {}
        self.fewer_sizes: dict[int, Sequence[int]] = {}
        """For a batch size, the capture sizes that a warm-up chose, where all of them would be too many graphs."""
        self.inner_readers = [(index, operator.attrgetter(path[1:])) for index, path in trace.inner]
        self.padded_index = None if axes.padded is None else symbols.index(axes.padded)
        self.token_counts = evaluator(symbols, (axes.batch, axes.length))
        self.piece_key = picker([index for index, symbol in enumerate(symbols) if symbol in axes.symbols])
        self.may_pad_to = condition_test(symbols, [c for c in trace.conditions if c.free_symbols <= axes.symbols])

        # A Python counter that only passes through, such as a sliding cache's length, leaves every launch the same.
        specs = [facts(item.node).spec for item in trace.inputs]
        used = set(symbols_in(size for spec in specs if spec for size in (*spec.shape, *spec.strides)))
        used.update(*map(node_symbols, trace.nodes))
        self.full_key = picker([index for index, symbol in enumerate(symbols) if symbol in used])

        # The sizes of the tokens and of held storage repeat. Any other, such as a growing mask's length, must equal
        # the previous call's, or the step is PIECEWISE.
        variants = self.executor.variants
        held = (spec for index in variants.static.union(variants.written) if (spec := specs[index]))
        repeating = axes.symbols.union(symbols_in(size for spec in held for size in (*spec.shape, *spec.strides)))
        self.other_sizes = picker([index for index, symbol in enumerate(symbols) if symbol in used - repeating])
        self.last_other_sizes: Sizes = ()
        self.did_repeat = True

    def __call__(self, *args: Any, is_prompt: bool = False) -> list[Any]:
        """By its shapes, a prompt of one token looks like a decode step."""
        if len(args) < len(self.trace.inputs):  # Dynamo passes a subclass, and the table what is inside it as well
            args += tuple(read(args[index]) for index, read in self.inner_readers)
        sizes = self.executor.read_sizes(args)
        other_sizes = self.other_sizes(sizes)
        repeats, self.last_other_sizes = other_sizes == self.last_other_sizes, other_sizes
        if self.config.strict:  # one change, as at the start of a request, is not yet growth and must not raise
            repeats, self.did_repeat = repeats or self.did_repeat, repeats
        step = self.steps.get((sizes, repeats, is_prompt)) or self.plan_step(sizes, repeats, is_prompt)
        with self.without_autograd():
            return self.executor.run(args, sizes, step)[0]

    def without_autograd(self) -> contextlib.AbstractContextManager[Any]:
        if self.trace.inference and not torch.is_inference_mode_enabled():
            return torch.inference_mode()
        return torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext()

    def plan_step(self, sizes: Sizes, repeats: bool, is_prompt: bool) -> Step:
        batch, length = self.token_counts(*sizes)
        plan = self._dispatch(batch, length, repeats, is_prompt)
        tokens = plan.batch.num_tokens
        routes = routes_from(plan.mode, self.dispatcher.mode, functools.partial(self._route, sizes, tokens))
        if len(self.steps) >= _MAX_STEPS:
            self.steps.clear()
        step = self.steps[sizes, repeats, is_prompt] = Step(routes, plan.reason, tokens)
        return step

    def _dispatch(self, batch: int, length: int, repeats: bool, is_prompt: bool) -> Plan:
        config, dispatcher = self.config, self.dispatcher
        decode = 0 < length <= 1 + config.num_speculative_tokens and 0 < batch <= config.max_num_seqs
        decode = decode and not is_prompt
        step = Batch(batch * length, batch, True) if decode else Batch(batch * length, min(batch * length, 1))
        if self.executor.blocker is not None:  # the executor names that cause, which is the one to mend first
            return dispatcher.dispatch(step)
        if decode and not self.executor.variants.written and dispatcher.mode is not FULL:
            # Without a cache that is written in place, this is no decode step that would repeat.
            grows = self.other_sizes(list(self.trace.symbols))
            return dispatcher.without_full(step, Reason.GROWING if grows else Reason.NOT_UNIFORM)
        return dispatcher.dispatch(step) if repeats else dispatcher.without_full(step, Reason.GROWING)

    def _route(self, sizes: Sizes, tokens: int, mode: CUDAGraphMode) -> Route:
        if mode is FULL:
            return Route(FULL, tokens, self.full_key(sizes), whole=True)
        index, padded, reason = self.padded_index, sizes, None
        length = None if index is None else sizes[index]
        if mode is NONE:
            return Route(NONE, tokens, traffic=length)
        if index is not None and sizes[index] <= self.config.sizes[-1]:
            choices = self.fewer_sizes.get(self.token_counts(*sizes)[0], ())
            if not choices or sizes[index] > choices[-1]:
                choices = self.config.sizes
            padded = (*sizes[:index], pad_tokens(choices, sizes[index]), *sizes[index + 1 :])
            if padded != sizes and not self.may_pad_to(*padded):
                padded, reason = sizes, Reason.SIZE_BRANCH
        padded_batch, padded_length = self.token_counts(*padded)
        return Route(mode, padded_batch * padded_length, self.piece_key(padded), padded, reason=reason, traffic=length)

    @classmethod
    def serialize_compile_artifacts(cls, fn: Any) -> bytes:
        return pickling.dumps_standalone(fn.trace, fn.config, fn.executor.name)

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "DropIn":
        return cls(*pickling.loads_standalone(data))


@signals.passing_on_errors
def compile_graph(gm: fx.GraphModule, example_inputs: Sequence[Any], config: Config) -> Callable[..., Any]:
    """For a graph that Dynamo will call."""
    error = functools.partial(_torch.passed_on_by_dynamo, strict.StrictError)
    strict.refuse_preparing("trace the model", lambda: _torch.why_recompiling() or "it has not been traced yet", error)
    counters.count("traces")
    code = _torch.frame_being_compiled()
    _torch.tighten_guards()
    try:
        with progress.doing("Tracing the model"):
            trace = lower(gm, example_inputs, config.splitting_ops)
    except Unsupported as unsupported:
        return stale_read_in_whole(gm) or Whole(gm, example_inputs, config, unsupported)
    return stale_read(trace) or DropIn(trace, config, "a graph" if code is None else code.co_qualname)


def _call(forward: Callable[..., Any], step: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    return forward(*step[0], **step[1])


class Frontend:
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


class Found(NamedTuple):
    """A call with its trace. Nothing has run yet."""

    names: Names
    hit: Hit

    @property
    def traced(self) -> Traced:
        return self.hit.traced

    def run(self, is_prompt: bool = False) -> Any:
        graph, args = self.hit.traced.graph, self.hit.args
        outputs = graph(*args, is_prompt=is_prompt) if isinstance(graph, DropIn) else graph(*args)
        return self.hit.result(self.names, outputs)


class TracedCalls:
    """Calls a model's forward through its table of traces. Dynamo makes the calls that are not one graph.

    Give one `checked` dict, empty at first, to a run of steps between which nothing can change the model.
    """

    def __init__(self, model: torch.nn.Module, frontend: Frontend) -> None:
        self.model, self.table = model, Table(frontend)
        self.not_one_graph: dict[Hashable, tuple[Reason, str]] = {}
        """The kinds of call that have no trace, why, and where."""
        self.code = _call.__code__.replace(co_name=self.table.code.co_name)
        function = types.FunctionType(self.code, {"__name__": __name__, "__builtins__": __builtins__})
        in_parts = _torch.compile_in_parts(function, _backend_for(frontend.config), frontend.limit)
        self.in_parts = signals.passing_on_errors(lambda *args: in_parts(*args))

    def __call__(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        checked: dict[Any, Any] | None = None,
        is_prompt: bool = False,
    ) -> Any:
        found = self.find(forward, args, kwargs, checked)
        if isinstance(found, Found):
            return found.run(is_prompt)
        strict.refuse_fallback(found)
        if found not in _IN_PARTS:
            result = forward(*args, **kwargs)
            if found != Reason.COMPILER_OFF:
                counters.count_uncaptured(found)
            return result
        with _torch.compile_lock():
            pass  # torch 2.11 refuses to enter a compiled function while another thread is inside Inductor
        result = self.in_parts(forward, (args, kwargs))
        if found == Reason.GRAPH_BREAK:
            counters.count_reason(found)
        return result

    def find(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        checked: dict[Any, Any] | None = None,
    ) -> Found | Reason:
        """The call's trace, made now if need be, or the reason that it has none."""
        names = {"call": _call, "model": forward, "step": (args, kwargs)}
        if hit := self.table.find(names, None, checked):
            return Found(names, hit)
        if checked:
            checked.clear()  # what runs next may change the model
        kind = _kind(self.model, args, kwargs)
        if kind in self.not_one_graph:
            counters.note(*self.not_one_graph[kind])
            return self.not_one_graph[kind][0]
        added = self._add(names)
        if isinstance(added, Hit):
            return Found(names, added)
        if added in _IN_PARTS:
            self.not_one_graph[kind] = added, counters.detail(added)
        return added

    def find_again(self, last: Found, checked: dict[Any, Any] | None) -> Found | None:
        hit = self.table.find(last.names, None, checked)
        return hit and Found(last.names, hit)

    def _add(self, names: Names) -> Hit | Reason:
        try:
            return self.table.add(names)
        except _torch.TracingError as error:
            cause = str(error).strip().partition("\n")[0]
            counters.note(Reason.GRAPH_BREAK, f"{sources.model_line(_torch.frames_of(error))}: {cause}".lstrip(": "))
            return Reason.GRAPH_BREAK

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
    caches = [type(getattr(value, "self_attention_cache", None)) for value in values.values()]
    return (
        *inputs,
        *caches,
        *(getattr(hook, "__code__", type(hook)) for hook in (*hooks, *_torch.global_forward_hooks())),
    )
