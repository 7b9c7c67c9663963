"""A forward that gives one of its tensors other memory, which a graph cannot record."""

import pytest
import torch

import cgbackend
from cgbackend import split_op
from cgbackend.scope.reasons import Reason
from tests.faults.twins import WIDTH, Between, check
from tests.models.compare import generate_unwatched, prompts
from tests.models.compare import twins as model_twins


def to_a_new_tensor(self, h):
    h = h * self.scale
    self.scale.data = self.scale + 1
    return h * self.scale


def to_a_row(self, h):
    self.scale.data = h[0] + self.scale
    return h


def to_another_buffer(self, h):
    h = h * self.scale
    self.scale.data = self.other
    self.other.add_(1)
    return h * self.scale


def swapped(self, h):
    self.scale.data, self.other.data = self.other.data, self.scale.data
    return h * self.scale


def to_what_it_has(self, h):
    self.scale.data = self.other
    return h * self.other


def with_two_buffers(middle):
    return Between(middle=middle, scale=torch.randn(WIDTH), other=torch.randn(WIDTH))


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize("middle", [to_a_new_tensor, to_a_row, to_another_buffer, swapped])
def test_it_happens_in_every_step(middle, compiler, twins):
    pair, kept = twins(with_two_buffers(middle), compiler=compiler), []
    for _ in range(5):
        assert pair.steps(3) == ["NONE"]
        kept.append((pair.model.scale.detach(), pair.eager.scale.detach()))
    check("the memory that it had before", *zip(*kept, strict=True))
    assert Reason.REBOUND in cgbackend.stats().reasons


def test_one_that_changes_nothing_is_replayed_and_still_made(twins):
    pair = twins(with_two_buffers(to_what_it_has))
    pair.change(lambda model: setattr(model.scale, "data", model.other))
    pair.warm()
    pair.change(lambda model: setattr(model, "other", torch.randn_like(model.other)))
    assert pair.steps(3, 3, 3)[-1] == pair.mode
    assert pair.model.scale.is_set_to(pair.model.other)


@pytest.mark.parametrize("middle", [to_a_new_tensor, to_a_row, swapped])
def test_inside_a_split_op(middle, twins):
    class Op(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.randn(WIDTH))
            self.register_buffer("other", torch.randn(WIDTH))

        def forward(self, h):
            return middle(self, h) * 2

    pair = twins(Between(middle=lambda self, h: self.op(h), op=split_op(Op())))
    assert pair.steps(4, 4, 4, 4, 4)[-1] == "PIECEWISE"


def freed_and_filled_again(self, h):
    """As code that offloads or shards its weights does."""
    contents, storage = self.scale + 1, self.scale.untyped_storage()
    storage.resize_(0)
    storage.resize_(contents.nbytes)
    return h * self.scale.copy_(contents)


def grown(self, h):
    self.scale.resize_(len(self.scale) + WIDTH)[-WIDTH:] = self.scale[:WIDTH] + 1
    return h * self.scale[-WIDTH:]


@pytest.mark.parametrize("middle", [freed_and_filled_again, grown])
def test_a_split_op_resizes_its_tensor(middle, twins):
    class Op(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.randn(WIDTH))

        def forward(self, h):
            return middle(self, h)

    pair = twins(Between(middle=lambda self, h: self.op(h), op=split_op(Op())))
    assert pair.steps(4, 4, 4, 4, 4)[-1] == "PIECEWISE"


def test_a_split_op_s_argument(twins):
    @split_op
    def swap(h, scale, other):
        scale.data, other.data = other.data, scale.data
        return h * scale

    pair = twins(with_two_buffers(lambda self, h: swap(h, self.scale, self.other) * self.scale))
    assert pair.steps(*[4] * 8)[-1] == "PIECEWISE"


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize("count", [3, 4])
def test_a_split_op_moves_what_a_later_piece_reads(count, compiler, twins):
    class Op(torch.nn.Module):
        def forward(self, h):
            if self.moves:
                self.tensors[0].data = self.tensors[0] + 1
            return h * 2

    op = split_op(Op(), filler_safe=True)
    model = Between(middle=lambda self, h: self.op(h) * self.scale, op=op, scale=torch.randn(WIDTH))
    pair = twins(model, compiler=compiler)
    pair.change(lambda model: vars(model.op).update(tensors=[model.scale], moves=False))
    pair.warm(count)
    modes = []
    for moves in (True, False, False, True, True, False):
        pair.change(lambda model, moves=moves: setattr(model.op, "moves", moves))
        modes += pair.steps(count)
    # The change of `moves` drops a FULL graph, so there the first move is in a warm-up.
    assert modes[0] == ("PIECEWISE" if pair.mode == "PIECEWISE" else "NONE")
    assert pair.steps(count, count)[-1] == pair.mode


def test_a_split_op_sees_the_tensor_as_it_was_before_the_assignment(twins):
    class Op(torch.nn.Module):
        def forward(self, h):
            return h + self.tensors[0]

    model = with_two_buffers(lambda self, h: to_what_it_has(self, self.op(h)))
    model.op = split_op(Op())
    pair = twins(model)
    pair.change(lambda model: setattr(model.scale, "data", model.other))
    pair.change(lambda model: setattr(model.op, "tensors", [model.scale]))
    pair.steps(4, 4, 4)
    pair.change(lambda model: setattr(model, "other", torch.randn_like(model.other)))
    assert pair.steps(4, 4) == ["NONE", "NONE"]
    assert Reason.REBOUND in cgbackend.stats().reasons


def test_under_enable(device):
    """A hook that counts steps in a buffer, and scales the hidden states by that count."""

    def hook(module, args, output):
        module.count.data = module.count + 1
        return output * module.count

    models = model_twins(device)
    for model in models:
        model.model.norm.register_buffer("count", torch.ones((), device=device))
        model.model.norm.register_forward_hook(hook)
    for _ in range(3):
        _, steps = generate_unwatched(*models, prompts(5, device=device), output_logits=True)
        assert set(steps) == {"NONE"}
    assert Reason.REBOUND in cgbackend.stats().reasons
    check("the count", *(model.model.norm.count for model in models))
