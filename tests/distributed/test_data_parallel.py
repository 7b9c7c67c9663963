"""Ranks with different batches run one plan, send the same collectives and equal a single process."""

import itertools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cgbackend
from cgbackend import agree
from tests.distributed.support import KINDS, SIZES, Rank, collectives, expected_mode, on_ranks

slow = pytest.mark.slow
MODES = [
    "FULL",
    "FULL_DECODE_ONLY",
    *(pytest.param(m, marks=slow) for m in ("NONE", "PIECEWISE", "FULL_AND_PIECEWISE")),
]


def schedule(world_size, steps):
    """Each step's kind for each rank. Half the steps have only decodes and idle ranks, or FULL would be rare."""
    pick = random.Random(world_size)
    return [pick.choices(KINDS[: pick.choice([2, 2, 4, 5])], k=world_size) for _ in range(steps)]


def follow(rank, world_size, steps, options):
    ours = Rank(**options).capture()
    start, modes = len(collectives()), []
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent:
        for kinds in steps:
            sent.reset_mock()
            modes.append(ours.step(kinds[rank]))
            # One is the agreement. The experts' own are called from Python in every mode but FULL.
            assert sent.call_count == 1 + 2 * len(ours.model.layers) * (modes[-1] not in ("FULL", None))
    return modes, collectives()[start:], cgbackend.stats().reasons["warm-up"]


def check(results, steps, mode, full, layers):
    """An image takes a path that capture() did not, so that rank alone warms up, once for each size and trace."""
    wanted = [expected_mode(kinds, mode, full) for kinds in steps]
    for rank, (modes, sent, warm_ups) in enumerate(results):
        others = [(kinds[rank], a, b) for kinds, a, b in zip(steps, modes, wanted, strict=True) if a != b]
        assert others == [("image", "NONE", "PIECEWISE")] * warm_ups
        assert warm_ups <= 3 * len(SIZES)
        assert sent == results[0][1]
        assert len(sent) == len(steps) + 2 * layers * (len(steps) - wanted.count(None))
    return set(wanted)


@pytest.mark.parametrize(
    ("world_size", "count", "layers", "capture_collectives"),
    [
        (2, 500, 1, True),
        (4, 40, 1, False),
        *(pytest.param(n, 500, 2, flag, marks=slow) for n in (2, 4) for flag in (False, True)),
    ],
)
def test_seeded_steps(world_size, count, layers, capture_collectives):
    steps = schedule(world_size, count)
    results = on_ranks(follow, world_size, steps, {"layers": layers, "capture_collectives": capture_collectives})
    seen = check(results, steps, "FULL_AND_PIECEWISE", capture_collectives, layers)
    assert seen - {None} == {"NONE", "PIECEWISE"} | ({"FULL"} if capture_collectives else set())


@pytest.mark.parametrize("capture_collectives", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize("mode", MODES)
def test_every_pair_of_kinds(mode, capture_collectives):
    steps = list(itertools.product(KINDS, repeat=2))
    results = on_ranks(follow, 2, steps, {"cudagraph_mode": mode, "capture_collectives": capture_collectives})
    check(results, steps, mode, capture_collectives, layers=1)


@slow
@pytest.mark.parametrize(
    "options", [{"verify": True}, pytest.param({"compiler": "inductor"}, marks=pytest.mark.inductor)], ids=str
)
def test_options_keep_ranks_in_step(options):
    steps = schedule(2, 30)
    results = on_ranks(decode_or_not, 2, steps, options)
    assert results[0] == results[1]
    assert results[0][0] == [expected_mode(kinds) for kinds in without_images(steps)]


def without_images(steps):
    return [["prefill" if kind == "image" else kind for kind in kinds] for kinds in steps]


def decode_or_not(rank, world_size, steps, options):
    ours = Rank(capture_collectives=True, **options).capture()
    return [ours.step(kinds[rank]) for kinds in without_images(steps)], collectives()


def speculate(rank, world_size, rounds, capture_collectives):
    options = {"num_speculative_tokens": 2, "capture_collectives": capture_collectives}
    target, draft = Rank(**options).capture(), Rank(seed=1, **options).capture()
    start, captures, modes = len(collectives()), cgbackend.stats().captures, []
    for kinds in rounds:
        busy = kinds[rank] != "idle"
        passes = [
            (target, *target.draw("decode" if busy else "idle", query_len=3)),
            (draft, *draft.draw(kinds[rank], query_len=3)),
            (draft, *draft.draw("decode" if busy else "idle")),
        ]
        plans = agree([(model.runner.dispatcher, batch) for model, batch, _ in passes])
        modes.append([model.run(plan, tensors) for (model, _, tensors), plan in zip(passes, plans, strict=True)])
        assert [plan.mode.name for plan in plans] == modes[-1]
    assert cgbackend.stats().captures == captures
    return modes, collectives()[start:]


@pytest.mark.parametrize("capture_collectives", [True, pytest.param(False, marks=slow)])
def test_target_and_two_draft_passes_with_an_idle_rank(capture_collectives):
    rounds = [("decode", "idle"), ("idle", "prefill"), ("decode", "prefill"), ("decode", "decode")] * 3
    first, second = on_ranks(speculate, 2, rounds, capture_collectives)
    decode = "FULL" if capture_collectives else "PIECEWISE"
    assert first[0] == [[decode, expected_mode(kinds, full=capture_collectives), decode] for kinds in rounds]
    assert first == second
    assert [dtypes for _, dtypes, _ in first[1]] == ([["Byte"]] + [["Float"]] * 6) * len(rounds)


class Centred(torch.nn.Module):
    def forward(self, x):
        x = x - x.mean(0)
        dist.all_reduce(x)
        return x


def run_unsafe(rank, world_size, pairs):
    inputs = {"x": cgbackend.PerToken(torch.float32, (4,))}
    config = cgbackend.Config(compiler="eager", cudagraph_capture_sizes=[4])
    runner = cgbackend.Runner(Centred(), config, inputs, group=dist.group.WORLD)
    for counts in pairs:
        with pytest.raises(ValueError, match=r"cannot be padded: `mean`.*test_data_parallel.py.*mixes rows"):
            runner.run(cgbackend.Batch(counts[rank], min(counts[rank], 1)), x=torch.ones(counts[rank], 4))
    return collectives()


def test_an_unsafe_model_is_an_error_on_every_rank():
    """Also where only one rank has filler: the other must not go on into a collective."""
    first, second = on_ranks(run_unsafe, 2, [(3, 3), (4, 2), (4, 0), (9, 0)], group_timeout=20)
    assert first == second
    assert all("all_reduce" not in name for name, _, _ in first)
