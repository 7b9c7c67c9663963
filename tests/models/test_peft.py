"""`enable` under PEFT, whose own `prepare_inputs_for_generation` reads the cache and the mask."""

import pytest
import torch

import cgbackend
from cgbackend.integrations.transformers import disable, enable
from tests.helpers import tiny_model
from tests.models.compare import generate_both, prompts

pytestmark = pytest.mark.usefixtures("shared_traces")

peft = pytest.importorskip("peft")

_VIRTUAL = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
METHODS = {
    "prompt tuning": lambda: peft.PromptTuningConfig(**_VIRTUAL),
    "prefix tuning": lambda: peft.PrefixTuningConfig(**_VIRTUAL),
    "p-tuning": lambda: peft.PromptEncoderConfig(encoder_hidden_size=16, **_VIRTUAL),
    "LoRA": lambda: peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
}


def adapted(method, device):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return peft.get_peft_model(tiny_model(layers=1), METHODS[method]()).to(device).eval()


@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_on_an_enabled_model_decodes_full(method, device):
    model, plain = adapted(method, device), adapted(method, device)
    enable(model.get_base_model(), compiler="eager")
    for inputs in (prompts(5, batch=2, padding=2, device=device), prompts(5, device=device)):
        assert generate_both(model, plain, inputs).decode == {"NONE": 1, "FULL": 4}


@pytest.mark.parametrize("method", ["LoRA", "prompt tuning"])
def test_enable_takes_the_peft_model_itself(method, device):
    model, plain = adapted(method, device), adapted(method, device)
    assert enable(model, compiler="eager") is model
    assert generate_both(model, plain, prompts(5, device=device)).decode == {"NONE": 1, "FULL": 4}
    disable(model)
    assert set(generate_both(model, plain, prompts(5, device=device)).modes) == {"uncompiled"}


def test_a_lora_strength_that_changes_needs_no_new_graph(device):
    model, plain = enable(adapted("LoRA", device), compiler="eager"), adapted("LoRA", device)
    inputs = prompts(5, device=device)
    for turn, strength in enumerate((0.5, 1.5, 2.5, 3.5, -1.25, 4.0)):
        for layer in (*model.modules(), *plain.modules()):
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.set_scale("default", strength)
        before = cgbackend.stats()
        steps = generate_both(model, plain, inputs)
        if turn > 3:
            assert steps.modes == ["PIECEWISE", *["FULL"] * 5]
            assert (cgbackend.stats().traces, cgbackend.stats().captures) == (before.traces, before.captures)
