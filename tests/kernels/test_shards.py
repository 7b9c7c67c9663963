import pytest
import torch

from cgbackend.kernels.shards import local_lengths, local_slots
from tests.kernels.reference import positions_on

LAYOUTS = pytest.mark.parametrize(("size", "interleave"), [(1, 1), (2, 1), (4, 1), (3, 2), (2, 5), (4, 16)])


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_local_lengths(device, size, interleave, dtype):
    for rank in range(size):
        lengths = local_lengths(torch.arange(140, dtype=dtype, device=device), rank, size, interleave)
        assert lengths.dtype == dtype
        assert lengths.tolist() == [len(positions_on(rank, size, interleave, length)) for length in range(140)]


@LAYOUTS
def test_local_slots(device, size, interleave):
    positions, block_size = [-1, *range(75)], 3
    for rank in range(size):
        held = positions_on(rank, size, interleave, 75)
        # No longer than this rank needs, and with slots past the range of the table's own int32.
        blocks = [2**30 - 7 * entry for entry in range(-(-len(held) // block_size))]
        slots = [block * block_size + offset for block in blocks for offset in range(block_size)]
        expected = dict(zip(held, slots, strict=False))

        rows = torch.tensor([blocks] * len(positions), dtype=torch.int32, device=device)
        actual = local_slots(torch.tensor(positions, device=device), rows, block_size, rank, size, interleave)
        assert actual.tolist() == [expected.get(position, -1) for position in positions]


@pytest.mark.parametrize(
    ("shard", "message"), [((2, 2, 1), r"rank must be in \[0, 2\)"), ((-1, 2, 1), "rank"), ((0, 2, 0), "interleave")]
)
def test_impossible_shard(shard, message):
    with pytest.raises(ValueError, match=message):
        local_lengths(torch.tensor([5]), *shard)
    with pytest.raises(ValueError, match=message):
        local_slots(torch.tensor([5]), torch.zeros(1, 2, dtype=torch.int32), 4, *shard)
