"""Installed outside the checkout, the backend is found by name with no import, and the README's example runs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.serving.server import Chat, running, save_chat_model
from tests.serving.test_generate_batch import supported
from tests.test_docs import blocks

ROOT = Path(__file__).parent.parent
PROGRAM = """
import sys, torch

model, x = torch.nn.Linear(4, 4), torch.randn(3, 4)
fast = torch.compile(model, backend="cgbackend", options={"compiler": "eager"})
with torch.no_grad():
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x))
with sys.modules["cgbackend"].warming_up():
    assert sys.modules["cgbackend.kernels.cpu.native"].load() is not None  # so its sources were installed
print(sys.modules["cgbackend"].stats().steps["PIECEWISE"])
for name in ("cgbackend", "cgbackend.passes.lower", "cgbackend.kernels.paged"):
    print(sys.modules[name].__file__)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def copy_source(source):
    for folder in ("cgbackend", "passes", "kernels"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.slow)])
def site(request, tmp_path_factory):
    """A folder with the package installed in it, and no source to fall back on."""
    route, tmp_path = request.param, tmp_path_factory.mktemp("install")
    source, site, pip = tmp_path / "source", tmp_path / "site", (sys.executable, "-m", "pip", "-q")
    copy_source(source)
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost")
        for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *command)
        requirement = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, requirement)
    shutil.rmtree(source)
    return site


def run_installed(program, site):
    return run(sys.executable, "-c", program, cwd=site, env=os.environ | {"PYTHONPATH": str(site)})


@pytest.mark.hub
@pytest.mark.inductor
def test_the_readme_s_example(site):
    output = run_installed("".join(blocks(ROOT / "README.md")) + "print(cgbackend.__file__)", site)
    assert output.startswith("The capital of France is ")
    assert "Verdict: 90% of steps ran FULL" in output
    assert Path(output.splitlines()[-1]).is_relative_to(site)


@supported
@pytest.mark.inductor
def test_the_commands(site, tmp_path):
    """With their default options, on a tiny model."""
    command, model = site / "bin" / "cgbackend", save_chat_model(tmp_path / "model")
    outside = {"cwd": site, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert "the same as eager's" in run(command, "demo", "--model", model, "--max-new-tokens", 4, **outside)
    with running([command, "serve", model], tmp_path / "log", **outside) as server:
        chat = Chat(server, model, "cuda" if torch.cuda.is_available() else "cpu")
        assert chat.answer("Hello") == chat.eager("Hello")
        assert chat.counts()["FULL"] >= 7


def test_the_entry_point(site):
    replays, *files = run_installed(PROGRAM, site).splitlines()
    assert replays == "1"
    assert all(Path(file).is_relative_to(site) for file in files)
    assert "cgbackend.backend:backend" in next(site.glob("*.dist-info/entry_points.txt")).read_text()


def test_a_checkout_without_symlinks_installs_and_imports(tmp_path):
    """Git on Windows writes each link as a file that holds its target."""
    source, prefix = tmp_path / "source", tmp_path / "prefix"
    copy_source(source)
    for name in ("passes", "kernels"):
        (source / "cgbackend" / name).unlink()
        (source / "cgbackend" / name).write_text(f"../{name}")
    run(sys.executable, "-m", "pip", "-q", "install", "--no-deps", "--target", prefix, source)
    assert (prefix / "cgbackend" / "kernels" / "cpu" / "launches.cpp").exists()
    replays, *files = run_installed(PROGRAM, source).splitlines()
    assert replays == "1"
    assert all(Path(file).is_relative_to(source) for file in files)


def test_importing_needs_neither_transformers_nor_the_triton_kernels():
    modules = run(sys.executable, "-c", "import sys, cgbackend; print(*sys.modules)", cwd=ROOT).split()
    assert [name for name in modules if name == "transformers" or name.startswith("cgbackend.kernels.cuda")] == []
