import dataclasses
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from cgbackend.config.modes import AttentionSupport
from cgbackend.dispatch import Batch
from tests.dispatch.cases import MODES, brief, decode, make

dispatchers = st.builds(
    make,
    mode=st.sampled_from(MODES[::-1]),
    support=st.just("ALWAYS") | st.sampled_from(list(AttentionSupport.__members__)),
    k=st.integers(0, 4),
    sizes=st.lists(st.integers(1, 48), min_size=1, max_size=6),
    max_num_seqs=st.integers(1, 12),
    decode_context_parallel_size=st.sampled_from([1, 1, 1, 2]),
    dcp_capturable=st.booleans(),
)


def busy_batches(d):
    """Every text batch, up to a little past the largest size."""
    for num_tokens in range(1, d.config.sizes[-1] + 3):
        for num_reqs in range(1, min(num_tokens, d.config.max_num_seqs) + 1):
            yield Batch(num_tokens, num_reqs)
            if num_tokens % num_reqs == 0:
                yield Batch(num_tokens, num_reqs, uniform_decode=True)


@st.composite
def steps(draw):
    d = draw(dispatchers)
    num_reqs = st.integers(1, d.config.max_num_seqs)
    query_len = st.integers(1, d.config.num_speculative_tokens + 2)
    batch = st.one_of(
        st.builds(decode, num_reqs, st.just(draw(query_len))),
        st.builds(decode, num_reqs, query_len, live_multimodal=st.booleans()),
        st.builds(lambda reqs, more: Batch(reqs + more, reqs), num_reqs, st.integers(0, 20)),
        st.just(Batch(0, 0)),
    )
    return d, draw(st.lists(batch, min_size=1, max_size=4))


def graph_of(plan):
    return plan.mode.name, plan.num_tokens, plan.num_reqs if plan.mode.name == "FULL" else None, plan.query_len


@settings(max_examples=60)
@given(dispatchers)
def test_a_plan_is_the_smallest_graph_that_holds_its_batch(d):
    sizes, max_num_seqs = d.config.sizes, d.config.max_num_seqs
    for batch in busy_batches(d):
        plan = d.dispatch(batch)
        assert plan.reason and not any(map(str.isdigit, plan.reason))
        if plan.mode.name == "NONE":
            assert (plan.num_tokens, plan.num_reqs) == (batch.num_tokens, batch.num_reqs)
        elif q := plan.query_len:
            assert batch.uniform_decode and batch.num_tokens == q * batch.num_reqs
            assert q <= 1 + d.config.num_speculative_tokens
            cap = min(max_num_seqs, sizes[-1] // q)
            counts = {min(math.ceil(size / q), cap) for size in sizes} | {cap}
            num_reqs = min(count for count in counts if count >= batch.num_reqs)
            assert brief(plan) == ("FULL", num_reqs * q, num_reqs)
        else:
            size = min(size for size in sizes if size >= batch.num_tokens)
            assert brief(plan) in [("PIECEWISE", size, batch.num_reqs), ("FULL", size, min(size, max_num_seqs))]


@settings(max_examples=60)
@given(dispatchers)
def test_full_is_given_exactly_where_everything_allows_it(d):
    config, asked = d.config, d.config.cudagraph_mode.name
    for batch in busy_batches(d):
        q = batch.num_tokens // batch.num_reqs
        if batch.uniform_decode and q <= 1 + config.num_speculative_tokens:
            wanted, needs = asked.startswith("FULL"), "UNIFORM_BATCH" if q > 1 else "UNIFORM_SINGLE_TOKEN_DECODE"
        else:
            wanted, needs = asked == "FULL", "ALWAYS"
        allowed = d.support >= AttentionSupport[needs] and (
            config.decode_context_parallel_size == 1 or d.dcp_capturable
        )
        assert (d.dispatch(batch).mode.name == "FULL") == (wanted and allowed and batch.num_tokens <= config.sizes[-1])
        assert d.dispatch(dataclasses.replace(batch, live_multimodal=True)).mode.name != "FULL"


@settings(max_examples=60)
@given(dispatchers)
def test_capture_batches_fill_each_reachable_graph_once(d):
    plans = [d.dispatch(batch) for batch in busy_batches(d)]
    plans += [d.without_full(plan.batch, "ruled out") for plan in plans]
    query_lens = (None, 1, 1 + d.config.num_speculative_tokens)
    reachable = {graph_of(plan) for plan in plans if plan.mode.name != "NONE" and plan.query_len in query_lens}
    captured = [d.dispatch(batch) for batch in d.capture_batches()]
    assert {graph_of(plan) for plan in captured} == reachable and len(captured) == len(reachable)
    assert all((plan.num_tokens, plan.num_reqs) == (plan.batch.num_tokens, plan.batch.num_reqs) for plan in captured)


@settings(max_examples=200)
@given(steps())
def test_ranks_get_the_plan_of_their_merged_batch(step):
    d, batches = step
    busy = [batch for batch in batches if batch.num_tokens]
    merged = Batch(
        max(batch.num_tokens for batch in batches),
        max(batch.num_reqs for batch in batches),
        all(batch.uniform_decode for batch in busy) and len({b.num_tokens // b.num_reqs for b in busy}) == 1,
        any(batch.live_multimodal for batch in busy),
    )
    expected, plans = d.dispatch(merged), d.dispatch_ranks(batches)
    assert len({plan.reason for plan in plans}) == 1
    for batch, plan in zip(batches, plans, strict=True):
        assert plan.mode is expected.mode
        assert plan.num_tokens >= batch.num_tokens and plan.num_reqs >= batch.num_reqs
        assert plan.tokens_across_ranks == tuple(other.num_tokens for other in plans)
        if plan.mode.name == "NONE":
            assert plan.num_tokens == max(batch.num_tokens, bool(busy))
        else:
            assert graph_of(plan) == graph_of(expected)
