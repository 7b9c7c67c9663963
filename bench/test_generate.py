"""The headline: tokens a second of a whole `generate()`, and the time to its first token, beside the peers."""

import functools

import pytest

from bench import peers
from bench.calls import CAPACITY, NEW_TOKENS, PROMPT, Checker, medians_of
from bench.harness import CUDA, record
from bench.workloads import half_billion, qwen_shaped, read_weights, smol, thin, tokens
from tests.helpers import counting

pytestmark = pytest.mark.usefixtures("shared_folder")
KINDS = {"greedy": (NEW_TOKENS, {}), "sampled": (NEW_TOKENS, peers.TOP_K), "first token": (1, {})}
FLOOR, NUCLEUS = "reading the weights once a token", "cgbackend with top-p and a penalty"


def contenders_for(model, *others):
    return {"cgbackend": peers.ours(model), "eager": peers.by_generate(model)} | {
        name: make(model) for name, make in others
    }


def under_inductor():
    return peers.INDUCTOR, functools.partial(peers.under_inductor, capacity=CAPACITY)


def measure(model, contenders, batch):
    """Median seconds by kind of call and contender. The first round's tokens are checked against eager's logits."""
    prompts, check, medians = tokens(model, batch, PROMPT), Checker(model), {}
    warm_tokens = NEW_TOKENS if CUDA else 4  # cuDNN's attention builds a plan for each length
    for name, generate in contenders.items():
        for sampling in ({},) if name == "eager" else ({}, {}, peers.TOP_K):
            generate(prompts, warm_tokens, sampling)
    contenders["cgbackend"](prompts, 4, peers.TOP_P)  # on CUDA it chooses outside the graph, which is another graph
    for kind, (new_tokens, sampling) in KINDS.items():
        calls = {name: functools.partial(each, prompts, new_tokens, sampling) for name, each in contenders.items()}
        if kind == "greedy":
            calls[NUCLEUS] = functools.partial(contenders["cgbackend"], prompts, new_tokens, peers.TOP_P)
            calls[FLOOR] = lambda read=read_weights(model): [read() for _ in range(NEW_TOKENS)]  # noqa: B008
        with counting() as steps:
            medians[kind], outputs = medians_of(calls)
        assert steps["FULL"] == steps["PIECEWISE"] * (new_tokens - 1) and steps["PIECEWISE"] and not steps["NONE"]
        for name, chosen in outputs.items() if new_tokens > 1 else ():
            if name != FLOOR:
                assert chosen.shape[1] == new_tokens, name
                check(name, prompts, chosen, peers.TOP_P if name == NUCLEUS else sampling)
    return medians


def report(benchmark, title, batch, medians, targets):
    ratios = {}
    for kind, each in medians.items():
        for name, took in each.items():
            target = targets.get((kind, name), "")
            if name == FLOOR:
                ratios[f"{kind}, time over {name}"] = each["cgbackend"] / took, target
            elif name == NUCLEUS:
                ratios[f"{name}, over its greedy call"] = each["cgbackend"] / took, target
            elif name != "cgbackend":
                ratios[f"{kind}, cgbackend over {name}"] = took / each["cgbackend"], target
            if kind == "first token":
                ratios[f"{kind}, {name}, ms"] = took * 1e3
            else:
                ratios[f"{kind}, {name}, tokens a second"] = batch * NEW_TOKENS / took
    record(benchmark, f"{title} generate(), batch {batch}", medians["greedy"], ratios)


TARGETS = {
    1: {
        ("greedy", peers.INDUCTOR): ">= 2.5",
        ("greedy", FLOOR): "<= 1.2",
        ("greedy", NUCLEUS): ">= 0.85",
        ("greedy", peers.LLAMA_CPP): ">= 1",
        ("sampled", peers.LLAMA_CPP): ">= 1.05",
    },
    8: {("sampled", peers.LLAMA_CPP): ">= 1.3"},
}


@pytest.mark.skipif(CUDA, reason="a benchmark of the CPU")
@pytest.mark.parametrize("batch", [1, 8])
def test_smol(benchmark, batch, tmp_path):
    model = smol()
    contenders = contenders_for(model, under_inductor()) | peers.other_runtimes(model, tmp_path, 16, batch, CAPACITY)
    report(benchmark, "SmolLM2", batch, measure(model, contenders, batch), TARGETS[batch])


@pytest.mark.skipif(CUDA, reason="a benchmark of the CPU")
def test_half_a_billion(benchmark, tmp_path):
    model = half_billion()
    contenders = contenders_for(model) | peers.other_runtimes(model, tmp_path, 16, 1, CAPACITY)
    report(benchmark, "0.5B", 1, measure(model, contenders, 1), {})


@pytest.mark.slow
@pytest.mark.skipif(CUDA, reason="a benchmark of the CPU")
def test_thin(benchmark):
    model = thin()
    medians = measure(model, contenders_for(model, under_inductor()), 1)
    report(benchmark, "Thin model", 1, medians, {("greedy", peers.INDUCTOR): ">= 4"})


@pytest.mark.skipif(not CUDA, reason="needs a GPU")
@pytest.mark.parametrize("batch", [1, 8])
def test_on_a_gpu(benchmark, batch):
    """The time over the floor is the inverse of the share of the GPU's measured bandwidth that a call reaches."""
    model = qwen_shaped()
    medians = measure(model, contenders_for(model, under_inductor()), batch)
    report(benchmark, "GPU", batch, medians, {("greedy", peers.INDUCTOR): ">= 1.2"})
