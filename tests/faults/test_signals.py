"""An error from a signal's handler reaches the caller, wherever the signal finds the call."""

import contextlib
import signal

import pytest
import torch
import torch._inductor.graph

import cgbackend
from cgbackend.graphs.full import Full
from cgbackend.graphs.piecewise import Piecewise
from cgbackend.passes import lower
from tests.models.compare import generate_unwatched, prompts, twins


@pytest.fixture
def alarm():
    def handler(number, frame):
        raise TimeoutError("too slow")

    before = signal.signal(signal.SIGALRM, handler)
    yield lambda: signal.raise_signal(signal.SIGALRM)
    assert signal.signal(signal.SIGALRM, before) is handler


def swallowing(alarm):
    """As torch and sympy do in many places."""
    with contextlib.suppress(Exception):
        alarm()


PLACES = {
    "tracing": (torch._dynamo.output_graph.OutputGraph, "compile_subgraph", swallowing),
    "lowering": (lower, "probe", None),
    "compiling": (torch._inductor.graph.GraphLowering, "compile_to_module", None),
    "capturing FULL": (Full, "__init__", None),
    "capturing PIECEWISE": (Piecewise, "__init__", None),
    "a trial": (torch.Tensor, "norm", None),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_timeout_reaches_the_caller_and_leaves_nothing_behind(place, alarm, monkeypatch):
    model, plain = twins(compiler="inductor" if place == "compiling" else "eager")
    model._can_compile_fullgraph = place != "a trial"
    owner, name, around = PLACES[place]
    original, inputs = getattr(owner, name), prompts(5)

    def ringing(*args, **kwargs):
        around(alarm) if around else alarm()
        return original(*args, **kwargs)

    def two_calls():
        for _ in range(2):
            model.generate(**inputs, max_new_tokens=4)

    with monkeypatch.context() as patch, torch._inductor.config.patch(fx_graph_cache=False):
        patch.setattr(owner, name, ringing)
        with pytest.raises(TimeoutError, match="too slow"):
            two_calls()
    generate_unwatched(model, plain, inputs)
    assert generate_unwatched(model, plain, inputs)[1] == {"PIECEWISE": 1, "FULL": 5}
    assert set(cgbackend.stats().reasons) == {"warm-up"}
