"""A server as a process of its own on a free port, with the real `openai` client."""

import concurrent.futures
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import tiny_model
from tests.ranks import free_port

CGBACKEND = (sys.executable, "-m", "cgbackend.cli", "serve")
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "DO_NOT_TRACK": "1"}
NO_HUB_KERNELS = {"USE_HUB_KERNELS": "0"}  # on a GPU, transformers would download them


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log: Path
    client: Any

    def processes(self):
        first = psutil.Process(self.process.pid)
        return [first, *first.children(recursive=True)]

    def memory(self):
        return sum(each.memory_info().rss for each in self.processes())

    def counts(self, keep_busy):
        """From the next line that the server logs, which it does every ten seconds unless it is idle."""
        start = self.log.stat().st_size
        keep_busy()
        deadline = time.monotonic() + 60
        while not (line := re.search(r"steps so far: (.*)\n", self.log.read_bytes()[start:].decode())):
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.2)
        counts = {name: int(count) for count, name in re.findall(r"(\d+) ([A-Z]+)", line[1])}
        return counts | {name: int(count) for name, count in re.findall(r"(\w+): (\d+)", line[1])}


@contextlib.contextmanager
def running(command, log, timeout=900, **options):
    """Yields once `/health` answers."""
    import openai

    port = free_port()
    env = options.pop("env", os.environ) | NO_TELEMETRY | NO_HUB_KERNELS
    with open(log, "wb") as output:
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)], stdout=output, stderr=output, env=env, **options
        )
    try:
        deadline = time.monotonic() + timeout
        while not _is_healthy(port):
            assert process.poll() is None and time.monotonic() < deadline, Path(log).read_text()
            time.sleep(0.2)
        url = f"http://127.0.0.1:{port}/v1"
        yield Server(process, port, Path(log), openai.OpenAI(base_url=url, api_key="-", max_retries=0, timeout=600))
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(30)
        finally:
            process.kill()


class Chat:
    """A server, and its model in this process."""

    def __init__(self, server, name, device):
        self.server, self.folder, self.tokenizer = server, name, AutoTokenizer.from_pretrained(name)
        self.plain = AutoModelForCausalLM.from_pretrained(name, use_kernels=False, dtype=torch.float32).to(device)

    def create(self, text, max_tokens=8, **settings):
        messages = [{"role": "user", "content": text}]
        return self.server.client.chat.completions.create(
            model=self.folder, messages=messages, max_tokens=max_tokens, **settings
        )

    def answer(self, text, max_tokens=8, **settings):
        return self.create(text, max_tokens, **settings).choices[0].message.content

    def pieces(self, text, max_tokens=8, **settings):
        with self.create(text, max_tokens, stream=True, **settings) as stream:
            yield from (piece for chunk in stream if chunk.choices and (piece := chunk.choices[0].delta.content))

    def eager(self, text, max_tokens=8, seed=0, **settings):
        messages = [{"role": "user", "content": text}]
        inputs = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        torch.manual_seed(seed)
        tokens = self.plain.generate(
            **inputs.to(self.plain.device), max_new_tokens=max_tokens, tokenizer=self.tokenizer, **settings
        )
        return self.tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    def counts(self):
        return self.server.counts(lambda: self.answer("a", 2))


def together(*calls):
    """Their results, from eight clients."""
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def _is_healthy(port):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
    except OSError:
        return False


def save_chat_model(folder, family="llama", **changes):
    """A tiny model with one letter for each token, so that its text shows every token. Returns the folder as text."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    letters = [*map(chr, range(32, 127)), *map(chr, range(0x100, 0x100 + 161))]
    tokens = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokens.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokens, model_input_names=["input_ids", "attention_mask"])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}>"
    tokenizer.save_pretrained(folder)
    tiny_model(family, **{"pad_token_id": None} | changes).save_pretrained(folder)
    return str(folder)
