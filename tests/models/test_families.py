"""Each family under `model.compile`, through both caches.

Each must reach the modes in its row of docs/models.md. With `-s`, each test prints its modes and reasons.
"""

import functools
from collections import Counter
from pathlib import Path

import pytest
import torch

import cgbackend
from cgbackend.scope.reasons import Reason
from tests.models.compare import generate_both, prompts
from tests.models.families import FAMILIES

SAMPLE = ("gpt2", "mistral", "qwen3_moe", "lfm2", "bart")
NEW_TOKENS = 12
OWN_EXPERT_OP = Reason.UNDECLARED_OP
RANKS = {"NONE": 0, "mixed": 1, "PIECEWISE": 2, "FULL": 3}


def documented_modes():
    """For each family in the table: its modes for a prompt, for decode on the default cache and on the static one."""
    text = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    table = text[text.index("| Family |") :].partition("\n\n")[0]
    rows = [[cell.strip(" `") for cell in line.split("|")[1:]] for line in table.splitlines()[2:]]
    return {name: row[1:4] for row in rows for name in row[0].split("`, `")}


def test_the_table_has_a_row_for_each_family():
    assert sorted(documented_modes()) == sorted(FAMILIES)


def usual(steps):
    """The mode of most decode steps."""
    mode, count = steps.decode.most_common(1)[0]
    return mode if count > steps.decode.total() / 2 else "mixed"


def mark_lengths(model, monkeypatch):
    """Dynamo would find the lengths dynamic by itself, at the price of two more traces for each family."""
    prepare = model.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def marking(*args, **kwargs):
        inputs = prepare(*args, **kwargs)
        for value in inputs.values():
            if isinstance(value, torch.Tensor) and value.ndim > 1:
                torch._dynamo.maybe_mark_dynamic(value, value.ndim - 1)
            for layer in getattr(getattr(value, "self_attention_cache", value), "layers", ()):
                if getattr(layer, "keys", None) is not None:
                    torch._dynamo.maybe_mark_dynamic(layer.keys, 2)
                    torch._dynamo.maybe_mark_dynamic(layer.values, 2)
        return inputs

    monkeypatch.setattr(model, "prepare_inputs_for_generation", marking)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.slow) for name in FAMILIES]
)
def test_family_equals_eager(name, device, monkeypatch):
    family = FAMILIES[name]
    model = family.build(device)
    # Flex attention outside a graph calls Inductor by itself, so its reference is SDPA.
    plain = family.build(device, **({"attn_implementation": "sdpa"} if family.kind == "flex attention" else {}))
    model.compile(backend="cgbackend", options={"compiler": "eager"})

    def run(length, **settings):
        inputs = prompts(length, batch=2, padding=2, device=device)
        settings |= {"max_new_tokens": NEW_TOKENS, "disable_compile": True}
        return generate_both(model, plain, inputs, tie=1e-5, **settings)

    static = run(6, cache_implementation="static")
    torch.compiler.reset()
    mark_lengths(model, monkeypatch)
    run(7)
    # The same graphs with two rows of filler. An encoder's length is not marked, and would be traced again.
    default = run(7 if family.kind == "encoder-decoder" else 6)

    reasons = cgbackend.stats().reasons
    if family.kind == "encoder-decoder":  # its first step has one token, and moves the new cache's counter to the GPU
        reasons -= Counter([Reason.OTHER_DEVICE])
    causes = sorted(set(reasons) - {Reason.WARM_UP, Reason.GROWING})
    modes = [default.prefill, usual(default), usual(static)]
    cells = [f"`{name}`", family.kind, *modes, "; ".join(causes)]
    print(f"\n| {' | '.join(cells)} |")
    # Another device or release of transformers may do better than the table, but none may do worse.
    for mode, documented in zip(modes, documented_modes()[name], strict=True):
        assert RANKS[mode] >= RANKS[documented], f"{name} ran as {modes}, because of {causes}"
    if family.kind == "flex attention":  # the graph breaks where its mask is made, and some of the parts never replay
        assert default.decode.total() < cgbackend.stats().steps["PIECEWISE"]
        assert usual(static) in ("PIECEWISE", "FULL")
    elif getattr(model.config, "use_associative_scan", False):  # its prompt goes through vmap, and runs whole
        assert causes or default.prefill == "PIECEWISE"
        assert {usual(default), usual(static)} <= {"PIECEWISE", "FULL"}
    else:
        assert (default.prefill, usual(default)) == ("PIECEWISE", "PIECEWISE")
        assert set(default.graphs) == {1}
        if static.graphs[-1] > 1:  # Dynamo broke the step into several graphs
            assert (usual(static), causes) == ("PIECEWISE", [])
        else:
            assert (usual(static), causes) in (("FULL", []), ("PIECEWISE", [OWN_EXPERT_OP]))
            assert usual(static) == "FULL" or model.config._experts_implementation != "eager"
