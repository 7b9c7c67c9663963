"""Weights that torchao has quantised."""

import pytest
import torch

from cgbackend.integrations.transformers import enable
from tests.helpers import compiled, counting, tiny_model
from tests.models.compare import generate_both, prompts
from tests.passes.test_rewrites import steps_of_latest_graph
from tests.serving import test_generate_batch as batch

quantization = pytest.importorskip("torchao.quantization")


def quantised_twins(method, device):
    twins = [tiny_model(layers=1, device=device) for _ in range(2)]
    for model in twins:
        quantization.quantize_(model, method)
    return twins


def packed_int4():
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    return PrototypeInt4WeightOnlyConfig(group_size=32)


WEIGHTS = {
    "int8": lambda: quantization.Int8WeightOnlyConfig(),
    "int4 in int8": lambda: quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    "packed int4": packed_int4,
}


@pytest.mark.inductor
@pytest.mark.parametrize("form", WEIGHTS)
def test_quantised_weights(form, device):
    if device.type == "cuda" and form == "packed int4":
        pytest.skip("that form is for the CPU")
    model, plain = quantised_twins(WEIGHTS[form](), device)
    enable(model)
    inputs = prompts(5, batch=2, padding=2, device=device)
    assert generate_both(model, plain, inputs).decode == {"NONE": 1, "FULL": 4}
    assert generate_both(model, plain, inputs).modes == ["PIECEWISE", *["FULL"] * 5]
    if device.type == "cpu":  # q, k and v; attention's output; gate and up; down; the head
        groups = [group for stage in steps_of_latest_graph() for group in stage.code.piece.linears]
        assert list(map(len, groups)) == [3, 1, 2, 1, 1] and all(group[0].is_quantised for group in groups)


@batch.supported
def test_quantised_weights_in_a_batch(device):
    model, plain = quantised_twins(WEIGHTS["int8"](), device)
    enable(model, batch.SIZES)
    with counting() as steps:
        results, _ = batch.in_step(model, batch.PROMPTS, batch.search(), batch.small())
    assert batch.tokens(results) == batch.one_by_one(plain, batch.PROMPTS)
    assert steps == {"NONE": 2, "FULL": batch.NEW - 2}


def test_int8_weights_and_activations(device):
    """The last bit of an activation can move it to the next of its 256 levels, and that shows in the logits.

    So the close comparison is of one layer on the very same inputs, and `enable` has a level's worth of room.
    """
    model, plain = quantised_twins(quantization.Int8DynamicActivationInt8WeightConfig(), device)
    inputs = prompts(5, batch=2, padding=2, device=device)
    enable(model, compiler="eager")
    assert generate_both(model, plain, inputs, tolerance=0.1, tie=0.2).decode == {"NONE": 1, "FULL": 4}
    fast = compiled(model.lm_head, cudagraph_mode="FULL")
    with counting() as steps:
        for x in torch.randn(6, 2, 1, 64, device=device):
            torch.testing.assert_close(fast(x), plain.lm_head(x))
    assert steps == {"NONE": 1, "FULL": 5}
