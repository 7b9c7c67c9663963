"""Results belong to the caller, and values inside a step outlive whatever shares their pool."""

import gc
import itertools

import torch

from cgbackend import split_op
from tests.faults.twins import WIDTH, Between, Net, Twins, check, rows
from tests.helpers import compiled, counting

rotate = split_op(lambda h: h.roll(1, 1), filler_safe=True)


def test_kept_results_do_not_change(twins):
    class Model(Net):
        def forward(self, x):
            h = self.first(x)
            return {"hidden": h, "view": h[:, 2:], "logits": [self.second(rotate(h))], "input": x, "part": x[:, :2]}

    pair = twins(Model()).warm()
    first, view = pair.result, pair.result["logits"][0][1:]
    saved = view.clone()
    assert pair.steps(3, 3, 3) == [pair.mode] * 3  # each step also checks the earlier results
    assert torch.equal(view, saved)
    first["hidden"].zero_()
    assert not first["view"].any()


def test_changing_a_result_changes_no_later_one(twins):
    class Model(Net):
        def forward(self, x):
            return self.first(x), torch.ones(WIDTH, device=x.device), self.second.bias * 2

    pair = twins(Model())
    for _ in range(3):
        ran = pair.step(keep=False, x=rows(3))
        for tensor in pair.result:
            tensor.fill_(torch.nan)
    assert ran == pair.mode


def test_state_made_by_one_call_serves_the_next(mode, device):
    def step(model, state, x):
        h = model.first(x)
        out, state["previous"] = model.second(h + state["previous"]), h
        return out

    model, replayed, start = Net().to(device), compiled(step, cudagraph_mode=mode), rows(3).to(device)
    ours, theirs = {"previous": start}, {"previous": start}
    with counting() as steps:
        for _ in range(4):
            x = rows(3).to(device)
            check("the result", (replayed(model, ours, x), ours), (step(model, theirs, x), theirs))
    assert steps == {"NONE": 1, mode: 3}


def test_an_op_may_keep_its_argument(door, device):
    seen = []

    @split_op
    def remember(h):
        seen.append(h)
        return h * 2

    pair = Twins(Between(middle=lambda self, h: remember(h)), door, "PIECEWISE", device).warm()
    assert pair.steps(3, 3) == ["PIECEWISE"] * 2
    check("the arguments", seen[1::2], seen[::2])


def test_a_residual_spans_two_attentions_in_any_order(twins):
    def middle(self, h):
        return h + self.first(rotate(self.second(rotate(h * 2))))

    pair, other = twins(Between(middle=middle), cudagraph_capture_sizes=[2, 4, 8]), twins(Net()).warm(8)
    for count in (8, 4, 2):
        pair.warm(count)
    gc.collect()
    for count in itertools.chain(*itertools.permutations((8, 4, 2))):
        assert pair.steps(count) + other.steps(8) == [pair.mode] * 2


def test_an_op_runs_another_model_in_mid_step(device):
    inner = Twins(Net(), "runner", "FULL", device).warm()
    nested = split_op(lambda h: inner.call(None, {"x": h}))
    pair = Twins(Between(middle=lambda self, h: h + nested(h * 2)), "drop-in", "PIECEWISE", device)
    assert pair.steps(3, 3, 3)[1:] == ["NONE+PIECEWISE"] * 2  # the inner graph would overwrite the outer's residual


def test_outputs_that_are_inputs_keep_their_identity(mode, device):
    def function(cache, x):
        cache.add_((x @ x.t()).sum())
        return cache, cache[1:], x.t()

    replayed, cache, expected = compiled(function, cudagraph_mode=mode), *torch.zeros(2, 4, device=device).clone()
    with counting() as steps:
        for _ in range(3):
            x = rows(3).to(device)
            found = replayed(cache, x)
            check("the result", found, function(expected, x))
            assert found[0] is cache
            assert (found[1].data_ptr(), found[2].data_ptr()) == (cache[1:].data_ptr(), x.data_ptr())
    assert steps == {"NONE": 1, mode: 2}
