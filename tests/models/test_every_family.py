"""Every causal language model of transformers that can be built small, under `enable`.

Each must equal eager, and decode FULL unless docs/models.md gives its reason. With `-s`, each prints its result.
"""

import re
from pathlib import Path

import pytest

import cgbackend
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


def named_in(heading):
    """The model types in the first column of a section's table."""
    text = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    section = text.partition(f"### {heading}\n")[2].partition("\n#")[0]
    return {name for cell in re.findall(r"^\|([^|]*)\|", section, re.M) for name in re.findall(r"`([\w-]+)`", cell)}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.slow) for name in MODEL_TYPES]
)
def test_family(name):
    inputs = prompts(9, batch=2, padding=2)
    try:
        model, plain = small_model(name), small_model(name)
        for twin in (model, plain):  # a first call may change a model, and draw random numbers as it does
            twin.generate(**inputs, **SETTINGS)
    except Exception as error:
        print(f"\n| {name} | not built | {type(error).__name__}")
        assert name in named_in("Not built"), error
        pytest.skip("transformers cannot generate with it at this size")
    enable(model, compiler="eager")
    _, steps = generate_unwatched(model, plain, inputs, tolerance=1e-3, output_logits=True, **SETTINGS)
    reasons = {reason: details().get(reason) for reason in cgbackend.stats().reasons}
    reasons.pop(Reason.WARM_UP, None)
    print(f"\n| {name} | {dict(steps)} | {reasons}")
    decoded = SETTINGS["max_new_tokens"] - 2  # after the prompt and a warm-up
    is_full = steps["FULL"] >= decoded and not steps["PIECEWISE"]
    assert is_full or name in named_in("Not FULL"), reasons
    assert is_full or reasons or not steps, "explain() would give no cause"
