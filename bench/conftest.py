import gc

import pytest
import torch

import cgbackend


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    cgbackend.reset()
    gc.collect()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    assert not any("failed" in reason for reason in cgbackend.stats().reasons)
