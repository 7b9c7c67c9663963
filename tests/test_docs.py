"""Every code block of the manual runs, and its links lead somewhere."""

import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cgbackend
from tests import simgpu
from tests.ranks import LOOPBACK_ONLY, free_port, torchrun

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INSTALLED_APART = ("litgpt", "torchao", "trl")
"""A block that imports one of these stands alone. `.ci/run` installs each, and runs that block."""


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def programs():
    """Each page's blocks are one program, from top to bottom. test_install.py runs the README's."""
    for page in PAGES[1:]:
        by_need = {}
        for block in blocks(page):
            need = next(
                (name for name in (*INSTALLED_APART, "simgpu") if re.search(rf"(import|from) {name}", block)), ""
            )
            by_need.setdefault(need, []).append(block)
        for need, parts in by_need.items():
            yield pytest.param("\n".join(parts), need, id=need or page.name)


@pytest.mark.parametrize(("program", "need"), list(programs()))
def test_python_blocks(program, need, tmp_path, monkeypatch, as_installed):
    if need in INSTALLED_APART:
        pytest.importorskip(need)
    if need == "simgpu" and not simgpu.active():
        pytest.skip("needs the simulator; `make test-cuda` runs it")
    script = tmp_path / "blocks.py"
    script.write_text(program)
    if "init_process_group" in program:
        torchrun(str(script))
    else:
        monkeypatch.chdir(tmp_path)
        with torch.enable_grad() if need == "trl" else torch.no_grad():
            runpy.run_path(str(script), run_name=tmp_path.name)  # Dynamo remembers each module by its name


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "commands", [pytest.param(block, id=page.stem) for page in PAGES for block in blocks(page, "sh")]
)
def test_shell_blocks(commands):
    """As written, but on free ports, and with `make test` cut down to one test so that it does not run itself."""
    port = free_port()
    commands = commands.replace("8000", str(port))
    env = os.environ | LOOPBACK_ONLY | {"PYTEST_ADDOPTS": "-k test_links", "PET_MASTER_PORT": str(port)}
    env["PATH"] = os.path.dirname(sys.executable) + os.pathsep + env["PATH"]
    with subprocess.Popen(["bash", "-ec", commands], cwd=ROOT, env=env, start_new_session=True) as shell:
        try:
            shell.wait(1800)
        finally:
            if shell.returncode != 0:
                os.killpg(shell.pid, signal.SIGTERM)
    assert shell.returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_is_of_a_kind_that_is_not_run(page):
    assert set(re.findall(r"^ *```(.*)", page.read_text(), re.MULTILINE)[::2]) <= {"python", "sh"}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_every_public_name_and_option_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in (*cgbackend.__all__, *vars(cgbackend.Config())) if name not in text] == []
