"""With no `cache_dir`, work is saved in a private folder of bounded size."""

import errno
import importlib
import os
import shutil
import stat
import sys
import warnings
from pathlib import Path

import pytest
import torch

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner, _torch
from cgbackend.cache_dir import root
from cgbackend.cache_dir.folder import Folder

pytestmark = pytest.mark.usefixtures("as_installed")


def start(model=None, **options):
    """A new Runner's traces, and our warnings."""
    model = model or torch.nn.Linear(4, 4)
    runner = Runner(model, Config(compiler="eager", **options), {"input": PerToken(torch.float32, 4)})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in torch.randn(2, 3, 4):
            torch.testing.assert_close(runner.run(Batch(3, 3, True), input=x), model(x))
    assert cgbackend.stats(runner).steps["FULL"] == 1
    return cgbackend.stats(runner).traces, len([each for each in caught if "cgbackend" in str(each.message)])


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms have other places")
@pytest.mark.parametrize("variable", [None, "", " "])
def test_it_is_private_and_under_the_platform_s_cache_folder(variable, tmp_path, monkeypatch):
    monkeypatch.delenv(root.VARIABLE) if variable is None else monkeypatch.setenv(root.VARIABLE, variable)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [start(), start()] == [(1, 0), (0, 0)]
    folders = [tmp_path / "cgbackend", *(path for path in (tmp_path / "cgbackend").rglob("*") if path.is_dir())]
    assert len(folders) > 2 and {stat.S_IMODE(path.stat().st_mode) for path in folders} == {0o700}


@pytest.mark.parametrize("off", ["off", " OFF ", False])
@pytest.mark.parametrize("by", ["variable", "option"])
def test_it_can_be_turned_off(by, off, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if by == "variable":
        monkeypatch.setenv(root.VARIABLE, str(off))
    assert [start(**{"cache_dir": off} if by == "option" else {}) for _ in range(2)] == [(1, 0)] * 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["group", "others", "owner"])
def test_a_folder_that_is_not_the_user_s_alone_is_not_read(fault, as_installed, monkeypatch):
    start()
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        as_installed.chmod(0o770 if fault == "group" else 0o707)
    assert [start(), start()] == [(1, 1), (1, 0)]
    assert start(cache_dir=as_installed) == (0, 0)


def test_a_full_disk_costs_one_warning(monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(_torch, "write_atomic", refuse)
    assert [start(), start()] == [(1, 1), (1, 0)]


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(root.VARIABLE, str(tmp_path / "file" / "below"))
    assert [start(), start()] == [(1, 1), (1, 0)]


@pytest.mark.parametrize("is_named", [False, True])
def test_the_least_recently_used_entries_go_unless_the_folder_is_named(is_named, as_installed, monkeypatch):
    options = {"cache_dir": as_installed} if is_named else {}

    def traces(width):
        return start(torch.nn.Linear(4, width), **options)[0]

    assert [traces(width) for width in (5, 6, 5)] == [1, 1, 0]
    (as_installed / "notes.txt").write_text("not ours")
    shutil.rmtree(as_installed / "native", ignore_errors=True)
    monkeypatch.setattr(root, "MOST_BYTES", sum(path.stat().st_size for path in as_installed.rglob("*.entry")) + 100)
    assert [traces(width) for width in (7, 5, 6)] == [1, 0, 0 if is_named else 1]
    assert (as_installed / "notes.txt").exists()


def test_one_key_has_a_bounded_number_of_entries(monkeypatch):
    monkeypatch.setattr(root, "MOST_FOR_A_KEY", 2)
    folder = Folder(root.find_root(None), "traces", "key")
    for number, name in enumerate("abc"):
        folder.write(name, b"")
        os.utime(folder.path / f"{name}.entry", (number, number))
    assert folder.names() == ["c", "b"]


SOURCE = """
import torch

class Model(torch.nn.Module):
    def forward(self, input):
        return input * 2
"""


def test_a_source_file_is_known_by_its_module_and_contents(tmp_path, monkeypatch):
    def traces(home, source):
        Path(tmp_path, home).mkdir()
        Path(tmp_path, home, "brought_along.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / home)
        monkeypatch.delitem(sys.modules, "brought_along", raising=False)
        return start(importlib.import_module("brought_along").Model())[0]

    assert [traces("first", SOURCE), traces("moved", SOURCE), traces("edited", SOURCE.replace("2", "3"))] == [1, 0, 1]
