"""Implementations that no graph can hold, each with one of transformers' own that gives the same values.

They stand in for the length of a traced decode step, so no other call or thread sees them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from cgbackend.integrations.transformers.hub_kernels import HubKernels

MOST_GATHERED = {"cpu": 2**23, "cuda": 2**29}
"""Batched experts copy an expert's weights for each choice of each token. They stand in only up to this many bytes."""
_GROUPS_ON_DEVICE = () if torch.version.hip else (9, 10)
"""The major compute capabilities on which torch's grouped product of bfloat16 does not read its groups on the host."""

Swap = tuple[Any, str, Any, Any]
"""An object, the name of its attribute, the attribute's value, and its value during a step."""


def call_with(swaps: list[Swap], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        for owner, name, _, replacement in swaps:
            setattr(owner, name, replacement)
        return function(*args, **kwargs)
    finally:
        for owner, name, original, _ in swaps:
            setattr(owner, name, original)


def attention_for_steps(part: Any) -> str | None:
    """What a transformers model attends with on a static cache. None if it has nothing that can."""
    name = part.config._attn_implementation
    if name == "flex_attention":  # it compiles its mask apart, in every step
        return "eager"
    if "flash" in str(name) and part._can_set_attn_implementation():  # it reads the mask on the host
        is_capped = any("softcap" in key and value for key, value in vars(part.config).items())
        return "sdpa" if part._supports_sdpa and not is_capped else "eager"
    return name if name in ("sdpa", "eager") else None


class StandIns:
    def __init__(self, model: Any) -> None:
        self.model, self.hub = model, HubKernels(model)
        self.parts = list({id(m.config): m for m in model.modules() if isinstance(m, PreTrainedModel)}.values())
        self.attention: list[Swap] = []
        experts = list(filter(_is_stack_of_experts, model.modules()))
        self.expert_configs = list({id(module.config): module.config for module in experts}.values())
        largest = max((weight[0].numel() for m in experts for weight in m.parameters()), default=0)
        self.gathered_for_a_token = largest and largest * _choices_for_a_token(model)

    def refresh(self) -> None:
        """Before each call, since the user may have changed an implementation."""
        self.hub.take_off()
        names = [(part.config, part.config._attn_implementation, attention_for_steps(part)) for part in self.parts]
        self.attention = [
            (config, "_attn_implementation_internal", old, new) for config, old, new in names if new not in (old, None)
        ]

    def attention_of(self, config: Any) -> str:
        return next((new for owner, _, _, new in self.attention if owner is config), config._attn_implementation)

    def swaps(self, keys: Tensor, tokens: int) -> list[Swap]:
        """For a step with this many tokens in all, on a cache with these keys. This is traced."""
        swaps = [swap for swap in self.attention if swap[0]._attn_implementation == swap[2]]
        for path, functions in self.hub.plain_calls:
            module = self._module_at(path)
            if hasattr(module, "_kernel_funcs"):
                swaps.append((module, "_kernel_funcs", module._kernel_funcs, functions))
        if self.expert_configs and self.should_gather_experts(keys, tokens):
            for config in self.expert_configs:
                if (name := config._experts_implementation) in ("auto", "grouped_mm"):
                    swaps.append((config, "_experts_implementation_internal", name, "batched_mm"))
        return swaps

    def _module_at(self, path: tuple[str, ...]) -> Any:
        module = self.model
        for name in path:
            module = getattr(module, name, None)
        return module

    def should_gather_experts(self, keys: Tensor, tokens: int) -> bool:
        """Where a graph can hold grouped experts, the choice is transformers'."""
        if keys.dtype == torch.bfloat16 and (
            not keys.is_cuda or torch.cuda.get_device_capability(keys.device)[0] in _GROUPS_ON_DEVICE
        ):
            return False
        return tokens * self.gathered_for_a_token * keys.element_size() <= MOST_GATHERED.get(keys.device.type, 0)


def _is_stack_of_experts(module: torch.nn.Module) -> bool:
    return hasattr(module, "config") and getattr(getattr(module, "down_proj", None), "ndim", 0) == 3


def _choices_for_a_token(model: Any) -> int:
    """Configs have many names for it, and routers one."""
    found = [getattr(module, "top_k", None) for module in model.modules()]
    found.append(getattr(model.config.get_text_config(decoder=True), "num_experts_per_tok", None))
    return max((count for count in found if isinstance(count, int)), default=1)
