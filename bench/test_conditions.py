"""SmolLM2 in harder conditions: a long context, a call from a worker thread, and a core that another program has."""

import copy
import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench import peers
from bench.calls import NEW_TOKENS, PROMPT, ROUNDS, Checker, medians_of
from bench.harness import CUDA, record
from bench.workloads import smol, tokens
from cgbackend.integrations.transformers import enable
from cgbackend.integrations.transformers.comparison import twin
from tests.helpers import counting
from tests.models.compare import CACHE_NAME

pytestmark = [pytest.mark.skipif(CUDA, reason="a benchmark of the CPU"), pytest.mark.usefixtures("shared_folder")]
LONG = 2000


def warm(generate, prompts, new_tokens):
    for _ in range(2):
        generate(prompts, min(new_tokens, 4), {})
    return functools.partial(generate, prompts, new_tokens, {})


def test_decode_at_a_long_context(benchmark):
    """Each call is given a cache with all but the last of its prompt. Copying that in and out is part of the time."""
    model = smol()
    fast, exact, calls = enable(twin(model)), copy.deepcopy(model).float(), {}
    for length in (LONG, PROMPT):
        prompts = tokens(model, 1, length)
        cache = getattr(exact(prompts[:, :-1], logits_to_keep=1), CACHE_NAME)
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys.bfloat16(), layer.values.bfloat16()
        copies = [copy.deepcopy(cache) for _ in range(ROUNDS + 2)]
        generate = peers.by_generate(fast, lambda copies=copies: {CACHE_NAME: copies.pop()})
        calls[length] = functools.partial(generate, prompts, NEW_TOKENS, {})
        calls[length](), calls[length]()
    with counting() as steps:
        medians, outputs = medians_of(calls)
    assert steps.keys() == {"FULL"}
    Checker(model, exact)("cgbackend", tokens(model, 1, LONG), outputs[LONG], {})
    ratios = {f"at {length}, tokens a second": NEW_TOKENS / took for length, took in medians.items()}
    ratios[f"at {LONG} over at {PROMPT}"] = medians[PROMPT] / medians[LONG], ">= 0.7"
    record(benchmark, "SmolLM2 decode", {f"at {length}": took for length, took in medians.items()}, ratios)


def test_a_long_prompt(benchmark, tmp_path):
    """The rate of arithmetic is set beside that of torch's product of two large float32 matrices."""
    model, square = smol(), torch.ones(3072, 3072)
    prompts, config, wide = tokens(model, 1, LONG), model.config, copy.deepcopy(model).float()
    eager = {"eager": peers.by_generate(model), "eager, float32": peers.by_generate(wide)}
    others = {"cgbackend": peers.ours(model)} | peers.other_runtimes(model, tmp_path, 16, 1, LONG + 1)
    calls = {name: functools.partial(each, prompts, 1, {}) for name, each in (others | eager).items()}
    calls["cgbackend"]()
    medians, outputs = medians_of(calls | {"square": lambda: square @ square})
    for name in others:
        if not torch.equal(outputs[name], outputs["eager"]):
            Checker(model, wide)(name, prompts, outputs[name], {})
    weights = sum(weight.numel() for weight in model.model.layers.parameters())
    products = LONG * weights + config.num_hidden_layers * config.hidden_size * LONG**2
    rate = len(square) ** 3 / medians.pop("square")
    ratios = {f"{name}, tokens a second": LONG / took for name, took in medians.items()}
    for name in list(medians)[1:]:
        ratios[f"cgbackend over {name}"] = medians[name] / medians["cgbackend"], ">= 1.5" * (name == "eager")
    ratios["cgbackend's arithmetic, over a float32 product's"] = products / medians["cgbackend"] / rate
    record(benchmark, f"SmolLM2, a prompt of {LONG}", medians, ratios)


def test_from_a_worker_thread(benchmark):
    """Each call has a new thread. One that lived on could slow the main thread too, which flatters the ratio."""
    model = smol()
    prompts = tokens(model, 1, PROMPT)
    call = warm(peers.ours(model), prompts, NEW_TOKENS)

    def in_a_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call).result()

    with counting() as steps:
        medians, outputs = medians_of({"main thread": call, "worker thread": in_a_thread})
    assert steps["FULL"] == steps["PIECEWISE"] * (NEW_TOKENS - 1) and not steps["NONE"]
    Checker(model)("cgbackend", prompts, outputs["worker thread"], {})
    ratio = medians["main thread"] / medians["worker thread"]
    record(benchmark, "SmolLM2, greedy", medians, {"from a worker thread, over the main thread": (ratio, ">= 0.9")})


def test_with_one_core_taken(benchmark):
    model, new_tokens = smol(), 16
    prompts = tokens(model, 1, PROMPT)
    contenders = {"cgbackend": peers.ours(model), "eager": peers.by_generate(model)}
    calls = {name: warm(generate, prompts, new_tokens) for name, generate in contenders.items()}
    quiet, _ = medians_of(calls, rounds=3)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            busy, outputs = medians_of(calls)
        finally:
            other.kill()
    Checker(model)("cgbackend", prompts, outputs["cgbackend"], {})
    ratios = {f"{name}, over itself on quiet cores": quiet[name] / busy[name] for name in calls}
    ratios["cgbackend over eager"] = busy["eager"] / busy["cgbackend"], ">= 1"
    record(benchmark, "SmolLM2, one core taken", busy, ratios)
