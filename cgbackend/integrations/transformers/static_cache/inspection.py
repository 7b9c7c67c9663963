"""What a step's trace shows of the code's dealings with the static cache, its mask and their empty slots.

transformers' code is written with static caches in mind. Other code is not, so each thing that it does is looked at.
"""

import contextlib
import enum
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from transformers.cache_utils import Cache

from cgbackend import _torch, sources
from cgbackend.config import Config
from cgbackend.dropin import Frontend
from cgbackend.integrations.transformers.static_cache.exchange import DecodeCache, halves
from cgbackend.integrations.transformers.static_cache.layers import StaticKeys
from cgbackend.passes.probe import SDPA
from cgbackend.passes.shapes import symbols_in
from cgbackend.passes.trace import Trace, describe, facts

_WEIGH_KEYS = {SDPA, "aten::_softmax", "aten::_safe_softmax"}


@dataclass(frozen=True)
class Findings:
    """They are kept with the trace, and hold for every call that it serves."""

    fault: str = ""
    """What would differ from a step on the ordinary cache."""
    has_outside_code: bool = False
    touches: frozenset[tuple[str, int]] = frozenset()
    """The module and line of each use of the cache or a mask by the model's own code from outside transformers."""


class Author(enum.Enum):
    HOOK = "a hook"
    MODEL = "the model's own code"


def _author_of(module: str, is_hook: bool, caller: Author | None) -> Author | None:
    """None stands for transformers and us. What a hook calls counts as the hook."""
    package = module.partition(".")[0]
    if caller is Author.HOOK or package == "torch" or package in sys.stdlib_module_names:
        return caller
    if package in ("transformers", "cgbackend"):
        return None
    return Author.HOOK if is_hook else Author.MODEL


class InspectingFrontend(Frontend):
    """Leaves Findings on each trace of a step that has a static cache."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.watch = _torch.Watch(_author_of)

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        return self.watch.watching()

    def lower(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Trace:
        trace = super().lower(gm, example_inputs)
        for value in self.watch.arguments["step"][1].values():
            if isinstance(value, Cache) and isinstance(halves(value)[0], DecodeCache):
                trace.findings = _inspect(self.watch, _Static(value, self.watch), trace, example_inputs)
        return trace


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


def _inspect(watch: _torch.Watch, static: _Static, trace: Trace, inputs: Sequence[Any]) -> Findings:
    if any(static.has_slots(value) or static.is_size(value) for value in watch.result(static.objects)):
        return Findings("the step returns a tensor as long as the cache, such as attention's weights")
    nodes = {id(value): item.node for value, item in zip(inputs, trace.inputs, strict=False)}
    slotted = _slotted_nodes(trace, [nodes.get(id(layer.keys)) for layer in static.attention])
    for node in trace.nodes:
        if (probe := facts(node).probe) and probe.random and not slotted.isdisjoint((node, *node.all_input_nodes)):
            return Findings(f"{describe(node)} draws a random number for each slot")
    if not watch.uses:
        return Findings()

    touches = set()
    for use in watch.uses:
        if deed := _misuse(use, static):
            return Findings(f"{use.author.value} {deed}, at {sources.model_line([use.line]) or use.module}")
        if _is_touch(use, static):
            touches.add((use.module, use.line[1]))
    if any(static.holds(value) or static.is_size(value) for value in watch.kept(static.objects)):
        return Findings("a hook or the model's own code keeps the cache, or a tensor as long as it")
    if blind := _unmasked(trace, slotted, nodes.get(id(static.attention[0].cumulative_length))):
        return Findings(f"{describe(blind)} has no mask that hides the empty slots")
    return Findings("", True, frozenset(touches))


def _is_touch(use: _torch.Use, static: _Static) -> bool:
    return any(map(static.holds, [*use.operands, *(value for inputs, _ in use.ops for value in inputs)]))


def _misuse(use: _torch.Use, static: _Static) -> str | None:
    """What no trial could clear, since it may go wrong at one length only."""
    if id(use.changed) in static.objects:
        return "changes the cache"
    if not static.symbols.isdisjoint(use.assumed):
        return "branches on the length of the cache or a mask"
    if any(any(map(static.is_size, inputs)) and not static.has_slots(result) for inputs, result in use.ops):
        return "computes with the length of the cache or a mask"
    if use.author is Author.HOOK and _is_touch(use, static):
        return "uses the cache, or a tensor as long as it"
    return None


def _slotted_nodes(trace: Trace, keys: list[fx.Node | None]) -> set[fx.Node]:
    """Those whose result has an axis of slots."""
    specs = {node: spec for node in trace.graph.nodes if (spec := facts(node).spec)}
    counts = {specs[node].shape[2] for node in keys if node is not None}
    symbols = set(symbols_in(counts))
    return {
        node
        for node, spec in specs.items()
        if symbols & spec.shape_symbols or (len(spec.shape) != 3 and not counts.isdisjoint(spec.shape))
    }


def _unmasked(trace: Trace, slotted: set[fx.Node], counter: fx.Node | None) -> fx.Node | None:
    """An attention over the slots that is not told which are in use: only the count of tokens can tell it."""
    told = {counter}
    for node in trace.nodes:
        about, is_told = facts(node), not told.isdisjoint(node.all_input_nodes)
        weighs_keys = about.probe is not None and not _WEIGH_KEYS.isdisjoint(about.probe.names)
        if weighs_keys and not is_told and not slotted.isdisjoint(node.all_input_nodes):
            return node
        # Positions also reach the queries and the keys, through floats and through the cache, and say nothing there.
        is_float = about.spec is not None and about.spec.dtype.is_floating_point
        if is_told and not about.writes and (node in slotted or not is_float):
            told.add(node)
    return None
