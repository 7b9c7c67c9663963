"""A call that fits in eager fits under `enable`."""

import gc

import pytest
import torch

import cgbackend
from tests.helpers import counting
from tests.models.compare import generate_unwatched, prompts, twins

LARGE_CACHE = {"layers": 16, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}


def peak(model, inputs, **settings):
    """What the call adds to the memory that was in use before any call."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    result = model.generate(**inputs, **settings)
    return torch.cuda.max_memory_allocated(), getattr(result, "sequences", result)


@pytest.mark.parametrize(
    "settings",
    [{"max_new_tokens": 3}, {"max_new_tokens": 3, "return_dict_in_generate": True}, {"max_new_tokens": 4000}],
    ids=["tokens", "with the cache", "ends early"],
)
def test_peak_memory_is_near_eagers(settings, timed_kernels, monkeypatch):
    monkeypatch.setattr(cgbackend.graphs.timing, "settle", lambda contest, root: None)  # SDPA is quicker to simulate
    (model, plain), inputs = twins("cuda", **LARGE_CACHE), prompts(260, batch=8, device="cuda")
    settings = (
        settings | {"stopping_criteria": [lambda ids, scores: ids.shape[1] >= 263]}
        if settings["max_new_tokens"] > 3
        else settings
    )
    generate_unwatched(*twins("cuda"), prompts(4, device="cuda"))  # cuBLAS takes its workspaces
    gc.collect()
    others = torch.cuda.memory_allocated() - model.get_memory_footprint()
    eager, expected = peak(plain, inputs, **settings)
    for _ in range(2):
        with counting() as steps:
            ours, tokens = peak(model, inputs, **settings)
        assert torch.equal(tokens, expected) and steps["FULL"] == 1
        print(f"{(ours - others) / (eager - others):.2f}x eager's peak")
        assert ours - others <= 1.3 * (eager - others)
