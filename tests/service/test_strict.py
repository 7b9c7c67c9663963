"""`strict=True` raises before any effect, and names the cause and the line."""

import copy
import re

import pytest
import torch
from transformers import DynamicCache

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner, StrictError
from cgbackend.integrations.transformers import enable, warm_up
from tests.helpers import compiled, counting, tiny_model
from tests.models.compare import CACHE_NAME, prompts, state

pytestmark = pytest.mark.usefixtures("shared_traces")

HERE = r"tests/service/test_strict\.py:\d+"


def test_a_first_generate_is_refused():
    model = enable(tiny_model(layers=1), compiler="eager", strict=True)
    with pytest.raises(StrictError, match=f"(?s)would trace.*not been traced yet.*Called at: {HERE}.*warm_up"):
        model.generate(**prompts(5), max_new_tokens=3)
    assert cgbackend.stats().traces == 0


def test_a_call_of_a_new_kind_leaves_the_caller_s_cache_alone(device):
    model, plain = (tiny_model(layers=1, device=device) for _ in range(2))
    warm_up(enable(model, compiler="eager", strict=True), max_batch_size=1, max_length=8)
    inputs, cache = prompts(6, 2, device=device), DynamicCache(config=plain.config)
    plain(inputs["input_ids"][:, :3], **{CACHE_NAME: cache})
    expected, traces = copy.deepcopy(state(cache)), cgbackend.stats().traces
    with pytest.raises(StrictError, match="no trace fits this call"):
        model.generate(**inputs, max_new_tokens=3, **{CACHE_NAME: cache})
    torch.testing.assert_close(state(cache), expected, atol=0, rtol=0)
    assert cgbackend.stats().traces == traces
    inputs = prompts(4, device=device)
    with counting() as steps:
        assert torch.equal(*(each.generate(**inputs, max_new_tokens=3) for each in (model, plain)))
    assert steps == {"PIECEWISE": 1, "FULL": 2}


def test_a_changed_setting_is_named():
    model = enable(tiny_model(layers=1), compiler="eager", strict=True)
    warm_up(model, max_batch_size=1, max_length=8)
    model.model.norm.variance_epsilon = 0.5
    with pytest.raises(StrictError, match=r"variance_epsilon` is 0\.5, and was 1e-06"):
        model.generate(**prompts(4), max_new_tokens=3)


def test_decode_on_a_growing_cache_is_refused_unless_it_is_the_chosen_mode():
    model, plain, inputs = tiny_model(layers=1), tiny_model(layers=1), prompts(4)
    settings = {"max_new_tokens": 4, "cache_implementation": "dynamic"}
    enable(model, compiler="eager", strict=True)
    with cgbackend.warming_up(), pytest.raises(StrictError, match=r"(?s)weaker mode.*cache_implementation"):
        model.generate(**inputs, **settings)
    enable(model, compiler="eager", strict=True, cudagraph_mode="PIECEWISE")
    with cgbackend.warming_up():
        model.generate(**inputs, **settings)
    with counting() as steps:
        assert torch.equal(model.generate(**inputs, **settings), plain.generate(**inputs, **settings))
    assert steps == {"PIECEWISE": 4}


def test_a_graph_break_is_named_with_its_line(capsys):
    model = enable(tiny_model(layers=1), compiler="eager", strict=True)
    model.model.norm.register_forward_hook(lambda *_: print("seen"))
    with cgbackend.warming_up(), pytest.raises(StrictError, match=f"(?s)graph break.*Where: {HERE}"):
        model.generate(**prompts(4), max_new_tokens=3)
    assert capsys.readouterr().out == ""


def counter():
    calls = torch.zeros(())

    def step(x):
        calls.add_(1)
        return x.sin() * 2

    return step, calls


def test_torch_compile(device):
    with device:
        (step, calls), x = counter(), torch.randn(5, 4)
    fast = compiled(step, dynamic=True, strict=True, max_cudagraph_capture_size=32)
    with pytest.raises(StrictError, match=f"(?s)would trace.*Called at: {HERE}"):
        fast(x)
    with cgbackend.warming_up():
        fast(x)
    with counting() as steps:
        torch.testing.assert_close(fast(x), x.sin() * 2)
    assert steps == {"PIECEWISE": 1}
    with pytest.raises(StrictError, match="dtype"):
        fast(x.double())
    with pytest.raises(StrictError, match="more tokens than the largest size"):
        fast(x.repeat(9, 1))
    assert calls == 2


def test_a_host_read_is_named_with_its_line():
    cache = torch.zeros(1, 1, 4)

    def step(x):
        cache.add_(x)
        return x * cache.sum().item()

    fast = torch.compile(step, backend="cgbackend", fullgraph=True, options={"compiler": "eager", "strict": True})
    with cgbackend.warming_up(), pytest.raises(StrictError, match=f"(?s)on the host.*Where: `item` at {HERE}"):
        fast(torch.ones(1, 1, 4))
    assert not cache.any()


def test_a_runner(device):
    with device:
        (step, calls), x = counter(), torch.randn(3, 4)
    config = Config(compiler="eager", strict=True, max_cudagraph_capture_size=4)
    runner = Runner(step, config, {"x": PerToken(torch.float32, 4)}, device=device)
    with pytest.raises(StrictError, match=re.escape("Runner.capture()")):
        runner.run(Batch(3, 1), x=x)
    runner.capture(progress=False)
    torch.testing.assert_close(runner.run(Batch(3, 1), x=x), x.sin() * 2)
    torch.testing.assert_close(runner.run(Batch(3, 3, True), x=x), x.sin() * 2)
    with pytest.raises(StrictError, match="more tokens than the largest size"):
        runner.run(Batch(6, 1), x=x.repeat(2, 1))
    assert calls == 2
    assert cgbackend.stats().steps == {"FULL": 1, "PIECEWISE": 1, "NONE": 0}


@pytest.mark.inductor
def test_a_piece_that_would_be_compiled_in_mid_step():
    step, calls = counter()
    fast = compiled(step, dynamic=True, strict=True, compiler="inductor")
    with cgbackend.warming_up():
        fast(torch.randn(5, 4))
    cgbackend.reset()  # the trace stays, and the code goes
    with pytest.raises(StrictError, match="would compile"):
        fast(torch.randn(5, 4))
    assert calls == 1
