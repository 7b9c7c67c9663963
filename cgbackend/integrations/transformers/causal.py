"""Trace an unpadded prompt with SDPA's `is_causal`, which eager uses, and not with a mask of every pair of tokens.

transformers reads the padding mask to decide that, so older releases, and any on an older torch, never do in a trace.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from cgbackend import _torch

UNPADDED = "unpadded"
"""The one positional argument of a step whose attention mask is known to be all ones, or absent."""
_NEEDS_NO_MASK = getattr(masking_utils, "_ignore_causal_mask_sdpa", None)


def must_be_told(mask: Any) -> bool:
    """Whether a first turn with this attention mask is unpadded, and transformers would not see that in a trace."""
    if mask is None:
        return torch.__version__ < "2.14"  # type: ignore[operator]
    return isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] > 1 and bool((mask == 1).all())


def tracing(step: Any) -> contextlib.AbstractContextManager[Any]:
    if len(step[0]) != 1 or step[0][0] is not UNPADDED:
        return contextlib.nullcontext()
    return _torch.replacing_calls(_NEEDS_NO_MASK, _needs_no_mask, if_first_is="['attention_mask']")


def _needs_no_mask(
    padding_mask: Any,
    q_length: int,
    kv_length: int,
    q_offset: Any,
    kv_offset: Any,
    local_attention_size: int | None = None,
) -> bool:
    if local_attention_size is not None and kv_length >= local_attention_size:
        return False
    return bool(q_length == kv_length and (padding_mask is None or padding_mask.shape[-1] == kv_length))
