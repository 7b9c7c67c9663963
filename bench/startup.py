"""Time one start-up in a fresh process, and print the seconds. Imports and loading the model are not counted."""

import sys

import torch

from bench.harness import Contender, check, results_of, seconds
from bench.workloads import CONTEXT, forward, smol, static_cache, static_decode, tokens
from cgbackend import Config, Runner, stats
from cgbackend.dropin.graph import DropInFrontend, backend_for
from cgbackend.integrations.paged import PagedModel
from cgbackend.integrations.transformers import enable
from cgbackend.traces.calls import TracedCalls
from tests.precision import in_float64


def through_the_table(model, cache_dir):
    """`static_decode` on the route that `enable` takes."""
    (cache, rewind), ids = static_cache(model, 1, 256), tokens(model, 1, 1)
    config = Config(cache_dir=cache_dir)
    traced = TracedCalls(model, DropInFrontend(config), backend_for(config))
    return Contender(lambda: traced(forward, (), {"model": model, "ids": ids, "cache": cache}), rewind)


def third_decode_step(name, cache_dir):
    model, found = smol(), []
    contender = static_decode(name, model) if name == "inductor" else through_the_table(model, cache_dir)
    took = seconds(lambda: found.extend(contender.step() for _ in range(3)))
    eager, exact = static_decode("eager", model), static_decode("eager", in_float64(model))
    check(name, torch.stack(found), results_of(eager, 3), results_of(exact, 3))
    assert name == "inductor" or stats().steps["FULL"] == 2
    return took


def generate(name, cache_dir):
    """The prompt as well, which the other contenders run before the clock starts."""
    model, found = smol(), []
    settings = {"inputs": tokens(model, 1, CONTEXT), "min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    took = seconds(lambda: found.append(enable(model, cache_dir=cache_dir).generate(**settings)))
    # Rounding can flip a near tie between two tokens, so the others are given our tokens and the logits are compared.
    eager, exact = (plain(found[0].sequences[:, :-1]).logits[0, -4:] for plain in (smol(), in_float64(smol())))
    check(name, torch.cat(found[0].logits).to(eager.dtype), eager, exact)
    assert stats().steps["FULL"] == 2
    return took


def capture(mode, cache_dir):
    paged = PagedModel(smol(), num_blocks=64)
    runner = Runner(paged, Config(cudagraph_mode=mode, cache_dir=cache_dir), paged.inputs(max_blocks=8))
    return seconds(lambda: runner.capture(progress=False))


if __name__ == "__main__":
    with torch.no_grad():
        print({"decode": third_decode_step, "generate": generate, "capture": capture}[sys.argv[1]](*sys.argv[2:]))
