"""Each rule of stream capture, broken. docs/cuda.md gives the source of each."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.simgpu import counts, raw
from tests.simgpu.raw import call, capturing


@pytest.fixture
def x():
    return torch.zeros(4, dtype=torch.uint8, device="cuda")


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_a_capture_runs_nothing_and_each_replay_runs_all(x):
    before = counts()
    with capturing() as capture:
        x.add_(1).mul_(2)
    assert counts() - before == {"begin": 1, "captured": 2}
    assert x.tolist() == [0] * 4
    before = counts()
    assert [capture.replay(), capture.replay()] == [raw.SUCCESS] * 2
    assert counts() - before == {"graph_launch": 2, "graph_nodes": 4}
    assert x.tolist() == [6] * 4


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: x.nonzero(),
        lambda x: torch.cuda.current_stream().synchronize(),
        lambda x: torch.cuda.current_stream().query(),
        lambda x: torch.cuda.synchronize(),
    ],
    ids=["item", "nonzero", "stream", "query", "device"],
)
def test_a_wait_during_capture_fails_and_invalidates_it(x, wait):
    wait(x)  # so that its buffers are cached, and the wait is the only breach
    with capturing(raw.RELAXED) as capture, pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        wait(x)
    assert (capture.end_error, capture.graph) == (raw.INVALIDATED, None)


@pytest.mark.parametrize("name", ["cudaEventQuery", "cudaEventSynchronize"])
def test_a_captured_event_has_no_status(name):
    with capturing(raw.RELAXED) as capture:
        assert call(name, raw.recorded_event(capture.stream)) == raw.CAPTURED_EVENT
    assert capture.end_error == raw.INVALIDATED


def test_an_invalidated_capture_refuses_work_until_it_ends(x):
    before = counts()
    with capturing() as capture:
        call("cudaStreamSynchronize", capture.stream)
        with pytest.raises(RuntimeError, match="previous error during capture"):
            x.add_(1)
    assert (counts() - before)["invalidated"] == 1
    assert raw.fill(x, 7, capture.stream) == raw.SUCCESS
    assert x.tolist() == [7] * 4


def empty_graph():
    with capturing() as capture:
        pass
    return capture.instantiate()


UNSAFE_CALLS = {
    "cudaMalloc": lambda: (ctypes.byref(ctypes.c_void_p()), 16),
    "cudaHostAlloc": lambda: (ctypes.byref(ctypes.c_void_p()), 16, 0),
    "cudaFree": lambda: (raw.create("cudaMalloc", 16),),
    "cudaFreeHost": lambda: (raw.create("cudaHostAlloc", 16, 0),),
    "cudaStreamSynchronize": lambda: (raw.new_stream(),),
    "cudaEventQuery": lambda: (raw.recorded_event(0),),
    "cudaEventSynchronize": lambda: (raw.recorded_event(0),),
    "cudaGraphExecDestroy": lambda: (empty_graph(),),
    "cublasCreate_v2": lambda: (ctypes.byref(ctypes.c_void_p()),),
}


@pytest.mark.parametrize("name", UNSAFE_CALLS)
@pytest.mark.parametrize(
    ("mode", "same_thread", "allowed"),
    [
        (raw.GLOBAL, True, False),
        (raw.GLOBAL, False, False),
        (raw.THREAD_LOCAL, True, False),
        (raw.THREAD_LOCAL, False, True),
        (raw.RELAXED, True, True),
    ],
)
def test_the_capture_mode_decides_who_may_make_an_unsafe_call(name, mode, same_thread, allowed):
    arguments = UNSAFE_CALLS[name]()
    with capturing(mode) as capture:
        error = call(name, *arguments) if same_thread else in_another_thread(call, name, *arguments)
    assert (error == raw.SUCCESS) == allowed
    assert capture.end_error == (raw.SUCCESS if allowed else raw.INVALIDATED)


def test_a_relaxed_thread_may_make_an_unsafe_call():
    """This is how torch's allocator grows during a capture."""
    mode = ctypes.c_int(raw.RELAXED)
    with capturing() as capture:
        call("cudaThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        error = call("cudaMalloc", *UNSAFE_CALLS["cudaMalloc"]())
        call("cudaThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    assert (error, capture.end_error) == (raw.SUCCESS, raw.SUCCESS)


def test_no_thread_may_wait_for_the_whole_device():
    with capturing(raw.THREAD_LOCAL) as capture:
        assert in_another_thread(call, "cudaDeviceSynchronize") == raw.UNSUPPORTED
    assert capture.end_error == raw.INVALIDATED


def test_where_a_capture_may_begin_and_end():
    assert call("cudaStreamBeginCapture", 0, raw.GLOBAL) == raw.UNSUPPORTED
    graph, other = ctypes.byref(ctypes.c_void_p()), raw.new_stream()
    with capturing() as capture:
        assert call("cudaStreamBeginCapture", capture.stream, raw.GLOBAL) == raw.ILLEGAL_STATE
        assert in_another_thread(call, "cudaStreamEndCapture", capture.stream, graph) == raw.WRONG_THREAD
        call("cudaStreamWaitEvent", other, raw.recorded_event(capture.stream), 0)
        assert call("cudaStreamEndCapture", other, graph) == raw.UNMATCHED


@pytest.mark.parametrize("joined", [True, False])
def test_a_forked_stream_must_be_joined(x, joined):
    other = raw.new_stream()
    with capturing() as capture:
        call("cudaStreamWaitEvent", other, raw.recorded_event(capture.stream), 0)
        raw.fill(x, 7, other)
        if joined:
            call("cudaStreamWaitEvent", capture.stream, raw.recorded_event(other), 0)
    assert x.tolist() == [0] * 4
    assert capture.end_error == (raw.SUCCESS if joined else raw.UNJOINED)
    if joined:
        capture.replay()
        assert x.tolist() == [7] * 4


def test_no_dependency_crosses_the_boundary_of_a_capture():
    outside = raw.recorded_event(raw.new_stream())
    with capturing() as inward:
        assert call("cudaStreamWaitEvent", inward.stream, outside, 0) == raw.ISOLATION
    with capturing() as outward:
        assert call("cudaStreamWaitEvent", 0, raw.recorded_event(outward.stream), 0) == raw.IMPLICIT
    assert inward.end_error == outward.end_error == raw.INVALIDATED


def test_work_on_another_stream_runs_at_once_and_is_not_replayed(x):
    before = counts()
    with capturing() as capture, torch.cuda.stream(torch.cuda.default_stream()):
        x.add_(1)
    capture.replay()
    assert x.tolist() == [1] * 4
    assert (counts() - before)["escaped"] == 1


def test_a_replay_freezes_host_values_and_skips_host_work():
    x, step, calls = torch.zeros(2, device="cuda"), torch.tensor(1.0), torch.zeros(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.add_(step)
        calls.add_(1)
    step.fill_(100)
    graph.replay()
    assert (x.tolist(), calls.item()) == ([1, 1], 1)


def test_a_replay_reads_the_captured_address_and_not_the_tensor():
    x = torch.ones(2, device="cuda")
    old = x.data
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = x * 2
    x.data = torch.full((2,), 5.0, device="cuda")
    old.fill_(3)
    graph.replay()
    assert y.tolist() == [6, 6]


@pytest.mark.parametrize("draw", [torch.rand_like, torch.nn.functional.dropout], ids=["rand", "dropout"])
def test_replays_draw_what_eager_calls_would(draw):
    x = torch.ones(64, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [draw(x), draw(x)]
    torch.manual_seed(1)
    expected = [draw(x).tolist() for _ in range(4)]
    torch.manual_seed(1)
    replayed = []
    for _ in range(2):
        graph.replay()
        replayed += [result.tolist() for result in results]
    assert replayed == expected
    assert len({tuple(values) for values in expected}) == 4
