"""Whether a decode step may run on a static cache, and if not, why."""

import contextlib
import copy
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, LinearAttentionLayer

from cgbackend.integrations.transformers import layers, user_code
from cgbackend.integrations.transformers.exchange import Exchange, halves
from cgbackend.integrations.transformers.memory import Memory
from cgbackend.integrations.transformers.steps import Steps
from cgbackend.reasons import Reason

Refusal = tuple[str, str]
"""A reason, and its particulars."""

_STATE_ELSEWHERE = Reason.STATIC_CACHE_UNTRIED, "it keeps state outside its cache"
_OUTPUTS_OF_FIXED_SIZE = ("return_dict", "output_hidden_states", "output_router_logits")


def refuse_cache(cache: Any) -> Refusal | None:
    for half, kinds in zip(halves(cache), (layers.DECODER_KINDS, layers.ENCODER_KINDS), strict=False):
        if type(half) is not DynamicCache or half.offloading:
            return Reason.CACHE_KIND, "an offloaded cache" if half.offloading else type(half).__name__
        for layer in half.layers:
            if layers.is_unused(layer):
                continue
            if type(layer) not in kinds or (layers.has_keys(layer) and not layer.keys.ndim == layer.values.ndim == 4):
                return Reason.CACHE_KIND, type(layer).__name__
            if isinstance(layer, LinearAttentionLayer) and layer.record_past:
                return Reason.CACHE_KIND, "recurrent states that record their past"
    if len(layers.lengths(halves(cache)[0])) > 1:
        return Reason.CACHE_KIND, "its layers differ in length"
    return None


def refuse_step(config: Any, inputs: dict[str, Any], mask: Any, length_after: int) -> Refusal | None:
    if config._attn_implementation not in ("sdpa", "eager", "flex_attention"):
        return Reason.ATTENTION_KIND, config._attn_implementation
    if getattr(config, "is_causal", True) is False or inputs.get("is_causal") is False:
        return Reason.ATTENTION_KIND, "it is not causal, and would read the empty slots"
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape[1:] == (length_after,)):
        return Reason.CACHE_SHAPE_SEEN, "the attention mask is not [batch, length]"
    for name, value in inputs.items():
        if value is True and name.startswith(("output_", "return_")) and name not in _OUTPUTS_OF_FIXED_SIZE:
            return Reason.CACHE_SHAPE_SEEN, name
    return None


class Trials:
    """For a model that does not say that a static cache suits it: try one step of each form on both caches."""

    def __init__(self, model: Any, steps: Steps) -> None:
        self.model, self.steps = model, steps
        self.verdicts: dict[Hashable, Refusal | None] = {}

    def refuse(self, exchange: Exchange, inputs: dict[str, Any], names: tuple[str, str], tokens: int) -> Refusal | None:
        """`exchange` has entered. `names` are those of the cache and the mask among `inputs`."""
        if self.model._can_compile_fullgraph:  # how a model says that it handles static caches
            return None
        layout, mask = exchange.layout, inputs.get(names[1])
        is_padded = mask is not None and not mask.all()
        form = (layout.capacity, layout.window_slots, layout.start > 0, tokens > 1, is_padded)
        if form not in self.verdicts:
            if user_code.runs_inside_steps(self.model):
                return Reason.STATIC_CACHE_UNTRIED, "its hooks would see the trial"
            if getattr(self.model, "_is_stateful", False) and not exchange.has_states():
                return _STATE_ELSEWHERE
            self.verdicts[form] = self._compare(exchange, inputs, names, tokens)
        return self.verdicts[form]

    def _compare(self, real: Exchange, inputs: dict[str, Any], names: tuple[str, str], tokens: int) -> Refusal | None:
        """Both steps run uncompiled and on copies, so the call's own cache and random numbers are as they were."""
        cache_name, mask_name = names
        ordinary, lent = copy.deepcopy(inputs[cache_name]), copy.deepcopy(inputs[cache_name])
        trial = copy.copy(real)
        trial.cache, trial.memory = lambda: lent, Memory()
        trial.enter(tokens)
        static_inputs = inputs | {cache_name: trial.static}
        if mask_name:
            static_inputs[mask_name] = trial.layout.mask
        if inputs.get(mask_name) is not None:
            for part, first in trial.mask_parts:
                part[:, : inputs[mask_name].shape[1] - first] = inputs[mask_name][:, first:]
        with torch.random.fork_rng(devices=[stream.device for stream in trial.memory.streams]):
            with _undoing_changes(self.model) as changed:
                expected = self.steps.forward(**inputs | {cache_name: ordinary}).logits
            if changed:
                return _STATE_ELSEWHERE
            try:
                with _undoing_changes(self.model):
                    actual = self.steps.run(cache_name, **static_inputs).logits
                error = float((actual.float() - expected.float()).norm() / expected.float().norm())
            except Exception as raised:
                return Reason.STATIC_CACHE_DIFFERS, f"{type(raised).__name__}: {raised}".splitlines()[0]
        if layers.lengths(halves(ordinary)[0]) != {trial.layout.length + tokens}:
            return Reason.STATIC_CACHE_DIFFERS, "a step does not add its tokens to every layer"
        if not error <= max(1e-4, 4 * torch.finfo(self.model.dtype).eps):
            return Reason.STATIC_CACHE_DIFFERS, f"its logits are off by {error:.2%}"
        return None


@contextlib.contextmanager
def _undoing_changes(model: torch.nn.Module) -> Iterator[list[str]]:
    """Put back the modules' attributes and buffers on exit. The list then names the tensors that had changed."""
    tables = [(table, dict(table)) for module in model.modules() for table in (vars(module), module._buffers)]
    tensors = [(now, name, t, t.clone()) for now, was in tables for name, t in was.items() if isinstance(t, Tensor)]
    changed: list[str] = []
    try:
        yield changed
    finally:
        for now, name, tensor, saved in tensors:
            if not _is_equal(now.get(name), saved):
                changed.append(name)
            if not _is_equal(tensor, saved):
                tensor.detach().copy_(saved)
        for now, was in tables:
            now.update(was)
            for name in now.keys() - was.keys():
                del now[name]


def _is_equal(value: Any, saved: Tensor) -> bool:
    return isinstance(value, Tensor) and value.device == saved.device and (saved.is_meta or torch.equal(value, saved))
