"""SDPA for the lengths of prompts, which keep changing."""

from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from cgbackend import scope
from cgbackend.scope import forking

_LOCK = forking.new_lock()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Torch's, but from a model's first warm-up on without cuDNN, if another fused kernel can take the call.

    cuDNN builds a plan for each length in each thread. No warm-up could cover those, and each stalls a request.
    """
    args = query, key, value, attn_mask, dropout_p, is_causal
    now = scope.current()
    now.was_warmed_up |= scope.is_warming_up()
    with _LOCK:  # the setting is the whole process's
        avoids_cudnn = now.was_warmed_up and cuda.cudnn_sdp_enabled() and _has_other_kernel(args, options)
        if avoids_cudnn:
            try:
                cuda.enable_cudnn_sdp(False)
                return torch.nn.functional.scaled_dot_product_attention(*args, **options)
            finally:
                cuda.enable_cudnn_sdp(True)
    return torch.nn.functional.scaled_dot_product_attention(*args, **options)


def _has_other_kernel(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    call = cuda.SDPAParams(*args, options.get("enable_gqa", False))  # type: ignore[call-arg]
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)
