# mypy: disable-error-code="no-untyped-def"
"""The Triton forms of the ops in `decode.py`."""

import triton
import triton.language as tl
from torch import Tensor

from cgbackend.kernels.cuda import merge as merge_triton
from cgbackend.kernels.cuda.tiles import (
    DECODE_ROWS,
    add_keys,
    count_splits,
    launch_fitting,
    padded_size,
    scratch,
    split_range,
    start_softmax,
    store_softmax,
    tile_options,
)


@triton.jit(do_not_specialize=["num_keys"])
def _raise_extent(extent_ptr, mask_ptr, mask_strides, num_keys, BLOCK: tl.constexpr, KEYS: tl.constexpr):
    mask_ptr += tl.program_id(0).to(tl.int64) * mask_strides[0] + tl.program_id(1).to(tl.int64) * mask_strides[1]
    keys = tl.program_id(2) * KEYS + tl.arange(0, KEYS)
    attended = tl.load(mask_ptr + keys.to(tl.int64) * mask_strides[3], keys < num_keys, 0) != 0
    tl.atomic_max(extent_ptr, tl.max(tl.where(attended, (keys // BLOCK + 1) * BLOCK, 0)), sem="relaxed")


def raise_extent(extent: Tensor, mask: Tensor, block: int) -> None:
    """Raise `extent` to the end of the last attended block. The caller resets it, in a launch that is captured too."""
    if mask.numel():
        batch, heads, _, num_keys = mask.shape
        grid = (batch, heads, triton.cdiv(num_keys, 2048))
        _raise_extent[grid](extent, mask, mask.stride(), num_keys, BLOCK=block, KEYS=2048)


@triton.jit(do_not_specialize=["batch_size", "num_keys"])
def _attend(
    out_ptr,
    lse_ptr,
    q_ptr,
    k_ptr,
    v_ptr,
    mask_ptr,
    extent_ptr,
    q_strides,
    k_strides,
    v_strides,
    mask_strides,
    batch_size,
    num_keys,
    scale,
    SHARED_MASK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K_SIZE: tl.constexpr,
    K_WIDTH: tl.constexpr,
    V_SIZE: tl.constexpr,
    V_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    request, kv_head = program // KV_HEADS, program % KV_HEADS
    split = tl.program_id(2)
    members = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    heads, real = kv_head * GROUP + members, members < GROUP
    k_dims, v_dims = tl.arange(0, K_WIDTH).to(tl.int64)[None, :], tl.arange(0, V_WIDTH).to(tl.int64)[None, :]

    q_ptr += request * q_strides[0]
    q = tl.load(q_ptr + heads[:, None] * q_strides[1] + k_dims * q_strides[3], real[:, None] & (k_dims < K_SIZE), 0.0)
    k_ptr += request * k_strides[0] + kv_head * k_strides[1]
    v_ptr += request * v_strides[0] + kv_head * v_strides[1]
    mask_ptr += request * mask_strides[0]

    begin, end = split_range(0, tl.minimum(tl.load(extent_ptr), num_keys), split, tl.num_programs(2), KEYS)
    peak, total, acc = start_softmax(ROWS, V_WIDTH)
    for first in range(begin, end, KEYS):
        keys = (first + tl.arange(0, KEYS)).to(tl.int64)
        if SHARED_MASK:
            used = tl.load(mask_ptr + keys * mask_strides[3], keys < end, 0) != 0
            visible = used[None, :]
        else:
            offsets = heads[:, None] * mask_strides[1] + keys[None, :] * mask_strides[3]
            visible = tl.load(mask_ptr + offsets, real[:, None] & (keys < end)[None, :], 0) != 0
            used = tl.max(visible.to(tl.int32), 0) != 0
        # Masked keys are skipped by predicate: they cost no memory traffic, and a branch would stop the prefetching.
        keys, used = keys[:, None], used[:, None]
        k = tl.load(k_ptr + keys * k_strides[2] + k_dims * k_strides[3], used & (k_dims < K_SIZE), 0.0)
        v = tl.load(v_ptr + keys * v_strides[2] + v_dims * v_strides[3], used & (v_dims < V_SIZE), 0.0)
        peak, total, acc = add_keys(peak, total, acc, q, k, v, visible, scale)

    out_rows = (split.to(tl.int64) * batch_size + request) * (KV_HEADS * GROUP) + heads
    store_softmax(out_ptr, lse_ptr, out_rows, real, peak, total, acc, V_SIZE)


def attend(out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, extent: Tensor, scale: float | None) -> None:
    """Fill the contiguous out [B, H, 1, Dv]."""
    if out.numel() == 0:
        return
    batch, heads, _, head_size = q.shape
    _, kv_heads, num_keys, value_size = v.shape
    group = heads // kv_heads
    tiles = triton.cdiv(group, DECODE_ROWS)
    splits = count_splits(batch * kv_heads * tiles, DECODE_ROWS, num_keys)
    mask = mask.expand(batch, heads, 1, num_keys)

    final = (out[:, :, 0], None)
    parts = scratch(splits, final[0]) if splits > 1 else None
    launch_fitting(
        _attend[(batch * kv_heads, tiles, splits)],
        ("KEYS",),
        *(parts or final),
        q,
        k,
        v,
        mask,
        extent,
        q.stride(),
        k.stride(),
        v.stride(),
        mask.stride(),
        batch,
        num_keys,
        head_size**-0.5 if scale is None else scale,
        SHARED_MASK=mask.stride(1) == 0,
        KV_HEADS=kv_heads,
        GROUP=group,
        K_SIZE=head_size,
        K_WIDTH=padded_size(head_size),
        V_SIZE=value_size,
        V_WIDTH=padded_size(value_size),
        **tile_options(DECODE_ROWS, max(head_size, value_size), q.dtype),
    )
    if parts:
        merge_triton.attention(*final, *parts)
