"""examples/service.py, as a process of its own on a free port."""

import contextlib
import http.client
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import save_tiny_model

pytestmark = pytest.mark.inductor
MAX_LENGTH, REQUESTS, LONG_ANSWER = 300, 200, 200


class Running:
    def __init__(self, folder, process):
        self.folder, self.process = folder, psutil.Process(process.pid)
        self.port = int(process.stdout.readline().rpartition(":")[2])

    @contextlib.contextmanager
    def ask(self, method, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            connection.request(method, path, body)
            with connection.getresponse() as response:
                yield response

    def stats(self):
        with self.ask("GET", "/stats") as response:
            return json.load(response)

    def generate(self, request):
        """A cancelled request hangs up after its first word."""
        prompt, new, is_cancelled = request
        with self.ask("POST", "/generate", json.dumps({"prompt": prompt, "max_new_tokens": new})) as response:
            assert response.status == 200
            return (response.read1() if is_cancelled else response.read()).decode()


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), layers=1)
    command = [sys.executable, "-m", "examples.service", "--model", folder, "--port", "0", f"--max-length={MAX_LENGTH}"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Running(folder, process)
        finally:
            process.terminate()


def mixed_requests(seed):
    draw = random.Random(seed)
    for number in range(REQUESTS):
        is_cancelled = number % 5 == 0
        new = LONG_ANSWER if is_cancelled else draw.randint(1, 12)
        length = draw.choice([1, 2, draw.randint(3, 40), draw.randint(41, MAX_LENGTH - new), MAX_LENGTH - new])
        yield " ".join(f"[w{draw.randint(2, 255)}]" for _ in range(length)), new, is_cancelled


def test_under_load(service):
    plain, tokenizer = (
        AutoModelForCausalLM.from_pretrained(service.folder),
        AutoTokenizer.from_pretrained(service.folder),
    )
    before, resident, whole_steps = service.stats(), [], 0
    for seed in range(3):
        requests = list(mixed_requests(seed))
        with ThreadPoolExecutor(REQUESTS) as clients:
            texts = list(clients.map(service.generate, requests))
        resident.append(service.process.memory_info().rss)
        for (prompt, new, is_cancelled), text in zip(requests, texts, strict=True):
            ids = torch.tensor([tokenizer.encode(prompt)])
            tokens = plain.generate(ids, max_new_tokens=len(text.split()) if is_cancelled else new)
            assert text.split() == tokenizer.decode(tokens[0, ids.shape[1] :]).split()
            whole_steps += 0 if is_cancelled else new - 1

    after = service.stats()
    for name in ("traces", "compiles", "captures", "live_graphs", "graph_bytes"):
        assert after[name] == before[name], name
    assert (after["steps"]["PIECEWISE"], after["steps"]["NONE"]) == (3 * REQUESTS, 0)
    steps_if_not_cancelled = 3 * REQUESTS // 5 * (LONG_ANSWER - 1)
    assert 0 < after["steps"]["FULL"] - whole_steps < steps_if_not_cancelled / 2
    print("resident MiB after each round:", [round(each / 2**20, 1) for each in resident])
    assert resident[2] - resident[0] < 8 * 2**20


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{", "Expecting"),
        (b"\xff\xff{", "decode"),
        ("[]", "send JSON"),
        ('{"prompt": " "}', "empty"),
        ('{"prompt": "\\ud800"}', "surrogates"),
        ('{"prompt": "[w3]", "max_new_tokens": 0}', "at least 1"),
        ('{"prompt": "[w3]", "max_new_tokens": 300}', "limit of 300"),
        ('{"prompt": "[w3]", "temperature": 1}', "unknown fields: temperature"),
        (None, "Content-Length"),
    ],
)
def test_a_bad_request_is_named(service, body, message):
    with service.ask("POST", "/generate", body) as response:
        assert response.status == 400
        assert message in json.load(response)["error"]


def test_the_default_length_fits_beside_a_long_prompt(service):
    with service.ask("POST", "/generate", json.dumps({"prompt": "[w3] " * (MAX_LENGTH - 4)})) as response:
        assert len(response.read().split()) == 4
