"""A KeyboardInterrupt at any point of a capture leaves the process as it was."""

import gc
import itertools
import sys

import pytest
import torch
from torch._inductor.output_code import CompiledFxGraph

from cgbackend.engines import Buffer, engine_for

# Python delivers a signal as a function starts, and as a call returns.
EVENTS = ("call", "return", "c_return")
PLACES = ("cgbackend", "contextlib", "torch/cuda", "_python_dispatch", "grad_mode")


def process_state():
    state = {
        "methods": [vars(torch.Tensor).get(name) for name in ("tolist", "numpy", "data_ptr")],
        "inductor": CompiledFxGraph.__call__,
        "collector": gc.isenabled(),
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "modes": torch._C._len_torch_dispatch_stack(),
        "autocast cache": torch.is_autocast_cache_enabled(),
        "lifting": torch._C._only_lift_cpu_tensors(),
    }
    return state | {"stream": torch.cuda.current_stream() if torch.cuda.is_available() else None}


def interrupted(fn, point):
    """Runs `fn` with an interrupt at its `point`-th chance of one. Returns the exception, or None if it ended first."""
    chances = itertools.count()

    def profile(frame, event, arg):
        code = frame.f_code
        in_finalizer = code.co_name == "__del__" or "weakref" in frame.f_back.f_code.co_filename
        watched = any(place in code.co_filename for place in PLACES) and "/tests/" not in code.co_filename
        if event in EVENTS and watched and not in_finalizer and next(chances) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        fn()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)
    return None


@pytest.mark.filterwarnings("error:Exception ignored .*Arena")  # the pool must not swallow an interrupt
def test_an_interrupt_at_any_point_of_a_capture_changes_nothing(device):
    engine, buffers = engine_for(device), [Buffer((4,), (1,), torch.float32)]
    engine.capture(lambda x: x + 1, buffers)
    with torch.enable_grad():
        before = process_state()
        for point in itertools.count():
            # The exception is kept, as a notebook keeps it, so nothing is undone by its frames dying.
            interrupt = interrupted(lambda: engine.capture(lambda x: x + 1, buffers), point)
            assert process_state() == before, point
            assert not engine.unavailable()
            torch.rand(2, device=device).tolist()
            captured = engine.capture(lambda x: x + 1, buffers)
            captured.buffers[0].fill_(point)
            captured.replay()
            assert captured.result.tolist() == [point + 1] * 4
            if interrupt is None:
                break
    assert point > 100
