"""Masked SDPA for one query token, reading only the part of a static cache that is in use."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cgbackend.kernels.checks import FLOAT_DTYPES, expect, expect_cuda_heads, expect_groups
from cgbackend.registry import define_kernel


def _extent_output(mask: Tensor) -> Tensor:
    expect("mask", mask, ("batch", "heads", 1, "keys"), (torch.bool,), mask.device)
    return mask.new_ones(1, dtype=torch.int32)


def _extent_plain(mask: Tensor) -> Tensor:
    extent = _extent_output(mask)
    attended = mask.any((0, 1, 2)).nonzero()
    return extent.add_(attended[-1]) if len(attended) else extent


def _extent_cuda(mask: Tensor) -> Tensor:
    from cgbackend.kernels import decode_triton

    extent = _extent_output(mask)
    with torch.cuda.device_of(mask):
        decode_triton.raise_extent(extent, mask)
    return extent


mask_extent = define_kernel(
    "mask_extent(Tensor mask) -> Tensor", plain=_extent_plain, cuda=_extent_cuda, fake=_extent_output
)
"""One past the last key that any row of a bool mask [B|1, H|1, 1, S] attends, and at least 1, as int32 [1]."""


def _attention_output(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, extent: Tensor, scale: float | None) -> Tensor:
    device, dtype = q.device, (q.dtype,)
    expect("q", q, ("batch", "heads", 1, "head_size"), FLOAT_DTYPES, device)
    batch, heads, _, head_size = q.shape
    expect("k", k, (batch, "kv_heads", "keys", head_size), dtype, device)
    expect("v", v, (*k.shape[:3], "value_size"), dtype, device)
    expect_groups("k", heads, k.shape[1])
    shared = [type(size) is int and size == 1 for size in (*mask.shape, 0, 0)]
    expect("mask", mask, (1 if shared[0] else batch, 1 if shared[1] else heads, 1, k.shape[2]), (torch.bool,), device)
    expect("extent", extent, (1,), (torch.int32,), device)
    return q.new_empty(batch, heads, 1, v.shape[3])


def _attention_plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, extent: Tensor, scale: float | None) -> Tensor:
    batch, heads, query_len, head_size = q.shape
    _, kv_heads, num_keys, value_size = v.shape
    group = heads // kv_heads
    # This runs once a layer on steps that host overhead dominates, so the full checks run only to word an error.
    if mask.dtype != torch.bool or query_len != 1 or heads % kv_heads or not k.shape[2] == mask.shape[3] == num_keys:
        _attention_output(q, k, v, mask, extent, scale)
    end = int(extent.item())
    mask = mask.narrow(3, 0, end)
    if mask.shape[1] != 1:
        mask = mask.view(-1, kv_heads, group, end)
    # With a group's heads as the query rows, each key is read once for the whole group.
    grouped = q.view(batch, kv_heads, group, head_size)
    out = scaled_dot_product_attention(grouped, k.narrow(2, 0, end), v.narrow(2, 0, end), mask, scale=scale)
    return out.contiguous().view(batch, heads, 1, value_size)


def _attention_cuda(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, extent: Tensor, scale: float | None) -> Tensor:
    from cgbackend.kernels import decode_triton

    out = _attention_output(q, k, v, mask, extent, scale)
    expect_cuda_heads("q", q)
    expect_cuda_heads("v", v)
    with torch.cuda.device_of(q):
        decode_triton.attend(out, q, k, v, mask, extent, scale)
    return out


decode_attention = define_kernel(
    "decode_attention(Tensor q, Tensor k, Tensor v, Tensor mask, Tensor extent, float? scale) -> Tensor",
    plain=_attention_plain,
    cuda=_attention_cuda,
    fake=_attention_output,
)
"""Grouped-query SDPA of q [B, H, 1, D] over k [B, Hkv, S, D] and v [B, Hkv, S, Dv], as a contiguous [B, H, 1, Dv].

`extent` is `mask_extent(mask)`, and no key at or past it is read. A fully masked row gives zeros.
"""
