"""One step on the CPU, beside eager and Inductor."""

import pytest
import torch

import cgbackend
from bench.harness import Contender, compile_as, record, take_turns
from bench.workloads import (
    call_with,
    forward,
    paged_step,
    read_weights,
    runner_decode,
    smol,
    static_cache,
    static_decode,
    thin,
    tokens,
)
from cgbackend import Batch, Config, PerToken, Runner
from tests.precision import in_float64

OURS = ("cgbackend, no rewrites", "cgbackend")


def mostly(mode):
    steps = cgbackend.stats().steps
    assert steps[mode] > 0.9 * sum(steps.values()), steps


def against(medians, peer, target):
    speedups = {name: medians[peer] / median for name, median in medians.items() if name.startswith("cgbackend")}
    return {f"{name} over {peer}": (value, target if name == "cgbackend" else "") for name, value in speedups.items()}


@pytest.mark.slow
def test_decode(benchmark):
    model = smol()
    contenders = {name: static_decode(name, model) for name in ("eager", "inductor", *OURS)}
    contenders["cache of 4,096"] = static_decode("cgbackend", model, capacity=4096)
    contenders["reading the weights once"] = Contender(read_weights(model))
    medians = take_turns(contenders, rounds=12, calls=4, exact=static_decode("eager", in_float64(model)))
    mostly("FULL")
    ours = medians["cgbackend"]
    ratios = against(medians, "inductor", ">= 2.5") | {
        "time over reading the weights once": ours / medians["reading the weights once"],
        "time with a cache of 4,096 over 256": (medians["cache of 4,096"] / ours, "<= 1.2"),
    }
    record(benchmark, "SmolLM2 decode, batch 1", medians, ratios, contenders["cgbackend"].step)


@pytest.mark.slow
def test_prefill(benchmark):
    model = smol()
    prompts = [tokens(model, 1, length) for length in (9, 23, 41, 77, 130, 201, 290)]
    for prompt in prompts:
        torch._dynamo.maybe_mark_dynamic(prompt, 1)

    def contender(name, model=model):
        step = compile_as(name, forward)
        return Contender(lambda: torch.cat([step(model, prompt, None) for prompt in prompts]))

    contenders = {name: contender(name) for name in ("eager", "inductor", "cgbackend")}
    medians = take_turns(contenders, rounds=3, warm_ups=2, exact=contender("eager", in_float64(model)))
    assert cgbackend.stats().steps == {"FULL": 0, "PIECEWISE": 4 * len(prompts), "NONE": len(prompts)}
    ratios = against(medians, "inductor", ">= 1")
    record(benchmark, "SmolLM2 prefill, 7 prompts of 9 to 290", medians, ratios, contenders["cgbackend"].step)


@pytest.mark.slow
def test_thin_model(benchmark):
    model = thin()
    contenders = {name: static_decode(name, model) for name in ("eager", "inductor", *OURS)}
    cache, rewind = static_cache(model, 1, 256)
    config, ids = Config(cudagraph_capture_sizes=[1]), tokens(model, 1)
    runner = Runner(lambda ids: forward(model, ids[None], cache), config, {"ids": PerToken()}, skip_guards=True)
    contenders["Runner, skip_guards"] = Contender(lambda: runner.run(Batch(1, 1, True), ids=ids), rewind)
    medians = take_turns(contenders, rounds=40, calls=10)
    mostly("FULL")
    ratios = against(medians, "inductor", ">= 1.7")
    ratios["Runner with skip_guards over inductor"] = medians["inductor"] / medians["Runner, skip_guards"], ">= 2.5"
    record(benchmark, "Thin model decode", medians, ratios, contenders["cgbackend"].step)


@pytest.mark.slow
def test_thin_model_on_paged_attention(benchmark):
    paged, tensors = paged_step(thin(), batch=1)
    inductor = compile_as("inductor", call_with, dynamic=False)
    contenders = {
        "eager": Contender(lambda: paged(**tensors)),
        "inductor": Contender(lambda: inductor(paged, tensors)),
        "cgbackend Runner": runner_decode(paged, tensors),
        "cgbackend Runner, skip_guards": runner_decode(paged, tensors, skip_guards=True),
    }
    medians = take_turns(contenders, rounds=40, calls=10)
    mostly("FULL")
    targets = {"cgbackend Runner": ">= 2.5", "cgbackend Runner, skip_guards": ">= 4"}
    ratios = {f"{name} over inductor": (medians["inductor"] / medians[name], each) for name, each in targets.items()}
    record(benchmark, "Thin model decode, paged", medians, ratios)
