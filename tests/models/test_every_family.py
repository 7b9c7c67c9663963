"""Every causal language model of transformers that can be built small, under `enable`.

Each must equal eager, and decode FULL unless docs/models.md gives its reason. With `-s`, each prints its result.
"""

import re
from pathlib import Path

import pytest

import cgbackend
from cgbackend._torch.blocks import copying
from cgbackend.integrations.transformers import enable
from cgbackend.scope.reasons import Reason
from tests.helpers import details
from tests.models.compare import generate_unwatched, prompts
from tests.models.small import MODEL_TYPES, small_model

SAMPLE = ("falcon", "gpt_neo", "nemotron_h", "recurrent_gemma", "trocr", "xlstm")
SETTINGS = {
    "max_new_tokens": 6,
    "eos_token_id": None,
    "forced_eos_token_id": None,
    "pad_token_id": 0,
    "use_cache": True,
}


def twins(name, inputs):
    """With four layers, so that some are copies of another's trace. Two if the family's small sizes are for two."""

    def build(layers):
        model = small_model(name, layers)
        model.generate(**inputs, **SETTINGS)  # a first call may change a model, and draw random numbers as it does
        return model

    try:
        return build(4), build(4)
    except Exception:
        return build(2), build(2)


def named_in(heading):
    """The model types in the first column of a section's table."""
    text = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    section = text.partition(f"### {heading}\n")[2].partition("\n#")[0]
    return {name for cell in re.findall(r"^\|([^|]*)\|", section, re.M) for name in re.findall(r"`([\w-]+)`", cell)}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.slow) for name in MODEL_TYPES]
)
def test_family(name, monkeypatch):
    copies, make = [], copying.Copy.make
    monkeypatch.setattr(copying.Copy, "make", lambda copy: copies.append(None) or make(copy))
    inputs = prompts(9, batch=2, padding=2)
    try:
        model, plain = twins(name, inputs)
    except Exception as error:
        print(f"\n| {name} | not built | {type(error).__name__}")
        assert name in named_in("Not built"), error
        pytest.skip("transformers cannot generate with it at this size")
    enable(model, compiler="eager")
    _, steps = generate_unwatched(model, plain, inputs, tolerance=1e-3, output_logits=True, **SETTINGS)
    reasons = {reason: details().get(reason) for reason in cgbackend.stats().reasons}
    reasons.pop(Reason.WARM_UP, None)
    print(f"\n| {name} | {dict(steps)} | {len(copies)} copies | {reasons}")
    decoded = SETTINGS["max_new_tokens"] - 2  # after the prompt and a warm-up
    is_full = steps["FULL"] >= decoded and not steps["PIECEWISE"]
    assert is_full or name in named_in("Not FULL"), reasons
    assert is_full or reasons or not steps, "explain() would give no cause"
