"""With the cache sharded over ranks, each step equals transformers' own unsharded attention."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import cgbackend
from cgbackend import Batch, Runner
from cgbackend.integrations.paged import PagedModel
from cgbackend.scope.reasons import Reason
from examples.context_parallel import sharded_engine
from examples.continuous_batching import PROMPTS
from examples.paging import Pages, Request, Span
from tests.distributed.support import collectives, config, mode_of, on_ranks
from tests.helpers import SMOL, counting, tiny_model

BLOCK_SIZE, MAX_LENGTH = 2, 16

# Each step's new tokens by request. The first two leave some ranks with no keys and only slots of -1, and three
# decodes get a filler request.
STEPS = [{0: 1}, {0: 1}, {1: 1, 2: 3}, *[{0: 1, 1: 1, 2: 1}] * 6, {1: 1, 3: 5}, {3: 1, 0: 1}]

# options, the mode of a decode, the mode of any other step
CASES = {
    "default": ({}, "PIECEWISE", "PIECEWISE"),
    "explicit NONE": ({"cudagraph_mode": "NONE", "capture_collectives": True}, "NONE", "NONE"),
    "captured": ({"capture_collectives": True}, "FULL", "PIECEWISE"),
    "all captured": ({"cudagraph_mode": "FULL", "capture_collectives": True}, "FULL", "FULL"),
}


def run_steps(rank, world_size, case, interleave, layers):
    options, decode_mode, other_mode = CASES[case]
    model = tiny_model(layers=layers)
    paged = PagedModel(model, 32, BLOCK_SIZE, dcp_group=dist.group.WORLD, interleave=interleave)
    caches = [tensor.fill_(torch.nan) for tensor in paged.caches.buffers()]  # an unwritten slot must never be read
    expected = [cache.clone().flatten(0, 1) for cache in caches]
    pages = Pages(paged, MAX_LENGTH)
    settings = config(decode_context_parallel_size=world_size, **options)
    runner = Runner(paged, settings, paged.inputs(pages.max_blocks), group=dist.group.WORLD)
    runner.capture(progress=False)
    start = len(collectives())

    requests = [Request(prompt, 1) for prompt in torch.randint(256, (4, MAX_LENGTH)).tolist()]
    unsharded = [model(torch.tensor([request.prompt]), use_cache=True) for request in requests]
    assert all(pages.reserve(request, MAX_LENGTH) for request in requests)
    for step in STEPS:
        spans, logits = [], []
        for index, count in step.items():
            request, whole = requests[index], unsharded[index]
            spans.append(Span(request, request.cached, request.prompt[request.cached :][:count]))
            request.cached += count
            logits.append(whole.logits[0, request.cached - 1])
            held = [p for p in range(request.cached) if p // interleave % world_size == rank]
            slots = [request.blocks[i // BLOCK_SIZE] * BLOCK_SIZE + i % BLOCK_SIZE for i in range(len(held))]
            states = [t for layer in whole.past_key_values.layers for t in (layer.keys, layer.values)]
            for cache, state in zip(expected, states, strict=True):
                cache[slots] = state[0].transpose(0, 1)[held]
        decode = all(span.start and len(span.tokens) == 1 for span in spans)
        found, mode = mode_of(runner.run, Batch(sum(step.values()), len(step), decode), **pages.tensors(spans))
        assert mode == (decode_mode if decode else other_mode)
        assert_close(found, torch.stack(logits), rtol=1e-4, atol=1e-4)
        assert_close([cache.flatten(0, 1) for cache in caches], expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert (Reason.DCP in cgbackend.stats().reasons) == (case == "default")
    assert len(collectives()) - start == len(STEPS) * (1 + layers)
    return collectives()


@pytest.mark.parametrize(
    ("world_size", "case", "interleave", "layers"),
    [
        (2, "default", 1, 1),
        pytest.param(2, "explicit NONE", 1, 1, marks=pytest.mark.slow),
        pytest.param(2, "all captured", 2, 1, marks=pytest.mark.slow),
        (4, "captured", 1, 1),
        *(pytest.param(n, case, 3, 2, marks=pytest.mark.slow) for n in (2, 4) for case in ("default", "captured")),
        pytest.param(4, "default", 1, 1, marks=pytest.mark.slow),
    ],
)
def test_equals_unsharded(world_size, case, interleave, layers):
    first, *others = on_ranks(run_steps, world_size, case, interleave, layers)
    assert all(sent == first for sent in others)


def generate(rank, world_size, prompts, new_tokens):
    from transformers import AutoModelForCausalLM

    model, results = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), []
    for capture_collectives in (False, True):
        requests = [Request(prompt, new_tokens) for prompt in prompts]
        world = dist.group.WORLD
        engine = sharded_engine(
            model, requests, world, world, compiler="eager", capture_collectives=capture_collectives
        )
        engine.runner.capture(progress=False)
        with counting() as steps:
            results.append((engine.generate(requests), steps))
    return results


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_model_gives_the_tokens_of_one_process():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompts = AutoTokenizer.from_pretrained(SMOL)([*PROMPTS[:3], "The"]).input_ids
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    alone = [
        model.generate(torch.tensor([p]), do_sample=False, max_new_tokens=12)[0, len(p) :].tolist() for p in prompts
    ]
    for (piecewise, default_steps), (full, captured_steps) in on_ranks(generate, 2, prompts, 12, timeout=600):
        assert piecewise == full == alone
        assert set(default_steps) == {"PIECEWISE"}
        assert set(captured_steps) == {"PIECEWISE", "FULL"}
        assert captured_steps["FULL"] >= 11
