"""Other cards and allocators than an H100 with torch's defaults."""

import pytest
import torch

import cgbackend
from cgbackend.scope.reasons import Reason
from tests.cuda.machines import under
from tests.faults.twins import Net, Twins
from tests.helpers import counting, details
from tests.kernels import test_decode, test_linears
from tests.models.compare import generate_unwatched, prompts, twins


@under(SIMGPU_CARD="86")
def test_a_consumer_card_runs_our_kernels(driver_counts):
    assert torch.cuda.get_device_properties(0).shared_memory_per_block_optin == 101376
    before = driver_counts()
    test_linears.check("cuda", rows=1, width=2048, outputs=(32, 32, 32), dtype=torch.bfloat16)
    test_decode.check("cuda", test_decode.spans(100, (0, 40)), sizes=(128, 128), dtype=torch.bfloat16)
    assert (driver_counts() - before)["triton"] == 3
    assert generate_unwatched(*twins("cuda"), prompts(5, device="cuda"))[1]["FULL"] == 4


def serve(model, plain):
    """All that a service does with memory. Returns the steps of two calls."""
    cgbackend.warm_up(model, max_batch_size=1, max_length=12)
    with counting() as steps:
        for length in (5, 6):
            torch.cuda.empty_cache()
            generate_unwatched(model, plain, prompts(length, device="cuda"))
    assert cgbackend.stats().graph_bytes >= cgbackend.stats().pool_bytes
    cgbackend.explain()
    cgbackend.release()
    assert cgbackend.stats().pool_bytes == 0
    generate_unwatched(model, plain, prompts(5, device="cuda"))
    return steps


@under(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
def test_expandable_segments_replay():
    assert serve(*twins("cuda")) == {"PIECEWISE": 2, "FULL": 10}
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@under(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
def test_an_allocator_that_really_frees_gets_no_graphs():
    assert serve(*twins("cuda")) == {"NONE": 12}
    assert details()[Reason.ALLOCATOR] == "cudaMallocAsync" and cgbackend.stats().reasons[Reason.ALLOCATOR] >= 12
    for door in ("drop-in", "runner"):
        assert Twins(Net(), door, "FULL", "cuda").steps(3, 3, 3) == ["NONE"] * 3
    assert cgbackend.stats().captures == 0
    with pytest.raises(cgbackend.StrictError, match="cudaMallocAsync"):
        cgbackend.warm_up(cgbackend.enable(twins("cuda")[1], strict=True), max_batch_size=1, max_length=8)
