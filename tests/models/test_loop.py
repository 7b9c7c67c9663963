"""`enable`'s own decode loop, and the calls in which user code keeps it away."""

import functools
from unittest import mock

import pytest
import torch
from transformers import GenerationMixin, StoppingCriteria

import cgbackend
from cgbackend.integrations.transformers import decode_loop
from cgbackend.integrations.transformers.static_cache import exchange
from cgbackend.traces.calls import TracedCalls
from tests import simgpu
from tests.helpers import counting
from tests.models.compare import generate_both, generate_unwatched, prompts, twins
from tests.models.untraced import without_traces

pytestmark = pytest.mark.usefixtures("shared_traces")


@pytest.fixture
def stock_loops(monkeypatch):
    """A list that gets an item whenever an enabled model runs transformers' greedy or sampling loop."""
    runs, sample = [], GenerationMixin._sample

    def count(self):
        if "generate" in vars(self):
            runs.append(None)

    # Code from outside transformers would itself rule out our loop, so this wrapper is given transformers' globals.
    source = "lambda sample, count: lambda self, *args, **kwargs: count(self) or sample(self, *args, **kwargs)"
    monkeypatch.setattr(
        GenerationMixin, "_sample", functools.wraps(sample)(eval(source, sample.__globals__)(sample, count))
    )
    return runs


def ending_tokens(plain, inputs, steps, **settings):
    """Tokens that, as eos tokens, end each row by its step."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        tokens = plain.generate(**inputs, max_new_tokens=max(steps) + 1, **settings)[:, inputs["input_ids"].shape[1] :]
    return [int(tokens[row, step]) for row, step in enumerate(steps)]


def assert_replayed(steps, result, device, settings):
    """For a prompt of 6 tokens. A real GPU is behind the host, which may start a few steps past an early end."""
    needed = result.sequences.shape[1] - 7
    runs_ahead = device.type == "cuda" and not simgpu.active() and "eos_token_id" in settings
    most = needed + decode_loop.RUN_AHEAD * runs_ahead
    assert steps in [{"PIECEWISE": 1, "FULL": count} for count in range(needed, most + 1)], settings


def test_our_loop_equals_eager(device, stock_loops):
    model, plain = twins(device)
    inputs = prompts(6, batch=3, padding=2, device=device)
    eos = ending_tokens(plain, inputs, (0, 3, 6))
    sampled = {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.9}
    for settings in (
        {},
        {"eos_token_id": eos},
        {"eos_token_id": eos, "min_new_tokens": 3},
        {"eos_token_id": eos, "min_new_tokens": 4},
        {"eos_token_id": eos, "min_length": 12},
        {"eos_token_id": eos, "output_scores": True, "output_logits": True, "repetition_penalty": 1.5},
        {"eos_token_id": ending_tokens(plain, inputs, (2, 5, 4), **sampled), "output_scores": True, **sampled},
        {"num_return_sequences": 2, **sampled},
    ):
        for _ in range(2):
            result, steps = generate_unwatched(model, plain, inputs, max_new_tokens=12, **settings)
        assert_replayed(steps, result, device, settings)
    assert not stock_loops


def test_sampling_is_inside_the_step_and_its_settings_change_freely(device, stock_loops, monkeypatch):
    model, plain = twins(device)
    inputs = prompts(6, batch=3, padding=2, device=device)
    generate_unwatched(model, plain, inputs, do_sample=True)
    generate_unwatched(model, plain, inputs, do_sample=True)
    before, outside = cgbackend.stats(), []
    choose = decode_loop._Loop._choose
    monkeypatch.setattr(decode_loop._Loop, "_choose", lambda loop, logits: outside.append(1) or choose(loop, logits))
    eos = ending_tokens(plain, inputs, (1, 3, 5), do_sample=True, top_k=3)
    for settings in (
        {"top_k": 3, "eos_token_id": eos},
        {"top_k": 3, "eos_token_id": eos, "min_new_tokens": 4},
        {"top_k": 0, "temperature": 0.2},
        {"top_k": 200, "top_p": 0.8, "temperature": 0.7, "repetition_penalty": 1.7},
        {"min_p": 0.4, "repetition_penalty": 0.1},
        {"do_sample": False, "repetition_penalty": 0.1},
        *([{"top_k": 0, "top_p": 0.3}, {"top_k": 10**6}] if device.type == "cpu" else []),
    ):
        outside.clear()
        result, steps = generate_unwatched(model, plain, inputs, max_new_tokens=12, **{"do_sample": True} | settings)
        assert_replayed(steps, result, device, settings)
        assert len(outside) == 1, settings  # the prompt's token
    assert (cgbackend.stats().traces, cgbackend.stats().captures) == (before.traces, before.captures)
    for settings in ({"typical_p": 0.5}, {"top_k": 0, "top_p": 0.3}, {"suppress_tokens": [5]}):
        assert generate_unwatched(model, plain, inputs, do_sample=True, **settings)[1]["FULL"] >= 4
    assert not stock_loops


def test_a_model_that_draws_numbers_itself_draws_them_before_the_token(device):
    model, plain = twins(device)
    for twin in (model, plain):
        twin.model.norm.register_forward_hook(lambda module, args, out: out + torch.rand_like(out))
    assert generate_unwatched(model, plain, prompts(6, 2, device=device), do_sample=True)[1]["FULL"] == 4


@pytest.mark.slow
def test_our_loop_with_inductor_in_bfloat16_keeps_ties(device, stock_loops):
    """Rounding to 16 bits makes equal logits common, and eager takes the first."""
    model, plain = (twin.bfloat16() for twin in twins(device, compiler="inductor"))
    for twin in (model, plain):
        weight = twin.lm_head.weight
        weight[:] = weight[0].clone()
        weight[:, 0] = torch.linspace(-1e-3, 1e-3, len(weight))  # far below the rounding of the sums
    inputs = prompts(5, device=device)
    recorded = model.generate(**inputs, max_new_tokens=8, return_dict_in_generate=True, output_logits=True)
    assert all((logits == logits.max()).sum() > 1 for logits in recorded.logits)
    with counting() as steps:
        assert torch.equal(model.generate(**inputs, max_new_tokens=8), recorded.sequences)
    assert steps["FULL"] == 6
    assert not stock_loops


def test_our_loop_grows_the_cache_and_takes_embeddings(device, stock_loops, monkeypatch):
    monkeypatch.setattr(exchange, "MIN_CAPACITY", 16)
    monkeypatch.setattr(exchange, "LOOK_AHEAD", 8)
    model, plain = twins(device)
    inputs = prompts(6, batch=2, padding=2, device=device)
    assert generate_unwatched(model, plain, inputs, max_new_tokens=40)[1] == {"NONE": 4, "FULL": 36}
    inputs["inputs_embeds"] = plain.get_input_embeddings()(inputs.pop("input_ids"))
    assert generate_unwatched(model, plain, inputs, max_new_tokens=20)[1]["FULL"] >= 17
    with pytest.warns(UserWarning, match="repetition_penalty"):
        assert generate_unwatched(model, plain, inputs, repetition_penalty=0.05)[1]["FULL"] >= 4
    assert not stock_loops


def test_what_our_loop_does_not_know_goes_to_transformers(stock_loops):
    model, plain = twins()
    assert generate_unwatched(model, plain, prompts(5), max_time=100.0)[1] == {"NONE": 2, "FULL": 4}
    with without_traces():
        generate_unwatched(model, plain, prompts(5), use_cache=False)
        generate_unwatched(model, plain, prompts(5), output_hidden_states=True)
    assert len(stock_loops) == 3


class _Never(StoppingCriteria):
    def __call__(self, ids, scores, **kwargs):
        return torch.zeros(len(ids), dtype=torch.bool)


class _Streamer:
    def put(self, tokens): ...

    def end(self): ...


def _wrap(model, name):
    method = getattr(model, name)
    setattr(model, name, functools.wraps(method)(lambda *args, **kwargs: method(*args, **kwargs)))


def test_guards_are_checked_once_exactly_when_no_user_code_runs(untraced):
    given = []

    find = TracedCalls.find

    def record(self, forward, args, kwargs, checked=None, prompt_kind=None):
        given.append(checked)
        return find(self, forward, args, kwargs, checked, prompt_kind)

    def checks(model=None, **settings):
        given.clear()
        with mock.patch.object(TracedCalls, "find", record):
            (model or twins()[0]).generate(**prompts(5), max_new_tokens=4, **settings)
        if all(checked is None for checked in given):
            return "every step"
        return "once" if all(checked is given[0] for checked in given) else "mixed"

    for settings in ({}, {"do_sample": True, "top_k": 5}, {"num_beams": 2}, {"logits_processor": []}):
        assert checks(**settings) == "once"
    assert checks(prompt_lookup_num_tokens=2) == checks(assistant_model=twins()[1]) == "once"
    assert checks(logits_processor=[lambda ids, scores: scores]) == "every step"
    assert checks(stopping_criteria=[_Never()]) == "every step"
    assert checks(streamer=_Streamer()) == "every step"
    assert checks(prefix_allowed_tokens_fn=lambda row, ids: [3, 4]) == "every step"
    assert checks(custom_generate=GenerationMixin._sample) == "every step"
    for name in ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "forward"):
        model, draft = twins()
        _wrap(draft, name)
        assert checks(model, assistant_model=draft) == "every step"
        _wrap(model, name)
        assert checks(model) == "every step"
    model, _ = twins()
    with model.register_forward_hook(lambda *args: None):
        assert checks(model) == "every step"
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *args: None):
        assert checks(model) == "every step"
    assert checks(model) == "once"


def test_a_processor_that_changes_the_model_is_obeyed(device):
    model, plain = twins(device)
    inputs = prompts(5, device=device)
    unchanged, _ = generate_unwatched(model, plain, inputs, max_new_tokens=10)
    generate_both(model, plain, inputs, max_new_tokens=10)

    def run(model):
        def change(ids, scores):
            if ids.shape[1] == 8:
                model.model.layers[0].input_layernorm.variance_epsilon = 100.0
            return scores

        return model.generate(**inputs, max_new_tokens=10, logits_processor=[change])

    expected = run(plain)
    assert not torch.equal(expected, unchanged.sequences)
    assert torch.equal(run(model), expected)
