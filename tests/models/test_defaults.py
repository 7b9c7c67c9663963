"""Engines such as nano-vllm build and run their model under torch's default device and dtype."""

import contextlib

import pytest
import torch

from cgbackend import Config
from cgbackend.integrations.paged import PagedModel
from examples.continuous_batching import Engine
from examples.paging import Request
from tests.helpers import compiled, counting, tiny_model
from tests.models.compare import generate_unwatched, prompts, twins


@contextlib.contextmanager
def defaults(device, dtype=torch.float64):
    torch.set_default_device(device)
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_tensors_that_the_model_makes_follow_the_defaults(compiler, device):
    def step(x, state):
        return state.add_(x.sin() * torch.arange(8)).cos() + torch.ones(8) / 3

    with defaults(device):
        try:
            torch.compile(lambda x: x * torch.arange(8), backend="eager")(torch.ones(8))
        except torch._dynamo.exc.TorchRuntimeError:
            pytest.skip("this release of Dynamo ignores the default device, whatever the backend")
    fast = compiled(step, compiler=compiler, cudagraph_mode="FULL")
    for dtype in (torch.float64, torch.float32):
        with defaults(device, dtype), counting() as steps:
            x, ours, theirs = torch.randn(2, 8), torch.zeros(2, 8), torch.zeros(2, 8)
            for _ in range(3):
                torch.testing.assert_close((fast(x, ours), ours), (step(x, theirs), theirs))
        assert steps == {"NONE": 1, "FULL": 2}


def test_enable(device):
    with defaults(device, torch.float32):
        _, steps = generate_unwatched(*twins(device), prompts(5, batch=2, padding=2, device=device))
    assert steps == {"NONE": 2, "FULL": 4}


def test_a_runner(device):
    with defaults(device, torch.float32):
        model, config = tiny_model(layers=1, device=device), Config(compiler="eager", cudagraph_capture_sizes=[1, 4])
        engine = Engine(PagedModel(model, 2), config, 16)
        engine.runner.capture(progress=False)
        with counting() as steps:
            (found,) = engine.generate([Request([7, 8, 9], 4)])
        assert found == model.generate(torch.tensor([[7, 8, 9]]), max_new_tokens=4)[0, 3:].tolist()
    assert steps == {"PIECEWISE": 1, "FULL": 3}
