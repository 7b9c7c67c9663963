import logging
import warnings

import numpy as np
import pytest
import torch

from cgbackend.config import Config
from cgbackend.config.modes import AttentionSupport
from cgbackend.dispatch import Batch, Dispatcher
from cgbackend.scope.reasons import Reason
from tests.dispatch.cases import MODES, brief, decode, make

# mode -> what a uniform decode gets, what any other batch gets, what either gets in place of FULL
TABLE = {
    "NONE": ("NONE", "NONE", "NONE"),
    "PIECEWISE": ("PIECEWISE", "PIECEWISE", "PIECEWISE"),
    "FULL": ("FULL", "FULL", "PIECEWISE"),
    "FULL_DECODE_ONLY": ("FULL", "NONE", "NONE"),
    "FULL_AND_PIECEWISE": ("FULL", "PIECEWISE", "PIECEWISE"),
    None: ("FULL", "PIECEWISE", "PIECEWISE"),
}


@pytest.mark.parametrize("mode", TABLE)
def test_mode_table(mode):
    uniform, other, _ = TABLE[mode]
    d = make(mode)
    assert brief(d.dispatch(decode(3))) == {"NONE": ("NONE", 3, 3), "PIECEWISE": ("PIECEWISE", 4, 3)}.get(
        uniform, ("FULL", 4, 4)
    )
    assert brief(d.dispatch(Batch(5, 2))) == {"NONE": ("NONE", 5, 2), "PIECEWISE": ("PIECEWISE", 8, 2)}.get(
        other, ("FULL", 8, 8)
    )
    assert brief(d.dispatch(Batch(0, 0))) == ("NONE", 0, 0)


@pytest.mark.parametrize("mode", TABLE)
def test_ruling_out_full_affects_one_batch(mode):
    uniform, _, instead = TABLE[mode]
    d = make(mode)
    assert d.dispatch(decode(3, live_multimodal=True)).mode.name == instead
    assert d.dispatch(Batch(5, 2, live_multimodal=True)).mode.name == instead
    assert d.without_full(decode(3), "because").mode.name == instead
    assert brief(d.dispatch(decode(33, live_multimodal=True))) == ("NONE", 33, 33)
    assert d.dispatch(decode(3)).mode.name == uniform


def test_without_full_gives_its_reason_only_where_it_is_the_cause():
    assert make().without_full(decode(3), "because").reason == "because"
    assert make().without_full(Batch(5, 2), "because").reason == Reason.NOT_UNIFORM


@pytest.mark.parametrize(
    ("options", "batch", "reason"),
    [
        ({}, Batch(0, 0), Reason.IDLE),
        ({}, decode(3), Reason.UNIFORM),
        ({}, Batch(5, 2), Reason.NOT_UNIFORM),
        ({}, decode(2, 2), Reason.LONG_QUERY),
        ({}, decode(33), Reason.OVERSIZE),
        ({}, decode(3, live_multimodal=True), Reason.MULTIMODAL),
        ({"mode": "NONE"}, decode(33), "cudagraph_mode is NONE"),
        ({"mode": "PIECEWISE"}, decode(3), "cudagraph_mode is PIECEWISE"),
        ({"mode": "FULL"}, Batch(5, 2), "cudagraph_mode is FULL"),
        ({"mode": "FULL", "support": "UNIFORM_BATCH"}, Batch(5, 2), Reason.ATTENTION_UNIFORM_ONLY),
        ({"support": "UNIFORM_SINGLE_TOKEN_DECODE", "k": 1}, decode(2, 2), Reason.SINGLE_TOKEN_ONLY),
        ({"support": "NEVER"}, decode(3), Reason.ATTENTION),
        ({"decode_context_parallel_size": 2}, decode(3), Reason.DCP),
    ],
)
def test_reasons(options, batch, reason):
    assert make(**options).dispatch(batch).reason == reason


@pytest.mark.parametrize("batch", [Batch(3, 1), Batch(6, 2), Batch(1, 1), Batch(4, 4)], ids=str)
def test_prompts_and_chunk_tails_that_look_like_decode_do_not_take_its_graph(batch):
    assert make(k=2).dispatch(batch).mode.name == "PIECEWISE"
    assert make("FULL", k=2).dispatch(batch).query_len is None
    stated = make(k=2).dispatch(Batch(batch.num_tokens, batch.num_reqs, uniform_decode=True))
    assert (stated.mode.name, stated.query_len) == ("FULL", batch.num_tokens // batch.num_reqs)


@pytest.mark.parametrize("mode", MODES)
def test_a_query_longer_than_speculation_allows_is_not_uniform(mode):
    d = make(mode, k=2)
    plan = d.dispatch(decode(3, 4))
    assert brief(plan) == brief(d.dispatch(Batch(12, 3)))
    assert plan.query_len is None


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (Batch(7, 2, uniform_decode=True), "multiple of its requests"),
        (Batch(2, 3), "more requests than tokens"),
        (Batch(9, 9), "max_num_seqs=8"),
        (Batch(-1, -1), "negative"),
        (Batch(4, -1), "negative"),
        (Batch(4, 0), "only one count is zero"),
        (Batch(0, 1), "only one count is zero"),
        (Batch(4.0, 2), "integers"),
        (Batch(4, None), "integers"),
        (Batch(2, 2, uniform_decode=[False, False]), "one flag"),
        (Batch(2, 2, uniform_decode=np.zeros(2, dtype=bool)), "one flag"),
        (Batch(2, 2, uniform_decode="maybe"), "one flag"),
        (Batch(4, 2, variant=["a"]), "hashable"),
    ],
)
def test_impossible_batches(mode, batch, words):
    with pytest.raises(ValueError, match=words) as error:
        make(mode, max_num_seqs=8).dispatch(batch)
    assert str(batch) in str(error.value)


def test_counts_and_flags_may_come_from_arrays():
    batch = Batch(torch.tensor(3), np.int32(3), uniform_decode=np.True_)
    assert repr(batch) == repr(decode(3))


def test_variants_share_a_size_and_stay_apart():
    d = make()
    variants = [None, "A", ("B", 16), None]
    plans = [d.dispatch(decode(3, variant=variant)) for variant in variants]
    assert [plan.batch.variant for plan in plans] == variants
    assert {brief(plan) for plan in plans} == {("FULL", 4, 4)}
    assert len(set(plans)) == 3


@pytest.mark.parametrize(
    ("inputs", "live"),
    [
        (None, False),
        ([], False),
        ([[], None], False),
        ([False, False], False),
        ({"image": []}, False),
        (torch.zeros(4, dtype=torch.bool), False),
        (np.zeros(4, dtype=bool), False),
        (torch.zeros(0, 8), False),
        (np.zeros((0, 8)), False),
        ([False, True], True),
        (torch.tensor([False, True]), True),
        (np.array([0, 1]), True),
        ([torch.zeros(2, 8)], True),
        ([np.zeros((2, 8), dtype=np.float16)], True),
        ({"image": [torch.ones(2, 8)]}, True),
    ],
)
def test_liveness_is_by_content(inputs, live):
    plan = make(k=2).dispatch(decode(2, 3, live_multimodal=inputs))
    assert plan.mode.name == ("PIECEWISE" if live else "FULL")


ASKED = ("FULL", "FULL_AND_PIECEWISE", "FULL_DECODE_ONLY")
NO_FULL = ("PIECEWISE",) * 3
ONLY_DECODE = ("FULL_AND_PIECEWISE", *ASKED[1:])
# support, DCP size, dcp_capturable, what each of ASKED becomes, the cause to name
DOWNGRADES = [
    ("ALWAYS", 1, False, ASKED, None),
    ("UNIFORM_BATCH", 1, False, ONLY_DECODE, "UNIFORM_BATCH"),
    ("UNIFORM_SINGLE_TOKEN_DECODE", 1, False, ONLY_DECODE, "UNIFORM_SINGLE_TOKEN_DECODE"),
    ("NEVER", 1, False, NO_FULL, "NEVER"),
    ("ALWAYS", 2, False, NO_FULL, "decode_context_parallel_size is 2"),
    ("UNIFORM_BATCH", 4, False, NO_FULL, "decode_context_parallel_size is 4"),
    ("ALWAYS", 2, True, ASKED, None),
    ("UNIFORM_BATCH", 2, True, ONLY_DECODE, "UNIFORM_BATCH"),
    ("NEVER", 2, True, NO_FULL, "NEVER"),
    ("NEVER", 2, False, NO_FULL, "NEVER"),
]


@pytest.mark.parametrize("mode", TABLE)
@pytest.mark.parametrize(("support", "dcp", "capturable", "becomes", "cause"), DOWNGRADES)
def test_downgrades(mode, support, dcp, capturable, becomes, cause, caplog):
    asked = mode or "FULL_AND_PIECEWISE"
    expected = dict(zip(ASKED, becomes, strict=True)).get(asked, asked)
    config = Config(cudagraph_mode=mode, decode_context_parallel_size=dcp)
    with warnings.catch_warnings(record=True) as warned, caplog.at_level(logging.INFO, "cgbackend"):
        warnings.simplefilter("always")
        d = Dispatcher(config, AttentionSupport[support], capturable)
        ran = d.dispatch(decode(3)).mode.name, d.dispatch(Batch(5, 2)).mode.name
    assert d.mode.name == expected
    assert ran == TABLE[expected][:2]

    changed = expected != asked
    assert (len(warned), len(caplog.messages)) == (changed and mode is not None, changed and mode is None)
    for message in [str(warning.message) for warning in warned] + caplog.messages:
        assert f"{asked} runs as {expected}" in message and cause in message
    assert all(warning.filename == __file__ for warning in warned)


@pytest.mark.parametrize("mode", ASKED)
def test_only_single_token_attention_loses_full_for_verification(mode):
    single = make(mode, "UNIFORM_SINGLE_TOKEN_DECODE", k=2)
    assert single.dispatch(decode(2)).mode.name == "FULL"
    assert single.dispatch(decode(2, 2)).mode.name == TABLE[mode][2]
    assert make(mode, "UNIFORM_BATCH", k=2).dispatch(decode(2, 2)).mode.name == "FULL"


def test_supports_are_ordered_from_the_weakest():
    names = [support.name for support in sorted(AttentionSupport)]
    assert names == ["NEVER", "UNIFORM_SINGLE_TOKEN_DECODE", "UNIFORM_BATCH", "ALWAYS"]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (({"cudagraph_mode": "FULL"},), "Config.from_options"),
        ((Config(), "NEVER"), "member of AttentionSupport"),
        ((Config(), AttentionSupport.ALWAYS, "maybe"), "dcp_capturable must be True or False"),
    ],
)
def test_dispatcher_refuses_other_types(args, words):
    with pytest.raises(TypeError, match=words):
        Dispatcher(*args)
