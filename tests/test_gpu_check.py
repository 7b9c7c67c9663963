"""The GPU check keeps its deadlines, and what a part has found before one."""

import pytest

from bench import gpu_check

SLOW = """
import time
def test_quick(): pass
def test_wrong(): assert 1 == 2
def test_endless(): print("| half | 0.50 |  |  |"); time.sleep(600)
"""


def run(tmp_path, command, seconds=120):
    passed = gpu_check.run_part("part", [command], seconds, gpu_check.Output(tmp_path))
    return passed, (tmp_path / "results.md").read_text(), (tmp_path / "log.txt").read_text()


def test_a_part_is_stopped_at_its_deadline_and_keeps_what_it_found(tmp_path, monkeypatch):
    (tmp_path / "test_slow.py").write_text(SLOW)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [*gpu_check.PYTEST, "-v", "-c", "/dev/null", f"--rootdir={tmp_path}", str(tmp_path / "test_slow.py")]
    passed, results, log = run(tmp_path, command, seconds=8)
    assert not passed and "test_wrong |  |  | FAILED" in results
    assert "1 failed, 1 passed | 8 s | FAILED: stopped at its deadline" in results and "assert 1 == 2" in log


@pytest.mark.parametrize(("status", "passes"), [(0, True), (1, False), (gpu_check.NO_TESTS, False)])
def test_rows_are_kept_and_the_status_decides(status, passes, tmp_path):
    passed, results, log = run(tmp_path, ["-c", f"print('noise\\n| speed | 2.00 | >= 1 | met |'); exit({status})"])
    assert passed == passes and results.startswith("| speed | 2.00 | >= 1 | met |\n") and "part: noise" in log


def test_every_part_ends_within_eight_minutes_and_the_first_within_five():
    limits = [part.seconds + gpu_check.SECONDS_TO_STOP for part in gpu_check.PARTS.values()]
    assert limits[0] <= 300 and max(limits) < 480
