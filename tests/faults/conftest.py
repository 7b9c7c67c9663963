import functools

import pytest

from tests.faults.twins import Twins


@pytest.fixture(params=["drop-in", "runner"])
def door(request):
    return request.param


@pytest.fixture(params=["PIECEWISE", "FULL"])
def mode(request):
    return request.param


@pytest.fixture
def twins(door, mode, device):
    """Makes Twins for each door in each mode."""
    return functools.partial(Twins, door=door, mode=mode, device=device)
