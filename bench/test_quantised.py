"""A greedy call on quantised weights, beside the peers' own forms of the same width."""

import copy
import functools

import pytest
import torch

from bench import peers
from bench.calls import CAPACITY, NEW_TOKENS, PROMPT, Checker, medians_of
from bench.harness import CUDA, record
from bench.workloads import smol, tokens
from tests.helpers import counting

pytestmark = [pytest.mark.skipif(CUDA, reason="a benchmark of the CPU"), pytest.mark.usefixtures("shared_folder")]
quantization = pytest.importorskip("torchao.quantization")
PLAIN = "cgbackend, not quantised"


def quantised(model, bits):
    """At 4 bits the head has 8, as in llama.cpp's Q4_0."""
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    model = copy.deepcopy(model)
    if bits == 4:
        quantization.quantize_(model.model, PrototypeInt4WeightOnlyConfig(group_size=32))
    quantization.quantize_(model.lm_head if bits == 4 else model, quantization.Int8WeightOnlyConfig())
    return model


def in_float32(small, model):
    """`model` with the weights that `small` stands for. A layer's product with the identity gives them."""
    exact = copy.deepcopy(model).float()
    for name, layer in small.named_modules():
        if isinstance(layer, torch.nn.Linear):
            weight = layer(torch.eye(layer.in_features, dtype=model.dtype)).T
            exact.get_submodule(name).weight = torch.nn.Parameter(weight.float())
    return exact


@pytest.mark.parametrize(("bits", "target"), [(8, ">= 1.1"), (4, ">= 1")])
def test_smol(benchmark, bits, target, tmp_path):
    model = smol()
    small, prompts = quantised(model, bits), tokens(model, 1, PROMPT)
    others = peers.other_runtimes(model, tmp_path, bits, 1, CAPACITY)
    contenders = {"cgbackend": peers.ours(small), PLAIN: peers.ours(model), "eager": peers.by_generate(small)} | others
    for generate in [*contenders.values()] * 2:
        generate(prompts, 4, {})
    with counting() as steps:
        medians, outputs = medians_of({n: functools.partial(g, prompts, NEW_TOKENS, {}) for n, g in contenders.items()})
        firsts, _ = medians_of({name: functools.partial(each, prompts, 1, {}) for name, each in contenders.items()})
    assert steps["FULL"] > steps["PIECEWISE"] and not steps["NONE"]
    Checker(small, in_float32(small, model))("cgbackend", prompts, outputs["cgbackend"], {})
    for name in others:
        Checker(model).roughly(name, prompts, outputs[name])
    ratios = {f"{name}, tokens a second": NEW_TOKENS / took for name, took in medians.items()}
    ratios |= {f"{name}, first token, ms": took * 1e3 for name, took in firsts.items()}
    for name in list(contenders)[1:]:
        ratios[f"cgbackend over {name}"] = medians[name] / medians["cgbackend"], target * (name == peers.LLAMA_CPP)
    record(benchmark, f"SmolLM2 at {bits} bits, generate()", medians, ratios)
