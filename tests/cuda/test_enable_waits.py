"""How often `enable` keeps the host waiting, and that running ahead of the device changes no result."""

import contextlib

import pytest
import torch

from cgbackend.integrations.transformers.static_cache import exchange
from tests import simgpu
from tests.helpers import counting
from tests.models.compare import generate_unwatched, prompts, twins
from tests.models.test_loop import ending_tokens

pytestmark = pytest.mark.usefixtures("driver_counts")


def extra_waits(model, inputs, short, long, **settings):
    """The waits of a long call beyond those of a short one, which has the same set-up."""
    waits = []
    for new_tokens in (short, short, short, long):
        before = simgpu.counts()["sync"]
        with counting() as steps:
            result = model.generate(**inputs, max_new_tokens=new_tokens, **settings)
        waits.append(simgpu.counts()["sync"] - before)
    assert result.shape[1] == inputs["input_ids"].shape[1] + long
    assert steps["FULL"] == long - 1
    return waits[-1] - waits[-2]


@pytest.mark.parametrize("device_speed", [contextlib.nullcontext, simgpu.lagging], ids=["prompt", "lagging"])
def test_greedy_generate_waits_at_most_once_in_eight_tokens(device_speed):
    model, plain = twins("cuda")
    inputs = prompts(5, device="cuda")
    unused = min(set(range(1, 256)) - set(plain.generate(**inputs, max_new_tokens=36)[0].tolist()))
    with device_speed():
        assert extra_waits(model, inputs, 4, 36, eos_token_id=unused) <= 32 / 8


def test_beam_search_does_not_wait_for_each_layer():
    inputs = prompts(5, device="cuda")
    thin, deep = (extra_waits(twins("cuda", layers=layers)[0], inputs, 3, 6, num_beams=2) for layers in (1, 3))
    assert deep == thin


@pytest.mark.parametrize(
    "settings",
    [{}, {"output_scores": True, "output_logits": True, "do_sample": True, "top_k": 20}],
    ids=["greedy", "sampled"],
)
def test_steps_past_the_end_are_cut_back(settings):
    model, plain = twins("cuda")
    inputs = prompts(5, batch=2, padding=1, device="cuda")
    sampling = {name: settings[name] for name in ("do_sample", "top_k") if name in settings}
    eos = ending_tokens(plain, inputs, (1, 3), **sampling)
    with simgpu.lagging():
        result, steps = generate_unwatched(model, plain, inputs, max_new_tokens=30, eos_token_id=eos, **settings)
    assert result.sequences.shape[1] <= 5 + 4
    assert steps == {"NONE": 2, "FULL": 7}


def test_running_ahead_feeds_no_pad_and_stops_at_the_cache_s_end():
    """The pad token is outside the vocabulary, and the table of positions ends soon after the eos token."""
    model, plain = twins("cuda", "gpt2", max_position_embeddings=10)
    inputs = prompts(5, device="cuda")
    eos = ending_tokens(plain, inputs, (2,))
    with simgpu.lagging():
        _, steps = generate_unwatched(model, plain, inputs, max_new_tokens=30, eos_token_id=eos, pad_token_id=999)
    assert steps == {"NONE": 2, "FULL": 4}


def test_a_window_is_cut_back_too(monkeypatch):
    monkeypatch.setattr(exchange, "LONGEST_STEP", 4)
    model, plain = twins("cuda", "mistral", sliding_window=4)
    inputs = prompts(6, device="cuda")
    eos = ending_tokens(plain, inputs, (7,))
    with simgpu.lagging():
        result, steps = generate_unwatched(model, plain, inputs, max_new_tokens=30, eos_token_id=eos)
    assert steps.total() > result.sequences.shape[1] - 6


def depthwise_conv1d(x, weight, bias=None, padding=0, dilation=1, groups=1):
    """The simulator cannot run CUDA's own."""
    assert (bias, dilation) == (None, 1)
    return (torch.nn.functional.pad(x, (padding, padding)).unfold(2, weight.shape[2], 1) * weight).sum(-1)


def test_recurrent_states_and_hooks_keep_the_host_in_step(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "conv1d", depthwise_conv1d)
    hybrid = twins("cuda", "lfm2", layers=2, layer_types=["conv", "full_attention"])
    hooked, kept = twins("cuda"), []
    hooked[0].model.norm.register_forward_hook(lambda module, args, output: kept.append(output))
    for model, plain in (hybrid, hooked):
        inputs = prompts(5, device="cuda")
        eos = ending_tokens(plain, inputs, (2,))
        with simgpu.lagging():
            result, steps = generate_unwatched(model, plain, inputs, max_new_tokens=30, eos_token_id=eos)
        assert steps.total() == result.sequences.shape[1] - 5
    assert len(kept) == steps.total()
