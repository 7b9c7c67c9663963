import pytest
import torch
from torch import nn

import cgbackend
from cgbackend import Config, Runner
from cgbackend.integrations.paged import PagedModel
from examples.continuous_batching import Engine
from examples.paging import Pages, Request, Span
from tests.helpers import tiny_model
from tests.serving.workload import Uncaptured, generated, modes, random_requests, record

CONFIG = Config(compiler="eager", cudagraph_capture_sizes=[4, 16], max_num_seqs=4)
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
# family -> (changes to its config, each layer's window)
FAMILIES = {
    "gpt2": ({"scale_attn_by_inverse_layer_idx": True}, [None, None]),
    "mistral": ({"sliding_window": 5}, [5, 5]),
    "gemma3_text": (MIXED, [5, None]),
    "qwen3": (MIXED | {"use_sliding_window": True}, [5, None]),
    "granite": ({"logits_scaling": 4.0, "attention_multiplier": 0.1}, [None, None]),
    "gpt_neox": ({}, [None, None]),
    "phi3": ({}, [None, None]),
    "olmo2": ({}, [None, None]),
}
QUICK = ("gpt2", "gemma3_text")


def one_prompt(paged, prompt):
    pages, request = Pages(paged, len(prompt)), Request(prompt, 1)
    pages.reserve(request, len(prompt))
    return pages.tensors([Span(request, 0, prompt)])


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_hidden_states_equal_the_models_own(device, family):
    changes, windows = FAMILIES[family]
    model, prompt = tiny_model(family, device=device, **changes), list(range(30, 44))
    paged = PagedModel(model, 4, 4, logits_per_request=3, hidden_states=True)
    tensors = one_prompt(paged, prompt) | {"logits_indices": torch.tensor([[13, 0, 7]])}
    logits, hidden = Uncaptured(paged).run(None, **tensors)

    expected = model(torch.tensor([prompt], device=device), output_hidden_states=True)
    torch.testing.assert_close(logits, expected.logits[:, [13, 0, 7]], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(hidden, expected.hidden_states[-1][0], rtol=1e-4, atol=1e-4)
    assert [cache.window for cache in paged.caches] == windows


@pytest.mark.parametrize("family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES])
def test_other_families_are_safe_to_pad(device, family):
    model, requests = tiny_model(family, device=device, **FAMILIES[family][0]), random_requests(5)
    engine = Engine(PagedModel(model, 32, 4), CONFIG, 48)
    assert engine.runner.capture(progress=False).skipped is None
    steps = record(engine.runner)
    assert engine.generate(requests) == [generated(model, request) for request in requests]
    assert (modes(steps, decode=True), modes(steps, decode=False)) == ({"FULL"}, {"PIECEWISE"})


def test_a_llama_compiles_three_pieces_and_its_head():
    paged = PagedModel(tiny_model(layers=5), 4)
    report = Runner(
        paged, Config(compiler="eager", cudagraph_mode="PIECEWISE", cudagraph_capture_sizes=[8]), paged.inputs(2)
    ).capture(progress=False)
    assert (report.graphs, cgbackend.stats().compiles) == (5 + 1, 3 + 1)


def test_the_model_is_left_alone_and_its_weights_stay_shared():
    model, request = tiny_model(), Request([5, 6, 7], 5)
    before, attention = generated(model, request), model.config._attn_implementation
    paged = PagedModel(model, 4)
    assert (generated(model, request), model.config._attn_implementation) == (before, attention)

    model.load_state_dict(tiny_model(seed=1).state_dict(), assign=True)
    model.lm_head.weight = nn.Parameter(torch.randn(256, 64))
    expected = model(torch.tensor([request.prompt])).logits[:, -1]
    torch.testing.assert_close(paged(**one_prompt(paged, request.prompt)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma2", {}, "passes softcap"),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, "passes s_aux"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope type dynamic"),
        ("llama", {"is_causal": False}, "not causal"),
        ("bloom", {}, "AttentionInterface"),
        ("mamba", {}, "AttentionInterface|layers of type"),
    ],
)
def test_what_paged_attention_cannot_do_is_refused(family, changes, message):
    with pytest.raises(ValueError, match=f"PagedModel cannot run this model: .*({message})"):
        PagedModel(tiny_model(family, **changes), 4)


def test_a_model_that_mixes_tokens_outside_attention_is_refused():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output.cumsum(1))
    with pytest.raises(ValueError, match="mixes tokens outside attention"):
        PagedModel(model, 4)


def test_bad_arguments_are_named():
    model = tiny_model()
    for name, value in {
        "num_blocks": 0,
        "block_size": 1.5,
        "logits_per_request": 0,
        "multimodal": True,
        "interleave": 0,
    }.items():
        with pytest.raises(ValueError, match=name):
            PagedModel(model, **{"num_blocks": 4, name: value})
    with pytest.raises(ValueError, match="language model head"):
        PagedModel(model.model, 4)
    with pytest.raises(TypeError, match="transformers model"):
        PagedModel(nn.Linear(2, 2), 4)
