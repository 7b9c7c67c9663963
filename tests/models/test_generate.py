"""Models generate through replay with eager's tokens, logits and cache."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import cgbackend
from tests.helpers import SMOL, counting, executors, tiny_model

NEW_TOKENS = 8
TEXT = "The lighthouse keeper climbed the stairs each evening, counted the ships, and wrote their names in a grey book."


def check_generate(model, reference, cache, **inputs):
    """Returns the steps by mode."""
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    options |= {"cache_implementation": cache, "return_dict_in_generate": True, "output_logits": True}
    with counting() as steps:
        found = model.generate(**inputs, **options, disable_compile=True)
    wanted = reference.generate(**inputs, **options, disable_compile=True)
    assert torch.equal(found.sequences, wanted.sequences)
    assert_close(found.logits, wanted.logits, atol=2e-3, rtol=0)
    for ours, theirs in zip(found.past_key_values.layers, wanted.past_key_values.layers, strict=True):
        assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), atol=2e-3, rtol=0)
    return steps


def check_modes(runs, cache):
    if cache == "static":
        # generate() makes a new cache each time, so each first decode step is a warm-up.
        assert all(steps["FULL"] >= NEW_TOKENS - 2 for steps in runs)
        assert runs[-1]["PIECEWISE"] == 1
    else:
        assert not any(steps["FULL"] for steps in runs)
        assert runs[-1] == {"PIECEWISE": NEW_TOKENS}


def pair(model, **options):
    reference = copy.deepcopy(model)
    model.compile(backend="cgbackend", options=options)
    return model, reference


@pytest.mark.hub
@pytest.mark.inductor
@pytest.mark.parametrize(
    ("name", "layers", "cache"),
    [
        (SMOL, 3, "static"),  # its first three have every kind of piece
        pytest.param(SMOL, 30, "static", marks=pytest.mark.slow),
        pytest.param(SMOL, 30, None, marks=pytest.mark.slow),
        pytest.param("distilbert/distilgpt2", 6, "static", marks=pytest.mark.slow),
        ("distilbert/distilgpt2", 3, None),
    ],
)
def test_a_real_model(name, layers, cache, device):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=layers)
    model, reference = pair(model.to(device).eval())
    ids = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids.to(device)
    prompts = [ids[:, :length].clone() for length in (5, 11, 19, 13)]
    runs = [check_generate(model, reference, cache, input_ids=p, attention_mask=torch.ones_like(p)) for p in prompts]
    check_modes(runs, cache)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "compiler", ["eager", pytest.param("inductor", marks=[pytest.mark.inductor, pytest.mark.slow])]
)
def test_a_left_padded_batch(family, cache, compiler, device):
    model, reference = pair(tiny_model(family, device=device), compiler=compiler)
    runs = []
    for length in (5, 11, 13, 10):
        ids = torch.randint(2, 256, (3, length), device=device)
        mask = (torch.arange(length) >= torch.tensor([[0], [3], [1]])).long().to(device)
        runs.append(check_generate(model, reference, cache, input_ids=ids * mask, attention_mask=mask))
    check_modes(runs, cache)


def test_thirty_layers_compile_no_more_pieces_than_three():
    def compiles(layers):
        torch.compiler.reset()
        cgbackend.reset()
        model, reference = pair(tiny_model(layers=layers), compiler="eager")
        ids = torch.randint(2, 256, (1, 6))
        with counting() as steps:
            for _ in range(2):
                assert_close(model(ids).logits, reference(ids).logits)
        assert steps == {"NONE": 1, "PIECEWISE": 1}
        return cgbackend.stats().compiles

    assert compiles(30) == compiles(3) == 3


def test_every_prompt_length_shares_the_graphs_of_its_size(device):
    model, reference = pair(tiny_model(device=device), compiler="eager")
    with counting() as steps:
        for length in range(2, 201):
            ids = torch.randint(2, 256, (1, length), device=device)
            assert_close(model(ids).logits, reference(ids).logits, atol=2e-4, rtol=0)
    sizes = [size for size in cgbackend.Config().sizes if 2 <= size <= 200]
    pieces = max(program.num_graphs for each in executors() for program in each.variants.programs.values())
    assert cgbackend.stats().traces == 2
    assert cgbackend.stats().captures <= len(sizes) * pieces
    assert steps == {"NONE": len(sizes), "PIECEWISE": 199 - len(sizes)}
