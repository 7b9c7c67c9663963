# mypy: disable-error-code="no-untyped-def"
"""The Triton forms of the ops in `paged.py`.

One attention kernel serves every batch. Its tile holds (token, head) rows of one request that share a KV head, so a
key is read once for the whole group. Shapes choose only the tile's height and the number of splits, never the result.

A kernel cannot raise, so indices from the device are bounded, and a row that needs a key outside the cache is NaN.
"""

import torch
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

PREFILL_ROWS = 64
NO_WINDOW = 2**31 - 1


@triton.jit
def _copy_token(source_ptr, source_strides, cache_ptr, cache_strides, token, block, offset, heads, dims, real):
    values = tl.load(
        source_ptr + token * source_strides[0] + heads * source_strides[1] + dims * source_strides[2], real
    )
    cache_ptr += block * cache_strides[0] + offset * cache_strides[1]
    tl.store(cache_ptr + heads * cache_strides[2] + dims * cache_strides[3], values, real)


@triton.jit(do_not_specialize=["num_blocks"])
def _write(
    k_ptr,
    v_ptr,
    k_cache_ptr,
    v_cache_ptr,
    slots_ptr,
    k_strides,
    v_strides,
    k_cache_strides,
    v_cache_strides,
    num_blocks,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    if (slot >= 0) & (block < num_blocks):
        heads = tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
        dims = tl.arange(0, WIDTH).to(tl.int64)[None, :]
        real = (heads < KV_HEADS) & (dims < SIZE)
        _copy_token(k_ptr, k_strides, k_cache_ptr, k_cache_strides, token, block, offset, heads, dims, real)
        _copy_token(v_ptr, v_strides, v_cache_ptr, v_cache_strides, token, block, offset, heads, dims, real)


def write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    if k.numel() == 0 or k_cache.numel() == 0:
        return
    num_blocks, block_size, kv_heads, head_size = k_cache.shape
    width = padded_size(head_size)
    heads = max(1, 1024 // width)
    strides = (k.stride(), v.stride(), k_cache.stride(), v_cache.stride())
    sizes = (num_blocks, block_size, kv_heads, head_size, width, heads)
    _write[(len(k), triton.cdiv(kv_heads, heads))](k, v, k_cache, v_cache, slots.contiguous(), *strides, *sizes)


@triton.jit
def _first_tile(start, request, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """One spare tile a request covers its ragged end, so tiles can be numbered without a prefix sum."""
    return start * GROUP // ROWS + request


@triton.jit
def _find_request(starts_ptr, num_reqs, tile, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """The request that owns a tile, or `num_reqs` past the last. Wide loads wait on memory less than bisection."""
    request = tl.zeros([], tl.int32)
    for first in range(0, num_reqs, 256):
        later = first + 1 + tl.arange(0, 256)
        starts = tl.load(starts_ptr + later, later <= num_reqs, 0).to(tl.int32)
        request += tl.sum(((later <= num_reqs) & (_first_tile(starts, later, GROUP, ROWS) <= tile)).to(tl.int32))
    return request


@triton.jit
def _local_length(length, rank, RANKS: tl.constexpr, INTERLEAVE: tl.constexpr):
    """`shards.local_lengths`, with 0 for a negative length."""
    length = tl.maximum(length, 0)
    rest = length % (RANKS * INTERLEAVE) - rank * INTERLEAVE
    return length // (RANKS * INTERLEAVE) * INTERLEAVE + tl.minimum(tl.maximum(rest, 0), INTERLEAVE)


@triton.jit
def _load_keys(head_ptr, strides, blocks, offsets, dims, mask):
    rows = blocks * strides[0] + offsets * strides[1]
    return tl.load(head_ptr + rows[:, None] + dims * strides[3], mask, 0.0)


@triton.jit(do_not_specialize=["num_tokens", "num_reqs", "num_blocks", "max_keys", "window", "rank"])
def _attend(
    out_ptr,
    lse_ptr,
    q_ptr,
    k_ptr,
    v_ptr,
    table_ptr,
    starts_ptr,
    seq_lens_ptr,
    local_lens_ptr,
    q_strides,
    k_strides,
    v_strides,
    table_strides,
    num_tokens,
    num_reqs,
    num_blocks,
    max_keys,
    scale,
    window,
    rank,
    RANKS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    # Heads vary fastest, so programs that run together read the same cache blocks.
    tile, kv_head = tl.program_id(0) // KV_HEADS, (tl.program_id(0) % KV_HEADS).to(tl.int64)
    split = tl.program_id(1)

    # Rows of no request count as one more request of length 0, which writes their zeros.
    request = _find_request(starts_ptr, num_reqs, tile, GROUP, ROWS)
    listed = request < num_reqs
    start = tl.maximum(tl.load(starts_ptr + request).to(tl.int32), 0)
    stop = tl.minimum(tl.load(starts_ptr + request + 1, listed, num_tokens).to(tl.int32), num_tokens)
    first_row = (tile - _first_tile(start, request, GROUP, ROWS)) * ROWS
    if (first_row < 0) | (first_row >= (stop - start) * GROUP):
        return
    seq_len = tl.load(seq_lens_ptr + request, listed, 0).to(tl.int32)
    held = tl.load(local_lens_ptr + request, listed, 0).to(tl.int32)

    rows = first_row + tl.arange(0, ROWS)
    tokens, heads = start + rows // GROUP, kv_head * GROUP + rows % GROUP
    real = tokens < stop
    dims = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    q_rows = tokens.to(tl.int64) * q_strides[0] + heads * q_strides[1]
    q = tl.load(q_ptr + q_rows[:, None] + dims * q_strides[2], real[:, None] & (dims < SIZE), 0.0)

    # A shard keeps its keys in order, so causality, the window and DCP leave each row one range [low, high) of them.
    context = tl.maximum(seq_len - (stop - 1 - tl.minimum(tokens, stop - 1)), 0)
    low = _local_length(context - window, rank, RANKS, INTERLEAVE)
    high = tl.minimum(_local_length(context, rank, RANKS, INTERLEAVE), held)
    past_table = (high > max_keys) & (high > low)
    high = tl.minimum(high, max_keys)
    begin, end = split_range(tl.min(low), tl.max(high), split, tl.num_programs(1), KEYS)

    table_ptr += request.to(tl.int64) * table_strides[0]
    k_ptr += kv_head * k_strides[2]
    v_ptr += kv_head * v_strides[2]
    peak, total, acc = start_softmax(ROWS, WIDTH)
    outside_cache = tl.zeros([KEYS], tl.int32)
    for first in range(begin, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        used = keys < end
        blocks = tl.load(table_ptr + keys // BLOCK_SIZE * table_strides[1], used, 0)
        outside_cache |= ((blocks < 0) | (blocks >= num_blocks)).to(tl.int32)
        blocks = tl.minimum(tl.maximum(blocks, 0), num_blocks - 1).to(tl.int64)
        offsets = (keys % BLOCK_SIZE).to(tl.int64)
        k = _load_keys(k_ptr, k_strides, blocks, offsets, dims, used[:, None] & (dims < SIZE))
        v = _load_keys(v_ptr, v_strides, blocks, offsets, dims, used[:, None] & (dims < SIZE))
        visible = (keys[None, :] >= low[:, None]) & (keys[None, :] < high[:, None])
        peak, total, acc = add_keys(peak, total, acc, q, k, v, visible, scale)

    # A finite log-sum-exp keeps a merge from leaving the NaN out.
    broken = past_table | (tl.max(outside_cache) > 0)
    peak, total = tl.where(broken, 0.0, peak), tl.where(broken, 1.0, total)
    acc = tl.where(broken[:, None], float("nan"), acc)

    out_rows = (split.to(tl.int64) * num_tokens + tokens) * (KV_HEADS * GROUP) + heads
    store_softmax(out_ptr, lse_ptr, out_rows, real, peak, total, acc, SIZE)


def attend(
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    local_lens: Tensor | None,
    scale: float | None,
    window: int | None,
    return_lse: bool,
    dcp_rank: int,
    dcp_size: int,
    interleave: int,
) -> None:
    """Fill the contiguous out [T, H, D] and, with `return_lse`, lse [T, H]."""
    if out.numel() == 0:
        return
    num_tokens, heads, head_size = q.shape
    num_blocks, block_size, kv_heads, _ = k_cache.shape
    num_reqs, group = seq_lens.shape[0], heads // kv_heads
    max_keys = block_table.shape[1] * block_size if num_blocks else 0
    window = NO_WINDOW if window is None else min(window, NO_WINDOW)

    # Without tensor cores, a tall float32 tile would not fit in registers.
    short = num_tokens * group <= num_reqs * DECODE_ROWS or q.dtype == torch.float32
    rows = DECODE_ROWS if short else PREFILL_ROWS
    full_tiles = num_tokens * group // rows
    splits = count_splits(max(full_tiles, num_reqs, 1) * kv_heads, rows, min(max_keys, window))

    final = (out, lse if return_lse else None)
    parts = scratch(splits, out) if splits > 1 else None
    seq_lens = seq_lens.contiguous()
    launch_fitting(
        _attend[lambda tile: ((num_tokens * group // tile["ROWS"] + num_reqs + 1) * kv_heads, splits)],
        ("KEYS", "ROWS"),
        *(parts or final),
        q,
        k_cache,
        v_cache,
        block_table,
        query_start_loc.contiguous(),
        seq_lens,
        # The kernel derives local lengths and takes these only as a cap, which the global lengths never tighten.
        seq_lens if local_lens is None else local_lens.contiguous(),
        q.stride(),
        k_cache.stride(),
        v_cache.stride(),
        block_table.stride(),
        num_tokens,
        num_reqs,
        num_blocks,
        max_keys,
        head_size**-0.5 if scale is None else scale,
        window,
        dcp_rank,
        RANKS=dcp_size,
        INTERLEAVE=interleave,
        BLOCK_SIZE=block_size,
        KV_HEADS=kv_heads,
        GROUP=group,
        SIZE=head_size,
        WIDTH=padded_size(head_size),
        **tile_options(rows, head_size, q.dtype),
    )
    if parts:
        merge_triton.attention(*final, *parts)
