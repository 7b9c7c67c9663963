import dataclasses

import pytest
import torch
from torch import nn

import cgbackend
from cgbackend import Batch, Dispatcher, Live, PerRequest, PerToken, Runner, forward_context, split_op
from tests.runner.toy import INPUTS, Pair, Toy, config, decode, step

ZEROS = torch.zeros(3, dtype=torch.int64)
# changes to a decode of three requests -> the error
BAD_TENSORS = [
    ({"ids": ZEROS.int()}, TypeError, "ids is declared torch.int64, but is torch.int32"),
    ({"lens": [6, 6, 6]}, TypeError, "lens must be a tensor; got list"),
    ({"picked": None}, ValueError, "picked is missing"),
    ({"pickd": ZEROS}, ValueError, "pickd is not among the Runner's inputs"),
    ({"ids": ZEROS[:2]}, ValueError, r"ids \(PerToken\) must have shape \[3\]"),
    ({"slots": ZEROS.repeat(2)}, ValueError, r"slots \(PerToken\) must have shape \[3\]"),
    ({"lens": ZEROS[:, None]}, ValueError, r"lens \(PerRequest\) must have shape \[3\]"),
    ({"table": ZEROS.new_zeros(3, 5)}, ValueError, "table is 5 wide, but is declared with width=4"),
    ({"table": ZEROS.new_zeros(2, 4)}, ValueError, "table .* must have shape"),
    ({"offsets": torch.tensor([0, 1, 2])}, ValueError, r"offsets .* must have shape \[4\]"),
    ({"offsets": torch.tensor([0, 2, 2, 3])}, ValueError, "offsets must rise in equal steps"),
    ({"picked": ZEROS + 3}, ValueError, "picked picks row 3"),
    ({"picked": ZEROS - 4}, ValueError, "picked picks row -4"),
    ({"picked": ZEROS.to("meta")}, ValueError, "picked is on meta"),
]


def test_a_bad_step_is_refused_before_anything_changes(device):
    pair = Pair(Toy(), device)
    batch, tensors = decode(3)
    other = Dispatcher(config(cudagraph_capture_sizes=[64]))
    plan = pair.runner.dispatcher.dispatch(batch)
    bad_batches = [
        (Batch(4, 3), ValueError, r"ids .* must have shape \[4\]"),
        (Batch(3, 2), ValueError, "table .* must have shape"),
        (Batch(3, 2, uniform_decode=True), ValueError, "multiple of its requests"),
        (Batch(5, 5), ValueError, "max_num_seqs=4"),
        (Batch(0, 0), ValueError, r"ids .* must have shape \[0\]"),
        (Batch(3, 3, variant=[]), ValueError, "hashable"),
        ((3, 3), TypeError, "a Batch or a Plan"),
        (other.dispatch(Batch(3, 3)), ValueError, "does not fit"),
        (dataclasses.replace(plan, num_tokens=2), ValueError, "does not fit"),
        (dataclasses.replace(plan, query_len=None), ValueError, "may not run"),
    ]
    cases = [(batch, *case) for case in BAD_TENSORS] + [(bad, {}, *rest) for bad, *rest in bad_batches]
    before = cgbackend.stats()
    for first, changes, error, message in cases:
        with pytest.raises(error, match=message):
            pair.runner.run(first, **tensors | changes)
        assert all(map(torch.equal, pair.model.buffers(), pair.eager.buffers()))
    assert cgbackend.stats() == before
    assert pair.check(plan, tensors) == "FULL"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: PerToken("int64"), TypeError, "torch dtype"),
        (lambda: PerToken(shape=(0,)), ValueError, "positive shape"),
        (lambda: PerRequest(width=0), ValueError, "positive shape and width"),
        (lambda: PerToken(shape=(3,), axis=2), ValueError, "axis from 0 to 1"),
        (lambda: PerToken(torch.uint8, filler=-1), ValueError, "cannot hold"),
        (lambda: Runner(Toy(), config(), {"lens": PerRequest()}), ValueError, "at least one PerToken"),
        (lambda: Runner(Toy(), config(), INPUTS | {"plan": PerToken()}), ValueError, "other than plan"),
        (lambda: Runner(Toy(), config(), INPUTS | {"lens": PerRequest}), TypeError, "input lens must be"),
        (lambda: Runner(Toy(), config(), INPUTS | {"image": Live("mask")}), ValueError, "mask='mask'"),
        (lambda: Runner(Toy(), config(), {"ids": PerToken()}), ValueError, "the model takes slots, table"),
        (lambda: Runner(None, config(), INPUTS), TypeError, "a module or a function"),
        (lambda: Runner(Toy(), {"cudagraph_mod": "FULL"}, INPUTS), ValueError, "cudagraph_mod"),
        (lambda: Runner(Toy(), config(), INPUTS, device="meta"), ValueError, "CPU or on CUDA"),
        (forward_context, RuntimeError, "Runner.run"),
    ],
)
def test_a_bad_declaration_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_filler_is_reset_on_every_step(device):
    seen = []

    @split_op(support="NEVER", filler_safe=True)
    def look(x):
        context = forward_context()
        seen.append({name: getattr(context, name).tolist() for name in inputs} | {"plan": context.plan})
        return x.clone()

    inputs = INPUTS | {"table": PerRequest(width=3, filler=-7), "extra": PerToken(filler=9, optional=True)}
    runner = Runner(lambda ids: look(ids + 1), config(), inputs, device=device)
    batch, tensors = step(2, 2)
    runner.run(batch, **tensors | {"table": torch.ones(2, 3, dtype=torch.int64), "extra": torch.arange(4)})
    batch, tensors = step(1, 2)
    result = runner.run(batch, **tensors | {"table": torch.tensor([[4], [5]]), "extra": torch.tensor([1])})

    assert result.tolist() == (tensors["ids"] + 1).tolist()
    assert seen[-1]["ids"] == [*tensors["ids"].tolist(), 0]
    assert seen[-1]["slots"] == [0, 16, 17, -1]
    assert seen[-1]["table"] == [[4, -7, -7], [5, -7, -7]]
    assert seen[-1]["extra"] == [1, 9, 9, 9]
    assert (seen[-1]["plan"].batch, seen[-1]["plan"].num_tokens) == (batch, 4)
    runner.run(batch, **tensors | {"table": torch.tensor([[4], [5]])})
    assert seen[-1]["extra"] == [9] * 4


def test_negative_indices_count_from_the_last_real_row(device):
    pair = Pair(Toy(), device)
    for (batch, tensors), mode in ((step(2, 3), "PIECEWISE"), (decode(2), "FULL"), (step(6, 4), "NONE")):
        picked = torch.tensor([-batch.num_tokens, -1])
        assert pair.check(batch, tensors | {"picked": picked}) == mode
        assert picked.tolist() == [-batch.num_tokens, -1]


def test_the_token_axis_need_not_be_first(device):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(3, 5)

        def forward(self, positions, embeds):  # [3, tokens] and [1, tokens, 5]
            return {"mixed": self.mix(positions.T.float()) + embeds, "angles": positions.cos(), "same": positions}

    inputs = {"positions": PerToken(shape=(3,), axis=1), "embeds": PerToken(torch.float32, (1, 5), axis=1)}
    pair = Pair(Rotary(), device, inputs)
    for count, uniform, mode in ((7, False, "PIECEWISE"), (3, True, "FULL"), (1, True, "FULL"), (9, False, "NONE")):
        tensors = {"positions": torch.randint(9, (count, 3)).T, "embeds": torch.randn(1, count, 5)}
        assert pair.check(Batch(count, count if uniform else 1, uniform), tensors) == mode


def test_a_row_index_past_the_real_rows_is_never_wrapped():
    """Also in a graph that is traced later than the one whose indices `run` checks by name."""

    class Picking(nn.Module):
        picks = False

        def forward(self, x, index):
            return (x + 1)[index] if self.picks else x + 1

    model, x = Picking(), torch.tensor([10, 20, 30])
    runner = Runner(model, config(), {"x": PerToken(), "index": PerRequest()})
    runner.run(Batch(3, 1), x=x, index=ZEROS[:1])
    model.picks = True
    for row in (2, -1, -3):
        assert runner.run(Batch(3, 1), x=x, index=torch.tensor([row])) == x[row] + 1
    assert cgbackend.stats().steps["PIECEWISE"] == 2
    for row in (3, 4, -4):
        with pytest.raises(IndexError, match="size 3"):
            runner.run(Batch(3, 1), x=x, index=torch.tensor([row]))


def test_the_model_sees_filler_in_what_a_step_left_out(device):
    inputs = {"x": PerToken(width=3, filler=7, optional=True)}
    runner = Runner(lambda x: x + 1, config(), inputs, device=device)
    for _ in range(3):
        assert runner.run(Batch(2, 1), x=torch.tensor([[1, 2]])).tolist() == [[2, 3, 8], [8, 8, 8]]
    assert cgbackend.stats().steps["PIECEWISE"] == 2
