"""The continuous-batching example in each of the five modes."""

import statistics

import pytest
import torch

from bench.harness import CUDA, check, record, seconds
from bench.workloads import qwen_shaped, smol, tokens
from cgbackend import Config, CUDAGraphMode
from cgbackend.integrations.paged import PagedModel
from examples.continuous_batching import Engine
from examples.paging import Request
from tests.precision import in_float64

pytestmark = pytest.mark.slow
REQUESTS, TOKENS_IN, TOKENS_OUT = 10, 1024, 128


def test_serving(benchmark):
    """The modes take turns step by step, so that a drift in the machine's speed reaches all alike."""
    model, length = qwen_shaped() if CUDA else smol(), TOKENS_IN + TOKENS_OUT
    prompts, engines, firsts = tokens(model, REQUESTS, TOKENS_IN), {}, {}
    for mode in CUDAGraphMode:
        config = Config(cudagraph_mode=mode, max_num_seqs=REQUESTS)
        engine = engines[mode.name] = Engine(PagedModel(model, REQUESTS * length // 16), config, length)
        engine.runner.capture(progress=False)
        for prompt in prompts.tolist():
            engine.add(Request(prompt, TOKENS_OUT))
        firsts[mode.name] = engine.waiting[0]

    samples = {name: [] for name in engines}
    while any(engine.waiting or engine.running for engine in engines.values()):
        turn = len(samples["NONE"]) % len(engines)
        for name in [*engines][turn:] + [*engines][:turn]:
            samples[name].append(seconds(engines[name].step))

    # Half precision may pick other tokens, so each mode's own tokens go through eager, and the keys are compared.
    references = model, in_float64(model)
    for name, engine in engines.items():
        request = firsts[name]
        ids = torch.tensor([request.tokens[:-1]], device=model.device)
        eager, exact = (each(ids).past_key_values.layers[-1].keys[0].transpose(0, 1) for each in references)
        found = engine.pages.model.caches[-1].k[request.blocks].flatten(0, 1)[: length - 1]
        check(name, found, eager, exact)

    totals = {name: sum(times) for name, times in samples.items()}
    ours = totals["FULL_AND_PIECEWISE"]
    ratios = {f"FULL_AND_PIECEWISE over {name}": total / ours for name, total in totals.items() if total is not ours}
    ratios["FULL_AND_PIECEWISE over the best other mode"] = min(ratios.values()), ">= 0.97"
    decode = {name: statistics.median(times) for name, times in samples.items()}
    ratios["median step, FULL over PIECEWISE"] = decode["PIECEWISE"] / decode["FULL_AND_PIECEWISE"]
    record(benchmark, f"Serving on {model.device.type}", totals, ratios)
