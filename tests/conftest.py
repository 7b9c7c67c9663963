import gc
import logging

import pytest
import torch
from hypothesis import HealthCheck, settings

import cgbackend
from cgbackend.engines.cpu import CPUEngine
from cgbackend.scope.reasons import Reason
from tests import simgpu

# pytest gives handlers to loggers that do not propagate, and torch takes a handler here as a request for costly traces.
logging.getLogger("torch.__trace").propagate = True

settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("quick")


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def driver_counts():
    """A function that gives the launches, waits and copies so far. Only the simulator counts them."""
    if not simgpu.active():
        pytest.skip("needs the simulator; `make test-cuda` runs it")
    return simgpu.counts


@pytest.fixture(autouse=True)
def fresh_start(request, monkeypatch):
    """Each test starts with no graphs, and the CPU pool holds NaN wherever nothing was written."""
    if request.path.parent.name in ("dispatch", "kernels"):  # these never compile
        yield
        return
    monkeypatch.setattr(CPUEngine, "poison", True)
    torch.compiler.reset()
    cgbackend.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    # A piece that fails to compile still gives right values, so no other check would notice.
    assert Reason.COMPILE_FAILED not in cgbackend.stats().reasons


def pytest_collection_finish():
    """Or each full collection would walk through all of torch and transformers, which takes half a second."""
    gc.collect()
    gc.freeze()
