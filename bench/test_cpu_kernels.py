"""The C++ kernels for linear layers and prompts beside the ops that they replace, with SmolLM2's weights and heads."""

import functools

import pytest
import torch
import torch.nn.functional as F

from bench.harness import Contender, record, take_turns
from bench.workloads import smol
from cgbackend.kernels import linears, prompt, quantised
from cgbackend.kernels.cpu import native
from tests.kernels.test_quantised import FORMS

FLOATS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@pytest.mark.parametrize("form", [*FLOATS, *FORMS])
def test_linears(benchmark, form):
    """With a few rows it is all thirty blocks, so that the weights come from memory."""
    dtype = FLOATS.get(form, torch.bfloat16)
    weights = [weight.to(dtype) for layer in smol().model.layers for weight in layer.mlp.parameters()]
    stored = [(weight, None, None, weight.double()) if form in FLOATS else FORMS[form](weight) for weight in weights]
    medians, ratios = {}, {}
    for rows in (rows for rows in (1, 8, 32, 256) if rows <= linears.most_rows(dtype, "int8" in form)):
        found = time_both(stored[: 90 if rows <= 8 else 192 // rows + 3], rows, dtype)
        medians |= {f"{name}, {rows} rows": took for name, took in found.items()}
        ratios[f"{rows} rows, ours over the library"] = found["library"] / found["ours"], ">= 1"
    record(benchmark, f"Linears, {form}", medians, ratios)


@pytest.mark.parametrize("form", FLOATS)
def test_prompt_attention(benchmark, form):
    if not prompt.is_faster(prompt.LEAST_QUERIES, FLOATS[form]):
        pytest.skip("torch's runs on this CPU")
    medians, ratios = {}, {}
    for length in (prompt.LEAST_QUERIES, 256, 2000):
        args = [torch.randn(1, heads, length, 64).to(FLOATS[form]) for heads in (9, 3, 3)]
        library, ours, exact = (
            Contender(functools.partial(each.scaled_dot_product_attention, *given, is_causal=True, enable_gqa=True))
            for each, given in ((F, args), (prompt, args), (F, [arg.double() for arg in args]))
        )
        found = take_turns({"library": library, "ours": ours}, rounds=9, warm_ups=1, exact=exact)
        medians |= {f"{name}, {length} tokens": took for name, took in found.items()}
        ratios[f"{length} tokens, ours over the library"] = found["library"] / found["ours"], ">= 1"
    record(benchmark, f"A prompt's attention, {form}", medians, ratios)


def replaced(x, weight, bias, scales, zeros):
    if scales is not None and scales.ndim == 1:
        return torch._weight_int8pack_mm(x, weight, scales.to(x.dtype))
    return quantised._in_pytorch(x, weight, bias, scales, zeros)


def time_both(stored, rows, dtype):
    inputs = [torch.randn(rows, exact.shape[1], dtype=dtype) for *_, exact in stored]
    outs, launches = [torch.empty(rows, len(exact), dtype=dtype) for *_, exact in stored], []
    layers = [(x, weight, None, scales, zeros) for x, (weight, scales, zeros, _) in zip(inputs, stored, strict=True)]
    for out, (x, weight, *more) in zip(outs, layers, strict=True):
        if weight.is_floating_point():
            launches += linears._bind([out], x, [weight], [None])
        else:
            launches += quantised._bind([out], x, [weight], *([each] for each in more))
    (launch,) = native.join(launches)
    contenders = {
        "library": Contender(lambda: [replaced(*layer) for layer in layers][-1]),
        "ours": Contender(lambda: launch() or outs[-1]),
    }
    return take_turns(contenders, rounds=5, warm_ups=1, exact=Contender(lambda: inputs[-1].double() @ stored[-1][3].T))
