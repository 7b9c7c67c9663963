"""A capture beside the rest of the process: a failed one, other threads, and the caller's own graphs."""

import ctypes
import gc
import threading

import pytest
import torch
from torch.testing import assert_close

import cgbackend
from cgbackend import split_op
from cgbackend.engines import engine_for
from cgbackend.engines.guard import capturing
from tests.faults.twins import Between, Net, Twins


def in_thread(fn):
    results = []
    thread = threading.Thread(target=lambda: results.append(fn()))
    thread.start()
    thread.join()
    return results[0]


def during_capture(action):
    """A model that calls `action` in the middle of a FULL capture."""

    def op(h):
        if capturing():
            action()
        return h + 1

    middle = split_op(op, filler_safe=True)
    return Between(middle=lambda self, h: middle(h))


def draw():
    return torch.rand(4, device="cuda")


def refused_wait():
    with pytest.raises(RuntimeError):
        torch.cuda.synchronize()


WAITS = {
    "stream": lambda: torch.cuda.current_stream().synchronize(),
    "device": torch.cuda.synchronize,
    "swallowed": refused_wait,
    "other thread, past torch": lambda: in_thread(ctypes.CDLL(None).cudaDeviceSynchronize),
}


@pytest.fixture(params=["default", "torch"])
def either_graph(request, monkeypatch):
    """Torch's own graphs must recover too, on a release where they are not the engine's choice."""
    if request.param == "torch":
        from cgbackend.engines.cuda_graphs import TorchGraph

        monkeypatch.setattr(engine_for(torch.device("cuda")), "graph_type", TorchGraph)


@pytest.mark.parametrize("wait", WAITS)
def test_after_an_invalidated_capture_everything_else_goes_on(wait, either_graph):
    earlier = Twins(Net(), "drop-in", "FULL", "cuda").warm()
    pool_bytes = cgbackend.stats().pool_bytes
    broken = Twins(during_capture(WAITS[wait]), "runner", "FULL", "cuda")
    assert broken.steps(3, 3, 3, 3) == ["NONE", "NONE", "PIECEWISE", "PIECEWISE"]
    assert cgbackend.stats().pool_bytes == pool_bytes
    gc.collect()
    torch.cuda.empty_cache()

    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert torch.equal(first, draw())
    assert not torch.equal(first, second)
    assert earlier.steps(3) == ["FULL"]
    Twins(Between(middle=lambda self, h: h + torch.rand_like(h)), "drop-in", "FULL", "cuda").warm()
    assert torch.ones(2).pin_memory().cuda(non_blocking=True).tolist() == [1, 1]

    reserved = torch.cuda.memory_reserved()
    torch.empty(1 << 26, dtype=torch.uint8, device="cuda")
    cgbackend.reset()
    assert torch.cuda.memory_reserved() <= reserved - pool_bytes


@pytest.mark.parametrize("graph_draws", [False, True])
def test_a_thread_that_samples_during_a_capture_gets_eagers_numbers(graph_draws):
    torch.manual_seed(1)
    expected = [draw() for _ in range(4)]

    def fn():
        ours = draw() if graph_draws else torch.ones(4, device="cuda")
        found.append(in_thread(draw))
        return ours + 0

    torch.manual_seed(1)
    found = []
    captured = engine_for(torch.device("cuda")).capture(fn)
    for _ in range(2):
        captured.replay()
        found.append(captured.result.clone() if graph_draws else draw())
    assert_close([*found, draw()], expected)


def test_a_thread_samples_without_pause_while_another_captures():
    found, stop = [], threading.Event()

    def sample():
        while not stop.is_set():
            found.append(draw())

    x, engine = torch.ones(4, device="cuda"), engine_for(torch.device("cuda"))
    torch.manual_seed(1)
    thread = threading.Thread(target=sample)
    thread.start()
    try:
        graphs = [engine.capture(lambda i=i: x + i) for i in range(30)]
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
    for i, graph in enumerate(graphs):
        graph.replay()
        assert graph.result.tolist() == [1 + i] * 4
    torch.manual_seed(1)
    assert torch.equal(torch.stack(found), torch.stack([draw() for _ in found]))


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_full_graph_that_samples_follows_eagers_stream(compiler):
    def middle(self, h):
        noise = torch.empty_like(h).exponential_() + torch.randn(h.shape, device=h.device)
        return h + noise + torch.multinomial(h.softmax(-1), 1)

    pair = Twins(Between(middle=middle), "drop-in", "FULL", "cuda", compiler=compiler)
    assert pair.steps(3, 3, 3) == ["NONE", "FULL", "FULL"]


def test_the_callers_graphs_keep_their_blas_workspace():
    a, bias = torch.randn(32, 32, device="cuda"), torch.randn(32, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # the warm-up makes the stream's workspace, outside the graph's pool
        torch.addmm(bias, a @ a, a)
    with torch.cuda.graph(graph, stream=stream):
        result = torch.addmm(bias, a @ a, a)

    Twins(Net(), "drop-in", "FULL", "cuda").warm()
    cgbackend.reset()
    others = [torch.ones(size, dtype=torch.uint8, device="cuda") for size in (1 << 20, 1 << 25)]
    a.normal_()
    graph.replay()
    assert_close(result, torch.addmm(bias, a @ a, a))
    assert all(other.min() == 1 for other in others)


def test_our_graphs_outlive_every_blas_workspace():
    for _ in range(40):  # every stream that torch hands out now has a workspace outside our pools
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.current_blas_handle()
    for _ in range(2):
        pairs = []
        for mode in ("FULL", "PIECEWISE"):
            pairs.append(Twins(Net(), "drop-in", mode, "cuda").warm())
            torch._C._cuda_clearCublasWorkspaces()  # as reduce-overhead does around each of its captures
            torch.cuda.empty_cache()
        assert [pair.steps(3) for pair in pairs] == [["FULL"], ["PIECEWISE"]]
        cgbackend.reset()


def test_resets_do_not_pile_up_workspaces():
    reserved = []
    for _ in range(4):
        Twins(Net(), "runner", "FULL", "cuda").warm()
        cgbackend.reset()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[0] + (2 << 20)
