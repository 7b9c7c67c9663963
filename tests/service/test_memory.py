"""`max_graph_bytes` and `release()`."""

import gc
import random
import weakref

import pytest
import torch

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner, split_op
from cgbackend.integrations.transformers.enabling import enabled_for
from cgbackend.scope.reasons import Reason
from tests.helpers import compiled, counting
from tests.models.compare import generate_unwatched, prompts, twins

pytestmark = pytest.mark.usefixtures("shared_traces")


def network(device):
    return torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 16)).to(device)


def call(fast, model, length):
    x = torch.randn(length, 16, device=model[0].weight.device)
    with counting() as steps:
        torch.testing.assert_close(fast(x), model(x))
    return steps


def bytes_for(model, lengths):
    """What graphs for these lengths take without a limit: the pool, and the records."""
    fast = compiled(model, dynamic=True, cudagraph_capture_sizes=lengths)
    for length in sorted(lengths * 2, reverse=True):
        call(fast, model, length)
    now = cgbackend.stats()
    cgbackend.reset()
    return now.pool_bytes, now.graph_bytes - now.pool_bytes


def test_ten_times_the_usual_number_of_shapes(device):
    model, lengths = network(device), list(range(2, 2 + 10 * len(Config().sizes)))
    pool, records = bytes_for(model, lengths[-20:])
    limit, busy = pool + records, lengths[-3:]
    fast = compiled(model, dynamic=True, cudagraph_capture_sizes=lengths, max_graph_bytes=limit)
    for length in busy[::-1] * 2:
        call(fast, model, length)
    random.Random(0).shuffle(lengths)
    for number, length in enumerate(lengths):
        call(fast, model, length)
        assert call(fast, model, length) == {"PIECEWISE": 1}
        assert cgbackend.stats().graph_bytes <= limit
        if number % 5 == 0:
            captures = cgbackend.stats().captures
            assert all(call(fast, model, each) == {"PIECEWISE": 1} for each in busy)
            assert cgbackend.stats().captures == captures
    assert cgbackend.stats().evictions >= len(lengths) - 20


def test_the_least_used_goes_and_not_the_oldest():
    model = network("cpu")
    limit = sum(bytes_for(model, [8, 9]))
    fast = compiled(model, dynamic=True, cudagraph_capture_sizes=[7, 8, 9], max_graph_bytes=limit)
    for length in [9] * 10 + [8] * 3 + [7] * 2:
        call(fast, model, length)
    assert (cgbackend.stats().captures, cgbackend.stats().evictions) == (3, 1)
    assert call(fast, model, 9) == {"PIECEWISE": 1}
    assert cgbackend.stats().captures == 3


def test_a_step_that_needs_more_by_itself_runs_uncaptured(device):
    model = network(device)
    limit = sum(bytes_for(model, [4]))
    fast = compiled(model, dynamic=True, cudagraph_capture_sizes=[4, 60_000], max_graph_bytes=limit)
    assert [set(call(fast, model, length)) for length in (4, 4, 60_000, 60_000, 60_000, 4)] == [
        {mode} for mode in ("NONE", "PIECEWISE", "NONE", "NONE", "NONE", "PIECEWISE")
    ]
    assert cgbackend.stats().reasons[Reason.TOO_MANY_BYTES] == 2
    assert cgbackend.stats().graph_bytes <= limit


@pytest.mark.parametrize(
    ("typed", "count"),
    [("2GiB", 2**31), (" 1.5 gb", 1_500_000_000), ("512M", 512_000_000), (2e9, 2 * 10**9), ("1,024", 1024)],
)
def test_the_limit_as_people_type_it(typed, count):
    assert Config(max_graph_bytes=typed).max_graph_bytes == count


@pytest.mark.parametrize("typed", [0, -1, "lots", True, "0.5", float("nan")])
def test_an_impossible_limit(typed):
    with pytest.raises(ValueError, match="max_graph_bytes"):
        Config(max_graph_bytes=typed)


def test_release_between_the_phases_of_a_training_loop(device):
    model, plain = twins(device)
    inputs = prompts(5, 2, 1, device)
    for _ in range(2):
        generate_unwatched(model, plain, inputs)
    before, shelf = cgbackend.stats(), enabled_for(model).shelf
    memory = shelf.take()
    blocks = [weakref.ref(block) for block in memory.blocks.values()]
    shelf.put(memory)
    del memory

    cgbackend.release()
    gc.collect()
    after = cgbackend.stats()
    assert blocks and not any(block() is not None for block in blocks)
    assert before.graph_bytes > 0 == after.graph_bytes == after.live_graphs == after.pool_bytes
    assert (after.steps, after.captures, after.reasons) == (before.steps, before.captures, before.reasons)

    for each in (model, plain):
        each.lm_head.weight.neg_()
    generate_unwatched(model, plain, inputs)
    assert generate_unwatched(model, plain, inputs)[1] == {"PIECEWISE": 1, "FULL": 5}
    now = cgbackend.stats()
    assert (now.traces, now.compiles, now.captures) == (before.traces, before.compiles, 2 * before.captures)


def test_a_strict_runner_goes_on_after_release(device):
    model, x = network(device), torch.randn(3, 16, device=device)
    config = Config(compiler="eager", strict=True, max_cudagraph_capture_size=4)
    runner = Runner(model, config, {"input": PerToken(torch.float32, 16)})
    runner.capture(progress=False)
    cgbackend.release()
    assert cgbackend.stats().graph_bytes == 0
    for _ in range(2):
        torch.testing.assert_close(runner.run(Batch(3, 3, True), input=x), model(x))
    assert cgbackend.stats().steps["FULL"] >= 1


def test_release_inside_a_step_is_an_error():
    should_release = []

    @split_op(support="NEVER")
    def op(x):
        if should_release:
            cgbackend.release()
        return x * 2

    fast, x = compiled(lambda x: op(x + 1) + 1), torch.ones(4, 4)
    fast(x), fast(x)
    should_release.append(True)
    with pytest.raises(RuntimeError, match="between calls"):
        fast(x)
    should_release.clear()
    assert fast(x).eq(5).all()
    assert cgbackend.stats().steps["PIECEWISE"] == 2
