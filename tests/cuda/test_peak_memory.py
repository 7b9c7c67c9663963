"""A call that fits in eager fits under `enable`. With `-s`, it prints the ratios."""

import gc

import pytest
import torch

import cgbackend
from cgbackend.graphs import timing
from tests.cuda.machines import under
from tests.helpers import counting
from tests.models.compare import prompts, twins

LARGE_CACHE = {"layers": 16, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
CALLS = [
    {"max_new_tokens": 3},
    {"max_new_tokens": 3, "return_dict_in_generate": True},
    {"max_new_tokens": 1500, "stopping_criteria": [lambda ids, scores: ids.shape[1] >= 263]},
]


@pytest.mark.usefixtures("timed_kernels")
def test_peak_memory_is_near_eagers(monkeypatch):
    monkeypatch.setattr(timing, "settle", lambda contest, root: None)  # SDPA is quicker to simulate
    (model, plain), inputs = twins("cuda", **LARGE_CACHE), prompts(260, batch=8, device="cuda")

    def peak(model, settings):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        result = model.generate(**inputs, **settings)
        return torch.cuda.max_memory_allocated() - model.get_memory_footprint(), getattr(result, "sequences", result)

    eager, expected = peak(plain, CALLS[1])  # each peak is without the weights of the other twin
    for settings in CALLS:
        with counting() as steps:
            ours, tokens = peak(model, settings)
        print(f"{ours / eager:.2f}x eager's peak")
        assert torch.equal(tokens, expected) and steps["FULL"] == 1
        assert ours <= 1.3 * eager


@pytest.mark.parametrize("spare_mib", [2, 24])
@under(PYTORCH_CUDA_ALLOC_CONF="")  # in a process of its own, where no earlier test has left free blocks
def test_a_nearly_full_card(spare_mib):
    sizes = {"layers": 4, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    (model, plain), inputs = twins("cuda", **sizes), prompts(60, batch=8, device="cuda")
    expected = plain.generate(**inputs, max_new_tokens=5)
    limit = torch.cuda.max_memory_reserved() + spare_mib * 2**20
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    for each in (model, model, model, plain):
        assert torch.equal(each.generate(**inputs, max_new_tokens=5), expected)
    assert any("memory" in reason for reason in cgbackend.stats().reasons)

    torch.cuda.set_per_process_memory_fraction(1.0)
    for _ in range(8):
        with counting() as steps:
            assert torch.equal(model.generate(**inputs, max_new_tokens=5), expected)
    assert steps["PIECEWISE"] == 1 and steps["FULL"] >= 3
