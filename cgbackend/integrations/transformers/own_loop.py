"""Direct calls to an enabled model, from a decode loop that the caller has written.

Each cache has a Loop, which is a Generation that never ends. Between steps the cache's tensors stay in static memory,
as they do between the steps of generate(), and come back when the caller looks at them.
"""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from cgbackend import _torch, background, scope
from cgbackend.integrations.transformers import generation
from cgbackend.integrations.transformers.enabled import Enabled
from cgbackend.integrations.transformers.generation import Generation, Method, Phase
from cgbackend.integrations.transformers.static_cache.exchange import LONGEST_STEP, LentCache, halves
from cgbackend.integrations.transformers.static_cache.memory import Memory
from cgbackend.integrations.transformers.static_cache.traced_code import has_history, token_count, with_plain_strides
from cgbackend.scope.reasons import Reason

CACHE_PARAMETERS = frozenset({"cache", "past_key_values", "cache_params"})


def forward(enabled: Enabled, own: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The entry for every call of the model: a step of generate(), a step of the caller's loop, or neither."""
    if generation.is_generating(enabled):
        return generation.forward(own, args, kwargs)
    inputs = _inputs_if_ours(enabled, own, args, kwargs)
    if inputs is None:
        return own(*args, **kwargs)
    cache = _cache_among(inputs)
    loop = None if cache is None else enabled.loops.get(cache)
    if loop is None or loop.static.cache() is not cache:
        loop = Loop(enabled)
    background.collect()
    enabled.steps.stand_ins.refresh()
    with loop.entered():
        outputs = loop.call(own, inputs)
    if (followed := loop.static.cache()) is not None:
        enabled.loops[followed] = loop
    return outputs


def takes(enabled: Enabled, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `forward` would do more with this call than pass it on."""
    if generation.is_generating(enabled):
        return not torch.is_grad_enabled()
    return _inputs_if_ours(enabled, enabled.model.forward, args, kwargs) is not None


def _inputs_if_ours(
    enabled: Enabled, own: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """The call's arguments by name. None if it is to run as it would without `enable`."""
    if generation.is_inside_a_step():  # of a model that contains this one, and whose traces contain it too
        return None
    inputs = _by_name(own, args, kwargs)
    if inputs is None or not all(isinstance(inputs.get(name), Cache | None) for name in CACHE_PARAMETERS):
        return None  # such as the paged cache of transformers' own continuous batching
    if enabled.can_generate and not _is_decode_worth_taking(enabled, inputs):
        return None
    if torch.is_grad_enabled() and any(each.requires_grad for each in _tensors_read(enabled.model, inputs)):
        if _continues_a_cache(enabled, inputs):  # not a training step, so `no_grad` may have been forgotten
            with scope.entered(enabled.scope):
                scope.count_reason(Reason.GRADIENTS)
        return None
    return inputs


def _is_decode_worth_taking(enabled: Enabled, inputs: dict[str, Any]) -> bool:
    """A model that can generate has been enabled for that. Its direct calls gain FULL or nothing, and never raise."""
    return not enabled.config.strict and _continues_a_cache(enabled, inputs)


def _continues_a_cache(enabled: Enabled, inputs: dict[str, Any]) -> bool:
    cache = _cache_among(inputs)
    return cache is not None and _is_short(enabled, inputs) and has_history(cache) and not cache.is_compileable


def _is_short(enabled: Enabled, inputs: dict[str, Any]) -> bool:
    return 0 < token_count(inputs, enabled.steps.ids_name) <= _longest_step(enabled)


def _longest_step(enabled: Enabled) -> int:
    return min(1 + enabled.config.num_speculative_tokens, LONGEST_STEP)


def _by_name(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    if not args:
        return kwargs
    parameters = itertools.islice(inspect.signature(method).parameters.values(), len(args))
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD and each.name not in kwargs]
    return dict(zip(names, args, strict=True)) | kwargs if len(names) == len(args) else None


def _cache_among(inputs: dict[str, Any]) -> Cache | None:
    return next((value for value in inputs.values() if isinstance(value, Cache)), None)


def _tensors_read(model: torch.nn.Module, inputs: dict[str, Any]) -> Iterator[Tensor]:
    """Those that are plain to see. A trace finds any other that needs a gradient, such as one that a hook adds."""
    yield from model.parameters()
    cache = _cache_among(inputs)
    at_home = [] if cache is None else [half for half in halves(cache) if not isinstance(half, LentCache)]
    layers = [vars(layer) for half in at_home for layer in getattr(half, "layers", ())]
    yield from (value for value in _torch.tree_leaves([inputs, layers]) if isinstance(value, Tensor))


class Loop(Generation):
    """The steps of one cache."""

    is_of_generate = False

    def __init__(self, enabled: Enabled) -> None:
        super().__init__(enabled)
        self.is_taken, self.longest_step = True, _longest_step(enabled)
        self.static.max_length = None
        self.static.move_to(Memory())  # it stays empty: a decode step borrows another
        self.is_offloaded = False
        self.dtype: torch.dtype | None = None
        """The model's in the last step."""
        self.refused_steps = 0
        """In a row."""
        self.static_steps = 0
        """Since the cache last went into static memory."""

    def call(self, own: Method, inputs: dict[str, Any]) -> Any:
        enabled, static = self.enabled, self.static
        if self.dtype is None:
            generation.get_ready(enabled)
            self.is_offloaded = generation.is_offloaded(enabled.model)
        if self.is_offloaded:
            return enabled.traced.run_untraced(own, (), inputs, Reason.OFFLOADED)
        inputs = {name: with_plain_strides(value) for name, value in inputs.items()}
        static.follow(inputs)
        cache, dtype = static.cache(), enabled.model.dtype
        is_decode = cache is not None and _is_short(enabled, inputs) and (self.dtype is not None or has_history(cache))
        if dtype != self.dtype:  # the keys may be of another type, which a first step looks into
            static.leave()
        self.phase = Phase.DECODE if is_decode and dtype == self.dtype else Phase.START
        self.dtype = dtype
        if not is_decode:
            return self.step(own, (), inputs)
        self._refuse_a_restless_cache()
        self._reconsider_refusal()
        with enabled.loans.step_of(static):
            outputs = self.step(own, (), inputs)
        self.static_steps += static.refusal is None
        return outputs

    def _refuse_a_restless_cache(self) -> None:
        """A large one takes the static memory with it when it leaves. If it does after each step, no graph replays."""
        if not isinstance(halves(self.static.cache())[0], LentCache):
            if self.static_steps == 1 and self.static.has_large_cache():
                self.static.refusal = Reason.LARGE_CACHE_LEAVES, ""
            self.static_steps = 0

    def _reconsider_refusal(self) -> None:
        """The caller may have removed its cause. Finding out copies the cache, so that is done ever more rarely."""
        self.refused_steps = self.refused_steps + 1 if self.static.refusal else 0
        if self.refused_steps.bit_count() == 1:
            self.static.refusal = None

    def run_on_ordinary_cache(self, own: Method, args: tuple[Any, ...], kwargs: dict[str, Any], is_first: bool) -> Any:
        if not self.enabled.can_generate:
            return super().run_on_ordinary_cache(own, args, kwargs, is_first)
        self._count(self.static.refusal)
        return own(*args, **kwargs)
