"""A fault on one rank ends in a clear error or in a fallback that all ranks share, never in a hang."""

import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cgbackend
from cgbackend import Batch
from cgbackend.engines.cpu import CPUEngine
from cgbackend.scope.reasons import Reason
from tests.distributed.support import Rank, collectives, on_ranks
from tests.ranks import RankDied


def die(rank, world_size, within_step):
    ours = Rank(capture_collectives=True).capture()
    assert ours.step("decode") == "FULL"
    batch, tensors = ours.draw("decode")
    if within_step:
        (batch,) = cgbackend.agree([(ours.runner.dispatcher, batch)])
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    ours.run(batch, tensors)


@pytest.mark.parametrize(
    ("within_step", "message"), [(False, "ranks is gone"), pytest.param(True, "gloo", marks=pytest.mark.slow)]
)
def test_a_killed_rank(within_step, message):
    survivor, killed = on_ranks(die, 2, within_step, check=False, group_timeout=60)
    assert killed == RankDied(-signal.SIGKILL)
    assert isinstance(survivor, RuntimeError)
    assert message in str(survivor)


def with_other_sizes(rank, world_size):
    ours = Rank(cudagraph_capture_sizes=[4, 12 + 4 * rank], capture_collectives=True)
    for method, args in ((ours.capture, ()), (ours.step, ("decode",))):
        with pytest.raises(ValueError, match=r"cudagraph_capture_sizes \[4, 12\] on rank 0 and \[4, 16\] on rank 1"):
            method(*args)
    assert all(dtypes == ["Byte"] for _, dtypes, _ in collectives())  # the model sent nothing


def test_a_rank_with_other_sizes():
    on_ranks(with_other_sizes, 2, group_timeout=60)


def fail_capture(ours, rank):
    """One FULL graph alone, and not the one that the next steps need."""
    original, failed = CPUEngine.capture, []

    def capture(engine, fn, buffers=(), collectives=False):
        if rank == 1 and collectives and not failed:
            failed.append(True)
            raise torch.OutOfMemoryError
        return original(engine, fn, buffers, collectives)

    with mock.patch.object(CPUEngine, "capture", capture):
        ours.capture()
    assert len(failed) == rank


def move(parameter, rank):
    if rank == 1:
        old, parameter.data = parameter.data, parameter.data.clone()
        old.fill_(torch.nan)
        return old


def rebind_cache(ours, rank):
    if rank == 1:
        old, ours.model.layers[0].keys = ours.model.layers[0].keys, ours.model.layers[0].keys.clone()
        return old


FAULTS = {
    "a failed capture": fail_capture,
    "a traced weight moves": lambda ours, rank: move(ours.model.head.weight, rank),
    "an expert's weight moves": lambda ours, rank: move(ours.model.layers[0].experts.up, rank),
    "a cache is replaced": rebind_cache,
    "a reset": lambda ours, rank: rank == 1 and cgbackend.reset(),
}


def leaves_full(ours, rank, **options):
    """A rank may have to warm up its pieces, which sends the same collectives."""
    before = cgbackend.stats().reasons[Reason.RANK_NOT_READY]
    batch, tensors = ours.draw("decode", **options)
    modes = [ours.run(batch, tensors) for _ in range(2)]
    assert modes[0] in ("NONE", "PIECEWISE")
    assert modes[1] == "PIECEWISE"
    assert cgbackend.stats().reasons[Reason.RANK_NOT_READY] == before + 2


def survive_faults(rank, world_size):
    ours = Rank(capture_collectives=True)
    leaves_full(ours, rank)  # nothing is captured with collectives until capture()
    for name, fault in FAULTS.items():
        ours.capture()
        assert ours.step("decode") == "FULL", name
        kept = fault(ours, rank)  # the old storage stays alive, so only its address can give it away
        leaves_full(ours, rank)
        del kept
    ours.capture()
    assert ours.step("decode") == "FULL"

    leaves_full(ours, rank, variant="adapter" if rank else None)
    assert ours.step("decode") == "FULL"
    ours.capture("adapter")
    assert ours.step("decode", variant="adapter") == "FULL"
    leaves_full(ours, rank, variant="adapter" if rank else None)  # both have a graph, but not from one capture
    ours.capture(f"only on rank {rank}")
    assert ours.step("decode", variant=f"only on rank {rank}") == "FULL"
    return collectives()


def test_all_ranks_leave_full_together_and_return_after_capture():
    first, second = on_ranks(survive_faults, 2, group_timeout=60)
    assert first == second


def give_bad_steps(rank, world_size):
    ours = Rank().capture()
    batch, tensors = ours.draw("decode")
    wide = tensors | {"block_table": tensors["block_table"].repeat(1, 2)}
    for bad, message in (((Batch(1, 2), tensors), "more requests than tokens"), ((batch, wide), "block_table is 8")):
        with pytest.raises(ValueError, match=f"rank 1 raised .*{message}"):
            ours.run(*bad if rank == 1 else (batch, tensors))
        assert ours.run(batch, tensors) == "PIECEWISE"
    dist.barrier()


def test_a_bad_step_on_one_rank_raises_on_all_and_the_next_works():
    on_ranks(give_bad_steps, 2, group_timeout=20)
