"""A small text service on loopback. It warms up, streams tokens and serves its counters.

python -m examples.service
curl -N 127.0.0.1:8000/generate -d '{"prompt": "The capital of France is", "max_new_tokens": 20}'
curl 127.0.0.1:8000/stats
"""

import argparse
import contextlib
import dataclasses
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import cgbackend

MAX_BODY_BYTES = 2**20
DEFAULT_NEW_TOKENS = 32


class Service(ThreadingHTTPServer):
    """Each connection has a thread, and `workers` of them generate at one time. The others wait their turn."""

    request_queue_size = 256

    def __init__(self, model: Any, tokenizer: Any, port: int, max_length: int, workers: int, **options: Any) -> None:
        self.model, self.tokenizer, self.max_length = model, tokenizer, max_length
        self.workers = ThreadPoolExecutor(workers)
        super().__init__(("127.0.0.1", port), Handler)  # before the warm-up, in case the port is taken
        cgbackend.enable(model, strict=True, **options)
        cgbackend.warm_up(model, max_batch_size=1, max_length=max_length, threads=workers, do_sample=False)

    def read_request(self, body: bytes) -> tuple[list[int], int]:
        """The prompt's tokens, and the most to add. Raises ValueError for anything that the warm-up did not cover."""
        request = json.loads(body)
        if not isinstance(request, dict) or not isinstance(request.get("prompt"), str):
            raise ValueError('send JSON such as {"prompt": "Once upon a time", "max_new_tokens": 20}')
        if unknown := request.keys() - {"prompt", "max_new_tokens"}:
            raise ValueError(f"unknown fields: {', '.join(sorted(unknown))}")
        prompt = self.tokenizer.encode(request["prompt"].encode().decode())  # a lone surrogate raises here
        if not prompt:
            raise ValueError("the prompt is empty")
        new = request.get("max_new_tokens", max(1, min(DEFAULT_NEW_TOKENS, self.max_length - len(prompt))))
        if type(new) is not int or new < 1:
            raise ValueError(f"max_new_tokens must be a whole number of at least 1; got {new!r}")
        if len(prompt) + new > self.max_length:
            raise ValueError(f"{len(prompt)} prompt tokens and {new} new ones exceed the limit of {self.max_length}")
        return prompt, new

    def generate(self, prompt: list[int], new: int, send: Callable[[str], None]) -> None:
        ids = torch.tensor([prompt], device=self.model.device)
        settings = {"max_new_tokens": new, "do_sample": False, "streamer": Streamer(self.tokenizer, send)}
        self.workers.submit(self.model.generate, ids, attention_mask=torch.ones_like(ids), **settings).result()


class Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, send: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.send = send

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self.send(text)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = 30  # a client that stops reading gives up its worker
    server: Service

    def do_GET(self) -> None:
        if self.path == "/stats":
            self.answer(200, dataclasses.asdict(cgbackend.stats(self.server.model)))
        else:
            self.answer(404, {"error": "use GET /stats or POST /generate"})

    def do_POST(self) -> None:
        if self.path != "/generate":
            return self.answer(404, {"error": "use GET /stats or POST /generate"})
        try:
            length = int(self.headers.get("Content-Length", 0))
            if not 0 < length <= MAX_BODY_BYTES:
                raise ValueError(f"the body must have 1 to {MAX_BODY_BYTES} bytes, and a Content-Length")
            prompt, new = self.server.read_request(self.rfile.read(length))
        except ValueError as error:
            return self.answer(400, {"error": str(error)})
        with contextlib.suppress(OSError):  # the client has gone: the streamer's write fails, which ends generate()
            self.begin(200, {"Content-Type": "text/plain; charset=utf-8", "Transfer-Encoding": "chunked"})
            self.server.generate(prompt, new, self.send_chunk)
            self.send_chunk("")

    def begin(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()

    def answer(self, status: int, value: Any) -> None:
        self.begin(status, {"Content-Type": "application/json"})
        self.wfile.write(json.dumps(value).encode() + b"\n")

    def send_chunk(self, text: str) -> None:
        """An empty chunk marks the end, so a client can tell a whole answer from one that was cut off."""
        data = text.encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    parser.add_argument("--max-length", type=int, default=256, help="of a prompt and its answer together")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cache-dir", help="makes the next start quick")
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    args = parser.parse_args(argv)

    try:
        model: Any = AutoModelForCausalLM.from_pretrained(args.model)
        model.to("cuda" if torch.cuda.is_available() else "cpu")
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        options = {"cache_dir": args.cache_dir, "compiler": args.compiler}
        service = Service(model, tokenizer, args.port, args.max_length, args.workers, **options)
    except (OSError, OverflowError, ValueError) as error:
        parser.error(str(error))
    print(f"Serving on http://127.0.0.1:{service.server_port}", flush=True)
    with service, contextlib.suppress(KeyboardInterrupt):
        service.serve_forever()


if __name__ == "__main__":
    main()
