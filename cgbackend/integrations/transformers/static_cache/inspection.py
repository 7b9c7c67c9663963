"""What a step's trace shows of the code's dealings with the static cache, its mask and their empty slots.

transformers' code is written with static caches in mind. Other code is not, so each thing that it does is looked at.
"""

import contextlib
import dataclasses
import enum
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from transformers.cache_utils import Cache

from cgbackend import _torch
from cgbackend.config import Config
from cgbackend.dropin.chain import Chain
from cgbackend.dropin.graph import DropIn, DropInFrontend
from cgbackend.integrations.transformers import causal
from cgbackend.integrations.transformers.static_cache.empty_slots import find_leak
from cgbackend.integrations.transformers.static_cache.exchange import DecodeCache, halves
from cgbackend.integrations.transformers.static_cache.layers import StaticKeys
from cgbackend.passes.probe import Unsupported
from cgbackend.passes.trace import Trace, describe, facts
from cgbackend.scope import sources
from cgbackend.scope.reasons import Reason
from cgbackend.traces.calls import NeedsGradients

_AS_ON_ANY_CACHE = ("update", "get_seq_length")
"""What a model's own attention needs of a cache."""


@dataclass(frozen=True)
class Findings:
    """They are kept with the trace, and hold for every call that it serves."""

    fault: str = ""
    """What would differ from a step on the ordinary cache."""
    has_outside_code: bool = False
    touches: frozenset[tuple[str, int]] = frozenset()
    """The module and line of each use of the cache or a mask by code from outside transformers."""
    is_proven: bool = True
    """False if that code asks of the cache or a mask what the graph does not show, such as its type."""
    logits: int | None = None
    """The position of the result's logits among the trace's outputs."""


class Author(enum.Enum):
    HOOK = "a hook"
    MODEL = "the model's own code"


def _author_of(module: str, is_hook: bool, caller: Author | None) -> Author | None:
    """None stands for transformers, us, and accelerate, which only moves and casts tensors.

    What a hook calls counts as the hook.
    """
    package = module.partition(".")[0]
    if caller is Author.HOOK or package == "torch" or package in sys.stdlib_module_names:
        return caller
    if package in ("transformers", "accelerate", "cgbackend"):
        return None
    return Author.HOOK if is_hook else Author.MODEL


class InspectingFrontend(DropInFrontend):
    """Leaves Findings on each trace of a step that has a static cache."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.watch = _torch.Watch(_author_of)
        self.has_any_batch = False
        self.squeezes = False
        """The model needs a trace of its own for one row."""

    @contextlib.contextmanager
    def settings(self, step: Any) -> Iterator[None]:
        """On a static cache, one trace serves a single row as well as many."""
        self.has_any_batch = _static_cache_of(step) is not None and not self.squeezes
        with (
            self.watch.watching(),
            _torch.sizes_may_be_one(self.has_any_batch),
            causal.tracing(step),
            _branching_on_length(_static_cache_of(step)),
        ):
            yield

    def lower(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Trace | None:
        if self.has_any_batch:
            squeezes = any(map(_torch.squeezes_varying_axis, gm.graph.nodes))
            if _torch.guard_on_length_one(gm, but_for_batch=not squeezes):
                self.squeezes = True
                return None  # the trace took an axis of length 1 for a longer one
        try:
            trace: Any = super().lower(gm, example_inputs)
        except Unsupported as unsupported:
            if str(unsupported) == Reason.GRADIENTS:
                raise NeedsGradients from None
            raise
        if (cache := _static_cache_of(self.watch.arguments["step"])) is not None:
            findings = _inspect(self.watch, _Static(cache, self.watch), gm.graph, trace, example_inputs)
            trace.findings = dataclasses.replace(findings, logits=self.watch.position_in_result("logits", gm.graph))
        return trace

    def plan(self, trace: Trace) -> DropIn | Chain:
        graph = super().plan(trace)
        if isinstance(graph, DropIn) and trace.findings is not None:  # on a static cache, sizes are expected to repeat
            graph.changes_allowed = 1
        return graph


def _static_cache_of(step: Any) -> Any:
    caches = [value for value in step[1].values() if isinstance(value, Cache)]
    return next((cache for cache in caches if isinstance(halves(cache)[0], DecodeCache)), None)


def _branching_on_length(cache: Any) -> contextlib.AbstractContextManager[Any]:
    """A static cache's length is a tensor. A test such as `length + 1 > table_size` is settled by its capacity."""
    layers = [] if cache is None else halves(cache)[0].layers
    first = next((layer for layer in layers if isinstance(layer, StaticKeys)), None)
    if first is None or first.start is not None:  # a window that slides sets no limit to the length
        return contextlib.nullcontext()
    return _torch.branching_on_count(first.cumulative_length, first.keys, 2)


class _Static:
    """Tells the values that differ on a static cache from all others."""

    def __init__(self, cache: Any, watch: _torch.Watch) -> None:
        layers = [layer for half in halves(cache) for layer in half.layers]
        self.attention = [layer for layer in layers if isinstance(layer, StaticKeys)]
        self.objects = {id(each) for each in (cache, *halves(cache), *layers)}
        slotted = [(each, 2) for layer in self.attention for each in (layer.keys, layer.values)]
        slotted.append((self.attention[0].mask, 1))
        self.tensors = {id(tensor) for tensor, _ in slotted}
        sizes = [watch.fakes[id(tensor)].shape[axis] for tensor, axis in slotted if id(tensor) in watch.fakes]
        self.symbols = set().union(*map(_torch.size_symbols, sizes))
        self.numbers = {int(size) for size in sizes if not isinstance(size, torch.SymInt) or size.node.expr.is_number}
        """The counts of slots that the trace has fixed."""

    def symbols_of(self, trace: Trace) -> set[sympy.Symbol]:
        names = set(map(str, self.symbols))
        return {symbol for symbol in trace.symbols if symbol.name in names}

    def is_size(self, value: Any) -> bool:
        return not self.symbols.isdisjoint(_torch.size_symbols(value))

    def has_slots(self, value: Any) -> bool:
        if not issubclass(type(value), Tensor) or id(value) in self.tensors:
            return id(value) in self.tensors
        # Hidden states and logits have three axes, and may be as wide as the cache by chance.
        numbers = self.numbers if value.ndim != 3 and not isinstance(value, torch.nn.Parameter) else ()
        return any(self.is_size(size) or (isinstance(size, int) and size in numbers) for size in value.shape)

    def holds(self, value: Any) -> bool:
        return id(value) in self.objects or self.has_slots(value)


def _inspect(watch: _torch.Watch, static: _Static, graph: fx.Graph, trace: Trace, inputs: Sequence[Any]) -> Findings:
    if any(static.has_slots(value) or static.is_size(value) for value in watch.result(static.objects)):
        return Findings("the step returns a tensor as long as the cache, such as attention's weights")
    nodes = {id(value): item.node for value, item in zip(inputs, trace.inputs, strict=False)}
    slotted = _slotted_nodes(trace, [nodes.get(id(layer.keys)) for layer in static.attention], static)
    for node in trace.nodes:
        if (probe := facts(node).probe) and probe.random and not slotted.isdisjoint((node, *node.all_input_nodes)):
            return Findings(f"{describe(node)} draws a random number for each slot")
    if not watch.uses:
        return Findings()

    for use in watch.uses:
        if deed := _misuse(use, static):
            return Findings(f"{use.author.value} {deed}, at {sources.model_line([use.line]) or use.module}")
    keeps_a_part = not slotted.isdisjoint(trace.output_nodes())  # a view, such as the last slot, is no op of the graph
    if keeps_a_part or any(static.holds(value) or static.is_size(value) for value in watch.kept(static.objects)):
        return Findings("a hook or the model's own code keeps the cache, or a tensor as long as it")
    names = watch.op_names(graph)
    outside = {node for node in trace.nodes if node.name in names}
    counter = nodes.get(id(static.attention[0].cumulative_length))
    may_count_slots = not any(layer.is_sliding for layer in static.attention)
    if leak := find_leak(trace, slotted, static.symbols_of(trace), counter, outside, may_count_slots):
        return Findings(leak)
    touches = [use for use in watch.uses if _is_touch(use, static)]
    is_proven = not any(_is_beyond_proof(use, static) for use in touches)
    return Findings("", True, frozenset((use.module, use.line[1]) for use in touches), is_proven)


def _is_touch(use: _torch.Use, static: _Static) -> bool:
    if use.is_identity_test:  # eager has a cache too, but may have no mask
        return any(map(static.has_slots, use.operands))
    inputs = [_torch.example(each) for node in use.ops for each in node.all_input_nodes]
    return any(map(static.holds, [*use.operands, *inputs]))


def _is_beyond_proof(use: _torch.Use, static: _Static) -> bool:
    """For a touch. A hook that asks for the length may keep it, and would get a tensor where eager gives a number."""
    is_about_cache = any(id(value) in static.objects for value in use.operands)
    if use.author is Author.HOOK:
        return is_about_cache or use.is_identity_test
    return is_about_cache and use.attribute not in _AS_ON_ANY_CACHE


def _misuse(use: _torch.Use, static: _Static) -> str | None:
    if id(use.changed) in static.objects:
        return "changes the cache"
    if not static.symbols.isdisjoint(use.assumed):
        return "branches on the length of the cache or a mask"
    if static.numbers and _is_touch(use, static):
        return "uses the cache or a mask in a trace that has fixed their length"
    return None


def _slotted_nodes(trace: Trace, keys: list[fx.Node | None], static: _Static) -> set[fx.Node]:
    """Those whose result has an axis of slots."""
    specs = {node: spec for node in trace.graph.nodes if (spec := facts(node).spec)}
    counts = {specs[node].shape[2] for node in keys if node is not None}
    symbols = static.symbols_of(trace)
    return {
        node
        for node, spec in specs.items()
        if symbols & spec.shape_symbols or (len(spec.shape) != 3 and not counts.isdisjoint(spec.shape))
    }
