"""A static cache that is large stays close to its need, and a call that runs out of memory goes on without one."""

import itertools

import pytest
import torch

import cgbackend
from cgbackend.graphs.executor import Executor
from cgbackend.integrations.transformers.static_cache import layers, memory
from cgbackend.scope.reasons import Reason
from tests.models.compare import cache_of, generate_both, generate_unwatched, prompts, twins

pytestmark = pytest.mark.usefixtures("shared_traces")


@pytest.fixture
def every_cache_is_large(monkeypatch):
    monkeypatch.setattr(memory, "ALWAYS_AMPLE", {})
    monkeypatch.setattr(memory, "SHARE_OF_WEIGHTS", 0)


def fail_once(monkeypatch, owner, name, call, after=False):
    original, calls = getattr(owner, name), itertools.count(1)

    def failing(*args, **kwargs):
        fails = next(calls) == call
        result = original(*args, **kwargs) if after or not fails else None
        if fails:
            raise torch.OutOfMemoryError("out of memory")
        return result

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("window", [None, 8])
def test_a_large_cache_grows_in_small_steps_and_goes_to_the_caller(window, every_cache_is_large, device):
    model, plain = twins(device, "mistral", layers=2, sliding_window=window)
    first, steps = generate_unwatched(model, plain, prompts(9, 2, 3, device), max_new_tokens=40)
    assert steps["FULL"] >= 36 and not steps["PIECEWISE"]
    keys = cache_of(first).layers[0].keys
    before = keys.clone()
    assert generate_both(model, plain, prompts(9, 2, 3, device), max_new_tokens=30, num_beams=2).decode["FULL"] >= 27
    assert torch.equal(keys, before) and keys.is_contiguous()


def test_a_warmed_up_cache_is_kept_however_large(every_cache_is_large):
    model, plain = twins()
    cgbackend.warm_up(model, max_batch_size=2, max_length=16)
    for batch in (2, 1, 2):
        assert generate_unwatched(model, plain, prompts(5, batch))[1] == {"PIECEWISE": 1, "FULL": 5}


@pytest.mark.parametrize("generate", [generate_both, generate_unwatched])
@pytest.mark.parametrize(
    "failure",
    [
        (memory.Memory, "copy_in", 1),
        (memory.Memory, "copy_in", 4),
        (Executor, "run", 2),
        (Executor, "run", 5, True),
    ],
    ids=["first layer", "second layer", "before a step", "after a step"],
)
def test_the_call_goes_on_without_a_static_cache(failure, generate, device, monkeypatch):
    model, plain = twins(device, layers=2)
    inputs = prompts(5, 2, 1, device)
    eos = int(plain.generate(**inputs, max_new_tokens=3)[0, -1])
    with monkeypatch.context() as patch:
        fail_once(patch, *failure)
        generate(model, plain, inputs, max_new_tokens=9, min_new_tokens=2, eos_token_id=eos)
    assert cgbackend.stats().reasons[Reason.NO_ROOM_FOR_CACHE] >= 4
    assert generate_unwatched(model, plain, inputs)[1]["FULL"] >= 4


def test_a_prompt_that_runs_out_of_memory_runs_uncompiled(device, monkeypatch):
    fail_once(monkeypatch, Executor, "run", 1, after=True)
    steps = generate_both(*twins(device, layers=2), prompts(5, 2, 1, device))
    assert cgbackend.stats().reasons[Reason.STEP_OUT_OF_MEMORY] == 1 and steps.decode["FULL"] == 4


def test_without_memory_for_copies_the_cache_takes_the_static_memory(device, monkeypatch):
    model, plain = twins(device, layers=2)
    fail_once(monkeypatch, layers.Keys, "leave", 2)
    first, _ = generate_unwatched(model, plain, prompts(5, 2, 1, device))
    before = cache_of(first).layers[1].keys.clone()
    assert generate_unwatched(model, plain, prompts(5, 2, 1, device))[1]["FULL"] == 4
    assert torch.equal(cache_of(first).layers[1].keys, before)


@pytest.mark.parametrize("after", [False, True])
def test_a_sampled_step_that_is_made_again_draws_the_same_token(after, device, monkeypatch):
    model, plain = twins(device, layers=2)
    fail_once(monkeypatch, Executor, "run", 3, after)
    generate_unwatched(model, plain, prompts(5, 2, 1, device), do_sample=True, repetition_penalty=5.0)
    assert Reason.NO_ROOM_FOR_CACHE in cgbackend.stats().reasons
