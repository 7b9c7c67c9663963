"""Where keys live under decode context parallelism (DCP): position p is on rank `p // interleave % size`.

A shard keeps its keys in order and without gaps, so a key's local index is the local length of the context before it.
"""

import torch
from torch import Tensor

from cgbackend.kernels.checks import expect_shard


def local_lengths(seq_lens: Tensor, rank: int, size: int, interleave: int = 1) -> Tensor:
    """How many of the first `seq_lens` keys this rank holds, in the shape and dtype of `seq_lens`."""
    expect_shard(rank, size, interleave)
    cycle = size * interleave
    return seq_lens // cycle * interleave + (seq_lens % cycle - rank * interleave).clamp(0, interleave)


def local_slots(
    positions: Tensor, block_table_rows: Tensor, block_size: int, rank: int = 0, size: int = 1, interleave: int = 1
) -> Tensor:
    """The int64 cache slot [T] of each token, or -1 if another rank stores it or its position is negative.

    `positions` [T] are global. `block_table_rows` [T, max_blocks] has the row of each token's request in this rank's
    block table.
    """
    expect_shard(rank, size, interleave)
    positions = positions.long()
    stored = (positions >= 0) & (positions // interleave % size == rank)
    # A key stored elsewhere may lie past the end of this rank's table.
    index = torch.where(stored, local_lengths(positions, rank, size, interleave), 0)
    blocks = block_table_rows.gather(1, (index // block_size)[:, None])[:, 0].long()
    return torch.where(stored, blocks * block_size + index % block_size, -1)
