"""Filler rows reach no real row and no state."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cgbackend
from cgbackend import Batch, PerRequest, PerToken, RequestOffsets, forward_context, split_op
from cgbackend.scope.reasons import Reason
from tests.faults.twins import ROWS, WIDTH, Between, Net, Twins, attend, rows


def pads():
    return not {Reason.EXACT_SIZES, Reason.SIZE_BRANCH} & cgbackend.stats().reasons.keys()


def test_an_indexed_write_changes_only_its_slots(twins):
    class Model(Net):
        def forward(self, x, slots):
            self.cache[slots] = self.first(x)
            return self.second(x)

    pair = twins(Model(cache=rows(6)), inputs={"x": ROWS, "slots": PerToken(filler=-1)})
    ends = pair.model.cache[[0, -1]]
    modes = [pair.step(x=rows(3), slots=torch.randperm(4)[:3] + 1) for _ in range(3)]
    assert modes[-1] == pair.mode
    assert torch.equal(pair.model.cache[[0, -1]], ends)


def test_write_kv_skips_filler_after_a_larger_step(mode, device):
    class Model(Net):
        def forward(self, x, slots):
            k = self.first(x).view(-1, 1, WIDTH)
            cgbackend.write_kv(k, -k, self.keys, self.values, slots)
            return self.second(x)

    model = Model(keys=torch.randn(2, 4, 1, WIDTH), values=torch.randn(2, 4, 1, WIDTH))
    pair = Twins(model, "runner", mode, device, {"x": ROWS, "slots": PerToken(filler=-1)})
    modes = [pair.step(x=rows(len(s)), slots=torch.tensor(s)) for s in ([0, 1, 2, 7], [3, 4, 5], [6])]
    assert modes == ["NONE", mode, mode]
    assert pads()


def test_a_request_that_left_keeps_its_state(twins):
    class Model(Net):
        def forward(self, x, index):
            self.state[index] += self.first(x)
            return self.second(self.state[index])

    pair = twins(Model(state=rows(4)), inputs={"x": ROWS, "index": PerToken()})
    for _ in range(2):
        pair.step(x=rows(4), index=torch.arange(4))
    last = pair.model.state[3].clone()
    assert [pair.step(x=rows(3), index=torch.arange(3)) for _ in range(2)][-1] == pair.mode
    assert torch.equal(pair.model.state[3], last)


def test_nan_does_not_outlast_its_step(twins):
    pair = twins(Between(middle=lambda self, h: F.layer_norm(h, (WIDTH,)))).warm(3)
    for _ in range(2):
        pair.step(x=rows(4) * torch.nan)
    assert pair.step(x=rows(3)) == pair.mode
    assert pair.result.isfinite().all()


MIXERS = {
    "mean": lambda self, h: h - h.mean(0),
    "softmax": lambda self, h: h.softmax(0),
    "last row": lambda self, h: h * h[-1],
    "count": lambda self, h: h / h.shape[0],
    "root of the count": lambda self, h: h * h.numel() ** -0.5,
    "count of ones": lambda self, h: h / h.new_ones(h.shape[0]).sum(),
    "regrouped": lambda self, h: h.reshape(WIDTH, -1).t(),
    "attention of rank 2": lambda self, h: F.scaled_dot_product_attention(h, h, h),
    "rolled": lambda self, h: h.roll(1, 0),
    "first six rows": lambda self, h: h[:6],
}


@pytest.mark.parametrize("name", MIXERS)
def test_ops_across_tokens_see_only_real_rows(name, door, device):
    pair = Twins(Between(middle=MIXERS[name]), door, "PIECEWISE", device)
    assert pair.steps(5, 7, 5, 7)[2:] == ["PIECEWISE"] * 2


BRANCHES = {
    "threshold": lambda self, h: h * 2 if h.shape[0] > 5 else h,
    "parity": lambda self, h: h * 2 if h.shape[0] % 2 else h,
    "one row": lambda self, h: h * 2 if h.shape[0] == 1 else h,
    "squeeze": lambda self, h: h * h.squeeze().dim(),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_the_count_sees_the_real_one(name, door, device):
    pair = Twins(Between(middle=BRANCHES[name]), door, "PIECEWISE", device)
    assert pair.steps(5, 1, 6, 5, 1, 6)[3:] == ["PIECEWISE"] * 3


def test_a_branch_on_one_row_in_a_graph_that_was_traced_later(device):
    model = Between(middle=lambda self, h: h * 2 if self.flag and h.shape[0] == 1 else h, flag=False)
    pair = Twins(model, "runner", "FULL", device).warm()
    pair.change(lambda model: setattr(model, "flag", True))
    assert pair.steps(3, 1, 3, 1)[2:] == ["FULL"] * 2


def test_a_branch_that_compares_the_count_with_another_size(device):
    model = Between(middle=lambda self, h: h * 2 if h.shape[0] > self.other.shape[0] else h)
    model.other = torch.zeros(3)
    pair = Twins(model, "runner", "PIECEWISE", device)
    for length in (3, 5, 6):  # by now Dynamo takes the length to be a symbol
        pair.change(lambda model, length=length: setattr(model, "other", torch.zeros(length)))
        assert pair.steps(5, 5)[1] == "PIECEWISE"


def test_a_branch_that_compares_tokens_with_requests(device):
    class Model(Net):
        def forward(self, x, lengths):
            return self.first(x) if x.shape[0] == lengths.shape[0] else self.second(x)

    pair = Twins(Model(), "runner", "FULL", device, {"x": ROWS, "lengths": PerRequest()})
    for lengths in ([1, 1, 1], [2, 1]):
        modes = [pair.step(Batch(3, len(lengths)), x=rows(3), lengths=torch.tensor(lengths)) for _ in range(2)]
        assert modes[1] == "FULL"


def test_an_input_of_which_only_the_length_is_read(device):
    class Model(Net):
        def forward(self, x, lengths):
            return self.first(x) / len(lengths)

    pair = Twins(Model(), "runner", "FULL", device, {"x": ROWS, "lengths": PerRequest()})
    assert [pair.step(Batch(3, 2), x=rows(3), lengths=torch.tensor([1, 2])) for _ in range(2)] == ["NONE", "FULL"]


@pytest.mark.parametrize("lookup", ["given", "counted", "sliced"])
def test_learned_positions_end_just_past_the_real_length(lookup, door, device):
    class Model(Net):
        def forward(self, x, positions):
            if lookup == "sliced":
                return self.second(x + self.table.weight[: x.shape[0]])
            return self.second(x + self.table(positions if lookup == "given" else torch.ones_like(positions).cumsum(0)))

    # A Runner traces at its largest size, so a slice of the table must be possible there.
    sizes = [7] if (door, lookup) == ("runner", "sliced") else [8]
    model, inputs = Model(table=nn.Embedding(7, WIDTH)), {"x": ROWS, "positions": PerToken()}
    pair = Twins(model, door, "PIECEWISE", device, inputs, cudagraph_capture_sizes=sizes)
    modes = [pair.step(x=rows(count), positions=torch.arange(count) + 1) for count in (6, 6, 5, 5)]
    assert modes[1::2] == ["PIECEWISE"] * 2


def test_an_index_computed_from_filler_is_in_range(device):
    model = Between(middle=lambda self, h: self.table((h[:, 0].sigmoid() * 4).long()), table=nn.Embedding(5, WIDTH))
    assert Twins(model, "drop-in", "PIECEWISE", device).steps(7, 6, 5) == ["NONE", "PIECEWISE", "PIECEWISE"]


def test_block_tables_leave_no_leftovers_and_are_never_cut(mode, device):
    class Model(Net):
        def forward(self, x, table):
            return self.second(x), self.cache[table].sum(1)

    cache = torch.cat([torch.zeros(1, WIDTH), rows(8)])  # block 0 is the filler
    pair = Twins(Model(cache=cache), "runner", mode, device, {"x": ROWS, "table": PerRequest(width=4)})
    modes = [pair.step(Batch(3, 2), x=rows(3), table=torch.randint(1, 9, (2, width))) for width in (4, 4, 2)]
    assert modes == ["NONE", mode, mode]
    with pytest.raises(ValueError, match="table is 5 wide"):
        pair.step(Batch(3, 2), x=rows(3), table=torch.ones(2, 5, dtype=torch.int64))
    assert pair.step(Batch(3, 2), x=rows(3), table=torch.randint(1, 9, (2, 3))) == mode


PICKS = {
    "rows": (lambda h, index, offsets: h[index], True),
    "last tokens": (lambda h, index, offsets: h[offsets[1:] - 1], True),
    "columns": (lambda h, index, offsets: h[:, index], True),
    "first tokens": (lambda h, index, offsets: h[offsets[:-1]], False),
    "tokens before": (lambda h, index, offsets: h[offsets[:-1] - 1], False),
    "diagonal": (lambda h, index, offsets: h[index, index], False),
    "rows and the index": (lambda h, index, offsets: h[(column := index[:, None])] * column[:, None], False),
}


@pytest.mark.parametrize("name", PICKS)
def test_an_index_picks_among_the_real_rows(name, device):
    class Model(Net):
        def forward(self, x, index, offsets):
            return pick(self.first(x), index, offsets)

    pick, padded = PICKS[name]
    inputs = {"x": ROWS, "index": PerRequest(), "offsets": RequestOffsets(torch.int64)}
    pair = Twins(Model(), "runner", "FULL", device, inputs, max_num_seqs=3)
    for count in (3, 4):
        tensors = {"x": rows(count), "index": torch.tensor([0, -1]), "offsets": torch.tensor([0, 1, count])}
        assert [pair.step(Batch(count, 2), **tensors) for _ in range(2)][1] == "FULL"
    assert pads() == padded


def second_last_tokens(h, offsets):
    index = offsets[1:] - 1
    index -= 1
    return h[index]


FROM_OFFSETS = {
    "last tokens": (lambda h, offsets: h[offsets[1:] - 1], True),
    "with their index": (lambda h, offsets: (h[(index := offsets[1:].long() - 1)], index), True),
    "along another axis": (lambda h, offsets: h.t()[:, offsets[1:] + -1], True),
    "changed in place": (second_last_tokens, False),
}


@pytest.mark.parametrize(
    ("name", "compiler"), [*((name, "eager") for name in FROM_OFFSETS), ("last tokens", "inductor")]
)
def test_a_first_request_without_tokens_picks_the_last_real_row(name, compiler, mode, device):
    class Model(Net):
        def forward(self, x, offsets):
            return pick(self.first(x), offsets)

    pick, padded = FROM_OFFSETS[name]
    inputs = {"x": ROWS, "offsets": RequestOffsets()}
    pair = Twins(Model(), "runner", mode, device, inputs, max_num_seqs=4, compiler=compiler)
    for offsets in ([0, 0, 3], [0, 0, 0, 2, 5], [0, 3, 3]):
        batch, tensor = Batch(offsets[-1], len(offsets) - 1), torch.tensor(offsets, dtype=torch.int32)
        assert [pair.step(batch, x=rows(offsets[-1]), offsets=tensor) for _ in range(2)][1] == mode
    assert pads() == padded


@pytest.mark.parametrize("seen", [lambda index: index, lambda index: index[:, None]], ids=["itself", "a view"])
def test_an_index_that_is_returned_keeps_its_negative_entries(seen, device):
    class Model(Net):
        def forward(self, x, index):
            return self.first(x)[(index := seen(index))], index

    pair = Twins(Model(), "runner", "FULL", device, {"x": ROWS, "index": PerRequest()}, max_num_seqs=3)
    assert [pair.step(Batch(3, 2), x=rows(3), index=torch.tensor([0, -1])) for _ in range(2)][1] == "FULL"


def test_an_op_that_reads_the_context_must_be_filler_safe(mode, device):
    @split_op
    def count_tokens(total):
        return total + forward_context().x.shape[0]

    pair = Twins(Between(middle=lambda self, h: h + count_tokens(self.total), total=rows(1)), "runner", mode, device)
    assert pair.steps(3, 2, 3, 2)[2:] == [mode] * 2
    assert not pads()


def test_filler_of_a_padded_batch_of_sequences(device):
    class Model(Net):
        def forward(self, x):
            h = self.first(x.flatten(0, 1)).view_as(x)[:, None]
            return self.second(F.scaled_dot_product_attention(h, h, h).flatten(0, 2)).view_as(x)

    pair = Twins(Model(), "drop-in", "PIECEWISE", device, {"none": None}, dynamic=True, cudagraph_capture_sizes=[7, 32])
    modes = [pair.step(x=torch.randn(*shape, WIDTH)) for shape in ((2, 5), (2, 6), (3, 5), (3, 4), (2, 3))]
    assert modes == ["NONE", "PIECEWISE", "NONE", "PIECEWISE", "PIECEWISE"]


def test_an_idle_step_changes_nothing(device):
    def middle(self, h):
        self.steps.add_(1)
        return h + torch.rand(WIDTH, device=h.device)

    pair = Twins(Between(middle=middle, steps=torch.zeros(1)), "runner", "FULL", device)
    random_state = torch.get_rng_state()
    assert pair.runner.capture(progress=False).graphs
    pair.runner.run(pair.runner.dispatcher.dispatch_ranks([Batch(0, 0), Batch(3, 1)])[0])
    assert cgbackend.stats().steps == {"FULL": 1, "PIECEWISE": 0, "NONE": 0}
    assert torch.equal(torch.get_rng_state(), random_state)
    pair.check_state()


def test_attention_sees_only_real_keys(twins):
    pair = twins(Between(middle=lambda self, h: attend(h.flip(0)).flip(0)))
    assert pair.steps(3, 4, 3, 4)[2:] == [pair.mode] * 2
