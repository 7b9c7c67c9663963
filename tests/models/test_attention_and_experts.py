"""Which of the library's kernels a step runs, beside those that eager runs."""

import pytest
import torch
import torch.nn.functional as F

import cgbackend
from cgbackend.integrations.transformers.static_cache import stand_ins
from tests.cuda.machines import under
from tests.helpers import executors
from tests.models.compare import generate_both, prompts, twins
from tests.models.families import FAMILIES

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def masks_of_prompts():
    """For each traced call of SDPA with more than one query, whether it takes a mask."""
    calls = [node for each in executors() for node in each.trace.nodes if node.target is F.scaled_dot_product_attention]
    return [node.kwargs["attn_mask"] is not None for node in calls if node.meta["facts"].spec.shape[2] != 1]


@pytest.mark.parametrize("is_inference", [False, True])
def test_an_unpadded_prompt_is_causal_without_a_mask(is_inference, device):
    model, plain = twins(device)
    for length in (7, 8):
        with torch.inference_mode() if is_inference else torch.no_grad():
            steps = generate_both(model, plain, prompts(length, 2, device=device))
    assert steps.prefill == "PIECEWISE" and masks_of_prompts() == [False]
    generate_both(model, plain, prompts(7, 2, padding=2, device=device))
    assert masks_of_prompts() == [False, True]


@pytest.mark.parametrize("in_place", [True, False])
def test_a_mask_that_the_model_changes_is_kept(in_place):
    def hide_the_second_token(module, args, kwargs):
        mask = kwargs["attention_mask"]
        if kwargs["input_ids"].shape[1] > 1:
            mask = torch.ones_like(kwargs["input_ids"]) if mask is None else mask if in_place else mask.clone()
            mask[:, 1] = 0
        return args, kwargs | {"attention_mask": mask}

    model, plain = twins()
    for twin in (model, plain):
        twin.model.register_forward_pre_hook(hide_the_second_token, with_kwargs=True)
    ids = prompts(7)["input_ids"]
    found, expected = (
        twin.generate(ids, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
        for twin in (model, plain)
    )
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert masks_of_prompts() == [True]


def test_a_window_takes_its_mask_once_the_prompt_is_as_long():
    model, plain = twins(family="mistral", sliding_window=8)
    for length in (5, 12, 6):
        generate_both(model, plain, prompts(length))
    assert masks_of_prompts() == [False, True]


@needs_cuda
def test_after_a_warm_up_no_prompt_needs_a_plan_from_cudnn_on_cuda(monkeypatch):
    model, plain = (twin.bfloat16() for twin in twins("cuda"))
    cgbackend.enable(model, compiler="eager", strict=True)
    cgbackend.warm_up(model, max_batch_size=1, max_length=24)
    calls = [prompts(13, device="cuda"), prompts(17, padding=2, device="cuda")]
    settings = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    expected = [plain.generate(**inputs, **settings).logits for inputs in calls]
    backends = torch.nn.attention.SDPBackend
    preferred = [backends.CUDNN_ATTENTION, backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.MATH]
    with torch.nn.attention.sdpa_kernel(preferred, set_priority=True):
        query = torch.empty(1, 4, 13, 16, dtype=torch.bfloat16, device="cuda")
        assert torch._fused_sdp_choice(query, query, query, is_causal=True) == backends.CUDNN_ATTENTION.value
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            found = [model.generate(**inputs, **settings).logits for inputs in calls]
        assert torch.backends.cuda.cudnn_sdp_enabled()
    ran = {event.name.removeprefix("aten::_scaled_dot_product_") for event in profile.events()}
    assert {"flash_attention", "efficient_attention"} <= ran and "cudnn_attention" not in ran
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.1)
    assert cgbackend.stats().steps == {"FULL": 0, "PIECEWISE": 2, "NONE": 0}


def experts_in_decode(device, dtype, implementation=None, batch=2):
    """Which kind of product a decode step's experts use, and its usual mode."""
    changes = FAMILIES["mixtral"].changes | ({"experts_implementation": implementation} if implementation else {})
    model, plain = (twin.to(dtype) for twin in twins(device, "mixtral", **changes))
    steps = generate_both(model, plain, prompts(5, batch, device=device), tolerance=0.1, tie=0.1)
    ops = " ".join(str(node.target) for node in executors()[-1].trace.nodes)
    return "grouped" if "grouped_mm" in ops else "batched", steps.modes[-1]


@needs_cuda
@pytest.mark.parametrize("implementation", [None, "grouped_mm"])
def test_native_grouped_experts_are_captured_on_cuda(implementation):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("this card has no grouped product of its own")
    transformers_switches = hasattr(twins()[1], "_optimize_model_for_decode")
    expected = "batched" if transformers_switches else "grouped"
    assert experts_in_decode("cuda", torch.bfloat16, implementation) == (expected, "FULL")


@needs_cuda
@under(SIMGPU_CARD="86")
def test_a_cuda_card_without_them_gathers():
    assert experts_in_decode("cuda", torch.bfloat16, "grouped_mm") == ("batched", "FULL")


def test_the_limit_on_gathering_counts_each_choice(monkeypatch):
    expert = 2 * 128 * 64 * 4
    monkeypatch.setitem(stand_ins.MOST_GATHERED, "cpu", 2 * 2 * expert)
    assert experts_in_decode("cpu", torch.float32, batch=2) == ("batched", "FULL")
    assert experts_in_decode("cpu", torch.float32, batch=3) == ("grouped", "PIECEWISE")
