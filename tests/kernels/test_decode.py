import pytest
import torch

from cgbackend.kernels.decode import BLOCK, decode_attention, mask_extent
from tests.kernels.reference import DTYPES, assert_near, attend, far_apart, normal, scattered


@pytest.mark.parametrize("layout", [torch.clone, scattered])
@pytest.mark.parametrize(
    ("num_keys", "attended", "extent"),
    [
        (1, [(0, 0, 0)], 32),
        (50, [], 32),
        (50, [(0, 0, 3), (1, 2, 32), (1, 0, 9)], 64),
        (2100, [(0, 1, 2047)], 2048),
        (2100, [(0, 0, 2099), (1, 2, 5)], 2112),
    ],
)
def test_extent(device, num_keys, attended, extent, layout):
    mask = torch.zeros(2, 3, 1, num_keys, dtype=torch.bool)
    for request, head, key in attended:
        mask[request, head, 0, key] = True
    actual = mask_extent(layout(mask.to(device)))
    assert (actual.dtype, actual.tolist()) == (torch.int32, [extent])


def spans(num_keys, *ranges):
    """A mask [B, 1, 1, num_keys] that attends one range for each request."""
    keys = torch.arange(num_keys)
    return torch.stack([(keys >= begin) & (keys < end) for begin, end in ranges])[:, None, None]


def check(device, mask, /, batch=None, heads=6, kv_heads=2, sizes=(64, 64), dtype=torch.float32, scale=None, **layouts):
    batch, num_keys = batch or len(mask), mask.shape[3]
    q = normal(batch, 1, heads, sizes[0], dtype=dtype)
    k = normal(batch, num_keys, kv_heads, sizes[0], dtype=dtype, seed=1)
    v = normal(batch, num_keys, kv_heads, sizes[1], dtype=dtype, seed=2)
    visible = mask.expand(batch, -1, -1, -1).transpose(1, 2)
    expected = torch.stack([attend(*request, scale)[0] for request in zip(q, k, v, visible, strict=True)])

    end = (1 + max(mask.nonzero()[:, 3].tolist(), default=0) // BLOCK) * BLOCK
    k[:, end:] = v[:, end:] = torch.nan
    tensors = {"q": q.transpose(1, 2), "k": k.transpose(1, 2), "v": v.transpose(1, 2), "mask": mask}
    q, k, v, mask = (layouts.get(name, torch.Tensor.contiguous)(x.to(device)) for name, x in tensors.items())
    out = decode_attention(q, k, v, mask, mask_extent(mask), scale)
    assert_near(out, expected.transpose(1, 2), dtype)
    assert not out.cpu()[~visible.any(-1).expand(batch, 1, heads).transpose(1, 2)].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(64, 64), (80, 80), (96, 20), (128, 128), (256, 256)], ids=str)
def test_left_padded_batch(device, sizes, dtype):
    check(device, spans(100, (0, 70), (66, 70), (0, 0)), heads=3, kv_heads=1, sizes=sizes, dtype=dtype)


@pytest.mark.parametrize(
    ("attended", "dtype"),
    [((0, 3), torch.float16), ((0, 800), torch.float32), ((500, 701), torch.bfloat16), ((0, 0), torch.float32)],
    ids=str,
)
def test_split_keys(device, attended, dtype):
    check(device, spans(800, attended), heads=2, kv_heads=1, dtype=dtype)


@pytest.mark.parametrize(("heads", "kv_heads"), [pytest.param(3, 3, marks=pytest.mark.slow), (6, 2), (19, 1)])
@pytest.mark.parametrize(("per_request", "per_head"), [(False, False), (False, True), (True, False), (True, True)])
def test_masks_with_holes(device, heads, kv_heads, per_request, per_head):
    mask = normal(2 if per_request else 1, heads if per_head else 1, 1, 45, seed=3) > 0.5
    check(device, mask, batch=2, heads=heads, kv_heads=kv_heads, scale=0.2)


@pytest.mark.parametrize("layout", [scattered, torch.Tensor.detach], ids=["scattered", "transposed"])
def test_strided_arguments(device, layout):
    check(device, normal(2, 6, 1, 45) > 0, q=layout, k=layout, v=layout, mask=layout)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_int32(device, axis):
    layouts = dict.fromkeys("kv", lambda cache: far_apart(cache, axis))
    check(device, spans(5, (0, 5), (1, 4), (2, 5)), heads=3, kv_heads=3, dtype=torch.float16, **layouts)
