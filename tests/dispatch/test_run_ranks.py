"""Every test on several ranks relies on `run_ranks` to report a failure or a hang."""

import time

import pytest

from tests.ranks import run_ranks


def fail_on_rank_one(rank, world_size):
    if rank == 1:
        pytest.fail("wrong plan")


def test_a_failure_on_any_rank_fails_the_test():
    with pytest.raises((pytest.fail.Exception, RuntimeError), match="wrong plan"):
        run_ranks(fail_on_rank_one, 2, check=True)


def hang(rank, world_size):
    time.sleep(600)


def test_a_rank_that_hangs_is_ended():
    (error,) = run_ranks(hang, 1, timeout=0.5)
    assert isinstance(error, TimeoutError)
