"""Each batch gets a graph that is right for it, and each decode batch gets one."""

import copy
import types

import pytest
import torch
from torch import nn

import cgbackend
from cgbackend import Batch, forward_context, split_op
from cgbackend.scope.reasons import Reason
from tests.faults.twins import WIDTH, Between, Net, Twins, check, rows

HOST = types.SimpleNamespace(lengths=[])


def center_each_request(x):
    return torch.cat([part - part.mean(0) for part in x.split(HOST.lengths)])


@torch.library.custom_op("faults::center", mutates_args=())
def center(x: torch.Tensor) -> torch.Tensor:
    return center_each_request(x)


center.register_fake(torch.empty_like)


def test_a_short_prompt_never_takes_the_decode_graph(device):
    pair = Twins(Net(), "runner", None, device, num_speculative_tokens=2, cudagraph_capture_sizes=[1, 3, 8])
    pair.runner.capture(progress=False)
    for count in (3, 1):
        assert pair.step(Batch(count, 1, uniform_decode=True), x=rows(count)) == "FULL"
        assert pair.step(Batch(count, 1), x=rows(count)) == "PIECEWISE"


def test_the_drop_in_keeps_a_short_prompt_and_a_decode_step_apart(device):
    class Model(Net):
        def forward(self, x, start):
            positions = start + torch.arange(x.shape[0], device=x.device)
            self.cache[positions] = self.first(x)
            visible = torch.arange(12, device=x.device) <= positions[:, None]
            keys = self.cache[None]
            return self.second(nn.functional.scaled_dot_product_attention(x[None], keys, keys, visible))

    pair = Twins(Model(cache=rows(12)), "drop-in", None, device, num_speculative_tokens=2)
    steps = ((3, 0), (3, 3), (3, 0), (5, 3), (3, 8), (1, 0), (1, 1), (1, 0))
    modes = [pair.step(x=rows(count), start=torch.tensor(start)) for count, start in steps]
    assert modes == ["NONE", "FULL", "FULL", "NONE", "FULL", "NONE", "FULL", "FULL"]


def test_an_undeclared_op_with_host_lengths_is_never_full(door, device):
    pair = Twins(Between(middle=lambda self, h: center(h)), door, "FULL", device)
    modes = []
    for HOST.lengths in ([2, 2], [2, 2], [1, 3], [1, 2], [2, 1]):
        modes += pair.steps(sum(HOST.lengths))
    assert "FULL" not in modes and modes[1] == modes[2] == modes[4] == "PIECEWISE"
    assert cgbackend.stats().reasons[Reason.UNDECLARED_OP]


def test_a_declared_op_with_host_lengths_is_captured_again(door, device):
    declared = split_op(center_each_request)
    pair = Twins(Between(middle=lambda self, h: declared(h)), door, "FULL", device)
    for HOST.lengths in ([2, 2], [1, 3], [4]):
        assert pair.steps(4, 4) == ["NONE", "FULL"]


def test_a_declared_op_that_reads_the_real_count(device):
    @split_op(filler_safe=True)
    def center_real_rows(h):
        plan = forward_context().plan
        return h - h[: plan.batch.num_tokens if plan else None].mean(0)

    pair = Twins(Between(middle=lambda self, h: center_real_rows(h)), "runner", "FULL", device)
    assert pair.steps(3, 3, 2, 2) == ["NONE", "FULL"] * 2


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapters = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in "AB"})
        self.active = None

    def forward(self, h):
        return h.tanh() if self.active is None else h + self.adapters[self.active](h)


@pytest.mark.parametrize("inside", ["the graph", "a split op"])
def test_adapters_take_turns_at_one_size(inside, twins):
    layer = Adapted() if inside == "the graph" else split_op(Adapted(), filler_safe=True)
    pair = twins(Between(middle=lambda self, h: self.layer(h), layer=layer))
    for name in (None, "A", "B", None):
        pair.change(lambda model, name=name: setattr(model.layer, "active", name))
        assert pair.steps(3, 3)[1] == pair.mode


def test_each_variant_keeps_its_own_graph(device):
    model = Between(middle=lambda self, h: self.layer(h), layer=split_op(Adapted(), filler_safe=True))
    pair = Twins(model, "runner", "FULL", device)
    modes = []
    for name in (None, "A", "B") * 3:
        pair.change(lambda model, name=name: setattr(model.layer, "active", name))
        modes.append(pair.step(Batch(3, 1, variant=name), x=rows(3)))
    assert modes == ["NONE"] * 3 + ["FULL"] * 6
    assert cgbackend.stats().captures == 3


def test_pieces_that_differ_only_in_a_constant_share_no_code(device):
    x = rows(3).to(device)
    for factor in (1, 1.0, True, 2):
        model = Between(middle=lambda self, h: h + ((h > 0) * self.factor).element_size(), factor=factor).to(device)
        pair = Twins(copy.deepcopy(model), "drop-in", "PIECEWISE", device).warm()
        check("the result", pair.compiled(x), model(x))


@pytest.mark.parametrize(
    ("k", "sizes", "most"), [(2, [1, 2, 4, 8, 16, 24], 8), (6, [1, 2, 4, 8, 16, 24, 32, 40, 42], 6)]
)
def test_every_decode_batch_is_full(k, sizes, most, device):
    options = {"num_speculative_tokens": k, "cudagraph_capture_sizes": sizes, "max_num_seqs": most}
    pair = Twins(Net(), "runner", None, device, **options)
    graphs = pair.runner.capture(progress=False).graphs
    for query_len in (1, 1 + k):
        for count in range(1, most + 1):
            assert pair.step(Batch(count * query_len, count, True), x=rows(count * query_len)) == "FULL"
    assert cgbackend.stats().captures == graphs
