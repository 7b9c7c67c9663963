"""Weights that bitsandbytes has quantised, on its CPU back end or a real GPU."""

import pytest
import torch
from transformers import BitsAndBytesConfig

import cgbackend
from cgbackend.scope.reasons import Reason
from tests import simgpu
from tests.helpers import loaded_twins
from tests.models.compare import generate_both, prompts

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.skipif(simgpu.active(), reason="the simulator runs no CUDA extension")

NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.bfloat16}
WAYS = {
    "4 bits": ({"load_in_4bit": True}, "FULL"),
    "nf4": ({"load_in_4bit": True, **NF4}, "FULL"),
    "8 bits without outliers": ({"load_in_8bit": True, "llm_int8_threshold": 0.0}, "FULL"),
    "8 bits": ({"load_in_8bit": True}, "PIECEWISE"),
}


def check(way, dtype, device, folder, compiler):
    """An activation's last bit can move it to the next of its levels, and that shows in the logits."""
    options, mode = WAYS[way]
    loading = {"quantization_config": BitsAndBytesConfig(**options), "device_map": device, "dtype": dtype}
    model, plain = loaded_twins(folder, loading, compiler, layers=3, attention_bias=True, initializer_range=0.05)
    tolerance = 1e-3 if (way, dtype) == ("4 bits", torch.float32) else 0.1
    for batch in (2, 2, 2, 1):
        steps = generate_both(model, plain, prompts(5, batch, batch - 1, device), tolerance, tie=tolerance)
        assert steps.modes[2:] == [mode] * 4
    reasons = dict(cgbackend.stats().reasons)
    repacks = getattr(model.model.layers[0].mlp.up_proj, "support_avx512bf16_for_cpu", False)
    assert reasons.pop(Reason.REBOUND, 0) <= (repacks and device.type == "cpu"), "only the first prompt repacks weights"
    assert set(reasons) == {Reason.WARM_UP, *[Reason.HOST_READ] * (mode != "FULL")}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_as_installed(way, dtype, device, tmp_path, as_installed):
    check(way, dtype, device, tmp_path, "eager")


@pytest.mark.inductor
@pytest.mark.parametrize("way", ["nf4", "8 bits"])
def test_traced_and_compiled_from_the_first_prompt(way, device, tmp_path):
    check(way, torch.bfloat16, device, tmp_path, "inductor")
