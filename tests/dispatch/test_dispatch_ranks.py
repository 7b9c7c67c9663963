import itertools

import pytest

from cgbackend.dispatch import Batch
from cgbackend.scope.reasons import Reason
from tests.dispatch.cases import KINDS, MODES, brief, decode, make

# The kind that decides a pair, from the most demanding down, and what it gets in each mode.
DECIDES = {
    "oversize": dict.fromkeys(MODES, "NONE"),
    "multimodal": {"PIECEWISE": "PIECEWISE", "FULL": "PIECEWISE", "FULL_AND_PIECEWISE": "PIECEWISE"},
    "prefill": {"PIECEWISE": "PIECEWISE", "FULL": "FULL", "FULL_AND_PIECEWISE": "PIECEWISE"},
    "decode": {"PIECEWISE": "PIECEWISE", "FULL": "FULL", "FULL_DECODE_ONLY": "FULL", "FULL_AND_PIECEWISE": "FULL"},
}
SIZE = {"idle": 0, "decode": 4, "multimodal": 8, "prefill": 16}


def briefs(d, *batches):
    return [brief(plan) for plan in d.dispatch_ranks(batches)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("pair", [p for p in itertools.product(KINDS, repeat=2) if p != ("idle", "idle")], ids="-".join)
def test_every_pair_of_kinds(mode, pair):
    batches = [KINDS[kind] for kind in pair]
    expected = next(DECIDES[kind] for kind in DECIDES if kind in pair).get(mode, "NONE")
    if expected == "NONE":
        tokens = tuple(max(batch.num_tokens, 1) for batch in batches)
    else:
        tokens = (max(SIZE[kind] for kind in pair),) * 2
    reqs = tokens if expected == "FULL" else [max(batch.num_reqs, 1) for batch in batches]

    plans = make(mode).dispatch_ranks(batches)
    assert [brief(plan) for plan in plans] == [(expected, *counts) for counts in zip(tokens, reqs, strict=True)]
    assert [plan.tokens_across_ranks for plan in plans] == [tokens] * 2
    assert [plan.batch for plan in plans] == batches


@pytest.mark.parametrize("mode", MODES)
def test_nothing_runs_when_all_are_idle(mode):
    plans = make(mode).dispatch_ranks([Batch(0, 0)] * 3)
    assert [(*brief(plan), plan.tokens_across_ranks) for plan in plans] == [("NONE", 0, 0, (0, 0, 0))] * 3


def test_an_idle_ranks_flags_decide_nothing():
    assert briefs(make(k=2), decode(2, 3), Batch(0, 0, live_multimodal=True)) == [("FULL", 6, 2)] * 2


def test_decode_pads_to_the_most_requests():
    assert briefs(make(k=2), decode(1, 3), decode(4, 3)) == [("FULL", 18, 6)] * 2


def test_two_query_lengths_are_not_uniform():
    # The most tokens over the most requests is 6 / 6 here, which looks like a one-token decode.
    plans = make(k=2).dispatch_ranks([decode(2, 3), decode(6)])
    assert [brief(plan) for plan in plans] == [("PIECEWISE", 8, 2), ("PIECEWISE", 8, 6)]
    assert {plan.reason for plan in plans} == {Reason.RANKS_DIFFER}


def test_a_prompt_of_the_decodes_shape_is_not_uniform():
    assert briefs(make(k=2), decode(1, 3), Batch(3, 1)) == [("PIECEWISE", 4, 1)] * 2


def test_variants_stay_local():
    plans = make().dispatch_ranks([decode(1, variant="A"), decode(2, variant="B")])
    assert [(plan.mode.name, plan.batch.variant) for plan in plans] == [("FULL", "A"), ("FULL", "B")]


def test_batches_may_come_from_a_generator():
    plans = make().dispatch_ranks(decode(num_reqs) for num_reqs in (1, 3))
    assert [brief(plan) for plan in plans] == [("FULL", 4, 4)] * 2


def test_a_bad_batch_is_refused_with_its_rank():
    with pytest.raises(ValueError, match=r"rank 1: .*more requests than tokens"):
        make().dispatch_ranks([decode(8), Batch(2, 3)])
