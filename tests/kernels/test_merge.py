import pytest
import torch

from cgbackend.kernels.merge import merge_attention, merge_embeddings
from tests.kernels.reference import DTYPES, assert_near, attend, normal, scattered


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shards", "head_size"), [(1, 64), (3, 80), (11, 256)])
def test_attention_over_parts_merges_to_the_whole(device, shards, head_size, dtype):
    q, (k, v) = normal(3, 3, head_size), normal(2, 40, 3, head_size, seed=1)
    # Token 0 sees every key, token 1 only those of the last shard, and token 2 none.
    owners = torch.arange(40) % shards
    visible = torch.stack([owners >= 0, owners == shards - 1, owners < 0])[:, None]
    parts = [attend(q, k, v, visible & (owners == shard)) for shard in range(shards)]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    outs[lses.isneginf()] = torch.nan

    merged = merge_attention(outs.to(device, dtype), lses.to(device, torch.float32))
    assert_near(merged, attend(q, k, v, visible)[0], dtype)
    assert not merged[2].any()


@pytest.mark.parametrize("level", [-1000.0, 1000.0])
def test_lses_past_the_range_of_exp(device, level):
    outs = normal(2, 2, 3, 20)
    lses = torch.full((2, 2, 3), level)
    lses[0, 1] -= 200
    expected = torch.stack([outs[:, 0].mean(0), outs[1, 1]]).double()
    assert_near(merge_attention(scattered(outs.to(device)), scattered(lses.to(device))), expected, torch.float32)


def test_nan_in_a_filled_shard_is_not_hidden(device):
    lses = torch.tensor([[[0.0, torch.nan]], [[0.0, 0.0]]], device=device)
    merged = merge_attention(torch.ones(2, 1, 2, 16, device=device), lses)
    assert (merged[0, 0] == 1).all()
    assert merged[0, 1].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("mask", "rows", "width", "layout"),
    [
        ([0, 1, 1, 0, 1], 3, 100, torch.clone),
        ([1, 0, 1], 6, 2100, torch.clone),
        ([0, 1, 0, 1], 2, 7, scattered),
        ([1, 1], 2, 16, torch.clone),
        ([0, 0], 0, 16, torch.clone),
    ],
)
def test_embeddings(device, mask, rows, width, layout, dtype):
    embeds, multimodal = normal(len(mask), width, dtype=dtype), normal(rows, width, dtype=dtype, seed=1)
    mask = torch.tensor(mask, dtype=torch.bool)
    embeds[mask] = torch.nan
    remaining = iter(multimodal)
    expected = torch.stack([next(remaining) if chosen else text for text, chosen in zip(embeds, mask, strict=True)])

    arguments = [layout(x.to(device)) for x in (embeds, multimodal, mask)]
    assert torch.equal(merge_embeddings(*arguments).cpu(), expected)
    torch.testing.assert_close(arguments[0].cpu(), embeds, rtol=0, atol=0, equal_nan=True)


def test_too_few_multimodal_rows(device, triton_form):
    arguments = [x.to(device) for x in (torch.zeros(2, 8), torch.ones(1, 8), torch.tensor([True, True]))]
    if triton_form:
        merged = merge_embeddings(*arguments)
        assert (merged[0] == 1).all()
        assert merged[1].isnan().all()
    else:
        with pytest.raises(ValueError, match="mask selects 2 rows, but multimodal has only 1"):
            merge_embeddings(*arguments)
