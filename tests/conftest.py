import gc
import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import cgbackend
from cgbackend.engines.cpu import CPUEngine
from cgbackend.graphs import timing
from cgbackend.kernels import contests
from cgbackend.scope.reasons import Reason
from tests import simgpu
from tests.helpers import prepare_at_once
from tests.sharing import share_traces

# pytest gives handlers to loggers that do not propagate, and torch takes a handler here as a request for costly traces.
logging.getLogger("torch.__trace").propagate = True

os.environ["CGBACKEND_CACHE_DIR"] = "off"  # for the processes that tests start, too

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


@pytest.fixture
def shared_traces(request, monkeypatch, tmp_path_factory):
    """For tests of what a trace does once it exists. Not for those of how, when or in which thread it is made."""
    base = tmp_path_factory.getbasetemp()
    run = base.parent if hasattr(request.config, "workerinput") else base  # each of xdist's workers has a subfolder
    share_traces(monkeypatch, run / "traces" / request.module.__name__)


@pytest.fixture
def as_installed(monkeypatch, tmp_path):
    """What a user gets: compiling in the background, first prompts run eagerly, and a default folder, returned here."""
    monkeypatch.setenv("CGBACKEND_CACHE_DIR", str(tmp_path / "default"))
    yield tmp_path / "default"
    cgbackend.reset()  # which withdraws the compiler's jobs


@pytest.fixture(autouse=True)
def without_delay(request, monkeypatch):
    if "as_installed" not in request.fixturenames:
        prepare_at_once(monkeypatch)


@pytest.fixture
def timed_kernels():
    """A test that takes this, or `as_installed`, gets our CUDA kernels only where they are timed faster."""


@pytest.fixture(autouse=True)
def our_kernels(request, monkeypatch):
    """The simulator has no clock, so the library's kernels would always be chosen, and ours go untested."""
    if not {"timed_kernels", "as_installed"} & set(request.fixturenames):
        monkeypatch.setattr(contests, "is_won", lambda contest: True)
        monkeypatch.setattr(contests, "is_ever_won", lambda op, device: True)
        monkeypatch.setattr(timing, "settle", lambda contest, root: None)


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


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Or each full collection would walk through torch, transformers and what earlier tests left, for half a second."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Files with real models take longest. If they came last, one core would be idle meanwhile."""
    long = {item.path for item in items if item.get_closest_marker("hub")}
    items.sort(key=lambda item: item.path not in long)
