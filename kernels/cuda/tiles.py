# mypy: disable-error-code="no-untyped-def"
"""What the Triton attention kernels share: tile sizes, the split of the keys, and the online softmax.

Every choice here depends on shapes alone and nothing is autotuned, so a captured launch suits any later batch.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

DECODE_ROWS = 16
"""The fewest rows that a tensor core multiplies."""
MAX_SPLITS = 32
MIN_SPLIT_KEYS = 256

LOG2_E = tl.constexpr(1.4426950408889634)


def padded_size(head_size: int) -> int:
    """Tiles are powers of two, and `tl.dot` needs at least 16."""
    return max(16, 1 << (head_size - 1).bit_length())


def tile_options(rows: int, head_size: int, dtype: torch.dtype) -> dict[str, Any]:
    """Launch options, which `launch_fitting` lowers on a card with less shared memory. Not tuned on a GPU."""
    width = padded_size(head_size)
    # A tile of keys takes at most 16 KiB. float32 runs without tensor cores, in registers, so it gets half.
    keys = 2048 // width if dtype == torch.float32 else 8192 // width
    warps = 8 if rows * width > 8192 else 4
    return {"ROWS": rows, "KEYS": min(max(keys, 16), 64), "num_warps": warps, "num_stages": 3}


def launch_fitting(launch: Callable[..., Any], tiles: tuple[str, ...], /, *args: Any, **options: Any) -> None:
    """Launch with the most that this card's shared memory holds. `tiles` names the options that may be halved.

    How much a kernel needs is known only once it is built. Triton remembers each build, so later launches are quick.
    """
    while True:
        try:
            launch(*args, **options)
            return
        except triton.OutOfResources:
            halved = next((name for name in tiles if options[name] > DECODE_ROWS), None)
            if options["num_stages"] > 2 or (halved is None and options["num_stages"] > 1):
                options["num_stages"] -= 1
            elif halved is not None:
                options[halved] //= 2
            else:
                raise


def count_splits(programs: int, rows: int, max_keys: int) -> int:
    """Into how many parts to cut the keys of each of `programs` tiles, so that the launch fills a GPU."""
    # Decode waits on memory: about 16 programs for each of an H100's 132 SMs keep the last, partly filled wave short.
    # Taller tiles wait on arithmetic and write more scratch, so they are split only to give every SM some work.
    wanted = 2048 if rows == DECODE_ROWS else 256
    return max(1, min(wanted // programs, max_keys // MIN_SPLIT_KEYS, MAX_SPLITS))


def scratch(splits: int, out: Tensor) -> tuple[Tensor, Tensor]:
    """Outputs and log-sum-exps for each split of out [T, H, D].

    They are allocated on every call. Under capture they come from the graph's pool, so no later call can move them.
    """
    outs = out.new_empty((splits, *out.shape), dtype=torch.float32)
    return outs, outs.new_empty(outs.shape[:3])


@triton.jit
def split_range(begin, end, split, splits, KEYS: tl.constexpr):
    """This split's share of keys [begin, end), in whole tiles. It follows the real length, and may be empty."""
    share = tl.cdiv(tl.maximum(end - begin, 0), splits * KEYS) * KEYS
    begin += split * share
    return begin, tl.minimum(begin + share, end)


@triton.jit
def start_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """For each row: the largest score so far in base 2, the sum of weights, and the weighted sum of values."""
    return tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def raise_peak(peak, candidate):
    """The new peak, what to subtract from new scores, and the factor for the old sums."""
    raised = tl.maximum(peak, candidate)
    # A row that has seen no key subtracts 0, because -inf - -inf is NaN.
    shift = tl.where(raised == float("-inf"), 0.0, raised)
    return raised, shift, tl.exp2(peak - shift)


@triton.jit
def add_keys(peak, total, acc, q, k, v, visible, scale):
    """Fold k [KEYS, D] and v [KEYS, Dv] into the softmax of q [ROWS, D]. Keys that no row sees must be loaded as 0."""
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
    scores = tl.where(visible, scores, float("-inf"))
    peak, shift, decay = raise_peak(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - shift[:, None])
    acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
    return peak, total * decay + tl.sum(weights, 1), acc


@triton.jit
def store_softmax(out_ptr, lse_ptr, rows, real, peak, total, acc, SIZE: tl.constexpr):
    """Write the `real` ones of the int64 `rows` of a contiguous out [*, SIZE] and, unless it is None, of lse [*]."""
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    out = tl.where(empty[:, None], 0.0, acc / total[:, None])
    dims = tl.arange(0, acc.shape[1])[None, :]
    tl.store(out_ptr + rows[:, None] * SIZE + dims, out.to(out_ptr.dtype.element_ty), real[:, None] & (dims < SIZE))
    if lse_ptr is not None:
        tl.store(lse_ptr + rows, (peak + tl.log2(total)) / LOG2_E, real)
