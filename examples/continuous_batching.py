"""Greedy continuous batching with chunked prefill, on a Runner: `python -m examples.continuous_batching`."""

import argparse
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import cgbackend
from cgbackend import Batch, Config, Runner
from cgbackend.integrations.paged import PagedModel
from examples.paging import Pages, Request, Span, multimodal_tensors

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Once upon a time, in a village at the edge of a great forest, there lived",
    "Water boils at",
]


class Engine:
    """Requests hold at most `max_len` tokens, and a step at most `max_step_tokens`: by default, the largest size."""

    def __init__(
        self,
        model: PagedModel,
        config: Config,
        max_len: int,
        max_step_tokens: int | None = None,
        **runner_options: Any,
    ) -> None:
        self.model, self.pages = model, Pages(model, max_len)
        self.runner = Runner(model, config, model.inputs(self.pages.max_blocks), **runner_options)
        self.max_step_tokens = max_step_tokens or config.sizes[-1]
        self.max_running = min(config.max_num_seqs, self.max_step_tokens)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def add(self, request: Request) -> None:
        if self.length(request) > self.pages.max_len:
            raise ValueError(f"a request needs {self.length(request)} positions, but max_len is {self.pages.max_len}")
        if request.multimodal and not self.model.multimodal:
            raise ValueError('a request has multimodal embeddings; make the PagedModel with multimodal="staged"')
        self.waiting.append(request)

    def length(self, request: Request) -> int:
        return len(request.prompt) + request.max_new_tokens

    def generate(self, requests: Iterable[Request]) -> list[list[int]]:
        """Add each request at its `arrival` step, and run until all are done."""
        requests = list(requests)
        coming, now = deque(sorted(requests, key=lambda request: request.arrival)), 0
        while coming or self.waiting or self.running:
            while coming and coming[0].arrival <= now:
                self.add(coming.popleft())
            self.step()
            now += 1
        return [request.output for request in requests]

    def step(self) -> None:
        while self.waiting and len(self.running) < self.max_running:
            if not self.pages.reserve(self.waiting[0], self.length(self.waiting[0])):
                break
            self.running.append(self.waiting.popleft())
        if self.running:
            self.execute(self.schedule())
        for request in [request for request in self.running if request.done]:
            self.running.remove(request)
            self.pages.release(request)

    def schedule(self) -> list[Span]:
        """Prompts are read in order of arrival, so the decodes come first and a prompt's chunk takes what is left."""
        spans, room = [], self.max_step_tokens
        for request in self.running:
            if tokens := request.tokens[request.cached : request.cached + room]:
                spans.append(Span(request, request.cached, tokens))
                room -= len(tokens)
        return spans

    def execute(self, spans: list[Span]) -> None:
        tensors = self.pages.tensors(spans) | multimodal_tensors(spans)
        logits = run(self.runner, self.model, spans, is_decode(spans), tensors)
        for span, token in zip(spans, logits.argmax(-1).tolist(), strict=True):
            request = span.request
            request.cached += len(span.tokens)
            if request.cached == len(request.tokens):
                request.append(token)


def is_decode(spans: list[Span]) -> bool:
    """The last token of a prompt is no decode, though its counts look like one."""
    return all(span.request.output for span in spans)


def run(runner: Runner, model: PagedModel, spans: list[Span], decode: bool, tensors: dict[str, Tensor]) -> Any:
    live = model.multimodal == "live" and "multimodal" in tensors
    return runner.run(Batch(len(tensors["input_ids"]), len(spans), decode, live), **tensors)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--max-new-tokens", type=int, default=24)
    parser.add_argument("--mode", default="FULL_AND_PIECEWISE")
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    args = parser.parse_args(argv)

    config = Config(cudagraph_mode=args.mode, max_cudagraph_capture_size=16, max_num_seqs=8, compiler=args.compiler)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    requests = [
        Request(tokenizer.encode(prompt), args.max_new_tokens, arrival=2 * index, stop_tokens=[tokenizer.eos_token_id])
        for index, prompt in enumerate(args.prompts)
    ]
    max_len = max(len(request.prompt) for request in requests) + args.max_new_tokens
    engine = Engine(PagedModel(model, num_blocks=config.max_num_seqs * (max_len // 16 + 1)), config, max_len)
    engine.runner.capture()
    for prompt, output in zip(args.prompts, engine.generate(requests), strict=True):
        print(f"{prompt!r} -> {tokenizer.decode(output)!r}")
    print("steps:", cgbackend.stats().steps)


if __name__ == "__main__":
    main()
