"""What `warm_up` costs on SmolLM2, and whether any request is slow after it. Each start is a fresh process."""

import json
import random
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cgbackend
from bench.harness import CUDA, check_choices, record, seconds
from bench.test_first_run import empty_caches
from bench.workloads import smol
from cgbackend.integrations.transformers import enable, warm_up

pytestmark = pytest.mark.skipif(CUDA, reason="a benchmark of the CPU")
MAX_BATCH_SIZE, MAX_LENGTH, REQUESTS = 4, 128, 100


def mixed_requests():
    draw = random.Random(0)
    for _ in range(REQUESTS):
        batch, new = draw.randint(1, MAX_BATCH_SIZE), draw.randint(4, 16)
        length = draw.choice([1, draw.randint(2, 16), draw.randint(2, 48), draw.randint(2, MAX_LENGTH - new)])
        ids = torch.tensor([[draw.randint(100, 20_000) for _ in range(length)] for _ in range(batch)])
        padding = torch.tensor([draw.choice([0, draw.randrange(length)]) for _ in range(batch)])
        mask = (torch.arange(length) >= padding[:, None]).long()
        yield {"input_ids": ids, "attention_mask": mask, "min_new_tokens": new, "max_new_tokens": new}


def check(request, sequences, references):
    new = request["max_new_tokens"]
    mask = torch.nn.functional.pad(request["attention_mask"], (0, new - 1), value=1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": new}
    logits = [each(sequences[:, :-1], **inputs).logits for each in references]
    for each in logits:  # `min_new_tokens` forbids it
        each[..., references[0].generation_config.eos_token_id] = 0
    check_choices("cgbackend", sequences[:, -new:], *logits)


def start(should_serve):
    model = enable(smol(), strict=True)
    report = warm_up(model, max_batch_size=MAX_BATCH_SIZE, max_length=MAX_LENGTH)
    before = cgbackend.stats()
    result = {"seconds": report.seconds, "graphs": report.graphs, "traces": before.traces, "bytes": before.graph_bytes}
    if should_serve:
        requests, answers = list(mixed_requests()), []

        def timed(request):
            return seconds(lambda: answers.append(model.generate(**request, pad_token_id=0)))

        result["times"] = [(timed(request), timed(request)) for request in requests]
        after, references = cgbackend.stats(), (smol(), smol().float())
        assert (after.captures, after.steps["NONE"]) == (before.captures, 0)
        for request, sequences in list(zip(requests, answers[::2], strict=True))[::5]:
            check(request, sequences, references)
    return result


def test_after_warm_up(benchmark, tmp_path):
    def run(*flags):
        command = [sys.executable, "-m", "bench.test_warm_up", *flags]
        env = empty_caches(tmp_path)
        return json.loads(subprocess.check_output(command, env=env, cwd=Path(__file__).parent.parent, timeout=3600))

    cold, warm = run("serve"), run()
    assert warm["traces"] == 0
    benchmark.extra_info["runs"] = {"cold": cold, "from cache_dir": warm}
    slowdowns = [first / repeated for first, repeated in cold["times"]]
    first, repeated = max(cold["times"])
    ratios = {
        "the longest request over its repeat": (first / repeated, "<= 1.5"),
        "the worst of any request over its repeat": (max(slowdowns), "<= 1.5"),
        "the median request over its repeat": statistics.median(slowdowns),
    }
    record(benchmark, "SmolLM2 warm_up", {"cold": cold["seconds"], "from cache_dir": warm["seconds"]}, ratios)


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(start("serve" in sys.argv[1:])))
