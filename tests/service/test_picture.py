"""`draw()`."""

from xml.etree import ElementTree

import pytest
import torch

import cgbackend
from cgbackend.report import picture
from tests.helpers import compiled
from tests.models.compare import prompts, twins

pytestmark = pytest.mark.usefixtures("shared_traces")

SVG = "{http://www.w3.org/2000/svg}"


def drawn(tmp_path):
    cgbackend.draw(tmp_path / "partition.svg")
    root = ElementTree.parse(tmp_path / "partition.svg").getroot()
    assert {element.tag.removeprefix(SVG) for element in root.iter()} <= {"svg", "rect", "text", "path"}
    return root, [element.text for element in root.iter(f"{SVG}text")]


def test_equal_layers_are_drawn_once(tmp_path):
    pictures = []
    for layers in (3, 6):
        cgbackend.reset()
        model = twins(layers=layers)[0]
        for _ in range(2):
            model.generate(**prompts(5), max_new_tokens=4)
        root, texts = drawn(tmp_path)
        assert f"x {layers - 1}" in texts
        assert {"Captured as FULL at 1 tokens", "Captured as PIECEWISE at 8 tokens"} <= set(texts)
        assert "Cut: attention" in texts
        pictures.append(len(root))
    assert pictures[0] == pictures[1]


def test_a_cut_has_its_cause_and_line_and_no_bar(tmp_path):
    first, second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    fast = compiled(lambda x: second(first(x).cumsum(0).flip(0)), dynamic=True)
    for _ in range(2):
        fast(torch.randn(5, 8))
    root, texts = drawn(tmp_path)
    assert "test_picture.py:" in " ".join(texts) and "Cut, since" in " ".join(texts)
    bars, cuts = (
        {r.get("y") for r in root if r.tag.endswith("rect") and r.get("fill") == fill}
        for fill in (picture.REPLAYED, picture.CUT)
    )
    assert (len(bars), len(cuts), bars & cuts) == (2, 1, set())


def test_names_stay_text(tmp_path):
    def model(x):
        return x.sin()

    name = '</text><script>a("&")</script>\x00'
    model.__code__ = model.__code__.replace(co_qualname=name)
    compiled(model)(torch.randn(4, 4))
    assert f"{name[:-1]}? on cpu" in drawn(tmp_path)[1]


def test_errors_lose_no_file(tmp_path):
    for name, error, message in [("old.svg", RuntimeError, "nothing to draw"), ("old.png", ValueError, r"\.svg")]:
        (tmp_path / name).write_text("kept")
        with pytest.raises(error, match=message):
            cgbackend.draw(tmp_path / name)
        assert (tmp_path / name).read_text() == "kept"


@pytest.mark.parametrize(
    ("rows", "runs"), [("abcbcbcd", [("a", 1), ("bc", 3), ("d", 1)]), ("aabaabaab", [("aab", 3)]), ("", [])]
)
def test_folding(rows, runs):
    assert picture.fold(rows) == runs
