"""Whatever changes between calls reaches the replay."""

import types
from collections import deque

import pytest
import torch
from torch import nn

import cgbackend
from cgbackend import Batch, Live, PerToken, split_op
from cgbackend.scope.reasons import Reason
from tests.faults.twins import ROWS, WIDTH, Between, Net, Twins, check, rows
from tests.helpers import counting

STEP = types.SimpleNamespace(bias=None)


class Draft(Net):
    def forward(self, x, mask, image):
        return self.second(self.first(x if image is None else cgbackend.merge_embeddings(x, image, mask)))


@pytest.mark.parametrize("route", ["live", "staged"])
def test_a_draft_sees_text_and_two_images_at_one_size(route, device):
    image = Live(mask="mask") if route == "live" else PerToken(torch.float32, WIDTH, optional=True)
    inputs = {"x": ROWS, "mask": PerToken(torch.bool), "image": image}
    pair = Twins(Draft(), "runner", None, device, inputs, num_speculative_tokens=2)
    for _ in range(2):
        modes = []
        for image in (None, rows(2), rows(2), None):
            batch = Batch(3, 1, True, live_multimodal=route == "live" and image is not None)
            mask = torch.tensor([False, True, True]) & (image is not None)
            modes.append(pair.step(batch, x=rows(3), mask=mask, image=image))
    assert modes == (["FULL", "PIECEWISE", "PIECEWISE", "FULL"] if route == "live" else ["FULL"] * 4)


def test_the_drop_in_sees_text_and_two_images_at_one_size(device):
    pair = Twins(Draft(), "drop-in", "FULL", device)
    mask = torch.tensor([False, True, True])
    modes = [pair.step(x=rows(3), mask=mask, image=image) for image in (None, None, rows(2), rows(2), rows(2), None)]
    assert modes == ["NONE", "FULL", "NONE", "FULL", "FULL", "FULL"]


def test_attention_returns_a_fresh_pair(twins):
    @split_op(filler_safe=True, like=lambda q: (torch.empty_like(q), q.new_empty(q.shape[0])))
    def attention(q):
        return q.softmax(-1), q.logsumexp(-1)

    def middle(self, h):
        out, lse = attention(attention(h)[0] * 3)
        return out * lse[:, None]

    pair = twins(Between(middle=middle)).warm()
    assert pair.steps(3, 3) == [pair.mode] * 2


class Scaled(Net):
    def forward(self, x, value):
        return self.second(self.first(x) * value) + max(value, 1)


@pytest.mark.parametrize("values", [(2, 3, 5, 0, -4, 1), (0.5, 1.5, -2.5, 0.0)], ids=["int", "float"])
def test_a_python_number_changes_with_each_call(values, mode, device):
    pair = Twins(Scaled(), "drop-in", mode, device)
    for value in values:
        assert [pair.step(x=rows(3), value=value) for _ in range(3)][2] in (mode, "PIECEWISE")
    for value in values:
        pair.step(x=rows(3), value=value)


def test_a_tensor_of_rank_0_changes_with_each_call(mode, device):
    class Model(Net):
        def forward(self, x, value):
            return self.second(self.first(x) * value)

    pair = Twins(Model(), "drop-in", mode, device)
    assert [pair.step(x=rows(3), value=torch.randn(())) for _ in range(3)] == ["NONE", mode, mode]


@pytest.mark.parametrize("values", [(2, 3, 5), (0.5, 1.5, 2.5)], ids=["int", "float"])
def test_a_number_on_a_runners_model_changes(values, mode, device):
    pair = Twins(Between(middle=lambda self, h: h * self.factor, factor=values[0]), "runner", mode, device)
    for value in values:
        pair.change(lambda model, value=value: setattr(model, "factor", value))
        assert pair.steps(3, 3)[1] in (mode, "PIECEWISE")


def test_an_undeclared_tensor_of_fixed_shape_is_read_on_each_step(twins, device):
    pair = twins(Between(middle=lambda self, h: h + STEP.bias))
    modes = []
    for _ in range(3):
        STEP.bias = rows(1).to(device)
        modes += pair.steps(3)
    assert modes == ["NONE", pair.mode, pair.mode]


def test_an_undeclared_tensor_with_a_row_for_each_token_is_named(device):
    pair = Twins(Between(middle=lambda self, h: h + STEP.bias), "runner", "FULL", device)
    STEP.bias = rows(3).to(device)
    with pytest.raises(Exception, match=r"STEP\.bias") as error:
        pair.steps(3)
    assert "must be among its inputs" in "".join(error.value.__notes__)


def test_an_undeclared_tensor_as_long_as_the_largest_size(device):
    pair = Twins(Between(middle=lambda self, h: h + STEP.bias), "runner", "FULL", device)
    for count in (8, 3, 5):
        for _ in range(2):
            STEP.bias = rows(count).to(device)
            ran = pair.steps(count)
        assert ran == ["FULL"]


def test_a_split_op_reads_a_global_that_is_rebound(twins, device):
    add_bias = split_op(lambda h: h + STEP.bias, filler_safe=True)
    pair = twins(Between(middle=lambda self, h: add_bias(h)))
    biases = [rows(1).to(device) for _ in range(3)]
    for STEP.bias in biases:
        assert pair.steps(3, 3)[1] == pair.mode


def test_a_split_op_reads_a_tensor_that_cannot_be_found(door, device, monkeypatch):
    add_bias = split_op(lambda h: h + torch.test_bias, filler_safe=True)  # torch's own state is not watched
    pair = Twins(Between(middle=lambda self, h: add_bias(h)), door, "FULL", device)
    modes = []
    for _ in range(4):
        monkeypatch.setattr(torch, "test_bias", rows(1).to(device), raising=False)
        modes += pair.steps(3)
    assert modes == ["NONE", "NONE", "PIECEWISE", "PIECEWISE"]
    assert cgbackend.stats().reasons[Reason.HIDDEN]


class Rebinding(nn.Module):
    def forward(self, h):
        self.total = getattr(self, "total", 0) + h.sum(0)
        return h + self.total


class Appending(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, h):
        self.history.append(h.sum(0))
        return h + sum(self.history)


class Sliding(Appending):
    def __init__(self):
        super().__init__()
        self.history = deque(maxlen=2)


class RebindingATuple(nn.Module):
    def forward(self, h):
        self.state = (getattr(self, "state", (0,))[0] + h.sum(0),)
        return h + self.state[0]


class Advancing(nn.Module):
    position = 0

    def forward(self, h):
        self.position += 1
        return h * self.position


class AdvancingAnItem(nn.Module):
    def __init__(self):
        super().__init__()
        self.written = self.read = {"position": 0}

    def forward(self, h):
        self.written["position"] += 1
        return h * self.read["position"]


class ReplacingItsState(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = types.SimpleNamespace(position=0)

    def forward(self, h):
        self.state = types.SimpleNamespace(position=self.state.position + 1)
        return h * self.state.position


class Popping(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = [1, 2, 3, 4, 5, 6]

    def forward(self, h):
        return h * self.scales.pop(0)


class CountingItsLog(nn.Module):
    def __init__(self):
        super().__init__()
        self.log = []

    def forward(self, h):
        self.log.append(None)
        return h * len(self.log)


@pytest.mark.parametrize(
    "layer",
    [
        Rebinding,
        Appending,
        Sliding,
        RebindingATuple,
        Advancing,
        AdvancingAnItem,
        ReplacingItsState,
        Popping,
        CountingItsLog,
    ],
)
def test_a_split_op_whose_python_carries_state_is_never_full(layer, door, device):
    pair = Twins(Between(middle=lambda self, h: self.layer(h), layer=split_op(layer())), door, "FULL", device)
    assert pair.steps(3, 3, 3, 3) == ["NONE", "NONE", "PIECEWISE", "PIECEWISE"]
    assert cgbackend.stats().reasons[Reason.HIDDEN]


def test_a_split_op_that_counts_its_calls_counts_every_step(door, device):
    counts, log, total = {"calls": 0}, [], 0

    class Counting(nn.Module):
        calls = 0

        def forward(self, h):
            nonlocal total
            total += 1
            self.calls += 1
            counts["calls"] += 1
            log.append("called")
            return h.tanh()

    pair = Twins(Between(middle=lambda self, h: self.layer(h), layer=split_op(Counting())), door, "FULL", device)
    assert pair.steps(3, 3, 3, 3) == ["NONE", "NONE", "PIECEWISE", "PIECEWISE"]
    assert (pair.model.layer.calls, total, counts["calls"], len(log)) == (4, 8, 8, 8)  # the eager twin adds to these
    assert cgbackend.stats().reasons[Reason.HIDDEN]


def test_a_cache_that_arrives_after_capture_is_written(door, device):
    class Layer(nn.Module):
        def forward(self, h):
            if self.cache.numel():
                self.cache.add_(h[0])
            return h.tanh()

    layer = split_op(Layer(), filler_safe=True)
    layer.cache = torch.empty(0)
    pair = Twins(Between(middle=lambda self, h: self.layer(h), layer=layer), door, "FULL", device).warm()
    pair.change(lambda model: setattr(model.layer, "cache", torch.zeros(WIDTH, device=device)))
    pair.warm()


def test_the_graph_reads_what_a_split_op_has_written_on_its_own(twins, device):
    @split_op(filler_safe=True)
    def accumulate(h):
        STEP.bias.add_(h[0])
        return h.tanh()

    pair = twins(Between(middle=lambda self, h: accumulate(h + STEP.bias) + STEP.bias))
    ours, theirs = rows(1).to(device) * 0, rows(1).to(device) * 0
    for _ in range(4):
        x, STEP.bias = rows(3).to(device), theirs
        wanted, STEP.bias = pair.eager(x), ours
        with counting() as steps:
            check("the result", (pair.call(None, {"x": x}), ours), (wanted, theirs))
    assert steps == {"PIECEWISE": 1}  # a FULL graph would read a copy made before the write


def test_a_step_tensor_that_the_model_writes_reaches_the_caller(twins, device):
    class Model(Net):
        def forward(self, x, total):
            return self.second(total.add_(x).tanh())

    pair, x, ours = twins(Model(), inputs={"x": ROWS, "total": ROWS}), rows(3).to(device), rows(3).to(device)
    theirs = ours.clone()
    for _ in range(3):
        with counting() as steps:
            check("the result", (pair.call(None, {"x": x, "total": ours}), ours), (pair.eager(x, theirs), theirs))
    assert steps == {pair.mode: 1}
