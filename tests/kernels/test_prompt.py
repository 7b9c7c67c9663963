"""The CPU's attention for prompts, against float64."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

from cgbackend.engines import engine_for
from cgbackend.kernels import prompt
from cgbackend.kernels.cpu import native
from tests.kernels.reference import normal
from tests.precision import assert_as_accurate

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def arguments(dtype, queries, keys, sizes=(40, 21), heads=(6, 2), batch=2):
    """The keys and values are parts of larger tensors that hold NaN."""
    q = normal(batch, queries, heads[0], sizes[0], dtype=dtype).transpose(1, 2)
    k, v = (torch.full((batch, heads[1], keys + 3, size + 2), torch.nan, dtype=dtype) for size in sizes)
    for seed, whole in enumerate((k, v), 1):
        whole[:, :, :keys, :-2] = normal(batch, heads[1], keys, whole.shape[3] - 2, dtype=dtype, seed=seed)
    return q, k[:, :, :keys, :-2], v[:, :, :keys, :-2]


def masks(batch, heads, queries, keys):
    """Causal and none; then a window, a left padding that hides all keys from some queries, and one for each head."""
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    padding = torch.arange(keys) >= (torch.arange(batch) * keys * 3 // 4).view(-1, 1, 1, 1)
    scattered = normal(1, heads, queries, keys) > 0
    bools = (distance >= 0) & (distance < 20), (distance >= 0) & padding, padding, scattered
    return [(None, True), (None, False), *((mask, False) for mask in bools)]


def check(dtype, queries, keys, **more):
    q, k, v = arguments(dtype, queries, keys, **more)
    for mask, is_causal in masks(*q.shape[:3], keys):
        eager, exact = (
            sdpa(q.to(each), k.to(each), v.to(each), mask, is_causal=is_causal, scale=0.2, enable_gqa=True)
            for each in (dtype, torch.float64)
        )
        found = prompt.prompt_attention(q, k, v, mask, is_causal, 0.2)
        if dtype == torch.float32:
            assert_close(found.double(), exact, atol=1e-5, rtol=1e-5)
        else:
            assert_as_accurate(f"{queries} queries of {keys} keys", found, eager, exact)


@pytest.mark.parametrize("dtype", DTYPES)
def test_awkward_shapes(dtype):
    check(dtype, 97, 131, sizes=(256, 256), heads=(2, 2))
    draw = random.Random(0)
    for _ in range(12):
        sizes = draw.choice([(64, 64), (80, 80), (33, 70), (2, 130), (192, 128)])
        check(dtype, draw.randint(1, 150), draw.randint(2, 200), sizes=sizes)


@pytest.mark.parametrize("dtype", DTYPES)
def test_scores_far_apart_and_a_nan(dtype):
    q, k, v = arguments(dtype, 20, 150, sizes=(8, 8))
    q, k[:, :, 140] = q.abs(), 1000
    assert_close(prompt.prompt_attention(q, k, v, None, False, 1.0)[:, ::3], v[:, :, 140:141].expand(-1, -1, 20, -1))
    for spoiled in (k, v):
        before, spoiled[0, 0, 3] = spoiled[0, 0, 3].clone(), torch.nan
        found = prompt.prompt_attention(q, k, v, None, False, 1.0)
        assert found[0, :3].isnan().all() and found[0, 3:].isfinite().all()
        spoiled[0, 0, 3] = before


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_a_later_key_spoils_no_earlier_query(dtype, special):
    q, k, v = arguments(dtype, 70, 70)
    clean = prompt.prompt_attention(q, k, v, None, True, 0.2)
    k[:, :, 60, 3] = special
    assert torch.equal(prompt.prompt_attention(q, k, v, None, True, 0.2)[:, :, :60], clean[:, :, :60])


def test_a_replay_reads_new_queries_and_masks():
    q, k, v = arguments(torch.float32, 50, 70)
    mask = normal(50, 70) > 0
    captured = engine_for(q.device).capture(lambda: prompt.prompt_attention(q, k, v, mask, False, 0.2))
    for _ in range(2):
        q.neg_(), mask.logical_not_()
        captured.replay()
        assert_close(captured.result, sdpa(q, k, v, mask, scale=0.2, enable_gqa=True))


def test_what_the_kernel_cannot_take_is_left_to_torch(monkeypatch):
    assert native.load() is not None
    monkeypatch.setattr(prompt, "prompt_attention", None)
    monkeypatch.setattr(prompt, "is_faster", lambda queries, dtype: True)
    q, k, v = arguments(torch.float32, 20, 30, heads=(2, 2))
    calls = [
        ((q, k, v, normal(20, 30)), {}),
        ((q, k, v, normal(20, 1) > 0), {}),
        ((q, k, v, normal(30, 20).T > 0), {}),
        ((q, k, v), {"scale": -1.0}),
        ((q, k, v), {"scale": 0.0}),
        ((q, k, v), {"dropout_p": 1.0}),
        ((q, k[:1], v[:1]), {}),
        ((q[:, :1], k, v), {}),
        ((q, k, v[:, :1]), {}),
        ((q, k[:, :, :0], v[:, :, :0]), {}),
        ((q[..., ::2], k[..., ::2], v), {}),
        ((q.double(), k.double(), v.double()), {}),
        (arguments(torch.float32, 20, 30, sizes=(257, 8), heads=(2, 2)), {}),
    ]
    for args, options in calls:
        assert torch.equal(prompt.scaled_dot_product_attention(*args, **options), sdpa(*args, **options))
