"""Each page's Python blocks run, top to bottom, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

import cgbackend

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def case(page):
    marks = [pytest.mark.hub, pytest.mark.inductor] if "from_pretrained" in "".join(blocks(page)) else []
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if blocks(page)])
def test_snippets_run(page, tmp_path):
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(blocks(page)))
    runpy.run_path(str(script), run_name=f"snippets_of_{page.stem}")  # Dynamo remembers each module by its name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_and_option_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in (*cgbackend.__all__, *vars(cgbackend.Config())) if name not in text] == []
