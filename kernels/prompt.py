"""SDPA of many queries on the CPU, as in a prompt."""

import torch
from torch import Tensor

from cgbackend.kernels.checks import KERNEL_DTYPES, MAX_HEAD_SIZE
from cgbackend.kernels.cpu import native
from cgbackend.ops.registry import define_kernel

LEAST_QUERIES = 48
"""One tile of the C++ kernel. With fewer, torch's can be faster."""


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's, through our kernel where that is faster. The arguments have four axes, and torch has checked them."""
    is_plain = not dropout_p and (scale is None or scale > 0) and not (is_causal and attn_mask is not None)
    if is_plain and _fits(query, key, value, attn_mask) and is_faster(query.shape[2], query.dtype):
        return prompt_attention(query, key, value, attn_mask, is_causal, scale or query.shape[3] ** -0.5)
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def is_faster(queries: int, dtype: torch.dtype) -> bool:
    """Ours was timed faster with AVX-512 and slower with AVX2. It has no form for AMX, which torch uses."""
    has_tiles = dtype != torch.float32 and torch.cpu.get_capabilities().get("amx_bf16")
    return queries >= LEAST_QUERIES and native.lanes() == 16 and not has_tiles


def _fits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    if mask is not None and (mask.dtype != torch.bool or mask.shape[-1:] != k.shape[2:3] or mask.stride(-1) != 1):
        return False
    sizes = q.shape[3], v.shape[3]
    return (
        q.dtype in KERNEL_DTYPES
        and 0 not in (*q.shape, *v.shape)
        and max(sizes) <= MAX_HEAD_SIZE
        and k.shape[:3] == v.shape[:3]
        and k.shape[0] == q.shape[0]
        and q.shape[1] % k.shape[1] == 0
        and native.takes(q, k, v)
    )


def _output(q: Tensor, k: Tensor, v: Tensor, *more: object) -> Tensor:
    """Laid out as the queries are, like torch's."""
    axes = (0, 2, 1, 3) if q.stride(1) < q.stride(2) else (0, 1, 2, 3)
    return torch.empty_permuted((*q.shape[:3], v.shape[3]), axes, dtype=q.dtype, device=q.device)


def _plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    out = _output(q, k, v)
    visible = native.ABSENT if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    native.kernel("prompt_attention", torch.get_num_threads(), out, q, k, v, visible, is_causal, scale)()
    return out


prompt_attention = define_kernel(
    "prompt_attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float scale) -> Tensor",
    plain=_plain,
    cuda=None,
    fake=_output,
)
"""An op, so that a capture records it. It does not check its arguments."""
