"""A rank that has done its work exits with status 0, however soon after a collective."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import LOOPBACK_ONLY


@pytest.mark.skipif(sys.platform != "linux", reason="it holds gloo's threads back with Linux's scheduler")
@pytest.mark.parametrize("way", ["refusal", "replay", "between_pieces"])
def test_a_rank_may_end_right_after_a_collective(way):
    command = [sys.executable, "-m", "tests.distributed.last_collective", way]
    env = os.environ | LOOPBACK_ONLY
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, timeout=300, check=False)
    assert ended.returncode == 0
