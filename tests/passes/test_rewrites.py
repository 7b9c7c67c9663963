"""Each speed rewrite fires where it should, stays away where it would be wrong, and keeps the values."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing import assert_close

from cgbackend.kernels import prompt
from cgbackend.kernels.decode import BLOCK, fastest_attention
from tests.helpers import compiled, counting, executors


def steps_of_latest_graph():
    (program,) = executors()[-1].variants.programs.values()
    return program.stages


def targets():
    return [node.target for step in steps_of_latest_graph() for node in step.segment.nodes]


def replayed(fn, *args, mode="PIECEWISE", **options):
    fast = compiled(fn, **options)
    ours, theirs = ([arg.clone() for arg in args] for _ in range(2))
    with counting() as steps:
        for _ in range(3):
            assert_close((fast(*ours), ours), (fn(*theirs), theirs), atol=1e-4, rtol=1e-4)
    assert steps == {"NONE": 1, mode: 2}


def each_head_twice(x):
    batch, heads, keys, width = x.shape
    return x[:, :, None, :, :].expand(batch, heads, 2, keys, width).reshape(batch, 2 * heads, keys, width)


def all_heads_twice(x):
    batch, heads, keys, width = x.shape
    return x[:, None].expand(batch, 2, heads, keys, width).reshape(batch, 2 * heads, keys, width)


@pytest.mark.parametrize(
    ("repeat", "rewrites", "folded"),
    [(each_head_twice, True, True), (each_head_twice, False, False), (all_heads_twice, True, False)],
)
def test_repeated_heads_become_grouped_query_attention(repeat, rewrites, folded):
    def fn(q, k):
        return F.scaled_dot_product_attention(q.sin(), repeat(k), repeat(k.cos()))

    replayed(fn, torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), rewrites=rewrites)
    assert ("expand" not in targets()) == folded


def test_heads_are_not_folded_past_a_write():
    def fn(q, k):
        keys = each_head_twice(k)
        k.add_(1)
        return F.scaled_dot_product_attention(q.sin(), keys, keys)

    replayed(fn, torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8))
    assert "expand" in targets()


@pytest.mark.parametrize(("rewrites", "autocast"), [(True, False), (False, False), (True, True)])
def test_a_prompt_s_attention_runs_in_our_kernel_on_the_cpu(rewrites, autocast, monkeypatch):
    def fn(q, k, mask):
        with torch.autocast("cpu") if autocast else contextlib.nullcontext():
            out = F.scaled_dot_product_attention(q.neg(), each_head_twice(k), each_head_twice(k.neg()), mask)
        return out.transpose(1, 2).flatten(2).neg()

    calls, kernel = [], prompt.prompt_attention
    monkeypatch.setattr(prompt, "is_faster", lambda queries, dtype: True)
    monkeypatch.setattr(prompt, "prompt_attention", lambda *args: calls.append(1) or kernel(*args))
    replayed(fn, torch.randn(2, 4, 50, 8), torch.randn(2, 2, 70, 8), torch.randn(50, 70) > 0, rewrites=rewrites)
    assert bool(calls) == (rewrites and not autocast)


@pytest.mark.parametrize("value_size", [16, 32])
def test_attention_that_is_returned_has_eager_s_strides(value_size, monkeypatch):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k.neg(), v, is_causal=True)

    monkeypatch.setattr(prompt, "is_faster", lambda queries, dtype: True)
    args = *torch.randn(2, 2, 70, 4, 32).transpose(2, 3), torch.randn(2, 4, 70, value_size)
    fast = compiled(fn)
    with counting() as steps:
        for _ in range(3):
            assert_close(fast(*args), fn(*args), check_stride=True)
    assert steps == {"NONE": 1, "PIECEWISE": 2}


def decode_across_a_block(capacity, mask_dtype=torch.bool, device="cpu", **options):
    def fn(q, cache, position):
        cache.index_copy_(2, position, q[:, :2])
        mask = (torch.arange(capacity, device=device) <= position).view(1, 1, 1, -1).to(mask_dtype)
        position.add_(1)
        keys = each_head_twice(cache)
        return F.scaled_dot_product_attention(q, keys, keys, mask).transpose(1, 2).reshape(2, 1, -1)

    q, cache = torch.randn(2, 4, 1, 64, device=device), torch.randn(2, 2, capacity, 64, device=device)
    replayed(fn, q, cache, torch.tensor([BLOCK - 2], device=device), mode="FULL", **options)
    return targets()


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32])
def test_masked_decode_reads_only_the_used_part_of_a_static_cache(mask_dtype, device):
    assert (fastest_attention in decode_across_a_block(80, mask_dtype, device)) == (mask_dtype is torch.bool)


def shared_input(x, a, b, bias):
    return F.linear(x, a), F.linear(x, b, bias).sin(), F.linear(x, a, bias), F.linear(x, b)


def written_between(x, a, b, bias):
    first = F.linear(x, a)
    x.mul_(2)
    return first, F.linear(x, b)


def weight_made_between(x, a, b, bias):
    first = F.linear(x, a)
    return first, F.linear(x, b * first.sum())


def unsuitable(x, a, b, bias):
    return F.linear(x, a.T.contiguous().T), F.linear(x, b[0]), F.linear(x.double(), b.double())


@pytest.mark.parametrize(
    ("fn", "sizes"),
    [(shared_input, [3, 1]), (written_between, [1, 1]), (weight_made_between, [1, 1]), (unsuitable, [])],
)
def test_which_linears_are_computed_together(fn, sizes):
    args = torch.randn(2, 3, 40), torch.randn(24, 40), torch.randn(24, 40), torch.randn(24)
    fast = compiled(fn, cudagraph_mode="FULL")
    fast(*(arg.clone() for arg in args))
    (step,) = steps_of_latest_graph()
    piece = step.code.piece
    assert list(map(len, piece.linears)) == sizes
    inputs = [[args[slot].clone() for slot in positions(step)] for _ in range(2)]
    assert_close(piece.module(rewrites=True)(*inputs[0]), piece.module()(*inputs[1]), atol=1e-3, rtol=1e-4)


def positions(step):
    """Of the piece's inputs among the arguments of the functions above."""
    names = [item.name for item in executors()[-1].trace.inputs]
    return [["x", "a", "b", "bias"].index(names[slot]) for slot in step.input_slots]


@pytest.mark.inductor
def test_one_compiled_piece_serves_few_rows_and_many():
    model, uncached = torch.nn.Linear(64, 32), counters["aot_autograd"]["autograd_cache_bypass"]
    fast = compiled(model, dynamic=True, compiler="inductor")
    with counting() as steps:
        for rows in (2, 2, 3, 4, 64, 64):
            x = torch.randn(rows, 64)
            assert_close(fast(x), model(x))
    assert steps == {"NONE": 3, "PIECEWISE": 3}
    (step,) = steps_of_latest_graph()
    assert step.code.piece.linears
    assert [len(compiled) for compiled in step.code.variants.values()] == [1]
    assert counters["aot_autograd"]["autograd_cache_bypass"] == uncached
