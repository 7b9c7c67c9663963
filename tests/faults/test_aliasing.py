"""Inductor must leave a copy a copy and a view a view, since later pieces and the caller may write to either."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import cgbackend
from tests.faults.twins import WIDTH, Net, attend, check, rows
from tests.helpers import compiled

COPIES = {
    "times ones": lambda x: x * torch.ones(WIDTH, device=x.device),
    "times one": lambda x: x * 1,
    "plus zeros": lambda x: torch.zeros_like(x) + x,
    "minus zero": lambda x: x - 0,
    "over one": lambda x: x / 1.0,
    "clone": lambda x: x.clone(),
    "another clone": lambda x: x.clone(),
    "clone of a view of a clone": lambda x: x.clone().t().clone().t(),
    "view of a copy": lambda x: (x * 1)[1:],
    "copy of a view": lambda x: x[1:] * 1,
    "cast and back": lambda x: x.double().float(),
    "to": lambda x: x.to(x.dtype, copy=True),
    "copy_": lambda x: torch.empty_like(x).copy_(x),
    "cat": lambda x: torch.cat([x]),
    "cat of its halves": lambda x: torch.cat(x.split(4, 1), 1),
    "cat of unequal parts": lambda x: torch.cat(x.split([3, 5], -1), -1),
    "part of a cat": lambda x: torch.cat([x, x * 2], 0).split([WIDTH, WIDTH], 0)[0],
    "stack": lambda x: torch.stack([x]),
    "repeat": lambda x: x.repeat(1, 1),
    "pad": lambda x: F.pad(x, (0, 0)),
    "negative pad": lambda x: F.pad(x, (0, -1)),
    "pow": lambda x: x**1,
    "roll": lambda x: x.roll(0, 1),
    "flip": lambda x: x.flip([]),
    "sum": lambda x: x[None].sum(0),
    "sum of a scalar": lambda x: x[0, 0].sum(),
    "max of a scalar": lambda x: x[0, 0].amax(),
    "cumsum of a scalar": lambda x: x[0, 0].cumsum(0),
    "slice_scatter": lambda x: torch.zeros_like(x).slice_scatter(x),
    "view_copy": lambda x: torch.view_copy(x, x.shape),
    "pool": lambda x: F.adaptive_avg_pool2d(x[None], x.shape),
    "interpolate": lambda x: F.interpolate(x[None, None], scale_factor=1.0),
}


def run_whole(x):
    """A graph with this call in it is not cut into pieces."""
    return x.tanh().as_strided((2,), (1,)) * 2


def sharing(tensors):
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [storages.index(storage) for storage in storages]


def assert_as_eager(function, make_inputs, whole=False):
    """Results, inputs, and which of them share memory."""

    def with_extra(*inputs):
        return *function(*inputs), run_whole(inputs[0]) if whole else inputs[0].tanh()

    ours = compiled(with_extra, compiler="inductor", cudagraph_mode="NONE")
    outcomes = []
    for each in (ours, with_extra):
        torch.manual_seed(0)
        inputs = make_inputs()
        outcomes.append([*inputs, *each(*inputs)])
    check("the inputs and the results", *outcomes)
    assert sharing(outcomes[0]) == sharing(outcomes[1])
    assert cgbackend.stats().compiles
    assert ("a tensor's storage is addressed directly" in cgbackend.stats().reasons) == whole


@pytest.fixture(params=[False, True], ids=["pieces", "whole"])
def whole(request):
    return request.param


def test_copies_share_memory_with_nothing(whole, device):
    def copies(x):
        made = x @ x
        return [copy(source) for source in (x, made) for copy in COPIES.values()]

    assert_as_eager(copies, lambda: [rows(WIDTH).to(device)], whole)


def test_views_of_one_copy_share_memory_with_each_other_only(whole, device):
    def views(x):
        copy, zeros = x * 1, torch.zeros_like(x)
        return copy[1:], copy.t(), *copy.chunk(2), x[1:], zeros, zeros[1:], torch.zeros_like(x)

    assert_as_eager(views, lambda: [rows(WIDTH).to(device)], whole)


def test_copies_keep_their_values_when_their_source_is_written(whole, device):
    def copy_then_write(x):
        copies = [copy(x) for copy in COPIES.values()]
        x.add_(1)
        return copies

    assert_as_eager(copy_then_write, lambda: [rows(WIDTH).to(device)], whole)


def test_writes_through_copies_reach_what_they_reach_in_eager(whole, device):
    def writes(a, b, c, d, e, f, g, h, index):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        c.copy_(c.t() * 1)
        updated = d.index_put((index,), a[:2])
        d.copy_(updated)
        scratch = e[1:] * 1
        scratch[index] = 5.0
        f[1:] = f[:-1].clone()
        g[index] = g[:2] * 1
        h[1:] += 1
        return updated, scratch.sum(0)

    def inputs():
        return [*(rows(WIDTH).to(device) for _ in range(8)), torch.tensor([1, 0], device=device)]

    assert_as_eager(writes, inputs, whole)


def test_a_graph_that_needs_gradients_keeps_its_copies(device):
    def function(x, weight):
        return x * 1, (x * weight).sum()

    x, weight = rows(3).to(device), rows(3).to(device).requires_grad_()
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        copy, loss = compiled(function, compiler="inductor")(x, weight)
        loss.backward()
    assert sharing([x, copy]) == [0, 1]
    check("the copy and the gradient", [copy, weight.grad], [x, x])


def test_a_view_of_a_written_input_starts_where_it_does_in_eager(device):
    def write_then_view(x, state):
        state.mul_((x @ x)[0, 0].sin() + 2)
        view = state.t()[1:]
        view.add_(attend(x)[0, 0].sin().cos())
        return view * 2, state[2:]

    def inputs():
        x, state = rows(3 + WIDTH).to(device)[3:], rows(2 + WIDTH).to(device)[2:]
        torch._dynamo.maybe_mark_dynamic(state, 0)
        return [x, state]

    assert_as_eager(write_then_view, inputs)


class ReadsOldState(Net):
    def forward(self, x):
        old = self.state * torch.ones(WIDTH, device=x.device)
        hidden = attend(self.first(x))
        self.state.add_(hidden.mean(0))
        return self.second(attend(hidden)) + old


class WritesCopyOfInput(Net):
    def forward(self, x):
        copy = x + 0
        view = copy[:, :4]
        hidden = attend(self.first(x))
        view.add_(hidden[:, 4:])
        return self.second(attend(hidden)) + copy


class ReadsJoinedParts(Net):
    def forward(self, x):
        old = torch.cat(self.state.split([3, 5], -1), -1)
        hidden = attend(self.first(x))
        self.state.add_(hidden.mean(0))
        return self.second(attend(hidden)) + old


@pytest.mark.parametrize("model", [ReadsOldState, WritesCopyOfInput, ReadsJoinedParts])
def test_a_copy_stays_a_copy_across_attention(twins, mode, model):
    pair = twins(model(state=torch.randn(WIDTH)), compiler="inductor")
    assert pair.steps(3, 3, 3)[-1] != "NONE"


def test_writes_through_joined_parts_reach_what_they_reach_in_eager(whole, device):
    def joined(x):
        return torch.cat(x.split([3, 5], -1), -1)

    def write(a, b, c, d, index):
        old = joined(a)
        a.copy_(b)
        b.copy_(old)
        c[index] = joined(c[:2])
        scratch = joined(d)
        scratch[index] = 5.0
        return (scratch.sum(0),)

    def inputs():
        return [*(rows(WIDTH).to(device) for _ in range(4)), torch.tensor([1, 0], device=device)]

    assert_as_eager(write, inputs, whole)


def test_a_copy_that_our_pass_does_not_see_is_put_back(twins, mode, monkeypatch):
    from cgbackend._torch import last_pass

    monkeypatch.setattr(last_pass.LastPass, "__call__", lambda self, graph: None)
    monkeypatch.setattr(last_pass.LastPass, "uuid", lambda self: "does nothing")  # or the caches would mix the two up
    pair = twins(ReadsJoinedParts(state=torch.randn(WIDTH)), compiler="inductor")
    assert pair.steps(3, 3, 3)[-1] == mode


def test_outputs_that_should_be_fresh_are_copied_together():
    from cgbackend.program.sharing import call_keeping_apart

    def careless(x):
        made = x + 1
        return x[2:].t(), x[3].view(torch.int16)[1:], x[:0], made, made, x

    x = rows(WIDTH + 1)[1:]
    outputs = call_keeping_apart(careless, ((0, 1, 2), (3,), (4,)), x)
    check("the values", outputs, careless(x))
    assert sharing([x, *outputs]) == [0, 1, 1, 3, 4, 5, 0]
    outputs[0].zero_()
    assert not outputs[1].any()


def test_views_stay_views_across_attention(device):
    def views(x, state):
        made, zeros, joined = x.t().sin(), torch.zeros_like(x), torch.cat([x @ x, x], 1)
        part = state[2:]
        early = [made.t()[1:], made[:, ::2], made[:1].expand(3, -1), *made.chunk(2), zeros[1:], zeros.t()[0]]
        early += [joined[:, 3:5], joined.view(-1)[5:], (x * 1)[2]]
        hidden = attend(x @ x)
        part.mul_(hidden[0].sin() + 2)
        late = part[1:, 2:]
        hidden = attend(hidden)
        for target in (made, zeros, joined, early[-1], late):
            target.add_(hidden[0, 0])
        return [view * attend(hidden)[0, 0] for view in (*early, late)]

    assert_as_eager(views, lambda: [rows(WIDTH).to(device), rows(WIDTH + 1).to(device)[1:]])


SOURCES = {
    "written input": lambda x, state: state.mul_(2),
    "transposed": lambda x, state: x.t().sin(),
    "constant": lambda x, state: torch.zeros_like(x),
    "copy": lambda x, state: x * 1,
}


def test_views_still_share_memory_when_their_base_stays_in_its_piece(device):
    def views_of(base):
        return [base[1:], base.t()[2:], base[:, :1].expand(-1, 3), base.detach(), base[2, 3], *base.chunk(2)]

    def write_through_one(x, state):
        groups = [views_of(source(x, state)) for source in SOURCES.values()]
        hidden = attend(x)
        for views in groups:
            views[0].sub_(hidden[0])
        return attend(hidden), *(view.clone() for views in groups for view in views)

    assert_as_eager(write_through_one, lambda: [rows(WIDTH).to(device), rows(WIDTH + 2).to(device)[2:]])
