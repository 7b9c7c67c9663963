import random
from dataclasses import replace

import pytest
import torch

from cgbackend.kernels.merge import merge_attention
from cgbackend.kernels.paged import paged_attention, write_kv
from tests.kernels.reference import DTYPES, Step, assert_near, far_apart, normal, positions_on, scattered

STEPS = {
    "prefill": Step([(37, 37), (1, 1), (16, 16)]),
    "chunked prefill": Step([(35, 131), (2, 17)], heads=3, kv_heads=1),
    "verification": Step([(4, 70), (4, 4), (4, 33)], heads=6),
    "decode": Step([(1, 1), (1, 64), (1, 65)], heads=9, kv_heads=3),
    "split decode": Step([(1, 801), (1, 3), (1, 0)], kv_heads=1, spare_rows=1),
    "split prefill": Step([(20, 530)], heads=2, kv_heads=1),
    "filler": Step([(0, 0), (3, 9), (0, 5), (2, 0), (1, 20), (0, 0)], kv_heads=1, spare_rows=19),
    "no groups": Step([(5, 21), (1, 7)], heads=3, kv_heads=3),
    "group taller than a tile": Step([(1, 21), (2, 7)], heads=71, kv_heads=1, head_size=16),
    "odd blocks": Step([(7, 40), (1, 11)], block_size=5),
    "blocks of one": Step([(3, 19)], block_size=1),
    "window": Step([(40, 40), (9, 100), (1, 77), (3, 5)], heads=2, kv_heads=1, window=19),
    "window of one": Step([(5, 30), (1, 9)], window=1),
    "split window": Step([(1, 700), (2, 30)], kv_heads=1, window=520),
}
MIXED = Step([(19, 70), (1, 33)], kv_heads=1)


def check(step, arguments, scale=None):
    assert_near(
        paged_attention(**arguments, window=step.window, scale=scale), step.expected(scale=scale)[0], step.dtype
    )
    check_with_lse(step, arguments, scale)


def check_with_lse(step, arguments, scale=None):
    out, lse = step.expected(scale=scale)
    actual = paged_attention(**arguments, window=step.window, scale=scale, return_lse=True)
    assert_near(actual[0], out, step.dtype)
    assert_near(actual[1], lse, torch.float32)
    assert not actual[0].cpu()[lse.isneginf()].any()


@pytest.mark.parametrize("name", STEPS)
def test_attention(device, name):
    step = replace(STEPS[name], dtype=torch.float16)
    assert_near(paged_attention(**step.arguments(device), window=step.window), step.expected()[0], step.dtype)


@pytest.mark.parametrize("name", STEPS)
def test_attention_with_lse(device, name):
    check_with_lse(STEPS[name], STEPS[name].arguments(device))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", STEPS)
def test_attention_in_every_dtype(device, name, dtype):
    step = replace(STEPS[name], dtype=dtype)
    check(step, step.arguments(device))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head_size", [20, 64, 80, 96, 128, 256])
def test_head_sizes(device, head_size, dtype):
    step = replace(MIXED, head_size=head_size, dtype=dtype)
    assert_near(paged_attention(**step.arguments(device)), step.expected()[0], dtype)


@pytest.mark.parametrize("scale", [0.0, 0.3])
def test_scale(device, scale):
    check(MIXED, MIXED.arguments(device), scale)


def test_scores_past_the_range_of_exp(device):
    step = replace(STEPS["split decode"], dtype=torch.float16)
    out, lse = step.expected(scale=8.0)
    assert lse.max() > 100
    actual = paged_attention(**step.arguments(device), scale=8.0, return_lse=True)
    assert_near(actual[0], out, step.dtype)
    torch.testing.assert_close(actual[1].cpu().double(), lse, atol=1e-3, rtol=0)


def test_strided_arguments_and_int64_indices(device):
    arguments = MIXED.arguments(device)
    check(MIXED, {name: scattered(x if x.is_floating_point() else x.long()) for name, x in arguments.items()})


def test_offsets_past_int32(device):
    step = Step([(2, 40)], dtype=torch.float16)
    arguments = step.arguments(device)
    for name in ("k_cache", "v_cache"):
        # The two blocks that no request uses are dropped, so the farthest block is read.
        arguments[name] = far_apart(arguments[name][arguments["block_table"][0]], 0)
    arguments["block_table"] = torch.arange(3, dtype=torch.int32, device=device)[None]
    check(step, arguments)


def test_more_requests_than_one_search_covers(device):
    step = Step([(1, 5), *[(0, 0)] * 254, (1, 3), (2, 9), (1, 4)], kv_heads=1)
    assert_near(paged_attention(**step.arguments(device)), step.expected()[0], step.dtype)


def test_no_requests(device):
    arguments = MIXED.arguments(device)
    for name, length in {"block_table": 0, "query_start_loc": 1, "seq_lens": 0}.items():
        arguments[name] = arguments[name][:length]
    out, lse = paged_attention(**arguments, return_lse=True)
    assert not out.any()
    assert lse.isneginf().all()
    assert paged_attention(**arguments | {"q": arguments["q"][:0]}).shape == (0, 4, 64)


def check_shards(step, size, interleave, device):
    parts = []
    for rank in range(size):
        shard = (rank, size, interleave)
        held = [len(positions_on(*shard, seq_len)) for _, seq_len in step.requests]
        out, lse = paged_attention(
            **step.arguments(device, shard),
            window=step.window,
            return_lse=True,
            local_lens=torch.tensor(held, dtype=torch.int32, device=device) if rank % 2 else None,
            dcp_rank=rank,
            dcp_size=size,
            interleave=interleave,
        )
        expected = step.expected(shard)
        assert_near(out, expected[0], step.dtype)
        assert_near(lse, expected[1], torch.float32)
        parts.append((out, lse))
    merged = merge_attention(*map(torch.stack, zip(*parts, strict=True)))
    assert_near(merged, step.expected()[0], step.dtype)


@pytest.mark.parametrize(("size", "interleave", "window"), [(2, 1, None), (4, 1, 3), (3, 4, None), (2, 16, 10)])
def test_shards_merge_to_unsharded_attention(device, size, interleave, window):
    step = Step([(1, 1), (3, 3), (6, 45), (1, 0), (1, 38)], heads=2, kv_heads=1, block_size=4, window=window)
    check_shards(step, size, interleave, device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_steps(device, seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, rng.randint(1, 9), rng.randint(10, 150), rng.randint(500, 1200)]) for _ in range(3)]
    kv_heads = rng.randint(1, 2)
    step = Step(
        [(min(rng.choice([0, 1, 1, 4, 23]), length or 1), length) for length in lengths],
        heads=kv_heads * rng.choice([1, 3, 8]),
        kv_heads=kv_heads,
        head_size=rng.choice([8, 64, 80, 96, 128, 256]),
        block_size=rng.choice([1, 7, 16, 256]),
        dtype=rng.choice([torch.float32, torch.float16, torch.bfloat16]),
        window=rng.choice([None, None, 2, 50, 600]),
        spare_rows=rng.randint(1, 5),
    )
    check(step, step.arguments(device))
    check_shards(step, rng.randint(2, 3), rng.choice([1, 5]), device)


def test_wrong_indices_reach_no_other_memory(device, triton_form):
    """A kernel cannot raise, but a request with a wrong table and length must not harm its neighbour."""
    arguments = MIXED.arguments(device)
    arguments["block_table"][1, :2] = torch.tensor([10**6, -(10**6)])
    arguments["seq_lens"][1] = 10**6
    if triton_form:
        assert_near(paged_attention(**arguments)[:19], MIXED.expected()[0][:19], MIXED.dtype)
    else:
        with pytest.raises(ValueError, match="block_table has room for 80 keys"):
            paged_attention(**arguments)


@pytest.mark.parametrize("name", ["decode", "split decode"])
@pytest.mark.parametrize(("argument", "value"), [("block_table", 10**6), ("block_table", -1), ("seq_lens", 10**6)])
def test_a_request_with_a_key_outside_the_cache_gets_no_numbers(device, triton_form, name, argument, value):
    step = STEPS[name]
    arguments = step.arguments(device)
    arguments[argument].view(-1)[0] = value
    for cache in ("k_cache", "v_cache"):  # unused slots hold NaN, which would hide a read of another block
        arguments[cache].nan_to_num_()
    if triton_form:
        out = paged_attention(**arguments)
        assert out[0].isnan().all()
        assert_near(out[1:], step.expected()[0][1:], step.dtype)
    else:
        with pytest.raises((IndexError, ValueError), match="block_table"):
            paged_attention(**arguments)


def check_write(device, dtype, kv_heads, head_size, slots, layout=torch.clone):
    k, v = normal(2, len(slots), kv_heads, head_size, dtype=dtype)
    expected = normal(2, 4, 5, kv_heads, head_size, dtype=dtype, seed=1)
    caches = [layout(cache.to(device)) for cache in expected]
    for token, slot in enumerate(slots):
        if slot == -1:
            k[token] = v[token] = torch.nan
        else:
            expected.flatten(1, 2)[:, slot] = torch.stack([k[token], v[token]])
    sources = (k.to(device), v.to(device), torch.tensor(slots, dtype=torch.int32, device=device))
    k, v, slots = map(scattered, sources) if layout is scattered else sources
    write_kv(k, v, *caches, slots)
    assert torch.equal(torch.stack(caches).cpu(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kv_heads", "head_size"), [(1, 64), (3, 80), (5, 256)])
def test_write(device, kv_heads, head_size, dtype):
    check_write(device, dtype, kv_heads, head_size, [7, -1, 0, 18, 5, -1])


def test_write_of_filler_alone(device):
    check_write(device, torch.float32, 2, 64, [-1, -1])


def test_write_to_a_strided_cache(device):
    check_write(device, torch.float32, 3, 20, [19, -1, 4], scattered)


def test_write_past_int32(device):
    check_write(device, torch.float16, 2, 64, [19, 3], lambda cache: far_apart(cache, 0))


def test_write_past_the_cache(device, triton_form):
    memory = torch.zeros(2, 5, 4, 1, 16, device=device)
    k = torch.ones(1, 1, 16, device=device)
    arguments = (k, k, memory[0, :4], memory[1, :4], torch.tensor([16], device=device))
    if triton_form:
        write_kv(*arguments)
    else:
        with pytest.raises(ValueError, match="slots holds 16, but the cache has 16 slots"):
            write_kv(*arguments)
    assert not memory.any()
