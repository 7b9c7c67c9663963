"""The engine contract of cgbackend/replay/engine.py, on each device."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from cgbackend import write_kv
from cgbackend.engines import Buffer, CaptureError, engine_for
from cgbackend.engines.engine import alias
from cgbackend.engines.guard import tracked

CALLS = []


@torch.library.custom_op("conformance::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    CALLS.append("scale")
    return x * 3


scale.register_fake(torch.empty_like)


@pytest.fixture
def engine(device):
    return engine_for(device)


def vector(size):
    return Buffer((size,), (1,), torch.float32)


def test_capture_runs_python_once_and_changes_nothing(engine, device):
    state, calls = torch.zeros(4, device=device), []

    def fn():
        calls.append(1)
        state.add_(1)
        return torch.rand(4, device=device)

    torch.manual_seed(1)
    expected = torch.rand(4, device=device)
    torch.manual_seed(1)
    engine.capture(fn)
    assert calls == [1]
    assert not state.any()
    assert torch.equal(torch.rand(4, device=device), expected)


def test_each_replay_takes_effect_once_and_runs_no_python(engine, device):
    state = torch.zeros(4, device=device)
    captured = engine.capture(lambda x: scale(state.add_(x)), [vector(4)])
    CALLS.clear()
    for total in (1, 2, 3):
        captured.buffers[0].fill_(1)
        captured.replay()
        assert state.tolist() == [total] * 4
        assert captured.result.tolist() == [3 * total] * 4
    assert not CALLS


def test_addresses_scalars_and_branches_are_frozen(engine, device):
    first = torch.ones(4, device=device)
    values = {"tensor": first, "factor": 2, "negate": False}

    def fn():
        result = values["tensor"] * values["factor"]
        return -result if values["negate"] else result

    captured = engine.capture(fn)
    values.update(tensor=torch.zeros(4, device=device), factor=5, negate=True)
    first.fill_(7)
    captured.replay()
    assert captured.result.tolist() == [14] * 4


def test_a_kernel_is_one_launch_that_reads_its_tensors_on_replay(engine, device):
    k, cache = torch.ones(2, 1, 64, device=device), torch.zeros(2, 1, 4, 1, 64, device=device)
    slots = torch.full((2,), -1, device=device)
    write_kv(k, k, *cache, slots)  # the warm-up
    captured = engine.capture(lambda: write_kv(k, k, *cache, slots))
    slots.copy_(torch.tensor([-1, 2]))
    captured.replay()
    assert cache[0, 0, :, 0, 0].tolist() == [0, 0, 1, 0]


def test_replays_advance_the_generator_and_reseeding_repeats_them(engine, device):
    captured = engine.capture(lambda: torch.rand(8, device=device))

    def draws():
        torch.manual_seed(3)
        return [(captured.replay(), captured.result.clone())[1] for _ in range(2)]

    first, again = draws(), draws()
    assert not torch.equal(*first)
    assert_close(first, again)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: bool(x[0]),
        lambda x: x[x > 0],
        torch.nonzero,
    ],
    ids=["item", "tolist", "numpy", "bool", "mask", "nonzero"],
)
def test_a_host_read_raises_and_leaves_the_engine_usable(engine, device, read):
    x = torch.ones(4, device=device)
    with pytest.raises(CaptureError, match="on the host"):
        engine.capture(lambda: read(x + 1))
    assert x.tolist() == [1] * 4
    captured = engine.capture(lambda: x + 1)
    captured.replay()
    assert captured.result.tolist() == [2] * 4


def test_an_interrupt_undoes_every_patch(engine, device):
    def fn():
        torch.ones(2, device=device)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.capture(fn)
    assert "tolist" not in vars(torch.Tensor)
    assert gc.isenabled()
    assert not engine.unavailable()


def test_other_threads_may_read_during_a_capture(engine, device):
    x, seen = torch.ones(2), []

    def fn():
        thread = threading.Thread(target=lambda: seen.append((x + 1).tolist()))
        thread.start()
        thread.join()
        return torch.ones(2, device=device), engine.unavailable()

    assert engine.capture(fn).result[1]
    assert seen == [[2, 2]]


def test_memory_does_not_grow_with_the_number_of_sizes(engine, device):
    def capture(size):
        captured = engine.capture(lambda x: ((x + 1) * 2).sin(), [vector(size)])
        return captured.replay, alias(captured.buffers[0]), alias(captured.result)

    graphs = [capture(1 << 22)]
    largest = engine.pool_bytes()
    graphs += [capture(n << 18) for n in range(15, 4, -1)]
    assert 0 < engine.pool_bytes() <= 1.5 * largest
    for replay, x, y in graphs:
        x.fill_(1)
        replay()
        assert_close(y, torch.full_like(y, 4).sin())


def test_a_result_that_is_held_is_not_overwritten(engine, device):
    first = engine.capture(lambda: torch.full((64,), 1.0, device=device))
    second = engine.capture(lambda: torch.full((64,), 2.0, device=device) + 1)
    first.replay()
    second.replay()
    assert (first.result.unique().tolist(), second.result.unique().tolist()) == ([1], [3])


def test_a_graph_keeps_no_input_alive(engine, device):
    tensors = [torch.ones(1024, device=device)]
    storage = weakref.ref(tensors[0].untyped_storage())
    captured = engine.capture(lambda: tensors[0].add_(1) * 2)
    tensors.clear()
    assert storage() is None
    assert captured.result.shape == (1024,)


def test_tensors_that_an_op_finds_for_itself_are_reported(engine, device):
    read, written, given = (torch.ones(4, device=device) for _ in range(3))
    captured = engine.capture(lambda: tracked(lambda x: written.add_(x * read), given))
    assert captured.hidden == {read.untyped_storage(): False, written.untyped_storage(): True}


@pytest.mark.parametrize("inference", [False, True])
def test_composite_and_multi_output_ops(engine, device, inference):
    x, weight = torch.randn(2, 2, 8, 16, device=device), torch.randn(16, 16, device=device)

    def fn():
        y = F.layer_norm(F.scaled_dot_product_attention(x, x, F.linear(x, weight), is_causal=True), (16,))
        return *y.topk(3), *torch.cat(y.transpose(1, 2).reshape(2, -1).chunk(2, 1)).unbind()

    with torch.inference_mode(inference):
        fn()
        captured = engine.capture(fn)
    x.normal_()
    captured.replay()
    assert_close(captured.result, fn())


@pytest.mark.inductor
def test_inductors_launches_are_recorded(engine, device):
    x, weight, state = (torch.randn(8, 8, device=device) for _ in range(3))

    def fn(x, state):
        return (state.add_(x.sin()) @ weight).relu().sum(-1)

    fast = torch.compile(fn, backend="inductor")
    fast(x, state)
    before = state.clone()
    captured = engine.capture(lambda: fast(x, state))
    assert torch.equal(state, before)
    x.normal_()
    captured.replay()
    assert_close((captured.result, state), (fn(x, before), before))


def test_the_cpu_pool_shows_a_read_of_memory_that_was_never_written():
    captured = engine_for(torch.device("cpu")).capture(lambda: (torch.zeros(4) + 1).sum() + torch.empty(4))
    captured.replay()
    assert captured.result.isnan().all()
