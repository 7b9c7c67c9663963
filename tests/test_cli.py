import itertools
import re

import pytest
import torch

import cgbackend
from cgbackend.cli import main
from cgbackend.integrations.transformers import comparison
from tests.helpers import save_tiny_model, tiny_model


@pytest.fixture
def folder(tmp_path):
    return save_tiny_model(tmp_path)


def test_the_demo_shows_text_speeds_and_modes(folder, capsys, device):
    options = ["--max-new-tokens", "6", "--compiler", "Eager", "--device", device.type]
    main(["demo", "--model", folder, "--prompt", "[w5] [w9] [w7]", *options])
    out = capsys.readouterr().out
    assert len(re.findall(r"\[w\d+\]", out)) == 6
    assert "float32, the same as eager's" in out
    assert out.count("tokens/s") == 2
    assert "5 FULL, 1 PIECEWISE, 0 NONE" in out


@pytest.mark.inductor
def test_the_comparison_is_one_table(folder, capsys, device):
    options = ["--max-new-tokens", "4", "--compiler", "eager", "--device", device.type, "--compare"]
    main(["demo", "--model", folder, "--prompt", "[w5] [w9] [w7]", *options])
    rows = dict(re.findall(r"^\| (.*) \| (.*) \|$", capsys.readouterr().out, re.MULTILINE))
    assert rows[comparison.RIGHT] == rows[comparison.FULL] == "yes"
    assert {f"Tokens a second, {name}" for name in ("eager", "cgbackend", "reduce-overhead")} <= rows.keys()
    assert {comparison.SPEED, comparison.FIRST_CALL} <= rows.keys()


def test_the_comparison_notices_wrong_tokens_and_a_weaker_mode(monkeypatch):
    def enable_another_model(model, **options):
        return cgbackend.enable(tiny_model(seed=1), **options)

    monkeypatch.setattr(comparison, "enable", enable_another_model)
    rows = comparison.compare(tiny_model(), torch.tensor([[5, 9, 7]]), 4, compiler="eager", cudagraph_mode="PIECEWISE")
    found = dict(itertools.islice(rows, 3))
    assert found[comparison.RIGHT] is found[comparison.FULL] is False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "/no/such/folder"], "cannot load --model '/no/such/folder'"),
        (["--max-new-tokens", "0"], "at least 1"),
        (["--max-new-tokens", "100000"], "limit of 2048"),
    ],
)
def test_bad_input_is_named(folder, capsys, options, message):
    with pytest.raises(SystemExit):
        main(["demo", "--model", folder, *options])
    assert message in capsys.readouterr().err
