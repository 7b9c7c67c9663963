"""The code that is traced around a model's forward. Once a step has its trace, none of this runs."""

import inspect
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from cgbackend import _torch
from cgbackend.integrations.transformers.static_cache.exchange import LentCache, halves
from cgbackend.integrations.transformers.static_cache.layers import StaticKeys, has_keys
from cgbackend.integrations.transformers.static_cache.stand_ins import StandIns, call_with

TOKEN_AXES = {"input_ids": (0, 1), "inputs_embeds": (0, 1), "position_ids": (-2, -1), "token_type_ids": (0, 1)}


class Steps:
    """One model's steps on a static cache."""

    def __init__(self, model: Any) -> None:
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self.ids_name, self.positions_name = prefix + "input_ids", prefix + "position_ids"
        self.mask_name = prefix + "attention_mask"
        self.model = model
        self.own_forward: Callable[..., Any] | None = vars(model).get("forward")
        self.stand_ins = StandIns(model)

    def forward(self, /, **inputs: Any) -> Any:
        """The model's, as it would be now without `enable`."""
        if self.own_forward is not None:
            return self.own_forward(**inputs)
        return type(self.model).forward(self.model, **inputs)

    def run_unpadded(self, _: str, /, **inputs: Any) -> Any:
        """Takes `causal.UNPADDED`, which makes it a kind of step of its own."""
        return self.forward(**inputs)

    def takes_mask(self) -> bool:
        return self.mask_name in inspect.signature(self.model.forward).parameters

    def run(self, cache_name: str, /, **inputs: Any) -> Any:
        attention = [layer for layer in halves(inputs[cache_name])[0].layers if isinstance(layer, StaticKeys)]
        tokens = token_count(inputs, self.ids_name)
        for name in (self.ids_name, self.positions_name):
            if inputs.get(name) is not None:
                inputs[name] = _own_copy(inputs[name], (attention[0].keys.shape[0], tokens))
        # Some models have no window in their mask, and get one only because every layer of their cache slides.
        if self.mask_name in inputs and all(layer.is_sliding for layer in attention):
            widest = max(layer.sliding_window for layer in attention)
            inputs[self.mask_name] = attention[0].hide_dropped_tokens(inputs[self.mask_name], widest)
        swaps = self.stand_ins.swaps(attention[0].keys, attention[0].keys.shape[0] * tokens)
        outputs = call_with(swaps, self.forward, **inputs) if swaps else self.forward(**inputs)
        for layer in attention:
            if layer.written != tokens:
                raise RuntimeError("a step does not add its tokens to every layer")
            layer.written = 0
        attention[0].cumulative_length.add_(tokens)
        return outputs


def token_count(inputs: dict[str, Any], ids_name: str) -> int:
    """For each sequence of a step, or 0 if its inputs do not say."""
    tokens = inputs.get(ids_name)
    if tokens is None:
        tokens = inputs.get("inputs_embeds")
    return tokens.shape[1] if isinstance(tokens, Tensor) and tokens.ndim > 1 else 0


def _own_copy(value: Tensor, token_sizes: tuple[int, int]) -> Tensor:
    """A hook may keep an input, and a decode loop overwrites it.

    The comparison tells the trace which sizes are the tokens'. A model that ignores its positions would never show it.
    """
    sizes = list(value.shape)
    for axis in range(-min(value.ndim, 2), 0):
        if sizes[axis] == token_sizes[axis]:
            sizes[axis] = token_sizes[axis]
    return value.expand(sizes).clone()


def has_history(cache: Any) -> bool:
    """Without a look at the layers of a cache that is lent, which would bring its tensors back."""
    half = halves(cache)[0]
    return isinstance(half, LentCache) or any(has_keys(layer) for layer in getattr(half, "layers", ()))


def has_media(inputs: dict[str, Any]) -> bool:
    floats = [name for name, value in inputs.items() if isinstance(value, Tensor) and value.is_floating_point()]
    is_media = (name not in TOKEN_AXES and not name.endswith("attention_mask") for name in floats)
    return any(is_media) or bool(inputs.get("mm_encoder_outputs"))


def with_plain_strides(value: Any) -> Any:
    """A slice such as `ids[:, -1:]` has strides that change from step to step, and a trace is for fixed ones."""
    if type(value) is not Tensor or value.layout != torch.strided:
        return value
    plain = itertools.accumulate(reversed(value.shape), operator.mul, initial=1)
    if all(map(operator.eq, reversed(value.stride()), plain)):
        return value
    return value.clone(memory_format=torch.contiguous_format)


def marked(name: str, value: Any, rows: int = 1) -> Any:
    """The input with its batch and length axes marked dynamic, which saves a first trace at exact sizes.

    In a step of several `rows`, an input with one row is broadcast, and that axis is no batch.
    """
    if isinstance(value, Cache):
        for layer in (layer for half in halves(value) for layer in half.layers if has_keys(layer)):
            _mark(layer.keys, (0, 2))
            _mark(layer.values, (0, 2))
    if name == "encoder_outputs" and isinstance(getattr(value, "last_hidden_state", None), Tensor):
        _mark(value.last_hidden_state, (0, 1))
    is_mask = name.endswith("attention_mask")
    if is_mask and isinstance(value, dict):
        return {kind: marked(name, mask, rows) for kind, mask in value.items()}
    axes = (0, -2, -1) if is_mask else TOKEN_AXES.get(name.removeprefix("decoder_"))
    if axes is None or not isinstance(value, Tensor) or value.ndim < 2:
        return value
    return _mark(with_plain_strides(value).detach(), axes, rows)  # marks stay on the tensor, which may be the caller's


def _mark(tensor: Tensor | None, axes: tuple[int, ...], rows: int = 1) -> Tensor | None:
    if tensor is not None and tensor.ndim > max(axes):
        batch = 0 if 0 in axes else tensor.ndim - 2
        for axis in (axis % tensor.ndim for axis in axes):
            is_single = (axis != batch or rows > 1) and tensor.shape[axis] == 1
            (_torch.mark_static if is_single else _torch.mark_dynamic)(tensor, axis)
    return tensor
