"""`cache_dir`: what a new process finds there, and what it must not. Every start compares itself with eager."""

import hashlib
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

import cgbackend
from cgbackend import Config
from tests.faults.twins import attend, rows
from tests.helpers import counting
from tests.ranks import CONTEXT
from tests.traces.starts import generate, in_new_process, in_new_processes, run_source, serve

TRACES = 2
"""Of one generate(): the prompt's and the decode step's."""


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    assert in_new_process(generate, folder)["traces"] == TRACES
    return folder


@pytest.fixture(scope="module")
def later(filled):
    """Runs a start in one process that all these tests share. It did not fill the folder, and can load from it."""
    with ProcessPoolExecutor(1, CONTEXT) as pool:

        def start(*call):
            return pool.submit(*call).result(timeout=600)

        assert start(generate, filled)["traces"] == 0
        yield start
        assert start(generate, filled)["traces"] == 0, "a start has left a change behind, so misses prove nothing"


@pytest.fixture
def folder(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "cache")


def entries(folder):
    return sorted(folder.rglob("*.entry"))


def start_python(folder, change, device, length, **environment):
    command = [sys.executable, "-m", "tests.traces.starts", str(folder), change, device.type, str(length)]
    output = subprocess.check_output(command, env=os.environ | environment, cwd=Path(__file__).parents[2], timeout=900)
    return json.loads(output.splitlines()[-1])


@pytest.mark.inductor
def test_a_second_process_needs_no_tracing_no_compiler_and_no_other_cache(tmp_path, device):
    first = start_python(tmp_path / "cache", "nothing", device, 5, PYTHONHASHSEED="1")
    assert first["traces"] == TRACES and first["compiles"] > 0
    bare = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty"), "CXX": "no-compiler", "PYTHONHASHSEED": "2"}
    second = start_python(tmp_path / "cache", "weights", device, 11, **bare)
    assert second == {"traces": 0, "compiles": 0, "full": 3, "warnings": []}


@pytest.mark.parametrize("change", ["nothing", "weights"])
def test_a_hit(later, folder, change):
    found = later(generate, folder, change)
    assert (found["traces"], found["full"]) == (0, 3)


@pytest.mark.parametrize(
    "change",
    ["setting", "dtype", "hook", "function", "method", "torch function", "transformers' version", "torch's version"],
)
def test_a_change_is_a_miss(later, folder, change):
    assert later(generate, folder, change)["traces"] == TRACES


def generate_with_a_hook(folder, earlier_hooks):
    for _ in range(earlier_hooks):
        torch.nn.Identity().register_forward_hook(print)
    found = generate(folder, "hook", family="gpt2")
    return found["traces"], found["full"]


def test_another_family_with_a_hook_of_another_number_is_a_hit(tmp_path):
    assert [in_new_process(generate_with_a_hook, tmp_path, earlier) for earlier in (0, 3)] == [(TRACES, 3), (0, 3)]


def test_a_trace_of_replaced_code_does_not_serve_the_original(later, tmp_path):
    starts = [later(generate, tmp_path, change)["traces"] for change in ("method", "nothing", "method")]
    assert starts == [TRACES, TRACES, 0]


def test_another_option_is_a_miss(later, folder):
    assert later(generate, folder, "nothing", {"rewrites": False})["traces"] == TRACES


def test_another_device_is_a_miss(folder, device):
    if device.type == "cpu":
        pytest.skip("the folder was filled on the CPU")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # a fork cannot use CUDA
        starts = [pool.submit(generate, folder, "nothing", None, each) for each in ("cpu", device)]
        assert [start.result(timeout=600)["traces"] for start in starts] == [0, TRACES]


SOURCE = """
import torch

SHIFT = {shift}


class Model(torch.nn.Module):
    def forward(self, x):
        return (x * {factor}).tanh() + SHIFT
"""


def test_changed_source_is_a_miss(later, tmp_path):
    def start(factor=2, shift=1):
        (tmp_path / "user_model.py").write_text(SOURCE.format(factor=factor, shift=shift))
        found = later(run_source, tmp_path / "cache", str(tmp_path))
        return found["traces"], found["full"]

    assert [start(), start(), start(factor=3), start(shift=5)] == [(1, 1), (0, 1), (1, 1), (1, 1)]


def test_a_runner_finds_its_split_ops_again(later, tmp_path):
    assert in_new_process(serve, tmp_path)["traces"] == 1
    assert later(serve, tmp_path, 2).items() >= {"traces": 0, "full": 1}.items()
    assert later(serve, tmp_path, 0, "NEVER").items() >= {"traces": 1, "full": 0}.items()


def flip_a_bit(data, other):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


DAMAGE = {
    "cut short": lambda data, other: data[: len(data) // 2],
    "a flipped bit": flip_a_bit,
    "another entry": lambda data, other: other,
    "an older format": lambda data, other: data.replace(b"cgbackend 1\n", b"cgbackend 0\n", 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_entry_is_a_miss_and_is_rebuilt(later, folder, damage):
    paths = entries(folder)
    contents = [path.read_bytes() for path in paths]
    for path, data, other in zip(paths, contents, contents[1:] + contents[:1], strict=True):
        path.write_bytes(DAMAGE[damage](data, other))
    (paths[0].parent / "notes.entry").write_text("not ours")
    assert [later(generate, folder)["traces"] for _ in range(2)] == [TRACES, 0]


def test_a_folder_from_an_earlier_release_is_left_alone_and_never_read(later, folder):
    """That release's checksum did not cover the release. Its entries are put even where this one looks for its own."""
    for path in entries(folder):
        contents = path.read_bytes()[len(b"cgbackend 1\n") + 64 :]
        checksum = hashlib.sha256(f"{path.parent.name}/{path.stem}".encode() + contents).hexdigest()
        path.write_bytes(b"cgbackend 1\n" + checksum.encode() + contents)
    elsewhere = shutil.copytree(folder / "traces", folder / "traces" / ("0" * 32))
    before = [path.read_bytes() for path in entries(elsewhere)]
    starts = [later(generate, folder) for _ in range(2)]
    assert [(start["traces"], start["full"], start["warnings"]) for start in starts] == [(TRACES, 3, []), (0, 3, [])]
    assert before and [path.read_bytes() for path in entries(elsewhere)] == before


def test_processes_share_a_folder(later, tmp_path):
    in_new_processes(*[(generate, tmp_path)] * 3)
    assert len(entries(tmp_path)) == len([path for path in tmp_path.rglob("*") if path.is_file()]) == TRACES + 1
    assert len(entries(tmp_path / "native")) == 1
    assert later(generate, tmp_path)["traces"] == 0


def test_a_folder_that_cannot_be_written_gives_one_warning(later, tmp_path):
    (tmp_path / "traces").write_text("permissions would not stop root")
    found = later(generate, tmp_path)
    assert found["traces"] == TRACES
    assert len(found["warnings"]) == 1 and str(tmp_path) in found["warnings"][0]


def test_the_folder_as_people_give_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for spelling in (tmp_path / "cache", "~/cache", " cache/ ", "./cache\n"):
        assert Config(cache_dir=spelling).cache_dir == str(tmp_path / "cache")
    assert Config(cache_dir="").cache_dir is None
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a file"):
        Config(cache_dir="file")
    with pytest.raises(ValueError, match="path of a folder"):
        Config(cache_dir=True)


def layer(x, weight):
    return attend(x @ weight).tanh() @ weight


def compile_ahead(path, x, weight):
    torch._dynamo.config.enable_aot_compile = True  # off by default in torch 2.11
    options = {"compiler": "eager"}
    compiled = torch.compile(layer, backend="cgbackend", fullgraph=True, options=options)
    compiled.aot_compile(((x, weight), {})).save_compiled_function(path)


def run_ahead(path, x, weight):
    with open(path, "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    with counting() as steps:
        for _ in range(3):
            torch.testing.assert_close(loaded(x, weight), layer(x, weight))
    return steps, cgbackend.stats().traces


def test_torch_s_ahead_of_time_path_saves_what_the_backend_returns(tmp_path):
    path, inputs = str(tmp_path / "layer.pt"), (rows(3), rows(8))
    in_new_process(compile_ahead, path, *inputs)
    assert in_new_process(run_ahead, path, *inputs) == ({"NONE": 1, "PIECEWISE": 2}, 0)
