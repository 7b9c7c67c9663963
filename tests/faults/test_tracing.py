"""Graphs of awkward shape, awkward inputs, and the modes that a call may come in."""

import contextlib

import pytest
import torch

import cgbackend
from cgbackend import split_op
from cgbackend.scope.reasons import Reason
from tests.faults.twins import WIDTH, Between, Net, Twins, attend, check, rows
from tests.helpers import compiled, counting

# It is declared to return its argument's dtype, and CUDA's autocast would give softmax float32.
mix = split_op(lambda h: h.softmax(-1, dtype=h.dtype), filler_safe=True)


@split_op(filler_safe=True, mutates="out", like=lambda h, out: None)
def mix_into(h, out):
    out.copy_(h.softmax(-1))


@torch.library.custom_op("faults::mix_", mutates_args=["h"])
def mix_(h: torch.Tensor) -> None:
    h.copy_(h.softmax(-1))


split_op(mix_, filler_safe=True)


def shape_across_a_split(self, x):
    count, width = x.shape
    return self.second(mix(self.first(x).view(count, 2, -1)).view(count, width))


def into_a_buffer(self, x):
    h = self.first(x)
    out = torch.empty_like(h)
    mix_into(h, out)
    return self.second(out)


def in_place(self, x):
    h = self.first(x)
    half = h[:, :4]
    mix_(h)
    return self.second(h * 2), half + 1


PLACES = {
    "shape across a split": shape_across_a_split,
    "first": lambda self, x: self.first(mix(x)),
    "last": lambda self, x: mix(self.first(x)),
    "adjacent": lambda self, x: self.second(mix(mix(self.first(x)))),
    "absent": Net.forward,
    "into a buffer": into_a_buffer,
    "in place": in_place,
    "sdpa first and last": lambda self, x: attend(self.first(attend(x))),
}


@pytest.mark.parametrize("name", PLACES)
def test_attention_in_any_place(name, twins):
    pair = twins(type("Model", (Net,), {"forward": PLACES[name]})())
    assert pair.steps(3, 3, 6, 6, 3)[1::2] == [pair.mode] * 2


def test_a_write_that_was_not_declared_is_refused(twins):
    double = split_op(lambda h: h.mul_(2).sin(), filler_safe=True)
    pair = twins(Between(middle=lambda self, h: double(h) + h))
    for _ in range(4):
        with pytest.raises(ValueError, match="mutates"):
            pair.steps(3)


def test_a_write_to_an_ops_result_reaches_the_state_that_it_returned(device):
    class Layer(torch.nn.Module):
        def forward(self, h):
            return self.state

    layer = split_op(Layer())
    layer.state = rows(3).to(device)
    model = Between(middle=lambda self, h: self.layer(h).add_(h) * 2, layer=layer)
    assert Twins(model, "drop-in", "PIECEWISE", device).steps(3, 3, 3) == ["NONE", "PIECEWISE", "PIECEWISE"]


def test_graph_breaks(mode, device):
    def middle(self, h):
        torch._dynamo.graph_break()
        return attend(h)

    class Model(Net):
        def forward(self, x):
            h = self.first(x)
            return self.second(h + middle(self, h))

    assert mode in Twins(Model(), "drop-in", mode, device).steps(3, 3, 3)[-1]


LAYOUTS = {
    "transposed": lambda x: x.t().contiguous().t(),
    "with gaps": lambda x: torch.cat([x, x], 1)[:, ::2],
    "offset": lambda x: torch.cat([x, x])[len(x) :],
    "expanded rows": lambda x: x[:1].expand_as(x),
    "expanded columns": lambda x: x[:, :1].expand_as(x),
    "overlapping": lambda x: x.flatten().unfold(0, WIDTH, 2)[: len(x)],
}


def test_inputs_in_any_layout(twins, device):
    pair = twins(Net())
    for name, layout in LAYOUTS.items():
        for _ in range(3):
            x = layout(rows(3).to(device))
            with counting() as steps:
                check(name, pair.call(None, {"x": x}), pair.eager(x))
        assert steps == {pair.mode: 1}, name


def test_results_have_eagers_strides_from_the_first_call(device):
    model = Net().to(device)
    function = compiled(model, dynamic=True, cudagraph_mode="PIECEWISE")
    with counting() as steps:
        for _ in range(2):
            x = torch.randn(2, 5, WIDTH, device=device)
            check("the result", function(x).view(-1), model(x).view(-1))
    assert steps == {"NONE": 1, "PIECEWISE": 1}


def test_inputs_that_share_storage_only_sometimes(mode, device):
    def function(a, b, weight):
        before = b @ weight
        a.add_(1)
        return before + (b @ weight).tanh() @ weight

    replayed, weight = compiled(function, cudagraph_mode=mode), rows(WIDTH).to(device)
    ours = rows(12).to(device)
    theirs, apart = ours.clone(), rows(3).to(device)
    for second in (lambda t: apart, lambda t: t[1:4], lambda t: t[:3], lambda t: apart):
        for _ in range(3):
            with counting() as steps:
                found = replayed(ours[:3], second(ours), weight)
            check("the result", (found, ours), (function(theirs[:3], second(theirs), weight), theirs))
        assert steps == {mode: 1}


def test_an_empty_input(mode, device):
    pair = Twins(Net(), "drop-in", mode, device).warm()
    assert pair.steps(0, 0, 3) == ["NONE", "NONE", mode]


def test_autocast_and_inference_mode_come_and_go(twins, device):
    pair = twins(Net())
    autocast = torch.autocast(device.type, torch.bfloat16)
    for scope in (contextlib.nullcontext(), autocast, torch.inference_mode(), autocast, contextlib.nullcontext()):
        pair.change(lambda model: model.first.weight.normal_())  # a cast of the old weights must not be kept
        with scope:
            assert pair.steps(3, 3)[1] == pair.mode
    assert not pair.result.is_inference()


def test_autocast_inside_the_model(twins):
    class Model(Net):
        def forward(self, x):
            with torch.autocast(x.device.type, torch.bfloat16):
                h = self.second(mix(self.first(x)))
            return h, self.second(x)

    twins(Model()).warm()


@pytest.mark.filterwarnings("ignore:cgbackend replays nothing")
def test_gradients_between_replays(device):
    pair = Twins(Net(), "drop-in", "FULL", device).warm()
    x = rows(3).to(device)
    with torch.enable_grad(), counting() as steps:
        for function in (pair.compiled, pair.eager):
            function(x).sum().backward()
    check("the gradient", pair.model.first.weight.grad, pair.eager.first.weight.grad)
    assert steps == {"NONE": 1} and cgbackend.stats().reasons[Reason.GRADIENTS] == 1
    assert pair.steps(3) == ["FULL"]


def test_a_guarded_flag_flips(twins):
    pair = twins(Between(middle=lambda self, h: h.sin() if self.flag else h.cos(), flag=True)).warm()
    pair.change(lambda model: setattr(model, "flag", False))
    pair.warm()
    pair.change(lambda model: setattr(model, "flag", True))
    assert pair.steps(3) == [pair.mode]
    assert cgbackend.stats().traces == 2
