"""Counters as a service exports them."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner
from cgbackend.scope.reasons import Reason
from tests.helpers import compiled
from tests.models.compare import prompts, twins

pytestmark = pytest.mark.usefixtures("shared_traces")


def test_they_become_json():
    fast = compiled(torch.nn.Linear(4, 4), dynamic=True)
    for length in (5, 5, 600):
        fast(torch.randn(length, 4))
    exported = json.loads(json.dumps(dataclasses.asdict(cgbackend.stats())))
    assert exported["steps"] == {"FULL": 0, "PIECEWISE": 1, "NONE": 2}
    assert exported["reasons"] == {"warm-up": 1, "more tokens than the largest size": 1}
    assert cgbackend.stats().reasons["the capture failed"] == 0


def test_the_reasons_are_stable_keys():
    """Dashboards hold these texts. A new reason adds a line to the file, and no line may change or go."""
    assert sorted(Reason) == Path(__file__).with_name("reasons.txt").read_text().splitlines()


def test_each_model_and_runner_has_its_own():
    first, second = twins()[0], twins()[0]
    linears = [torch.nn.Linear(4, 4) for _ in range(3)]
    fast = [compiled(linear) for linear in linears[:2]]  # Dynamo gives both one graph
    runner = Runner(linears[2], Config(compiler="eager"), {"input": PerToken(torch.float32, 4)})
    first.generate(**prompts(4), max_new_tokens=5)
    second.generate(**prompts(4), max_new_tokens=3)
    for index in (0, 0, 0, 1, 1):
        fast[index](torch.randn(3, 4))
    for _ in range(4):
        runner.run(Batch(2, 2, True), input=torch.randn(2, 4))

    each = [cgbackend.stats(owner) for owner in (first, second, *fast, runner)]
    assert [tuple(stats.steps.values()) for stats in each] == [(3, 0, 2), (1, 0, 2), (0, 2, 1), (0, 1, 1), (3, 0, 1)]
    for name in ("captures", "live_graphs", "traces", "compiles"):
        assert sum(getattr(stats, name) for stats in each) == getattr(cgbackend.stats(), name) > 0
    assert cgbackend.stats(linears[0]) == each[2]
    cgbackend.reset()
    assert not any(cgbackend.stats(first).steps.values())


@pytest.mark.parametrize("owner", ["model", 3, len, lambda: None])
def test_anything_else_is_an_error(owner):
    with pytest.raises(TypeError, match="a model or a Runner"):
        cgbackend.stats(owner)
