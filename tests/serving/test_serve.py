"""`cgbackend serve`, asked by the real `openai` client. Each answer must be that of eager's generate()."""

import contextlib
import json
import random
import socket
import string

import psutil
import pytest

from cgbackend.cli import main
from tests.serving.server import CGBACKEND, Chat, running, save_chat_model, together
from tests.serving.test_generate_batch import supported

openai = pytest.importorskip("openai")
pytestmark = [supported, pytest.mark.filterwarnings("ignore:deprecated")]  # the client says so of /v1/completions

CONTEXT = 128
OPTIONS = json.dumps({"compiler": "eager", "cudagraph_capture_sizes": [1, 4, 16, 64], "max_num_seqs": 16})
FLAGS = ("--compilation-config", OPTIONS, "--cb-block-size", 16, "--cb-num-blocks", 64, "--cb-max-batch-tokens", 64)


@pytest.fixture
def serve(tmp_path, device):
    def start(*flags, family="gpt2", **changes):
        folder = save_chat_model(tmp_path / "model", family, max_position_embeddings=CONTEXT, **changes)
        server = stack.enter_context(running([*CGBACKEND, folder, "--device", device.type, *flags], tmp_path / "log"))
        return Chat(server, folder, device)

    with contextlib.ExitStack() as stack:
        yield start


def with_json(**settings):
    return {"extra_body": {"generation_config": json.dumps(settings)}}


def test_a_batching_server(serve):
    """One test, as a server takes long to start. Its model has learned positions, so a step past them would raise."""
    chat = serve(*FLAGS)
    check_it_listens_on_loopback_only(chat)
    check_settings_of_each_request(chat)
    check_a_cancelled_request(chat)
    check_oversized_and_bad_requests(chat)
    counts = chat.counts()
    assert counts["FULL"] > 100 and counts["PIECEWISE"] and not counts["NONE"]
    assert counts["captures"] == int(chat.server.log.read_text().partition("captured ")[2].split()[0])
    assert chat.answer("beams", **with_json(num_beams=3)) == chat.eager("beams", num_beams=3) != chat.eager("beams")


def check_it_listens_on_loopback_only(chat):
    sockets = [each for process in chat.server.processes() for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} in (
        {"127.0.0.1"},
        {"127.0.0.1", "::1"},
    )


def check_settings_of_each_request(chat):
    """All at once, so each has the others in its batch."""
    greedy = chat.eager("Hello", 24)
    sampled = {"do_sample": True, "temperature": 1.5}
    cases = [
        ({}, {}),
        ({"temperature": 0, "stop": [], "logit_bias": {}}, {}),
        ({"temperature": 1.5, "seed": 1}, sampled | {"seed": 1}),
        ({"temperature": 1.5, "seed": 2}, sampled | {"seed": 2}),
        ({"temperature": 1.5, "seed": 2, "top_p": 0.5}, sampled | {"seed": 2, "top_p": 0.5}),
        ({"temperature": 1.5} | with_json(do_sample=False), {}),
        ({"frequency_penalty": 1.0}, {"repetition_penalty": 2.0}),
        ({"logit_bias": {"40": 100}}, {"sequence_bias": {(40,): 100.0}}),
        ({"stop": [greedy[5:7]]}, {"stop_strings": [greedy[5:7]]}),
        (with_json(no_repeat_ngram_size=1), {"no_repeat_ngram_size": 1}),
    ]
    expected = [chat.eager("Hello", 24, **settings) for _, settings in cases]
    assert len(set(expected)) >= 7
    assert together(*(lambda given=given: chat.answer("Hello", 24, **given) for given, _ in cases)) == expected
    streamed = together(*(lambda given=given: list(chat.pieces("Hello", 24, **given)) for given, _ in cases))
    assert list(map("".join, streamed)) == expected and len(streamed[0]) > 1
    assert chat.answer("Hello", 24, temperature=1.5) != chat.answer("Hello", 24, temperature=1.5)
    completion = chat.server.client.completions.create(model=chat.folder, prompt="Hello>", max_tokens=24)
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == (greedy, "length")


def check_a_cancelled_request(chat):
    def hang_up():
        pieces = chat.pieces("Go on", 100)
        first = next(pieces)
        pieces.close()
        return first

    first, other = together(hang_up, lambda: chat.answer("Stay", 40))
    assert chat.eager("Go on", 100).startswith(first) and other == chat.eager("Stay", 40)


def check_oversized_and_bad_requests(chat):
    def refusal(text="Hi", **settings):
        with pytest.raises(openai.APIStatusError) as caught:
            chat.answer(text, **settings)
        return caught.value

    def empty_prompt():
        with pytest.raises(openai.BadRequestError) as caught:
            chat.server.client.completions.create(model=chat.folder, prompt="")
        assert "empty" in caught.value.body["detail"]

    long_text = "x" * (CONTEXT - 6)
    good, at_the_end, oversized, negative, no_such_token, *_ = together(
        lambda: chat.answer("Unharmed", 100),
        lambda: chat.create(long_text, 50).choices[0],
        lambda: refusal("x" * CONTEXT),
        lambda: refusal(temperature=-1),
        lambda: refusal(logit_bias={"99999": 1}),
        lambda: refusal(temperature=1e-44),
        lambda: refusal(max_tokens=0),
        empty_prompt,
    )
    assert good == chat.eager("Unharmed", 100)
    assert (at_the_end.message.content, at_the_end.finish_reason) == (chat.eager(long_text, 5), "length")
    assert oversized.status_code == 400 and f"at most {CONTEXT}" in oversized.body["detail"]
    assert negative.status_code == 400 and "temperature" in negative.body["detail"]
    assert no_such_token.status_code == 400 and "99999" in no_such_token.body["detail"]


def test_without_batching_each_request_is_served_by_generate(serve):
    chat = serve("--compilation-config", OPTIONS, "--max-model-len", 16, "--no-continuous-batching")
    assert together(*[lambda: chat.answer("Hello")] * 3) == [chat.eager("Hello")] * 3
    counts = chat.counts()
    assert counts["FULL"] >= 3 * 7 and not counts["NONE"]  # a batch would share its steps


def test_a_model_that_cannot_be_batched_is_served_by_generate(serve):
    changes = {"attn_logit_softcapping": 5.0, "layer_types": ["full_attention"] * 2, "attn_implementation": "eager"}
    chat = serve("--compilation-config", OPTIONS, "--max-model-len", 16, family="gemma2", **changes)
    assert "cannot batch this model" in chat.server.log.read_text()
    assert [chat.answer("Hello"), "".join(chat.pieces("Hello"))] == [chat.eager("Hello")] * 2
    counts = chat.counts()
    assert counts["FULL"] >= 14 and not counts["NONE"]


@pytest.mark.slow
def test_several_api_servers_share_one_model(serve):
    chat = serve(*FLAGS, "--api-server-count", 2)
    answers = together(*[lambda: chat.answer("Hello", temperature=1.5, seed=1)] * 8)
    assert answers == [chat.eager("Hello", seed=1, do_sample=True, temperature=1.5)] * 8
    assert chat.counts()["FULL"]


@pytest.mark.slow
def test_a_small_cache_under_many_requests(serve):
    """The scheduler has to start requests again, and a seed must go on where it was."""
    chat, rng = serve(*FLAGS, "--cb-num-blocks", 9), random.Random(0)
    texts = ["".join(rng.choices(string.ascii_letters, k=rng.randrange(1, 30))) for _ in range(24)]
    answers = together(*(lambda text=text: chat.answer(text, 60, temperature=1.5, seed=len(text)) for text in texts))
    assert answers == [chat.eager(text, 60, seed=len(text), do_sample=True, temperature=1.5) for text in texts]
    assert chat.counts()["FULL"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--compilation-config", '{"max_graph": 1}'], "did you mean max_graphs"), (["--no-such-flag"], "no-such-flag")],
)
def test_a_bad_flag_is_named(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(["serve", "unused", *arguments])
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_named_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="address already in use"):
        main(["serve", "unused", "--host", "127.0.0.1", "--port", str(taken.getsockname()[1])])
