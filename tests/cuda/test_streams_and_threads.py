"""Callers with streams of their own, and threads that wait for the device."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cgbackend
from cgbackend.graphs.watch import op_state
from cgbackend.scope.reasons import Reason
from tests import simgpu
from tests.cuda.test_capture import during_capture
from tests.faults.twins import Twins
from tests.helpers import counting
from tests.models.compare import cache_of, prompts, state, twins


def test_another_stream_keeps_the_graphs_and_waits_its_turn():
    model, plain = twins("cuda")
    cgbackend.warm_up(model, max_batch_size=1, max_length=12)
    calls = [prompts(length, device="cuda") for length in (5, 7, 6, 4)]
    streams = [torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()]
    settings = {"max_new_tokens": 5, "return_dict_in_generate": True}
    expected, found = [plain.generate(**inputs, **settings) for inputs in calls], []
    captures = cgbackend.stats().captures
    with counting() as steps, simgpu.lagging() if simgpu.active() else contextlib.nullcontext():
        for inputs, stream in zip(calls, streams, strict=True):
            with torch.cuda.stream(stream):
                found.append(model.generate(**inputs, **settings))
        torch.cuda.synchronize()
    assert steps == {"PIECEWISE": 4, "FULL": 16} and cgbackend.stats().captures == captures
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours.sequences, theirs.sequences)
        torch.testing.assert_close(state(cache_of(ours)), state(cache_of(theirs)), atol=1e-4, rtol=1e-4)


def tune_a_kernel():
    from tests.cuda.test_own_kernels import WIDTH, autotuned, tuned

    tuned.cache.clear()
    ones = torch.ones(2, WIDTH, device="cuda")
    assert autotuned(ones, ones[0]).eq(2).all()


@pytest.mark.parametrize("wait", [tune_a_kernel, torch.cuda.synchronize, torch.accelerator.synchronize])
def test_a_wait_for_the_device_spoils_no_other_threads_capture(wait, monkeypatch):
    is_waiting, started = threading.Event(), []
    torch.ones(1, device="cuda")
    cgbackend.engines.engine_for(torch.device("cuda"))
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        original = getattr(torch._C, name)
        monkeypatch.setattr(torch._C, name, lambda *args, original=original: is_waiting.set() or original(*args))

    with ThreadPoolExecutor(1) as pool:

        def start_the_other_thread():
            started.append(pool.submit(wait))
            assert is_waiting.wait(120)
            with contextlib.suppress(TimeoutError):
                started[0].exception(timeout=0.3)  # time enough for its wait to reach the driver

        monkeypatch.setattr(op_state, "_bodies", lambda node: [])  # all that Python would rule out FULL
        pair = Twins(during_capture(start_the_other_thread), "runner", "FULL", "cuda")
        assert pair.steps(3, 3, 3) == ["NONE", "FULL", "FULL"]
        started[0].result()
    assert Reason.CAPTURE_FAILED not in cgbackend.stats().reasons
