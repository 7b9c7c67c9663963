"""Imports run from the top of docs/architecture.md's table to the bottom, and never in a circle."""

import ast
import graphlib
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def modules():
    """The path of each module, by its name inside the package."""
    folders = {"": ROOT / "cgbackend", "passes": ROOT / "passes", "kernels": ROOT / "kernels"}
    found = {}
    for prefix, folder in folders.items():
        for directory, _, names in os.walk(folder):
            for path in (Path(directory, name) for name in names if name.endswith(".py")):
                parts = [prefix, *path.relative_to(folder).with_suffix("").parts]
                found[".".join(part for part in parts if part not in ("", "__init__"))] = path
    return found


def imports(source, known):
    """Wherever they stand: also inside functions, and under TYPE_CHECKING."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    ours = [name.removeprefix("cgbackend").lstrip(".") for name in names if name.partition(".")[0] == "cgbackend"]
    return {name if name in known else name.rpartition(".")[0] for name in ours}


def levels():
    table = (ROOT / "docs" / "architecture.md").read_text().partition("## Layout\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\|([^|]*)\|", table, re.M)
    rows = {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)}
    return rows | {"": rows["__init__"]}


def check(graph):
    level = levels()
    for name, imported in graph.items():
        upward = [other for other in imported if level[other.partition(".")[0]] < level[name.partition(".")[0]]]
        assert not upward, f"{name} imports upward"
    graphlib.TopologicalSorter(graph).prepare()


@pytest.fixture(scope="module")
def graph():
    known = modules()
    return {name: imports(path.read_text(), known) for name, path in known.items()}


def test_no_import_runs_upward_or_in_a_circle(graph):
    assert {"passes.lower", "kernels.cuda.decode", "graphs.watch.reads"} <= graph.keys()
    check(graph)


def test_either_would_be_noticed(graph):
    for_types = imports("if TYPE_CHECKING:\n    from cgbackend.graphs.executor import Executor", graph)
    with pytest.raises(AssertionError, match="scope imports upward"):
        check(graph | {"scope": for_types})
    with pytest.raises(graphlib.CycleError):
        check(graph | {"graphs.store": for_types})
