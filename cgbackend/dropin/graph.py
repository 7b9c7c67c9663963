"""One traced graph on the drop-in path, and the ways to get one."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from cgbackend import _torch, scope
from cgbackend.cache_dir.describe import outline
from cgbackend.config import Config
from cgbackend.config.modes import CUDAGraphMode
from cgbackend.dispatch import Batch, Dispatcher, Plan
from cgbackend.dispatch.rules import FULL, NONE
from cgbackend.dispatch.sizes import pad_tokens
from cgbackend.dropin.chain import Chain
from cgbackend.graphs.executor import Executor
from cgbackend.graphs.routes import Route, Step, plan_routes
from cgbackend.graphs.variants import Padding
from cgbackend.graphs.watch.op_state import stale_read, stale_read_in_whole
from cgbackend.memo import remembered
from cgbackend.passes.axes import find_token_axes
from cgbackend.passes.devices import gpus_of
from cgbackend.passes.lower import lower
from cgbackend.passes.probe import Unsupported
from cgbackend.passes.shapes import condition_test, evaluator, symbols_in
from cgbackend.passes.trace import Trace, facts, node_symbols
from cgbackend.program.schedule import Sizes, picker
from cgbackend.program.whole import Whole
from cgbackend.scope import progress, signals
from cgbackend.scope.reasons import Reason


class DropIn:
    """Runs one traced graph on unpadded inputs."""

    def __init__(self, trace: Trace, config: Config, name: str, part_of: Trace | None = None) -> None:
        self.trace, self.config = trace, config
        whole = part_of or trace
        axes, symbols = find_token_axes(whole), list(trace.symbols)
        self.has_state = any(root.op == "placeholder" for root in whole.written_roots())
        self.axes = axes
        self.executor = Executor(trace, config, Padding(axes.symbols, axes.padded), name)
        self.dispatcher = Dispatcher(config, self.executor.support)
        self.plan_step = remembered(self._plan_step)
        self.fewer_sizes: dict[int, Sequence[int]] = {}
        """For a batch size, the capture sizes that a warm-up chose, where all of them would be too many graphs."""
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
        self.changes_in_a_row = 0
        self.changes_allowed = 1 if config.strict else 0
        """One change, as at the start of a request, is not yet growth. Under `strict` it must not raise."""

    def __call__(self, *args: Any, is_prompt: bool = False, has_warmed_up: bool = False) -> list[Any]:
        """By its shapes, a prompt of one token looks like a decode step."""
        args = self.trace.with_inner_inputs(args)
        sizes = self.executor.read_sizes(args)
        other_sizes = self.other_sizes(sizes)
        self.changes_in_a_row = 0 if other_sizes == self.last_other_sizes else self.changes_in_a_row + 1
        self.last_other_sizes = other_sizes
        repeats = self.changes_in_a_row <= self.changes_allowed
        step = self.plan_step(sizes, repeats, is_prompt)
        with self.without_autograd():
            return self.executor.run(args, sizes, step, has_warmed_up)[0]

    def without_autograd(self) -> contextlib.AbstractContextManager[Any]:
        if self.trace.inference and not torch.is_inference_mode_enabled():
            return torch.inference_mode()
        return torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext()

    def _plan_step(self, sizes: Sizes, repeats: bool, is_prompt: bool) -> Step:
        batch, length = self.token_counts(*sizes)
        plan = self._dispatch(batch, length, repeats, is_prompt)
        tokens = plan.batch.num_tokens
        return plan_routes(plan, self.dispatcher.mode, functools.partial(self._route, sizes, tokens))

    def _dispatch(self, batch: int, length: int, repeats: bool, is_prompt: bool) -> Plan:
        config, dispatcher = self.config, self.dispatcher
        decode = 0 < length <= 1 + config.num_speculative_tokens and 0 < batch <= config.max_num_seqs
        decode = decode and not is_prompt
        step = Batch(batch * length, batch, True) if decode else Batch(batch * length, min(batch * length, 1))
        if self.executor.blocker is not None:  # the executor names that cause, which is the one to mend first
            return dispatcher.dispatch(step)
        if decode and not self.has_state and dispatcher.mode is not FULL:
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


def plan(trace: Trace, config: Config, name: str) -> DropIn | Chain:
    if len(gpus_of(trace)) > 1:
        return Chain(trace, lambda part: DropIn(part, config, name, part_of=trace))
    return DropIn(trace, config, name)


@signals.passing_on_errors
@scope.preparing()
def compile_graph(gm: fx.GraphModule, example_inputs: Sequence[Any], config: Config) -> Callable[..., Any]:
    """For a graph that Dynamo will call."""
    scope.count("traces")
    code = _torch.frame_being_compiled()
    _torch.tighten_guards()
    try:
        with progress.doing("Tracing the model"):
            trace = lower(gm, example_inputs, config.splitting_ops, may_span_gpus=True)
    except Unsupported as unsupported:
        return stale_read_in_whole(gm) or Whole(gm, example_inputs, config, unsupported)
    return stale_read(trace) or plan(trace, config, "a graph" if code is None else code.co_qualname)


class DropInFrontend:
    limit = 128

    def __init__(self, config: Config) -> None:
        self.config = config

    def identity(self, model: Any) -> Any:
        return outline(model)

    def settings(self, step: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def lower(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Trace | None:
        return lower(gm, example_inputs, self.config.splitting_ops, may_span_gpus=True)

    def plan(self, trace: Trace) -> DropIn | Chain:
        return plan(trace, self.config, "the model's forward")


@functools.lru_cache(64)
def backend_for(config: Config) -> Callable[..., Any]:
    """Dynamo shares a function's traces only between callers with the same backend."""
    return functools.partial(_compile_part, config=config)


def _compile_part(gm: fx.GraphModule, example_inputs: Sequence[Any], config: Config) -> Callable[..., Any]:
    """Its outputs show which of their sizes vary, so that the part after a graph break is traced once for all sizes."""
    varying, graph = _torch.varying_output_axes(gm), compile_graph(gm, example_inputs, config)

    def part(*args: Any) -> Any:
        outputs = graph(*args)
        for index, axis in varying:
            _torch.mark_dynamic(outputs[index], axis)
        return outputs

    return part
