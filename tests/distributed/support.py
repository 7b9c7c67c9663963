"""Ranks that start as each test does, seeded traffic for the mixture of experts, and a log of collectives."""

import os
import pickle
import random

import torch
import torch.distributed as dist
from torch.testing import assert_close

import cgbackend
from cgbackend import Batch, Config, Runner
from cgbackend.engines.cpu import CPUEngine
from cgbackend.scope.reasons import Reason
from examples import expert_parallel as moe
from tests.helpers import counting
from tests.ranks import run_ranks

KINDS = ("idle", "decode", "prefill", "image", "oversize")
SIZES = (1, 2, 4, 8, 12)


def on_ranks(fn, world_size, *args, check=True, timeout=240, **options):
    """`run_ranks`, with what the autouse fixture does in the test's own process."""
    return run_ranks(_fresh_start, world_size, fn, args, check=check, timeout=timeout, **options)


def _fresh_start(rank, world_size, fn, args):
    CPUEngine.poison = True
    torch.manual_seed(0)
    with torch.no_grad():
        result = fn(rank, world_size, *args)
    assert Reason.COMPILE_FAILED not in cgbackend.stats().reasons
    return result


def collectives():
    """All that this rank has sent, as gloo itself noted it, and so whether or not a replay sent it."""
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(True, False, False)).get("entries", [])
    assert len(entries) < int(os.environ["TORCH_FR_BUFFER_SIZE"])
    return [(entry["profiling_name"], entry["input_dtypes"], entry["input_sizes"]) for entry in entries]


def config(**options):
    return Config(**{"compiler": "eager", "cudagraph_capture_sizes": SIZES, "max_num_seqs": 8} | options)


def mode_of(call, *args, **kwargs):
    """The call's result, and the mode of the one step that it ran, if any."""
    with counting() as steps:
        result = call(*args, **kwargs)
    assert steps.total() <= 1
    return result, next(iter(steps), None)


def expected_mode(kinds, mode="FULL_AND_PIECEWISE", full=True):
    """What all ranks must run, worked out without the dispatcher."""
    busy = set(kinds) - {"idle"}
    if not busy:
        return None
    if mode == "NONE" or "oversize" in busy:
        return "NONE"
    if full and mode != "PIECEWISE" and busy <= ({"decode", "prefill"} if mode == "FULL" else {"decode"}):
        return "FULL"
    return "NONE" if mode == "FULL_DECODE_ONLY" else "PIECEWISE"


class Rank:
    """One rank's Runner over its share of the experts, beside an eager model that has them all."""

    def __init__(self, layers=1, seed=0, **options):
        self.random = random.Random(100 * seed + dist.get_rank())
        self.model, self.alone = moe.Decoder(dist.group.WORLD, layers, seed), moe.Decoder(None, layers, seed)
        for cache, twin in zip(self.model.buffers(), self.alone.buffers(), strict=True):
            twin.copy_(cache.normal_())  # every slot is live, so that a stray write shows
        self.runner = Runner(self.model, config(**options), moe.INPUTS, group=dist.group.WORLD)

    def capture(self, variant=None):
        before = [cache.clone() for cache in self.model.buffers()]
        self.runner.capture(variant, progress=False)
        assert all(map(torch.equal, self.model.buffers(), before))
        return self

    def draw(self, kind, query_len=1, variant=None):
        """A Batch and its tensors. An image batch has the counts of a decode, as a draft's first pass may."""
        if kind == "idle":
            return Batch(0, 0, variant=variant), {}
        pick, uniform = self.random, kind in ("decode", "image")
        if uniform:
            counts = [query_len] * pick.randint(1, min(moe.MAX_REQUESTS, SIZES[-1] // query_len))
        else:
            counts = [pick.randint(1, 4) for _ in range(pick.randint(1, 3))]
            counts[0] += SIZES[-1] * (kind == "oversize")
        requests = pick.sample(range(moe.MAX_REQUESTS), len(counts))
        chunks = [
            (request, pick.randint(0, moe.MAX_LENGTH - count), pick.choices(range(moe.VOCABULARY), k=count))
            for request, count in zip(requests, counts, strict=True)
        ]
        tensors = moe.step_tensors(chunks)
        if kind == "image":
            mask = torch.zeros(sum(counts), dtype=torch.bool)
            mask[pick.randrange(len(mask))] = True
            tensors |= {"image_mask": mask, "image": torch.randn(1, moe.WIDTH)}
        return Batch(sum(counts), len(counts), uniform, kind == "image", variant), tensors

    def run(self, batch_or_plan, tensors):
        """Checks the logits and the caches against the single process, and returns the mode that ran."""
        before = [cache.clone() for cache in self.model.buffers()]
        logits, mode = mode_of(self.runner.run, batch_or_plan, **tensors)
        if tensors:
            assert_close(logits, self.alone(**tensors), rtol=1e-4, atol=1e-4)
            for cache, twin in zip(self.model.buffers(), self.alone.buffers(), strict=True):
                assert (cache - twin).abs().max() < 1e-4
        else:
            assert logits is None if mode is None else logits.shape == (0, moe.VOCABULARY)
            assert all(map(torch.equal, self.model.buffers(), before))
        return mode

    def step(self, kind, **options):
        return self.run(*self.draw(kind, **options))
