"""The code that is traced around a model's forward. Once a step has its trace, none of this runs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from cgbackend import _torch
from cgbackend.integrations.transformers.static_cache.exchange import LentCache, halves
from cgbackend.integrations.transformers.static_cache.layers import StaticKeys, has_keys

TOKEN_AXES = {"input_ids": (0, 1), "inputs_embeds": (0, 1), "position_ids": (-2, -1), "token_type_ids": (0, 1)}
MOST_GATHERED = {"cpu": 2**22, "cuda": 2**29}
"""Batched experts copy an expert's weights for each token. They stand in only up to this many bytes for each choice."""

_Swap = tuple[Any, str, Any, Any]
"""An object, the name of its attribute, the attribute's value, and its value during a step."""


class Steps:
    """One model's steps on a static cache."""

    def __init__(self, model: Any) -> None:
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self.ids_name, self.positions_name = prefix + "input_ids", prefix + "position_ids"
        self.mask_name = prefix + "attention_mask"
        self.model = model
        self.own_forward: Callable[..., Any] | None = vars(model).get("forward")
        parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        self.configs = list({id(part.config): part.config for part in parts}.values())
        experts = {name: module for name, module in model.named_modules() if _is_stack_of_experts(module)}
        self.expert_paths = [tuple(name.split(".")) for name in experts]
        """They are reached as their layers reach them, or no layer's trace could be copied."""
        self.expert_size = max((weight[0].numel() for m in experts.values() for weight in m.parameters()), default=0)

    def forward(self, /, **inputs: Any) -> Any:
        """The model's, as it would be now without `enable`."""
        if self.own_forward is not None:
            return self.own_forward(**inputs)
        return type(self.model).forward(self.model, **inputs)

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
        swaps = self._swaps(attention[0].keys, inputs)
        outputs = self._forward_with(swaps, inputs) if swaps else self.forward(**inputs)
        for layer in attention:
            if layer.written != tokens:
                raise RuntimeError("a step does not add its tokens to every layer")
            layer.written = 0
        attention[0].cumulative_length.add_(tokens)
        return outputs

    def _swaps(self, keys: Tensor, inputs: dict[str, Any]) -> list[_Swap]:
        """Implementations that no graph can hold, each with one of transformers' own that gives the same values."""
        swaps: list[_Swap] = []
        for config in self.configs:
            if config._attn_implementation == "flex_attention":  # it compiles its mask apart, in every step
                swaps.append((config, "_attn_implementation_internal", "flex_attention", "eager"))
        if self.expert_paths and self._should_gather_experts(keys, inputs):
            stand_in = None  # layers share it, or each would differ from the others
            for path in self.expert_paths:
                module = self.model
                for name in path:
                    module = getattr(module, name, None)
                if hasattr(module, "config") and module.config._experts_implementation in ("auto", "grouped_mm"):
                    if stand_in is None or stand_in._config is not module.config:
                        stand_in = _WithBatchedExperts(module.config)
                    swaps.append((module, "config", module.config, stand_in))
        return swaps

    def _should_gather_experts(self, keys: Tensor, inputs: dict[str, Any]) -> bool:
        """Grouped experts read their groups on the host, or ask what the GPU can do, except in bfloat16 on the CPU."""
        if keys.dtype == torch.bfloat16 and not keys.is_cuda:
            return False
        ids = inputs.get("input_ids")
        tokens = keys.shape[0] if ids is None else ids.numel()
        return tokens * self.expert_size * keys.element_size() <= MOST_GATHERED.get(keys.device.type, 0)

    def _forward_with(self, swaps: list[_Swap], inputs: dict[str, Any]) -> Any:
        try:
            for owner, name, _, replacement in swaps:
                setattr(owner, name, replacement)
            return self.forward(**inputs)
        finally:
            for owner, name, original, _ in swaps:
                setattr(owner, name, original)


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


def _is_stack_of_experts(module: torch.nn.Module) -> bool:
    return hasattr(module, "config") and getattr(getattr(module, "down_proj", None), "ndim", 0) == 3


class _WithBatchedExperts:
    """Stands in for a config. Torch 2.11 would trace the config's property without seeing a change to its value."""

    _experts_implementation = "batched_mm"

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def has_history(cache: Any) -> bool:
    """Without a look at the layers of a cache that is lent, which would bring its tensors back."""
    half = halves(cache)[0]
    return isinstance(half, LentCache) or any(has_keys(layer) for layer in getattr(half, "layers", ()))


def has_media(inputs: dict[str, Any]) -> bool:
    floats = [name for name, value in inputs.items() if isinstance(value, Tensor) and value.is_floating_point()]
    is_media = (name not in TOKEN_AXES and not name.endswith("attention_mask") for name in floats)
    return any(is_media) or bool(inputs.get("mm_encoder_outputs"))


def marked(name: str, value: Any) -> Any:
    """The input with its batch and length axes marked dynamic, which saves a first trace at exact sizes."""
    if isinstance(value, Cache):
        for layer in (layer for half in halves(value) for layer in half.layers if has_keys(layer)):
            _mark(layer.keys, (0, 2))
            _mark(layer.values, (0, 2))
    if name == "encoder_outputs" and isinstance(getattr(value, "last_hidden_state", None), Tensor):
        _mark(value.last_hidden_state, (0, 1))
    is_mask = name.endswith("attention_mask")
    if is_mask and isinstance(value, dict):
        return {kind: marked(name, mask) for kind, mask in value.items()}
    axes = (0, -2, -1) if is_mask else TOKEN_AXES.get(name.removeprefix("decoder_"))
    if axes is None or not isinstance(value, Tensor) or value.ndim < 2:
        return value
    return _mark(value.contiguous().detach(), axes)  # marks stay on the tensor, which may be the caller's


def _mark(tensor: Tensor | None, axes: tuple[int, ...]) -> Tensor | None:
    if tensor is not None and tensor.ndim > max(axes):
        batch = 0 if 0 in axes else tensor.ndim - 2
        for axis in (axis % tensor.ndim for axis in axes):
            is_single = axis != batch and tensor.shape[axis] == 1
            (_torch.mark_static if is_single else _torch.mark_dynamic)(tensor, axis)
    return tensor
