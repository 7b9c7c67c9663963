"""How many traces `enable` makes as users have it."""

import warnings

import pytest
import torch
from transformers import DynamicCache

import cgbackend
from cgbackend.scope.reasons import Reason
from cgbackend.traces import budget
from tests.helpers import details
from tests.models.compare import generate_both, generate_unwatched, prompts, twins

pytestmark = pytest.mark.usefixtures("as_installed")


def traces():
    return cgbackend.stats().traces


def test_one_token_from_a_new_model_is_plain_eager():
    assert generate_unwatched(*twins(), prompts(5), max_new_tokens=1)[1] == {"NONE": 1}
    assert traces() == 0


def test_a_prompt_is_traced_when_its_kind_comes_again(device):
    model, plain = twins(device)
    found = [(generate_both(model, plain, prompts(length, device=device)).prefill, traces()) for length in (5, 7, 6)]
    assert found == [("NONE", 1), ("PIECEWISE", 2), ("PIECEWISE", 2)]


@pytest.mark.parametrize("first_batch", [1, 8])
def test_one_trace_serves_every_kind_of_decode(first_batch, device, monkeypatch):
    model, plain = twins(device)
    caches = DynamicCache(), DynamicCache()
    seen = cgbackend.integrations.transformers.enabling.enabled_for(model).traced.prompts_seen

    def decode(inputs, **settings):
        seen.clear()  # so that no prompt is traced
        result, steps = generate_unwatched(model, plain, inputs, min_new_tokens=6, **settings)
        assert steps["FULL"] >= 4 and not steps["PIECEWISE"]
        return result.sequences

    decode(prompts(5, first_batch, device=device))
    for batch in (1, 8):
        decode(prompts(5, batch, device=device), do_sample=True)
        decode(prompts(5, batch, device=device), logits_processor=[lambda ids, scores: -scores])
        decode(prompts(5, batch, padding=2, device=device))
    decode(prompts(5, device=device), num_beams=3)
    history = torch.cat([decode(prompts(5, device=device), caches=caches), prompts(3, device=device)["input_ids"]], 1)
    decode({"input_ids": history, "attention_mask": torch.ones_like(history)}, caches=caches)
    assert traces() <= (1 if torch.__version__ >= "2.14" else 2)  # an older matmul asks whether there is one row


def test_a_model_that_squeezes_its_batch_has_a_trace_for_one_row():
    def needs_the_axis(module, args, out):
        return out * out.squeeze().ndim

    model, plain = twins()
    for each in (model, plain):
        each.model.norm.register_forward_hook(needs_the_axis)
    for batch in (3, 1, 3, 1):
        assert generate_both(model, plain, prompts(5, batch)).modes[-1] == "FULL"


def test_gradient_checkpointing_around_each_call():
    model, plain = twins()
    found = []
    for _ in range(5):
        with warnings.catch_warnings(action="ignore"):
            model.gradient_checkpointing_enable()
            model.gradient_checkpointing_disable()
        assert generate_unwatched(model, plain, prompts(5))[1]["FULL"] >= 4
        found.append(traces())
    assert found == [1, 2, 2, 2, 2]
    model.requires_grad_(False)
    with torch.enable_grad():
        assert model.get_input_embeddings()(torch.tensor([3])).requires_grad


def test_a_change_that_is_undone_finds_its_old_trace():
    model, plain = twins()
    found = []
    for _ in range(3):
        hooks = [each.model.norm.register_forward_hook(lambda module, args, out: -out) for each in (model, plain)]
        assert generate_unwatched(model, plain, prompts(5))[1]["FULL"] >= 4
        for hook in hooks:
            hook.remove()
        assert generate_unwatched(model, plain, prompts(5))[1]["FULL"] >= 4
        found.append(traces())
    assert found == [2, 4, 4]


def test_a_model_that_keeps_changing_runs_eagerly_until_it_settles(monkeypatch):
    monkeypatch.setattr(budget, "MOST_UNPAID", 2)
    model, plain = twins()

    def call(label, **settings):
        for each in (model, plain):
            each.model.norm.label = label
        return generate_unwatched(model, plain, prompts(5), **settings)[1]

    for each in (model, plain):
        each.model.norm.register_forward_hook(lambda module, args, out: out * len(module.label))
    steps = [call("a" * length) for length in range(1, 9)]
    assert traces() == 4 and steps[3:] == [{"NONE": 6}] * 5
    assert "label" in details()[Reason.KEEPS_CHANGING] and cgbackend.stats().reasons[Reason.KEEPS_CHANGING] >= 30
    assert call("a")["FULL"] == 5

    monkeypatch.setattr(cgbackend.traces.calls, "SHARE_WHILE_UNTRACED", budget.STEPS_TO_REPAY / 3)
    assert [call("settled model")["FULL"] > 0 for _ in range(3)][::2] == [False, True]
