import gc

import pytest
import torch

import cgbackend
from tests.helpers import prepare_at_once


@pytest.fixture
def shared_folder(fresh_start, monkeypatch, tmp_path_factory):
    """For benchmarks of warm calls, which need not each trace the same model."""
    monkeypatch.setenv("CGBACKEND_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "shared"))


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    """In this process, benchmarks time the final code. Those of the first run start processes of their own."""
    monkeypatch.setenv("CGBACKEND_CACHE_DIR", "off")
    prepare_at_once(monkeypatch)
    torch.compiler.reset()
    cgbackend.reset()
    gc.collect()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    assert not any("failed" in reason for reason in cgbackend.stats().reasons)
