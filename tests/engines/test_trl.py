"""TRL's GRPO trainer, with its gradient checkpointing and its mixed precision, on an enabled model."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import cgbackend
from tests.helpers import save_tiny_model

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")


def train(folder, is_enabled, **settings):
    """Returns each rollout's completions, our stats after each step, and the trained weights."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token, tokenizer.eos_token = "[w0]", "[w1]"
    if is_enabled:
        cgbackend.enable(model, compiler="eager")
    rollouts, counts = [], []

    def reward(completions, **_):
        rollouts.append(completions)
        return [float(len(set(text.split()))) for text in completions]

    class Counting(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            counts.append(cgbackend.stats())

    prompts = datasets.Dataset.from_dict(
        {"prompt": ["[w5] [w6] [w7]", "[w8] [w9]", "[w3] [w4] [w5] [w6]", "[w9] [w2]"]}
    )
    arguments = trl.GRPOConfig(folder, max_steps=4, max_completion_length=8, use_cpu=True, report_to="none", **settings)
    with torch.enable_grad():
        trl.GRPOTrainer(model, reward, arguments, prompts, processing_class=tokenizer, callbacks=[Counting()]).train()
    return rollouts, counts, model.state_dict()


@pytest.mark.parametrize("settings", [{}, {"bf16": False, "learning_rate": 1e-2}], ids=["defaults", "float32"])
def test_grpo_traces_nothing_after_its_second_rollout(settings, tmp_path, as_installed, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    folder = save_tiny_model(tmp_path / "model")
    rollouts, counts, weights = train(folder, True, **settings)
    assert counts[1].traces == counts[-1].traces == 2
    assert (Counter(counts[-1].steps) - Counter(counts[-2].steps)).keys() == {"FULL", "PIECEWISE"}
    if settings:  # in bfloat16, rounding may draw another token
        expected_rollouts, _, expected_weights = train(folder, False, **settings)
        assert rollouts == expected_rollouts
        torch.testing.assert_close(weights, expected_weights)


@pytest.mark.parametrize("settings", [{}, {"bf16": False}], ids=["defaults", "float32"])
def test_rollouts_by_continuous_batching_share_one_trace(settings, tmp_path, as_installed, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    _, counts, _ = train(
        save_tiny_model(tmp_path / "model"), True, use_transformers_continuous_batching=True, **settings
    )
    assert counts[1].traces == counts[-1].traces == 1
    assert counts[-1].steps["FULL"] > counts[-2].steps["FULL"] and counts[-1].reasons.keys() == {"warm-up"}
