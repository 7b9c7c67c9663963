"""A thousand mixed requests to `cgbackend serve` with its default options, a fifth of them cancelled."""

import functools
import random

import pytest

from tests.helpers import SMOL_INSTRUCT
from tests.serving.server import CGBACKEND, Chat, running, save_chat_model, together
from tests.serving.test_generate_batch import supported

pytest.importorskip("openai")
pytestmark = [supported, pytest.mark.slow, pytest.mark.inductor]

WORDS = ("why", "does", "the", "old", "river", "freeze", "before", "a", "lake", "tell", "me", "about", "seven", "ships")


def requests(count):
    """Each is its text, its most tokens, and its settings for the client and for generate()."""
    rng = random.Random(0)
    shared = " ".join(rng.choices(WORDS, k=300))  # longer than a block, so that the scheduler shares it
    for seed in range(count):
        text = " ".join(rng.choices(WORDS, k=rng.choice([1, 4, 12, 40])))
        settings = rng.choice(
            [
                ({}, {}),
                ({}, {}),
                ({"temperature": 0.8, "seed": seed}, {"do_sample": True, "temperature": 0.8, "seed": seed}),
                ({"frequency_penalty": 0.25}, {"repetition_penalty": 1.25}),
                ({"stop": ["e"]}, {"stop_strings": ["e"]}),
            ]
        )
        yield (f"{shared} {text}" if seed % 16 == 0 else text), rng.randrange(1, 20), *settings


def ask(chat, number, text, max_tokens, settings):
    if number % 5 == 0:
        pieces = chat.pieces(text, 500, **settings)
        first = next(pieces, "")
        pieces.close()
        return first
    return (
        "".join(chat.pieces(text, max_tokens, **settings)) if number % 2 else chat.answer(text, max_tokens, **settings)
    )


@pytest.mark.parametrize("name", ["tiny", pytest.param(SMOL_INSTRUCT, marks=pytest.mark.hub, id="SmolLM2")])
def test_eager_s_text_no_new_trace_and_flat_memory(name, tmp_path):
    name, work = save_chat_model(tmp_path / "model") if name == "tiny" else name, list(requests(1000))
    with running([*CGBACKEND, name, "--device", "cpu", "--dtype", "float32"], tmp_path / "log") as server:
        chat = Chat(server, name, "cpu")
        before, answers, memory = chat.counts(), [], []
        calls = [functools.partial(ask, chat, number, *each[:3]) for number, each in enumerate(work)]
        for start in range(0, len(calls), 200):
            answers += together(*calls[start : start + 200])
            memory.append(server.memory() / 2**20)
        after = chat.counts()
        assert "0 running, 0 waiting" in server.log.read_text().rpartition("Prompts:")[2]
    print(f"\n{before=}\n{after=}\nMiB after each 200 requests: {[round(each) for each in memory]}")
    assert (after["traces"], after["captures"]) == (before["traces"], before["captures"])
    assert after["FULL"] > 100 and after["PIECEWISE"] > 100 and not after["NONE"]
    assert memory[-1] < 1.02 * memory[1]
    for number, (answer, (text, max_tokens, _, settings)) in enumerate(zip(answers, work, strict=True)):
        if number % 5 == 0:  # one piece, which may be several tokens
            assert chat.eager(text, 4 + len(answer), **settings).startswith(answer), number
        else:
            assert answer == chat.eager(text, max_tokens, **settings), number
