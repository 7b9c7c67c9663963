"""The tests on CUDA, then the GPU benchmarks, then a table. It needs no network and no install.

Each part can also be run alone, where one command may not take long: `python -m bench.gpu_check tests runner`.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench.report import load, print_table, rows

ROOT = Path(__file__).parent.parent
OUT = ROOT / "bench" / "out"
TESTS = [
    "cuda",
    "replay",
    "kernels",
    "passes",
    "dropin",
    "models",
    "runner",
    "serving",
    "faults",
    "engines",
    "traces",
    "first_calls",
]
BENCHMARKS = {
    "kernel": ["bench/test_paged_attention.py"],
    "generate": ["bench/test_generate.py::test_on_a_gpu"],
    "decode": ["bench/test_gpu.py::test_decode"],
    "runner": ["bench/test_gpu.py::test_runner"],
    "prompts": ["bench/test_gpu.py::test_prompts_of_many_lengths"],
    "serving": ["bench/test_serving.py::test_serving"],
}


def pytest(name, *arguments):
    """Returns a row of the table, and prints the end of the log on failure."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    (OUT / f"{name.replace(': ', '-')}.log").write_text(done.stdout)
    summary = done.stdout.strip().splitlines()[-1]
    print(f"{name}: {summary}" if done.returncode == 0 else done.stdout[-3000:], flush=True)
    return name, summary, "", "passed" if done.returncode == 0 else "FAILED"


def main():
    parts = ["tests", *BENCHMARKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--cpu", action="store_true", help="exercise the check itself where there is no GPU")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part {', '.join(unknown)}; choose from {', '.join(parts)}")
    if not torch.cuda.is_available() and not args.cpu:
        parser.error("torch sees no CUDA device; `make test-cuda` runs the same tests on a simulated one")
    OUT.mkdir(exist_ok=True)

    def test(folder):
        return pytest(
            f"tests: {folder}", f"tests/{folder}", "-k", "cpu" if args.cpu else "cuda", "-m", "not hub and not slow"
        )

    with ThreadPoolExecutor(2 if args.cpu else len(TESTS)) as pool:
        folders = [folder for folder in TESTS if not (args.cpu and folder == "cuda")]
        lines = list(pool.map(test, folders if "tests" in args.parts else []))
    for name in (name for name in BENCHMARKS if name in args.parts):  # one at a time, and after the tests
        results = OUT / f"gpu-{name}.json"
        line = pytest(f"benchmark: {name}", *BENCHMARKS[name], "--benchmark-quiet", f"--benchmark-json={results}")
        lines += [line] if line[-1] == "FAILED" or args.cpu else rows(load([results]))
    print(f"torch {torch.__version__} on {'the CPU' if args.cpu else torch.cuda.get_device_name()}; logs are in {OUT}")
    print_table(lines)
    return int(any(line[-1] == "FAILED" for line in lines))


if __name__ == "__main__":
    sys.exit(main())
