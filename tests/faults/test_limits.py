"""Past a limit comes a refusal, an eviction or an uncaptured run, and never a wrong result."""

import pytest
import torch

import cgbackend
from cgbackend import Batch, Config, split_op
from cgbackend.config import MAX_NUM_SIZES, MAX_SIZE
from cgbackend.engines import engine_for
from cgbackend.graphs.store import PATIENCE
from cgbackend.scope.reasons import Reason
from tests.faults.twins import Between, Net, Twins, rows

double = split_op(lambda h: h * 2, filler_safe=True)


def test_sizes_past_the_limits_are_refused():
    with pytest.raises(ValueError, match=str(MAX_SIZE)):
        Config(max_cudagraph_capture_size=MAX_SIZE + 1)
    with pytest.raises(ValueError, match=str(MAX_NUM_SIZES)):
        Config(cudagraph_capture_sizes=range(1, MAX_NUM_SIZES + 2))


def test_too_many_requests_are_refused_before_any_effect(device):
    pair = Twins(Net(), "runner", "FULL", device, max_num_seqs=2).warm()
    with pytest.raises(ValueError, match="max_num_seqs"):
        pair.step(Batch(3, 3), x=rows(3))
    assert pair.steps(3) == ["FULL"]


def test_a_step_above_the_largest_size_runs_uncaptured(twins):
    pair = twins(Net())
    assert pair.steps(9, 9, 9) == ["NONE"] * 3
    assert cgbackend.stats().reasons[Reason.OVERSIZE] == 3


def test_the_least_recently_used_graph_is_evicted(twins):
    pair = twins(Net(), max_graphs=2, cudagraph_capture_sizes=[2, 4, 8]).warm(2).warm(4)
    assert pair.steps(2) == [pair.mode]
    pair.warm(8)
    assert cgbackend.stats().live_graphs == 2
    assert pair.steps(2, 8) == [pair.mode] * 2
    pair.warm(4)
    assert cgbackend.stats().live_graphs == 2


def test_a_step_that_needs_more_graphs_than_the_limit(door, device):
    pair = Twins(Between(middle=lambda self, h: double(h)), door, "PIECEWISE", device, max_graphs=1)
    assert pair.steps(3, 3, 3) == ["NONE"] * 3
    assert cgbackend.stats().reasons[Reason.TOO_MANY_GRAPHS] == 3


def test_graphs_that_never_pay_are_given_up_on_until_they_would(door, device):
    def move(model):
        model.first.weight.data = model.first.weight.clone()

    pair = Twins(Net(), door, "PIECEWISE", device)
    for _ in range(3 * PATIENCE):
        pair.change(move)
        pair.steps(3, 3)
    assert cgbackend.stats().captures == PATIENCE
    assert cgbackend.stats().reasons[Reason.GIVEN_UP]
    assert pair.steps(*[3] * (PATIENCE + 1))[-1] == "PIECEWISE"


def test_out_of_memory_drops_one_graph_and_carries_on(twins, device, monkeypatch):
    def middle(self, h):
        self.calls.add_(1)
        return double(h)

    pair = twins(Between(middle=middle, calls=torch.zeros(1))).warm(3)
    live, engine = cgbackend.stats().live_graphs, engine_for(device)
    capture = engine.capture

    def capture_without_memory(function, *args):
        def failing(*buffers):
            function(*buffers)
            raise torch.OutOfMemoryError("out of memory")

        return capture(failing, *args)

    with monkeypatch.context() as patch:
        patch.setattr(engine, "capture", capture_without_memory)
        assert pair.steps(7, 7, 7, 7) == ["NONE"] * 4
    assert cgbackend.stats().reasons[Reason.OUT_OF_MEMORY]
    assert cgbackend.stats().live_graphs == live
    assert pair.steps(3, 7) == [pair.mode, "NONE"]
    cgbackend.reset()
    pair.warm(7)
