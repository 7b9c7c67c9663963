import pytest
import torch
from torch import nn

import cgbackend
from cgbackend import Batch, PerToken, Runner, forward_context
from cgbackend.scope.reasons import Reason
from tests.helpers import counting
from tests.runner.toy import INPUTS, Pair, Toy, config, decode, step


def test_a_size_is_warmed_up_then_captured_then_replayed(device):
    pair = Pair(Toy(), device, capture=False)
    assert [pair.check(*decode(n)) for n in (3, 4, 1)] == ["NONE", "FULL", "FULL"]
    assert cgbackend.stats().captures == 1
    assert [pair.check(*step(*lens)) for lens in ((2, 3), (8,), (1, 1, 4))] == ["NONE", "PIECEWISE", "PIECEWISE"]
    assert pair.runner.run(Batch(0, 0)) is None
    pair.assert_same_state()


def test_an_oversize_step_runs_unpadded_and_leaves_the_graphs_valid(device):
    pair = Pair(Toy(), device)
    steps = [step(9), decode(3), step(11, 2, 12, 7), step(3, 2)]
    assert [pair.check(*each) for each in steps] == ["NONE", "FULL", "NONE", "PIECEWISE"]
    assert cgbackend.stats().reasons[Reason.OVERSIZE] == 2
    assert cgbackend.stats().captures == pair.report.graphs


class Counting(Toy):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids, slots, table, offsets, lens, picked):
        self.calls += 1
        return super().forward(ids, slots, table, offsets, lens, picked)


def test_capture_reports_what_it_did_and_changes_no_state(device, capsys):
    pair = Pair(Counting(), device, capture=False, options={"num_speculative_tokens": 1})
    random_state = torch.get_rng_state()
    report = pair.runner.capture()

    assert all(map(torch.equal, pair.model.buffers(), pair.eager.buffers()))
    assert torch.equal(torch.get_rng_state(), random_state)
    stats = cgbackend.stats()
    assert report.graphs == stats.captures == stats.live_graphs > 0
    assert report.pool_bytes == stats.pool_bytes > 0
    assert report.skipped is None
    assert not any(stats.steps.values())
    assert f"captured {report.graphs} graphs" in capsys.readouterr().err

    assert pair.runner.capture(progress=False).graphs == 0
    assert not capsys.readouterr().err
    steps = [decode(3), decode(1, 2), decode(3, 2), step(1), step(1, 6), decode(2, 3)]
    assert [pair.check(*each) for each in steps] == ["FULL"] * 3 + ["PIECEWISE"] * 3
    assert cgbackend.stats().captures == report.graphs


@pytest.mark.parametrize("copy_outputs", [True, False])
def test_outputs_are_the_callers_unless_it_opts_out(device, copy_outputs):
    pair = Pair(Toy(), device, copy_outputs=copy_outputs)
    assert pair.check(*decode(3)) == "FULL"
    kept, expected = pair.result, pair.expected
    assert pair.check(*decode(3)) == "FULL"
    torch.testing.assert_close(kept, expected if copy_outputs else pair.expected)
    assert not kept.is_inference()


def test_a_variant_has_its_own_graphs(device):
    class Adapted(Toy):
        def __init__(self):
            super().__init__()
            self.adapters, self.active = nn.ModuleDict({name: nn.Linear(32, 32) for name in "ab"}), None

        def forward(self, ids, slots, table, offsets, lens, picked):
            logits = super().forward(ids, slots, table, offsets, lens, picked)
            return logits if self.active is None else logits + self.adapters[self.active](logits)

    def check(variant):
        pair.model.active = pair.eager.active = variant
        return pair.check(*decode(3, variant=variant))

    # With no guards, the variant alone tells the graphs apart.
    pair = Pair(Adapted(), device, skip_guards=True)
    pair.model.active = "a"
    assert pair.runner.capture("a", progress=False).graphs > 0
    assert [check(variant) for variant in (None, "a", "b", "b", None, "a", "b")] == ["FULL"] * 2 + ["NONE"] + [
        "FULL"
    ] * 4


def test_the_model_can_read_its_variant_from_the_plan(device):
    def model(x):
        return (x * {None: 1, "double": 2}[forward_context().plan.batch.variant]).sin()

    runner, x = Runner(model, config(), {"x": PerToken(torch.float32)}, device=device), torch.randn(3, device=device)
    for variant, factor in [(None, 1), ("double", 2)] * 2:
        torch.testing.assert_close(runner.run(Batch(3, 3, True, variant=variant), x=x), (x * factor).sin())
    assert cgbackend.stats().steps == {"FULL": 2, "PIECEWISE": 0, "NONE": 2}


def test_a_model_that_mixes_rows_runs_at_exact_sizes(device):
    class Centred(Toy):
        def forward(self, ids, slots, table, offsets, lens, picked):
            hidden = self.hidden(ids, slots, table, offsets, lens)
            return self.head((hidden - hidden.mean(0))[picked])

    pair = Pair(Centred(), device)
    assert pair.report.graphs == 0
    assert "mean" in pair.report.skipped
    assert "captured nothing" in str(pair.report)
    assert [pair.check(*decode(n)) for n in (3, 3, 2, 2, 3)] == ["NONE", "FULL", "NONE", "FULL", "FULL"]
    assert [pair.check(*step(2, 3)) for _ in range(2)] == ["NONE", "PIECEWISE"]
    assert cgbackend.stats().reasons[Reason.EXACT_SIZES] == 7


def test_a_model_that_cannot_be_traced_says_what_to_do():
    runner = Runner(lambda ids: ids + 1 if ids.sum() > 0 else ids, config(), {"ids": PerToken()})
    with pytest.raises(RuntimeError, match=r"cannot trace .*in a split_op"):
        runner.capture(progress=False)


@pytest.mark.parametrize("skip_guards", [False, True])
def test_changed_weights_and_caches_are_noticed(device, skip_guards):
    pair = Pair(Toy(), device, skip_guards=skip_guards)
    other = Toy().to(device)
    other_dtype = torch.float16 if device.type == "cuda" else torch.float64  # paged attention on CUDA has no float64

    def change(edit):
        edit(pair.model)
        edit(pair.eager)
        return [pair.check(*decode(3)) for _ in range(3)]

    assert change(lambda model: None) == ["FULL"] * 3
    assert change(lambda model: model.qkv.weight.copy_(other.qkv.weight)) == ["FULL"] * 3
    assert cgbackend.stats().captures == pair.report.graphs
    for edit in (
        lambda model: setattr(model.head.weight, "data", other.head.weight.clone()),
        lambda model: setattr(model.embed, "weight", nn.Parameter(other.embed.weight.clone())),
        lambda model: setattr(model.attention[0], "k", other.attention[0].k.clone()),
        lambda model: model.load_state_dict({k: v.clone() for k, v in other.state_dict().items()}, assign=True),
        lambda model: model.to(other_dtype),
    ):
        assert change(edit)[-1] == "FULL"


@pytest.mark.parametrize("skip_guards", [False, True])
def test_skip_guards_freezes_python_values(device, skip_guards):
    pair = Pair(Toy(), device, skip_guards=skip_guards)
    assert pair.check(*decode(3)) == "FULL"
    pair.model.scale = 2
    pair.eager.scale = 1 if skip_guards else 2
    assert [pair.check(*decode(3)) for _ in range(2)] == ["FULL" if skip_guards else "NONE", "FULL"]


def test_skip_guards_refuses_python_side_effects():
    class Logging(Toy):
        def forward(self, ids, slots, table, offsets, lens, picked):
            self.log.append("step")
            return super().forward(ids, slots, table, offsets, lens, picked)

    model = Logging()
    model.log = []
    batch, tensors = decode(3)
    with pytest.raises(ValueError, match=r"skip_guards=True would skip .* side effects, on .*log"):
        Runner(model, config(), INPUTS, skip_guards=True).run(batch, **tensors)
    assert not model.log

    runner = Runner(model, config(), INPUTS)
    runner.capture(progress=False)
    for _ in range(3):
        runner.run(batch, **tensors)
        assert model.log.pop() == "step"
    assert cgbackend.stats().steps["FULL"] == 3


@pytest.mark.parametrize("outside", [None, {"scale": 3}], ids=["a constant", "a dict"])
def test_a_value_that_is_set_for_the_length_of_a_call_is_no_side_effect(outside):
    """transformers' attention layers do this with a dict of kernels."""

    class Scope:
        pass

    scope = Scope()
    scope.active = outside

    def model(x):
        previous, scope.active = scope.active, {"scale": 2}
        try:
            return x.sin() * scope.active["scale"]
        finally:
            scope.active = previous

    runner, x = (
        Runner(model, {"compiler": "eager"}, {"x": PerToken(torch.float32, 4)}, skip_guards=True),
        torch.randn(3, 4),
    )
    with counting() as steps:
        for _ in range(3):
            torch.testing.assert_close(runner.run(Batch(3, 3, True), x=x), model(x))
    assert steps == {"NONE": 1, "FULL": 2}
    assert scope.active is outside
