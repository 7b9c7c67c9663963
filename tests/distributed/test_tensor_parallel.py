"""All-reduces that Dynamo traces in the model stay outside graphs, unless a Runner captures them on all ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import cgbackend
from cgbackend import Batch, PerToken, Runner
from cgbackend.scope.reasons import Reason
from tests.distributed.support import collectives, config, mode_of, on_ranks
from tests.helpers import compiled

WIDTH, LAYERS = 16, 2
BLOCKED = Reason.COLLECTIVE
COMPILERS = ["eager", pytest.param("inductor", marks=[pytest.mark.inductor, pytest.mark.slow])]


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(WIDTH, 32) / 4)
        self.down = nn.Parameter(torch.randn(32, WIDTH) / 4)
        self.sharded = False

    def forward(self, x):
        y = (x @ self.up).tanh() @ self.down
        if self.sharded:
            dist.all_reduce(y)
        return x + y


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(MLP() for _ in range(LAYERS))
        self.cache = nn.Buffer(torch.zeros(LAYERS, 1, 1, 32, WIDTH))

    def forward(self, x, positions):
        for cache, layer in zip(self.cache, self.layers, strict=True):
            cache.index_copy_(2, positions, x)
            x = layer(scaled_dot_product_attention(x, cache, cache, torch.arange(32) <= positions[:, None]))
        return x


def shard(whole, rank, world_size):
    model = copy.deepcopy(whole)
    for layer in model.modules():
        if isinstance(layer, MLP):
            layer.up = nn.Parameter(layer.up.chunk(world_size, 1)[rank].clone())
            layer.down = nn.Parameter(layer.down.chunk(world_size)[rank].clone())
            layer.sharded = True
    return model


def all_reduces():
    return [sizes[0] for name, _, sizes in collectives() if "all_reduce" in name]


def drop_in(rank, world_size, options):
    whole = Decoder()
    model = shard(whole, rank, world_size)
    fast, start, modes = compiled(model, **options), 0, []
    for count in (3, 1, 1, 1, 5, 6, 7, 1):
        x, positions = torch.randn(1, 1, count, WIDTH), torch.arange(start, start := start + count)
        if rank == 1 and count == 6:
            cgbackend.reset()  # so this rank warms up and captures on other steps than its peer
        before = len(all_reduces())
        out, mode = mode_of(fast, x, positions)
        assert_close(out, whole(x, positions))
        assert_close(model.cache, whole.cache)
        assert all_reduces()[before:] == [[1, 1, count, WIDTH]] * LAYERS  # once each, on the real rows
        modes.append(mode[0])
    assert cgbackend.stats().reasons[BLOCKED]
    return "".join(modes)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_drop_in_never_captures_a_collective(compiler):
    assert on_ranks(drop_in, 2, {"compiler": compiler, "capture_collectives": True}) == ["NNPPNPPP", "NNPPNNPN"]


class Stack(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


def under_runners(rank, world_size, compiler):
    whole = Stack(*(MLP() for _ in range(LAYERS)))
    model, inputs = shard(whole, rank, world_size), {"x": PerToken(torch.float32, (WIDTH,))}
    for capture_collectives, group, decode, reason in (
        (False, dist.group.WORLD, "PIECEWISE", BLOCKED),
        (True, None, "PIECEWISE", Reason.NOT_AGREED),
        (True, dist.group.WORLD, "FULL", None),
    ):
        cgbackend.reset()
        runner = Runner(model, config(compiler=compiler, capture_collectives=capture_collectives), inputs, group=group)
        runner.capture(progress=False)
        for count, uniform, padded in ((3, True, 4), (1, True, 1), (5, False, 8), (7, True, 8)):
            x, before = torch.randn(count, WIDTH), len(all_reduces())
            out, mode = mode_of(runner.run, Batch(count, count if uniform else 1, uniform), x=x)
            assert_close(out, whole(x))
            assert mode == (decode if uniform else "PIECEWISE")
            assert all_reduces()[before:] == [[padded, WIDTH]] * LAYERS
        assert set(cgbackend.stats().reasons) == {reason} - {None}
    return collectives()


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_runner_captures_collectives_only_when_asked_and_agreed(compiler):
    first, second = on_ranks(under_runners, 2, compiler)
    assert first == second
