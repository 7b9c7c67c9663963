# mypy: disable-error-code="no-untyped-def"
"""The Triton forms of the ops in `merge.py`. The attention merge also joins the splits of the attention kernels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cgbackend.kernels.cuda.tiles import LOG2_E, padded_size, raise_peak, start_softmax, store_softmax


@triton.jit(do_not_specialize=["num_shards", "num_rows"])
def _merge_attention(
    out_ptr,
    lse_ptr,
    outs_ptr,
    lses_ptr,
    outs_strides,
    num_shards,
    num_rows,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SHARDS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = rows < num_rows
    dims = tl.arange(0, WIDTH).to(tl.int64)[None, None, :]
    row_offsets = rows // HEADS * outs_strides[1] + rows % HEADS * outs_strides[2]

    peak, total, acc = start_softmax(ROWS, WIDTH)
    for first in range(0, num_shards, SHARDS):
        shards = (first + tl.arange(0, SHARDS)).to(tl.int64)[None, :]
        present = real[:, None] & (shards < num_shards)
        lses = tl.load(lses_ptr + shards * num_rows + rows[:, None], present, float("-inf")).to(tl.float32) * LOG2_E
        # An empty shard is not read, since its output may be NaN.
        filled = (lses != float("-inf"))[:, :, None] & (dims < SIZE)
        offsets = row_offsets[:, None] + shards * outs_strides[0]
        outs = tl.load(outs_ptr + offsets[:, :, None] + dims * outs_strides[3], filled, 0.0).to(tl.float32)
        peak, shift, decay = raise_peak(peak, tl.max(lses, 1))
        weights = tl.exp2(lses - shift[:, None])
        total = total * decay + tl.sum(weights, 1)
        acc = acc * decay[:, None] + tl.sum(outs * weights[:, :, None], 1)
    store_softmax(out_ptr, lse_ptr, rows, real, peak, total, acc, SIZE)


def attention(out: Tensor, lse: Tensor | None, outs: Tensor, lses: Tensor) -> None:
    """Merge outs [N, T, H, D] and lses [N, T, H] into the contiguous out [T, H, D] and, if given, lse [T, H]."""
    if out.numel() == 0:
        return
    num_shards, num_tokens, heads, head_size = outs.shape
    num_rows, width = num_tokens * heads, padded_size(head_size)
    rows = 512 // width
    _merge_attention[(triton.cdiv(num_rows, rows),)](
        out, lse, outs, lses.contiguous(), outs.stride(), num_shards, num_rows, heads, head_size, width, rows, SHARDS=8
    )


@triton.jit(do_not_specialize=["num_sources"])
def _merge_embeddings(
    out_ptr,
    embeds_ptr,
    multimodal_ptr,
    mask_ptr,
    counts_ptr,
    embeds_strides,
    multimodal_strides,
    num_sources,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    real = columns < SIZE
    if tl.load(mask_ptr + row):
        source = tl.load(counts_ptr + row) - 1
        offsets = source * multimodal_strides[0] + columns * multimodal_strides[1]
        values = tl.load(multimodal_ptr + offsets, real & (source < num_sources), float("nan"))
    else:
        values = tl.load(embeds_ptr + row * embeds_strides[0] + columns * embeds_strides[1], real)
    tl.store(out_ptr + row * SIZE + columns, values, real)


def embeddings(out: Tensor, embeds: Tensor, multimodal: Tensor, mask: Tensor) -> None:
    if out.numel() == 0:
        return
    num_tokens, width = out.shape
    columns = min(padded_size(width), 2048)
    counts = mask.cumsum(0, dtype=torch.int64)
    strides = (embeds.stride(), multimodal.stride())
    _merge_embeddings[(num_tokens, triton.cdiv(width, columns))](
        out, embeds, multimodal, mask.contiguous(), counts, *strides, len(multimodal), width, columns
    )
