"""`generate_batch` with and without `enable`, and `cgbackend serve` beside other servers."""

import contextlib
import copy
import functools
import itertools
import shutil
import statistics
import sys
import time

import pytest
import torch
from transformers import AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

import cgbackend
from bench import peers
from bench.harness import CUDA, Contender, check_choices, record, take_turns
from bench.workloads import qwen_shaped, smol, tokens
from cgbackend.integrations.transformers.comparison import twin
from tests.helpers import SMOL, counting
from tests.serving.server import CGBACKEND, running, together
from tests.serving.test_generate_batch import supported

pytestmark = supported
OURS, THEIRS, LLAMA_CPP = "cgbackend serve", "transformers serve --continuous-batching", "llama-server"
CLIENTS, NEW_TOKENS, ROUNDS = 8, 64, 5
STORY = "{}. The keeper of the lighthouse climbed the stairs each evening and counted the ships. One night in winter he"


def test_generate_batch(benchmark, shared_folder):
    """Twelve prompts of 8 to 96 tokens arrive together, and each gets 48.

    By default transformers fills most of the memory with a new cache in each call, so the call is also timed with a
    small one.
    """
    plain, new_tokens = qwen_shaped() if CUDA else smol(), 48
    model, exact = cgbackend.enable(twin(plain)), copy.deepcopy(plain).float()
    prompts = [row[: 8 * (index + 1)] for index, row in enumerate(tokens(plain, 12, 96).tolist())]
    search = GenerationConfig(**peers.settings(new_tokens, {}))
    small = ContinuousBatchingConfig(page_size=16, num_blocks=128, max_batch_tokens=512)

    def generate(model, settings):
        return [result.generated_tokens for result in model.generate_batch(prompts, search, settings).values()]

    medians, ratios = {}, {}
    for label, settings in {"default settings": None, "a small cache": small}.items():
        names = f"transformers, {label}", f"cgbackend, {label}"
        calls = dict(zip(names, (functools.partial(generate, each, settings) for each in (plain, model)), strict=True))
        for name, call in calls.items():
            for prompt, output in list(zip(prompts, call(), strict=True))[::11]:
                ids = torch.tensor([prompt + output], device=plain.device)
                logits = [each(ids[:, :-1], logits_to_keep=new_tokens).logits for each in (plain, exact)]
                check_choices(name, ids[:, -new_tokens:], *logits)
        with counting() as steps:
            medians |= take_turns({name: Contender(call) for name, call in calls.items()}, rounds=ROUNDS, warm_ups=0)
        assert steps["FULL"] >= ROUNDS * (new_tokens - 3)
        ratios[f"enabled over not, with {label}"] = medians[names[0]] / medians[names[1]], ">= 3"
    record(benchmark, "generate_batch", medians, ratios)


def commands(folder):
    """Each has SmolLM2-135M at 16 bits. llama.cpp's takes part if it is on the path, and `gguf` is installed."""
    found = {
        OURS: [*CGBACKEND, SMOL],
        THEIRS: [sys.executable, "-m", "transformers.cli.transformers", "serve", SMOL, "--continuous-batching"],
    }
    if shutil.which(LLAMA_CPP):
        from bench.gguf_file import write_gguf

        write_gguf(smol(), path := folder / "model.gguf", AutoTokenizer.from_pretrained(SMOL))
        sizes = ["--parallel", CLIENTS, "--ctx-size", CLIENTS * 256, "--threads", torch.get_num_threads()]
        found[LLAMA_CPP] = [LLAMA_CPP, "--model", path, "--host", "127.0.0.1", "--cache-ram", 0, *sizes]
    return found


@pytest.mark.filterwarnings("ignore:deprecated")
def test_servers(benchmark, tmp_path):
    """Each client streams 64 greedy tokens after a new prompt of 25. The clients run on the same cores."""
    if CUDA:
        pytest.skip("two of these servers do not fit on one GPU")
    plain, tokenizer, numbers = smol(), AutoTokenizer.from_pretrained(SMOL), itertools.count(100)
    exact = copy.deepcopy(plain).float()

    def complete(server, prompt):
        options = {"max_tokens": NEW_TOKENS, "temperature": 0, "stream_options": {"include_usage": True}}
        chunks = list(server.client.completions.create(model=SMOL, prompt=prompt, stream=True, **options))
        return "".join(chunk.choices[0].text for chunk in chunks if chunk.choices), chunks[-1].usage.completion_tokens

    def seconds_for_a_token(server, clients):
        calls = [functools.partial(complete, server, STORY.format(next(numbers))) for _ in range(clients)]
        start = time.perf_counter()
        count = sum(count for _, count in together(*calls))
        return (time.perf_counter() - start) / count

    with contextlib.ExitStack() as stack:
        started = commands(tmp_path).items()
        servers = {name: stack.enter_context(running(command, tmp_path / name)) for name, command in started}
        for name, server in servers.items():
            prompt = STORY.format(1)
            text, count = complete(server, prompt)
            ids = tokenizer(prompt + text, return_tensors="pt").input_ids
            logits = [each(ids[:, :-1], logits_to_keep=count).logits for each in (plain, exact)]
            check_choices(name, ids[:, -count:], *logits)
        samples = {(name, clients): [] for name in servers for clients in (1, CLIENTS)}
        for _, (name, clients) in itertools.product(range(ROUNDS), samples):
            samples[name, clients].append(seconds_for_a_token(servers[name], clients))
        counts = servers[OURS].counts(lambda: complete(servers[OURS], STORY.format(1)))
        assert counts["FULL"] > ROUNDS * NEW_TOKENS and not counts["NONE"]

    medians = {key: statistics.median(times) for key, times in samples.items()}
    ours = medians[OURS, CLIENTS]
    ratios = {"eight clients over one": (medians[OURS, 1] / ours, ">= 2.5")}
    for name, clients in (key for key in medians if key[0] != OURS):
        ratio = medians[name, clients] / medians[OURS, clients]
        ratios[f"over {name}, {clients} at a time"] = ratio, ">= 3" if (name, clients) == (THEIRS, CLIENTS) else ""
    record(benchmark, "Serving a token", {f"{name}, {count}": each for (name, count), each in medians.items()}, ratios)
