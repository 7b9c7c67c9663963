"""The compiler's process: calls never wait for it, its code is swapped in unseen, and it cleans up after itself."""

import io
import json
import os
import pickle
import signal
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from torch._inductor import config as inductor
from torch.testing import assert_close

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner, _torch, background
from cgbackend.graphs.store import live_entries
from cgbackend.program.recipe import Recipe
from cgbackend.scope.reasons import Reason
from tests.helpers import counting
from tests.models.compare import generate_unwatched, prompts, twins
from tests.ranks import run_ranks

pytestmark = [pytest.mark.inductor, pytest.mark.usefixtures("as_installed")]
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def compiler(monkeypatch):
    """One for this test alone."""
    new = background._Compiler()
    monkeypatch.setattr(background, "_COMPILER", new)
    cgbackend.kernels.cpu.library.load()
    yield new
    cgbackend.reset()
    if new.process is not None:
        new.signal(signal.SIGKILL)
        new.process.wait()
    new.leave()


@pytest.fixture
def nothing_compiles_here(monkeypatch):
    monkeypatch.setattr(Recipe, "compile", lambda *args, **kwargs: pytest.fail("the caller waited for the compiler"))


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for(compiler):
    """Until all is done, but not yet taken."""
    wait_until(lambda: all(job.file(compiler.spool, "done").exists() for job in compiler.waiting))


def report():
    cgbackend.explain(file := io.StringIO())
    return file.getvalue()


def noisy(x):
    return (x.sin() + 1).softmax(-1) * torch.rand_like(x[:, :1])


def smooth(x):
    return (x.sin() + 1).softmax(-1) * 3


def runner_for(function, device="cpu", **options):
    return Runner(
        function, Config(cudagraph_capture_sizes=[2], **options), {"x": PerToken(torch.float32, 4)}, device=device
    )


def step(runner, function, device="cpu"):
    """Returns the step's mode."""
    x = torch.randn(2, 4, device=device)
    with torch.random.fork_rng():
        expected = function(x), torch.rand(3, device=device)
    with counting() as steps:
        found = runner.run(Batch(2, 2, True), x=x), torch.rand(3, device=device)
    assert_close(found, expected)
    return next(iter(steps))


def test_generate_before_during_and_after_the_swap(compiler, device, nothing_compiles_here):
    model, plain = twins(device, compiler="inductor")
    call = partial(generate_unwatched, model, plain, prompts(5, device=device), do_sample=True, output_logits=True)
    assert call()[1] == {"NONE": 2, "FULL": 4}
    assert "Waiting for the compiler" in report() and "the piece from `" in report()
    assert call()[1] == {"PIECEWISE": 1, "FULL": 5}
    wait_until(lambda: compiler.waiting[0].file(compiler.spool, "done").exists())
    assert call()[1] == {"PIECEWISE": 1, "FULL": 5}
    wait_for(compiler)
    assert call()[1] == {"PIECEWISE": 1, "FULL": 5}
    assert "Waiting" not in report() and not any(entry.awaited for entry in live_entries())
    settled = cgbackend.stats()
    call()
    assert cgbackend.stats().captures == settled.captures
    assert cgbackend.stats().preparing_seconds == settled.preparing_seconds > 0


def test_a_runner_swaps_between_steps_under_the_caller_s_settings(compiler, device, nothing_compiles_here):
    """The compiler's process must take over these settings, or the caller would have to compile."""
    runner = runner_for(noisy, device)
    with inductor.patch({"cpp.min_chunk_size": 77}), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert [step(runner, noisy, device) for _ in range(3)] == ["NONE", "FULL", "FULL"]
        wait_for(compiler)
        assert [step(runner, noisy, device) for _ in range(2)] == ["FULL", "FULL"]
    assert cgbackend.stats().captures == 2 and not any(entry.awaited for entry in live_entries())


def test_code_that_arrives_during_a_call_waits_for_the_next(compiler, monkeypatch):
    model, _ = twins(compiler="inductor")
    captures = []

    def finish_all_jobs(ids, scores):
        if ids.shape[1] == 8:
            for job in compiler.waiting:
                job.file(compiler.spool, "done").write_bytes(pickle.dumps((None, "Error: no such luck")))
        captures.append(cgbackend.stats().captures)
        return scores

    model.generate(**prompts(5), max_new_tokens=8, logits_processor=[finish_all_jobs])
    assert captures == [0, 0] + [1] * 6
    model.generate(**prompts(5, batch=2, padding=1), max_new_tokens=1)
    assert not compiler.waiting


def test_code_that_arrives_between_a_warm_up_and_its_capture_is_warmed_up_too(compiler, device):
    """On a GPU a kernel may tune itself in its first run, which no capture allows."""
    model, x = torch.compile(smooth, backend="cgbackend"), torch.randn(4, 2048, device=device)
    model(x)
    wait_for(compiler)
    with counting() as steps:
        assert_close(model(x), smooth(x))
    assert steps == {"PIECEWISE": 1} and set(cgbackend.stats().reasons) == {Reason.WARM_UP}


@pytest.mark.parametrize("waits", ["capture", "warming_up"])
def test_a_warm_up_gets_the_final_code(compiler, waits):
    runner = runner_for(smooth)
    assert [step(runner, smooth) for _ in range(2)] == ["NONE", "FULL"] and compiler.waiting
    if waits == "capture":
        runner.capture(progress=False)
    else:
        with cgbackend.warming_up():
            runner.run(Batch(2, 2, True), x=torch.randn(2, 4))
    assert not compiler.waiting and not any(entry.awaited for entry in live_entries())
    assert step(runner, smooth) == "FULL"


def test_strict_orders_nothing(compiler):
    runner = runner_for(smooth, strict=True)
    assert runner.dispatcher  # which traces
    with pytest.raises(cgbackend.StrictError, match="would compile"):
        step(runner, smooth)
    assert compiler.process is None


def test_a_killed_compiler_costs_one_warning(compiler, nothing_compiles_here):
    runner = runner_for(smooth)
    step(runner, smooth)
    assert psutil.Process(compiler.process.pid).ppid() == os.getpid()
    wait_until(lambda: psutil.Process(compiler.process.pid).nice() == 19)
    compiler.process.kill()
    compiler.process.wait()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [step(runner, smooth) for _ in range(3)] == ["FULL"] * 3
        step(runner_for(noisy), noisy)
    assert len([each for each in caught if "compiler process" in str(each.message)]) == 1
    assert "whose process was lost" in report()


def test_a_failure_in_the_compiler_s_process_is_counted(compiler, caplog):
    with inductor.patch({"cpp.inject_relu_bug_TESTING_ONLY": "compile_error"}):
        runner = runner_for(function := lambda x: smooth(x).relu())
        step(runner, function)
        wait_for(compiler)
        assert step(runner, function) == "FULL"
    assert Reason.COMPILE_FAILED in cgbackend.stats().reasons and "C++ compile error" in caplog.text
    assert "Waiting" not in report()
    runner.capture(progress=False)  # which tries again, here without the fault
    assert not any(entry.awaited for entry in live_entries()) and step(runner, function) == "FULL"


def test_it_ends_when_idle_and_starts_again(compiler):
    jobs = [background.submit(pickle.dumps(os.getpid), saves=False)]
    assert compiler.process.wait(60) == 0
    jobs.append(background.submit(pickle.dumps(os.getpid), saves=False))
    wait_for(compiler)
    background.collect()
    assert len({os.getpid(), *(job.result for job in jobs)}) == 3


def test_it_stands_still_while_cuda_captures(compiler, device):
    if device.type != "cuda":
        pytest.skip("only the CUDA engine stops it")
    background.submit(pickle.dumps(partial(time.sleep, 600)), saves=False)
    child = psutil.Process(compiler.process.pid)
    engine = cgbackend.engines.engine_for(torch.empty(0, device=device).device)
    engine.capture(lambda: wait_until(lambda: child.status() == psutil.STATUS_STOPPED, 30))
    wait_until(lambda: child.status() != psutil.STATUS_STOPPED, 30)


def test_a_fork_has_a_compiler_of_its_own(compiler):
    job = background.submit(pickle.dumps(os.getppid), saves=False)
    if not (pid := os.fork()):
        try:
            wait_until(lambda: background.collect() or job.has_ended, 60)
        finally:
            os._exit(int(job.result != os.getpid()))
    assert os.waitpid(pid, 0)[1] == 0
    wait_until(lambda: background.collect() or job.has_ended, 60)
    assert job.result == os.getpid()


SCRIPT = """
import json, sys, torch, cgbackend
from cgbackend import background

def model(x):
    return (x.sin() + 1).softmax(-1) * 3

runner = cgbackend.Runner(model, {"cudagraph_capture_sizes": [2]}, {"x": cgbackend.PerToken(torch.float32, 4)})
for x in torch.randn(3, 2, 4):
    torch.testing.assert_close(runner.run(cgbackend.Batch(2, 2, True), x=x), model(x))
now, compiler = cgbackend.stats(), background._COMPILER
pid = compiler.process and compiler.process.pid
print(json.dumps([now.traces, now.compiles, now.steps["FULL"], pid, str(compiler.spool)]))
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_script(path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    return json.loads(
        subprocess.run([sys.executable, path], env=env, capture_output=True, check=True, timeout=300).stdout
    )


OUTLIVING = """
import json, threading, torch, cgbackend

def model(x):
    return (x.sin() + 1).softmax(-1) * 5

def work():
    threading.main_thread().join()
    with cgbackend.warming_up():
        runner.capture()
    for x in torch.randn(3, 2, 4):
        torch.testing.assert_close(runner.run(cgbackend.Batch(2, 2, True), x=x), model(x))
    now = cgbackend.stats()
    print(json.dumps([now.compiles, now.steps["FULL"], list(now.reasons)]))

runner = cgbackend.Runner(model, {"cudagraph_capture_sizes": [2]}, {"x": cgbackend.PerToken(torch.float32, 4)})
threading.Thread(target=work).start()
"""


def test_a_thread_that_outlives_the_main_one_compiles_and_loads(tmp_path, as_installed, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "2")
    (script := tmp_path / "script.py").write_text(OUTLIVING)
    assert [run_script(script) for _ in range(2)] == [[1, 3, []], [0, 3, []]]


def test_a_script_ends_at_once_and_its_next_run_has_the_code(tmp_path, as_installed):
    """It has no `__main__` guard."""
    (script := tmp_path / "script.py").write_text(SCRIPT)
    *counts, pid, spool = run_script(script)
    assert counts == [1, 1, 2] and not list(as_installed.glob("pieces/*/*.entry"))
    wait_until(partial(has_ended, pid), background.worker.MOST_SECONDS)
    assert not os.path.exists(spool)
    assert {path.suffix for path in as_installed.rglob("*") if path.is_file()} == {".entry"}
    assert run_script(script) == [0, 0, 2, None, "None"]


def test_it_ends_in_time_after_its_parent_in_the_middle_of_a_job(tmp_path):
    (tmp_path / "0.job").write_bytes(pickle.dumps(partial(time.sleep, 600)))
    not_its_parent = os.getppid()
    command = [sys.executable, "-P", background.worker.__file__, tmp_path, str(not_its_parent), "1"]
    subprocess.run(command, process_group=0, timeout=60)
    assert not tmp_path.exists()


def on_a_rank(rank, world_size):
    def model(x):
        torch.distributed.all_reduce(x := smooth(x))
        return x

    fast = torch.compile(model, backend="cgbackend")
    with torch.no_grad():
        for x in (torch.ones(2, 4) for _ in range(3)):
            assert_close(fast(x), smooth(x) * world_size)
    return cgbackend.stats().steps["PIECEWISE"] > 0, cgbackend.stats().compiles, background._COMPILER.process


def test_ranks_that_share_a_step_all_run_the_final_code():
    assert run_ranks(on_a_rank, 2, timeout=300, check=True) == [(True, 1, None)] * 2


def test_settings_that_another_process_cannot_take_over_are_refused():
    settings, *rest = _torch.compiler_state()
    assert _torch.adopt_compiler_state((settings, *rest))
    assert not _torch.adopt_compiler_state((sorted((dict(settings) | {"TRITON_INTERPRET": "7"}).items()), *rest))
