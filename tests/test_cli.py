import re

import pytest

from cgbackend.cli import main
from tests.helpers import save_tiny_model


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
