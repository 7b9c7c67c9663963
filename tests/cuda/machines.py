"""Run a test on another machine than this process has: another card, a second one, or another allocator."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import simgpu


def under(**settings):
    """The test runs in a process with these environment variables, which CUDA and torch read once."""

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **kwargs):
            if settings.items() <= os.environ.items():
                return test(*args, **kwargs)
            if not simgpu.active() and any(name.startswith("SIMGPU") for name in settings):
                pytest.skip("needs the simulator; `make test-cuda` runs it")
            done = subprocess.run(
                [
                    sys.executable,
                    "-m",
                    "pytest",
                    "-q",
                    "--tb=short",
                    os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0],
                ],
                cwd=Path(__file__).parents[2],
                env=os.environ | settings,
                capture_output=True,
                text=True,
                timeout=900,
            )
            assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr

        return run

    return decorate
