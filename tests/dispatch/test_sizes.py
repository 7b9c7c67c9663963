import itertools
import random

import pytest

from cgbackend.config import Config
from cgbackend.dispatch import Batch
from cgbackend.dispatch.sizes import best_sizes
from tests.dispatch.cases import brief, decode, make


def test_default_sizes():
    assert Config().sizes == (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))


@pytest.mark.parametrize(
    ("largest", "tail"),
    [(1, (1,)), (3, (1, 2, 3)), (8, (2, 4, 8)), (42, (32, 40, 42)), (256, (240, 248, 256)), (600, (576, 592, 600))],
)
def test_the_maximum_is_itself_a_size(largest, tail):
    assert Config(max_cudagraph_capture_size=largest).sizes[-3:] == tail


def test_explicit_sizes_set_the_maximum():
    assert Config(cudagraph_capture_sizes=[1024, 3, 3]).sizes == (3, 1024)
    assert Config(cudagraph_capture_sizes=[8, 3], max_cudagraph_capture_size=8).sizes == (3, 8)
    for other in (4, 16):
        with pytest.raises(ValueError, match=f"max_cudagraph_capture_size={other} differs.*set it to 8"):
            Config(cudagraph_capture_sizes=[8, 3], max_cudagraph_capture_size=other)


def test_a_batch_takes_the_smallest_size_that_holds_it():
    d = make(sizes=[2, 5])
    plans = [brief(d.dispatch(Batch(num_tokens, 1))) for num_tokens in range(1, 7)]
    assert plans == [("PIECEWISE", 2, 1)] * 2 + [("PIECEWISE", 5, 1)] * 3 + [("NONE", 6, 1)]


def test_a_mixed_full_graph_has_as_many_requests_as_could_come():
    d = make("FULL", max_num_seqs=6)
    assert brief(d.dispatch(Batch(3, 1))) == ("FULL", 4, 4)
    assert brief(d.dispatch(Batch(9, 1))) == ("FULL", 16, 6)


@pytest.mark.parametrize("mode", ["FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"])
@pytest.mark.parametrize(
    ("options", "query_len", "padded_reqs"),
    [
        ({"k": 2, "sizes": [1, 2, 4, 8, 16, 24]}, 3, [1, 2, 3, 6, 6, 6, 8, 8]),
        ({"k": 2, "sizes": [1, 2, 4, 8, 16, 24]}, 2, [1, 2, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12]),
        ({"k": 6, "sizes": None, "max_cudagraph_capture_size": 42, "max_num_seqs": 6}, 7, [1, 2, 3, 4, 5, 6]),
        ({"k": 6, "sizes": None, "max_cudagraph_capture_size": 42, "max_num_seqs": 6}, 1, [1, 2, 4, 4, 6, 6]),
        ({"k": 2, "sizes": [16]}, 3, [5] * 5),
    ],
)
def test_no_gap_in_the_decode_sizes(mode, options, query_len, padded_reqs):
    d = make(mode, **options)
    plans = [d.dispatch(decode(num_reqs, query_len)) for num_reqs in range(1, len(padded_reqs) + 1)]
    assert [brief(plan) for plan in plans] == [("FULL", reqs * query_len, reqs) for reqs in padded_reqs]


def test_decode_is_full_even_where_a_piecewise_size_is_closer():
    d = make(k=2, sizes=[4, 16, 24])
    assert brief(d.dispatch(decode(5, 3))) == ("FULL", 18, 6)
    assert brief(d.dispatch(Batch(15, 5))) == ("PIECEWISE", 16, 5)


def test_decode_above_the_cap_runs_none():
    assert brief(make(k=2, sizes=[16]).dispatch(decode(6, 3))) == ("NONE", 18, 6)
    assert brief(make(k=2, sizes=[2]).dispatch(decode(1, 3))) == ("NONE", 3, 1)


def test_capture_order_is_piecewise_then_full_and_the_largest_first():
    d = make(k=2, sizes=[2, 8], max_num_seqs=4)
    assert [brief(d.dispatch(batch)) for batch in d.capture_batches()] == [
        ("PIECEWISE", 8, 4),
        ("PIECEWISE", 2, 2),
        ("FULL", 6, 2),
        ("FULL", 4, 4),
        ("FULL", 3, 1),
        ("FULL", 2, 2),
    ]


def padded(traffic, sizes):
    return sum(times * min(size for size in sizes if size >= count) for count, times in traffic.items())


def test_best_sizes_match_a_search_of_every_choice():
    rng = random.Random(0)
    for _ in range(300):
        counts = rng.sample(range(1, 13), rng.randint(1, 9))
        traffic = {count: rng.choice([1, 1, 2, 3, 7, 100]) for count in counts}
        n, largest = rng.randint(1, 5), max(counts)
        choices = (rest for r in range(n) for rest in itertools.combinations(range(1, largest), r))
        least = min(padded(traffic, [*rest, largest]) for rest in choices)
        sizes = best_sizes(traffic, n)
        assert sizes == sorted(set(sizes)) and len(sizes) <= n
        assert padded(traffic, sizes) == least, (traffic, n)


def test_best_sizes_ignore_idle_steps_and_counts_never_seen():
    assert best_sizes({0: 9, 7: 1, 3: 2, 50: 0}, 4) == [3, 7]
    assert best_sizes({}, 4) == []


def test_best_sizes_for_even_traffic_are_evenly_spaced():
    assert best_sizes(dict.fromkeys(range(1, 2049), 1), 16) == list(range(128, 2049, 128))


@pytest.mark.parametrize(
    ("traffic", "n", "words"),
    [({4: 1}, 0, "got 0"), ({4: 1}, 2.5, "got 2.5"), ({-4: 1}, 1, "got -4: 1"), ({4: -1}, 1, "got 4: -1")],
)
def test_best_sizes_refuse_nonsense(traffic, n, words):
    with pytest.raises(ValueError, match=words):
        best_sizes(traffic, n)
