"""LitGPT's own generation loop, with its `next_token` compiled by our backend."""

import copy
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

import cgbackend
from cgbackend.scope.reasons import Reason
from tests.helpers import compiled, counting

litgpt = pytest.importorskip("litgpt")
base = pytest.importorskip("litgpt.generate.base")

NEW_TOKENS = 12
GREEDY, SAMPLED = {"temperature": 0.0}, {"temperature": 0.8, "top_k": 20, "top_p": 0.9}


def tiny_gpt(device):
    sizes = {"block_size": 64, "padded_vocab_size": 128, "n_layer": 2, "n_embd": 32, "intermediate_size": 64}
    config = litgpt.Config.from_name("Llama-3.2-1B", n_head=4, n_query_groups=2, **sizes)
    model = litgpt.GPT(config).to(device).eval()
    for weight in model.parameters():
        weight.normal_(std=0.4) if weight.dim() > 1 else weight.fill_(1)
    model.set_kv_cache(batch_size=1, device=device)
    return model


def generate(monkeypatch, next_token, model, prompt, sampling, whole_cache):
    """The tokens, and the mode of each call."""
    modes = []

    def call(*args, input_pos_maxp1, **kwargs):
        with counting() as steps:
            token = next_token(*args, input_pos_maxp1=None if whole_cache else input_pos_maxp1, **kwargs)
        modes.extend(steps.elements())
        return token

    monkeypatch.setattr(base, "next_token", call)
    torch.manual_seed(len(prompt))
    return base.generate(model, prompt, len(prompt) + NEW_TOKENS, **sampling).tolist(), modes


@pytest.mark.parametrize(("whole_cache", "decode_mode"), [(False, "PIECEWISE"), (True, "FULL")])
@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_generates_what_it_does_uncompiled(device, monkeypatch, sampling, compiler, whole_cache, decode_mode):
    model, plain = tiny_gpt(device), base.next_token
    twin, fast = copy.deepcopy(model), compiled(plain, compiler=compiler)
    for length in (5, 6, 7, 8):
        prompt = torch.randint(128, (length,), device=device)
        wanted, _ = generate(monkeypatch, plain, twin, prompt, sampling, whole_cache)
        found, modes = generate(monkeypatch, fast, model, prompt, sampling, whole_cache)
        assert found == wanted
        assert_close(dict(model.named_buffers()), dict(twin.named_buffers()), rtol=1e-4, atol=1e-4)
    assert len(set(found[length:])) > 3
    assert modes[0] == "PIECEWISE"
    assert Counter(modes[1:]) == {decode_mode: NEW_TOKENS - 1}
    assert (Reason.GROWING in cgbackend.stats().reasons) != whole_cache
