"""Check and time cgbackend on a GPU, the most telling part first. It needs no network and no install.

Each part is stopped at its deadline, and can be run alone: `python -m bench.gpu_check first --out results`.
Results and output go to `results.md` and `log.txt` line by line, so a run that is killed loses nothing.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

from bench.report import row

ROOT = Path(__file__).parent.parent
SECONDS_TO_STOP = 15
"""From the interrupt at a deadline, on which pytest prints its failures so far, to the kill."""
MOST_PROCESSES = 8
NO_TESTS = 5
"""pytest's status for files that have none for this device."""
CACHE_VARIABLES = ("CGBACKEND_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
PYTEST = ["-m", "pytest", "--tb=short", "-p", "no:cacheprovider"]


class Part(NamedTuple):
    """Either one command's arguments, or folders of tests, whose files are shared out among processes."""

    arguments: tuple = ()
    folders: tuple = ()
    seconds: int = 450


def benchmark(test):
    return Part((*PYTEST, "-qs", "--show-capture=no", "--benchmark-quiet", f"bench/{test}"))


PARTS = {
    "first": Part(("-m", "bench.first_look"), seconds=285),
    "capture": Part(folders=("cuda", "replay", "kernels", "passes", "runner", "dropin")),
    "models": Part(folders=("models",)),
    "faults": Part(folders=("faults", "engines", "service")),
    "serving": Part(folders=("serving", "traces", "first_calls")),
    "paged-kernel": benchmark("test_paged_attention.py"),
    "generate": benchmark("test_generate.py::test_on_a_gpu"),
    "decode": benchmark("test_gpu.py::test_decode"),
    "runner": benchmark("test_gpu.py::test_runner"),
    "prompts": benchmark("test_gpu.py::test_prompts_of_many_lengths"),
    "throughput": benchmark("test_serving.py::test_serving"),
}


def commands_of(part, device):
    files = [str(path) for folder in part.folders for path in sorted((ROOT / "tests" / folder).glob("test_*.py"))]
    count = min(os.cpu_count() or 1, MOST_PROCESSES, len(files))
    shares = [[*PYTEST, "-v", "-k", device, "-m", "not hub and not slow", *files[i::count]] for i in range(count)]
    return shares or [part.arguments]


class Output:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.lock = folder, threading.Lock()

    def log(self, line, name="log.txt"):
        with self.lock, open(self.folder / name, "a", encoding="utf-8") as file:
            print(line, file=file)

    def result(self, line):
        self.log(line, "results.md")
        print(line, flush=True)


def run_part(name, commands, seconds, output):
    """Returns whether it passed. Each part starts with empty caches, as a new user does."""
    start, tests = time.monotonic(), Counter()

    def follow(process):
        label = f"{name} {processes.index(process) + 1}" if len(commands) > 1 else name
        for line in process.stdout:
            output.log(f"{label}: {line.rstrip()}")
            if found := re.search(r"(\S+::.*) (PASSED|FAILED|ERROR|SKIPPED)\b.*%\]", line):
                with output.lock:
                    tests[found[2].lower()] += 1
                if found[2] in ("FAILED", "ERROR"):
                    output.result(row(found[1], "", "", "FAILED"))
            elif found := re.fullmatch(r"[.sF]*(\| .* \|)\n", line):  # after pytest's dots
                output.result(found[1])

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches, contextlib.ExitStack() as stack:
        env = os.environ | {each: f"{caches}/{each}" for each in CACHE_VARIABLES} | {"PYTHONUNBUFFERED": "1"}
        env |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"} if len(commands) > 1 else {}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        # A shell's background job ignores interrupts, and so would its children.
        group = {"process_group": 0, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
        processes = []
        for command in commands:
            processes.append(subprocess.Popen([sys.executable, *command], cwd=ROOT, env=env, **group, **pipes))
            stack.callback(send, processes[-1], signal.SIGKILL)
        readers = [threading.Thread(target=follow, args=(process,), daemon=True) for process in processes]
        for reader in readers:
            reader.start()
        is_in_time = wait_for(processes, start + seconds)
        if not is_in_time:
            for process in processes:
                send(process, signal.SIGINT)
            wait_for(processes, time.monotonic() + SECONDS_TO_STOP)
    for reader in readers:
        reader.join(5)
    statuses = {process.wait() for process in processes}
    has_passed = is_in_time and statuses - {NO_TESTS} == {0}
    summary = ", ".join([f"{time.monotonic() - start:.0f} s", *(f"{n} {kind}" for kind, n in sorted(tests.items()))])
    verdict = "passed" if has_passed else "FAILED" if is_in_time else "FAILED: stopped at its deadline"
    output.result(row(f"Part `{name}`", summary, f"{seconds} s", verdict))
    return has_passed


def wait_for(processes, deadline):
    try:
        for process in processes:
            process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return False
    return True


def send(process, number):
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", type=str.lower, help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--out", type=Path, default=ROOT / "bench" / "out", help="the folder; its files are added to")
    parser.add_argument("--cpu", action="store_true", help="exercise the check itself where there is no GPU")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    if args.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; `make test-cuda` runs the same tests on a simulated one")
    try:
        output = Output(args.out.expanduser())
        output.result(f"\ntorch {torch.__version__} on {'the CPU' if args.cpu else torch.cuda.get_device_name()}\n")
    except OSError as error:
        parser.error(f"cannot write to --out: {error}")
    output.result(f"{row('Measure', 'Value', 'Target', '')}\n|---|---|---|---|")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the part's processes are ended too
    parts = {name: PARTS[name] for name in args.parts or PARTS}
    device = "cpu" if args.cpu else "cuda"
    passed = [run_part(name, commands_of(part, device), part.seconds, output) for name, part in parts.items()]
    print(f"The results and the log are in {output.folder}")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
