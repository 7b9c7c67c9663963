"""`agree` on real processes. Each function that takes a rank runs on all of them."""

import contextlib
import dataclasses
import gc
import itertools
import os
import random
import signal
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from cgbackend.dispatch import Batch, agree
from cgbackend.dispatch.agreement import MAX_PASSES
from cgbackend.scope.reasons import Reason
from tests.dispatch.cases import KINDS, MODES, brief, decode, make
from tests.ranks import RankDied, run_ranks

world_sizes = pytest.mark.parametrize("world_size", [2, 4])


@contextlib.contextmanager
def collectives(count):
    """Check how many the default group runs, by gloo's own count."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    yield
    assert dist.group.WORLD._get_sequence_number_for_group() - before == count


def every_pair(rank, world_size):
    dispatchers = [make(mode) for mode in MODES]
    for batches in itertools.product(KINDS.values(), repeat=2):
        with collectives(1):
            plans = agree([(d, batches[rank]) for d in dispatchers])
        assert plans == [d.dispatch_ranks(batches)[rank] for d in dispatchers]


def test_every_pair_of_kinds_in_every_mode():
    run_ranks(every_pair, 2, check=True)


def speculative_steps(rank, world_size):
    rng = random.Random(0)
    target, draft = make(k=2), make(k=2, sizes=[3, 6, 24])
    seen = set()
    for _ in range(100):
        step = []
        for other in range(world_size):
            num_reqs = rng.choice([0, 1, 2, 5])
            first = rng.choices([decode(num_reqs, 3, variant=other), Batch(9, 2), Batch(40, 2)], [10, 1, 1])[0]
            images = dataclasses.replace(first, live_multimodal=rng.random() < 0.1)
            step.append((first, images, decode(first.num_reqs)))
        dispatchers = (target, draft, draft)
        with collectives(1):
            plans = agree(list(zip(dispatchers, step[rank], strict=True)))
        by_pass = zip(*step, strict=True)
        assert plans == [d.dispatch_ranks(batches)[rank] for d, batches in zip(dispatchers, by_pass, strict=True)]
        seen.add(tuple(plan.mode.name for plan in plans))
    assert seen >= {("FULL",) * 3, ("FULL", "PIECEWISE", "FULL"), ("NONE", "NONE", "FULL")}


@world_sizes
def test_one_collective_serves_target_and_draft_passes(world_size):
    run_ranks(speculative_steps, world_size, check=True)


def one_rank_lacks_a_graph(rank, world_size):
    target, draft, decode_only = make(), make(), make("FULL_DECODE_ONLY")
    last = rank == world_size - 1
    if last:
        target.full_ready = decode_only.full_ready = lambda variant: variant == "captured"

    for batch in (decode(3), Batch(0, 0)):
        with collectives(1):
            plans = agree([(d, batch if last else decode(3)) for d in (target, draft, decode_only)])
        assert [plan.mode.name for plan in plans] == ["PIECEWISE", "FULL", "NONE"]
        assert plans[0].reason == plans[2].reason == Reason.RANK_NOT_READY
    (plan,) = agree([(target, decode(3, variant="captured" if last else None))])
    assert brief(plan) == ("FULL", 4, 4)


@world_sizes
def test_all_ranks_leave_full_together(world_size):
    run_ranks(one_rank_lacks_a_graph, world_size, check=True)


def one_rank_is_wrong(rank, world_size):
    d, broken, batch = make(), make(), decode(3)
    broken.full_ready = lambda variant: 1 / 0
    odd = world_size - 1
    rest = ", ".join(map(str, range(odd)))
    faults = [
        ([(make(sizes=[4, 8]), batch)], f"sizes [1, 2, 4, 8, 16, 32] on rank {rest} and [4, 8] on rank {odd}"),
        ([(make("NONE"), batch)], f"cudagraph_mode 'FULL_AND_PIECEWISE' on rank {rest} and 'NONE' on rank {odd}"),
        ([(make(k=3), Batch(0, 0))], f"num_speculative_tokens 0 on rank {rest} and 3 on rank {odd}"),
        ([(make(capture_collectives=True), batch)], "capture_collectives False"),
        ([(make(support="NEVER"), batch)], f"'NEVER' on rank {odd}"),
        ([(make(dcp_capturable=True), batch)], "dcp_capturable False"),
        ([(d, batch)] * 2, f"number of passes: 1 on rank {rest} and 2 on rank {odd}"),
        ([], f"and 0 on rank {odd}"),
        ([(d, batch)] * (MAX_PASSES + 1), f"at most {MAX_PASSES} passes"),
        ([(d, Batch(2, 3))], f"rank {odd} raised ValueError: {Batch(2, 3)}: more requests than tokens"),
        ([(d, Batch(2.5, 1))], "must be integers"),
        ([(d, Batch(2**70, 1))], f"rank {odd} raised"),
        ([(d, Batch(3, 3, uniform_decode=torch.ones(3, dtype=torch.bool)))], "uniform_decode must be one flag"),
        ((d, batch), "list of (Dispatcher, Batch) pairs"),
        (None, f"rank {odd} raised TypeError"),
        ([(broken, batch)], f"rank {odd} raised ZeroDivisionError"),
    ]
    for passes, words in faults:
        with pytest.raises(ValueError) as error:
            agree(passes if rank == odd else [(d, batch)])
        assert words in str(error.value)
        assert brief(agree([(d, batch)])[0]) == ("FULL", 4, 4)

    with pytest.raises(ValueError, match=r"but pass 1 has max_num_seqs [^;]*$"):
        agree([(d, batch), (make(max_num_seqs=8 + rank), batch)])
    with pytest.raises(ValueError, match=f"rank 0 raised .*; rank {odd} raised"):
        agree([(d, Batch(-1, 1))])


@world_sizes
def test_a_fault_on_one_rank_is_named_on_all_and_the_next_step_works(world_size):
    run_ranks(one_rank_is_wrong, world_size, check=True)


def ways_to_call(rank, world_size):
    spellings = [make(sizes=None, max_cudagraph_capture_size=8), make("full_and_piecewise", sizes="8,4,2,1")]
    passes = [(spellings[rank % 2], decode(rank + 1))]
    with torch.inference_mode(), torch.device("meta"):
        assert brief(agree(passes)[0]) == ("FULL", 4, 4)
    assert [brief(plan) for plan in agree(passes * MAX_PASSES)] == [("FULL", 4, 4)] * MAX_PASSES
    assert agree([]) == []

    with pytest.raises(ValueError, match="needs a CPU process group"):
        agree(passes, group=dist.new_group(backend="cuda:gloo", timeout=timedelta(seconds=20)))

    groups = [dist.new_group(ranks, timeout=timedelta(seconds=20)) for ranks in ([0, 1], [2, 3])]
    with collectives(0):
        (plan,) = agree(passes, group=groups[rank // 2])
    assert plan.tokens_across_ranks == [(2, 2), (4, 4)][rank // 2]
    with pytest.raises(ValueError, match="that this rank belongs to"):
        agree(passes, group=groups[1 - rank // 2])

    dist.barrier()
    group = weakref.ref(groups[rank // 2])
    dist.destroy_process_group(group())
    del groups
    gc.collect()
    assert group() is None


def test_other_spellings_contexts_and_subgroups():
    run_ranks(ways_to_call, 4, check=True)


def last_rank_is_killed(rank, world_size):
    passes = [(make(), decode(3))]
    agree(passes)
    dist.barrier()
    if rank == world_size - 1:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    agree(passes)


@world_sizes
def test_a_killed_rank_is_an_error_on_the_others(world_size):
    *others, killed = run_ranks(last_rank_is_killed, world_size, group_timeout=10)
    assert killed == RankDied(-signal.SIGKILL)
    for rank, error in enumerate(others):
        assert isinstance(error, RuntimeError)
        assert f"rank {rank} could not agree" in str(error)


def last_rank_is_silent(rank, world_size):
    passes = [(make(), decode(3))]
    group = dist.new_group(timeout=timedelta(seconds=2))
    agree(passes, group=group)
    if rank == world_size - 1:
        dist.barrier()
    # Neither the others' second try nor the silent rank's late call may pair up with a step that failed.
    start = time.monotonic()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"did not call agree within the group's timeout.*Batch\(0, 0\)"):
            agree(passes, group=group)
    assert time.monotonic() - start < 15
    if rank != world_size - 1:
        dist.barrier()


@world_sizes
def test_a_silent_rank_is_an_error_within_the_groups_timeout(world_size):
    run_ranks(last_rank_is_silent, world_size, check=True)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        agree([(make(), decode(3))])
