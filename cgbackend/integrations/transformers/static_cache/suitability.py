"""Whether a decode step may run on a static cache, and if not, why."""

import contextlib
import copy
import random
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, LinearAttentionLayer

from cgbackend import _torch, scope
from cgbackend.integrations.transformers import user_code
from cgbackend.integrations.transformers.static_cache import layers
from cgbackend.integrations.transformers.static_cache.exchange import Exchange, halves
from cgbackend.integrations.transformers.static_cache.inspection import Findings
from cgbackend.integrations.transformers.static_cache.memory import Memory
from cgbackend.integrations.transformers.static_cache.traced_code import Steps
from cgbackend.passes.trace import Trace
from cgbackend.scope import signals
from cgbackend.scope.reasons import Reason
from cgbackend.traces.record import Record

Refusal = tuple[str, str]
"""A reason, and its particulars."""

NEVER_TRACED = (Reason.SELF_CHANGING, Reason.KEEPS_CHANGING, Reason.NO_ROOM_FOR_CACHE, Reason.GRADIENTS)
"""After one of these, the rest of a call is plain eager."""
_STATE_ELSEWHERE = Reason.STATIC_CACHE_UNTRIED, "it keeps state outside its cache"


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
    kinds_in_use = {type(each) for half in halves(cache) for each in (cache, half, *half.layers)}
    if patched := next(filter(None, map(user_code.patched_method, kinds_in_use)), None):
        return Reason.CACHE_KIND, f"{patched} has been replaced"
    if len(layers.lengths(halves(cache)[0])) > 1:
        return Reason.CACHE_KIND, "its layers differ in length"
    return None


def refuse_step(config: Any, attention: str, inputs: dict[str, Any], mask: Any, length_after: int) -> Refusal | None:
    """`attention` is the implementation that the step would use."""
    if attention not in ("sdpa", "eager"):
        return Reason.ATTENTION_KIND, attention
    if getattr(config, "is_causal", True) is False or inputs.get("is_causal") is False:
        return Reason.ATTENTION_KIND, "it is not causal, and would read the empty slots"
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape[1:] == (length_after,)):
        return Reason.CACHE_SHAPE_SEEN, "the attention mask is not [batch, length]"
    return None


def refuse_untraced(reason: Reason) -> Refusal:
    """For a step that has no trace on the static cache, for this reason."""
    detail = scope.detail(reason)
    on_any_cache = reason in (Reason.COMPILER_OFF, *NEVER_TRACED)
    return (reason, detail) if on_any_cache else (Reason.STATIC_CACHE_UNTRACED, detail or reason)


def can_run_ahead(record: Record, exchange: Exchange) -> bool:
    """Whether cutting the cache back undoes all that the step does."""
    return not (exchange.has_states() or record.is_random or record.runs_user_code or record.has_side_effects)


class Trials:
    """For code that does not say that a static cache suits it: try one step of each form on both caches."""

    def __init__(self, model: Any, steps: Steps) -> None:
        self.model, self.steps = model, steps
        self.verdicts: dict[Hashable, Refusal | None] = {}

    def refuse(
        self, record: Record, exchange: Exchange, ordinary: dict[str, Any], static: dict[str, Any], tokens: int
    ) -> Refusal | None:
        """`record` is the trace of a step of `tokens`, and these are its inputs on either cache."""
        if not isinstance(record.graph, Trace):
            return Reason.STATIC_CACHE_UNTRACED, record.graph.reason
        findings: Findings = record.graph.findings
        if findings.fault:
            return Reason.CACHE_SHAPE_SEEN, findings.fault
        if self._is_promised(findings):
            return None
        layout, mask = exchange.layout, ordinary.get(self.steps.mask_name)
        is_padded = mask is not None and not mask.all()
        form = (layout.capacity, layout.window_slots, layout.start > 0, tokens > 1, is_padded, findings.touches)
        if form not in self.verdicts:
            if findings.has_outside_code and record.has_side_effects:
                if findings.is_proven and self.model._can_compile_fullgraph:
                    return None
                return Reason.STATIC_CACHE_UNTRIED, "its hooks or its own code would keep something of the trial"
            if getattr(self.model, "_is_stateful", False) and not exchange.has_states():
                return _STATE_ELSEWHERE
            self.verdicts[form] = self._compare(exchange, ordinary, static, tokens)
        return self.verdicts[form]

    def _is_promised(self, findings: Findings) -> bool:
        """A class says by this attribute that it handles static caches. It speaks for its own file alone."""
        name = "_can_compile_fullgraph"
        speaker = next(each for each in (self.model, *type(self.model).__mro__) if name in vars(each))
        return (
            vars(speaker)[name]
            and findings.is_proven
            and all(module == speaker.__module__ for module, _ in findings.touches)
        )

    @signals.passing_on_errors
    def _compare(self, real: Exchange, inputs: dict[str, Any], static: dict[str, Any], tokens: int) -> Refusal | None:
        """Both steps run uncompiled and on copies, so the call's own cache and random numbers are as they were."""
        cache_name = next(name for name, value in static.items() if value is real.static)
        mask_name, device = self.steps.mask_name, self.model.device
        ordinary, lent = copy.deepcopy(inputs[cache_name]), copy.deepcopy(inputs[cache_name])
        trial = copy.copy(real)
        trial.cache, trial.memory = lambda: lent, Memory()
        trial.enter(tokens, inputs.get(mask_name))
        static_inputs = inputs | {cache_name: trial.static}
        if static.get(mask_name) is not None:
            static_inputs[mask_name] = trial.layout.mask
        if inputs.get(mask_name) is not None:
            trial.put_mask(inputs[mask_name])
        with _undoing_draws(device):
            with _undoing_changes(self.model) as changed:
                expected = _main_output(self.steps.forward(**inputs | {cache_name: ordinary}))
            if changed:
                return _STATE_ELSEWHERE
            try:
                with _undoing_changes(self.model):
                    actual = _main_output(self.steps.run(cache_name, **static_inputs))
                error = float((actual.float() - expected.float()).norm() / expected.float().norm())
            except torch.OutOfMemoryError:
                raise  # it says nothing of the model
            except Exception as raised:
                return Reason.STATIC_CACHE_DIFFERS, f"{type(raised).__name__}: {raised}".splitlines()[0]
        if not error <= max(1e-4, 4 * torch.finfo(self.model.dtype).eps):
            return Reason.STATIC_CACHE_DIFFERS, f"its logits are off by {error:.2%}"
        return None


def _main_output(outputs: Any) -> Tensor:
    """The logits, or a backbone's hidden states. A loss may come before them."""
    if (logits := getattr(outputs, "logits", None)) is not None:
        return logits
    return next(value for value in _torch.tree_leaves(outputs) if isinstance(value, Tensor) and value.ndim > 0)


@contextlib.contextmanager
def _undoing_draws(device: torch.device) -> Iterator[None]:
    state = random.getstate()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(state)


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
