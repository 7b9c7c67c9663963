"""Slow work says what it is: on a terminal, or else in the log."""

import contextlib
import logging
import os
import threading

import pytest

from cgbackend.integrations.transformers import enable, warm_up
from tests.helpers import counting, tiny_model
from tests.models.compare import prompts

ACTIVITIES = ("Tracing the model", "Compiling", "Capturing FULL at 1 tokens")


@contextlib.contextmanager
def terminal(monkeypatch):
    """Makes stderr a terminal. After the block, the list holds what was written to it."""
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = os.openpty()
    written = []

    def read():
        with contextlib.suppress(OSError):  # how Linux reports that the other end is closed
            while data := os.read(ours, 4096):
                written.append(data.decode())

    reader = threading.Thread(target=read)
    reader.start()
    with open(theirs, "w") as file, contextlib.redirect_stderr(file):
        yield written
    reader.join(10)
    os.close(ours)


def first_generate(**options):
    enable(tiny_model(layers=1), **options).generate(**prompts(5), max_new_tokens=4)


@pytest.mark.inductor
def test_a_first_generate_shows_its_work_and_then_clears_the_line(monkeypatch):
    with terminal(monkeypatch) as written:
        first_generate()
    text = "".join(written)
    assert [activity for activity in ACTIVITIES if activity not in text] == []
    assert text.endswith("\x1b[K\x1b8")


@pytest.mark.inductor
def test_off_a_terminal_it_logs(caplog, capsys):
    with caplog.at_level(logging.INFO, "cgbackend"):
        first_generate()
        warm_up(enable(tiny_model(layers=1), compiler="eager"), max_batch_size=1, max_length=2)
    assert [activity for activity in (*ACTIVITIES, "the pool holds") if activity not in caplog.text] == []
    assert "cgbackend" not in capsys.readouterr().err


def test_it_can_be_silenced(monkeypatch, caplog):
    with terminal(monkeypatch) as written, caplog.at_level(logging.INFO, "cgbackend"):
        model = enable(tiny_model(layers=1), compiler="eager", progress=False)
        assert warm_up(model, max_batch_size=1, max_length=4).graphs > 0
    assert "cgbackend" not in "".join(written)
    assert [activity for activity in ACTIVITIES if activity in caplog.text] == []


@pytest.mark.usefixtures("shared_traces")
def test_replays_are_quiet(monkeypatch):
    model = enable(tiny_model(layers=1), compiler="eager")
    with terminal(monkeypatch) as written:
        warm_up(model, max_batch_size=1, max_length=8)
    assert "Warming up decode for batch 1" in "".join(written)
    with terminal(monkeypatch) as written, counting() as steps:
        model.generate(**prompts(5), max_new_tokens=3)
    assert written == []
    assert steps == {"PIECEWISE": 1, "FULL": 2}
