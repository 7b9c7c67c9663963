"""Greedy speculative decoding with a target Runner and a draft Runner: `python -m examples.speculative`.

A step is one target pass, the draft's first pass over the same rows, and k - 1 draft passes of one token a request.
"""

import argparse
import itertools
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import cgbackend
from cgbackend import Config, Runner
from cgbackend.integrations.paged import PagedModel
from examples.continuous_batching import PROMPTS, Engine, is_decode, run
from examples.eagle import EagleDraft
from examples.paging import Request, Span, multimodal_tensors


class SpeculativeEngine(Engine):
    """`draft` is an EagleDraft, or a smaller model with the same vocabulary. Both models use one block table."""

    def __init__(
        self,
        target: PagedModel,
        draft: PagedModel,
        config: Config,
        max_len: int,
        max_step_tokens: int | None = None,
        **runner_options: Any,
    ) -> None:
        self.k, self.draft, self.eagle = config.num_speculative_tokens, draft, isinstance(draft, EagleDraft)
        if self.k < 1 or target.logits_per_request != 1 + self.k:
            raise ValueError("set num_speculative_tokens=k above 0, and give the target logits_per_request=1 + k")
        if target.hidden_states != self.eagle:
            raise ValueError("the target needs hidden_states=True with an EagleDraft, and only then")
        if any(getattr(target, name) != getattr(draft, name) for name in ("num_blocks", "block_size", "dcp_size")):
            raise ValueError("the target and the draft must have the same num_blocks, block_size and dcp_group")
        super().__init__(target, config, max_len + self.k, max_step_tokens, **runner_options)
        self.draft_runner = Runner(draft, config, draft.inputs(self.pages.max_blocks), **runner_options)
        self.max_running = min(self.max_running, self.max_step_tokens // (1 + self.k))
        if not self.max_running:
            raise ValueError(f"a step of {self.max_step_tokens} tokens cannot hold one request's {1 + self.k}")
        self.guesses: dict[Request, list[int]] = {}
        self.drafted = self.accepted = 0

    def length(self, request: Request) -> int:
        return super().length(request) + self.k  # guesses are cached before they are judged

    def schedule(self) -> list[Span]:
        spans, room = [], self.max_step_tokens
        for request in self.running:
            room -= request.cached == 0  # a separate draft reads one token more of a first chunk
            if room > 0:
                tokens = request.tokens[request.cached : request.cached + room] + self.guesses.pop(request, [])
                spans.append(Span(request, request.cached, tokens))
                room -= len(tokens)
        return spans

    def execute(self, spans: list[Span]) -> None:
        decode, tensors = is_decode(spans), self.pages.tensors(spans) | multimodal_tensors(spans)
        # Every row of a verification, and the last row of a chunk.
        steps = torch.tensor([[bool(span.request.output)] for span in spans]) * torch.arange(-self.k, 1)
        tensors["logits_indices"] = tensors["logits_indices"][:, None] + steps
        result = run(self.runner, self.model, spans, decode, tensors)
        logits, hidden = result if self.eagle else (result, None)
        for span, chosen in zip(spans, logits.argmax(-1).tolist(), strict=True):
            self.accept(span, chosen)
        self.propose(spans, decode, hidden)

    def accept(self, span: Span, chosen: list[int]) -> None:
        request = span.request
        if not request.output:
            request.cached += len(span.tokens)
            if request.cached == len(request.tokens):
                request.append(chosen[0])
            return
        self.drafted += self.k
        for token, guess in itertools.zip_longest(chosen, span.tokens[1:]):
            request.append(token)
            request.cached += 1
            self.accepted += token == guess
            if token != guess or request.done:
                break

    def propose(self, spans: list[Span], decode: bool, hidden: Tensor | None) -> None:
        """The first pass keeps the rows of rejected guesses, so that it is as uniform as the verification was."""
        shift, first, picked, offset = int(self.eagle), [], [], 0
        for span in spans:
            request = span.request
            begin = span.start + 1 if self.eagle or span.start else 0
            known = request.tokens[begin : request.cached + 1]
            rejected = span.start + len(span.tokens) - request.cached
            first.append(Span(request, begin - shift, known + [0] * rejected))
            picked.append(offset + len(known) - 1)
            offset += len(known) + rejected
        tensors = self.pages.tensors(first) | {"logits_indices": torch.tensor(picked)}
        tensors |= multimodal_tensors(first, shift) if self.draft.multimodal else {}
        tokens, hidden = self.guess(first, decode, tensors, hidden)

        going = [index for index, span in enumerate(spans) if span.request.output and not span.request.done]
        guesses = {spans[index].request: [tokens[index]] for index in going}
        hidden = None if hidden is None else hidden[[picked[index] for index in going]]
        for step in range(1, self.k if going else 0):
            last = [Span(request, request.cached + step - shift, guessed[-1:]) for request, guessed in guesses.items()]
            tokens, hidden = self.guess(last, True, self.pages.tensors(last), hidden)
            for guessed, token in zip(guesses.values(), tokens, strict=True):
                guessed.append(token)
        self.guesses |= guesses

    def guess(
        self, spans: list[Span], decode: bool, tensors: dict[str, Tensor], hidden: Tensor | None
    ) -> tuple[list[int], Tensor | None]:
        result = run(
            self.draft_runner, self.draft, spans, decode, tensors | ({} if hidden is None else {"hidden": hidden})
        )
        logits, hidden = result if self.eagle else (result, None)
        return logits.argmax(-1).tolist(), hidden


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help='a model, or "eagle"')
    parser.add_argument("-k", type=int, default=3, help="tokens drafted in each step")
    parser.add_argument("--max-new-tokens", type=int, default=24)
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    args = parser.parse_args(argv)

    def load(name: str) -> Any:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model.to("cuda" if torch.cuda.is_available() else "cpu")

    config = Config(
        num_speculative_tokens=args.k,
        max_num_seqs=4,
        max_cudagraph_capture_size=4 * (1 + args.k),
        compiler=args.compiler,
    )
    tokenizer, model, eagle = AutoTokenizer.from_pretrained(args.target), load(args.target), args.draft == "eagle"
    requests = [
        Request(tokenizer.encode(prompt), args.max_new_tokens, stop_tokens=[tokenizer.eos_token_id])
        for prompt in args.prompts
    ]
    max_len = max(len(request.prompt) for request in requests) + args.max_new_tokens
    num_blocks = config.max_num_seqs * ((max_len + args.k) // 16 + 1)
    target = PagedModel(model, num_blocks, logits_per_request=1 + args.k, hidden_states=eagle)
    draft = EagleDraft(model, num_blocks) if eagle else PagedModel(load(args.draft), num_blocks)
    engine = SpeculativeEngine(target, draft, config, max_len)
    engine.runner.capture()
    engine.draft_runner.capture()
    for prompt, output in zip(args.prompts, engine.generate(requests), strict=True):
        print(f"{prompt!r} -> {tokenizer.decode(output)!r}")
    print(f"accepted {engine.accepted} of {engine.drafted} guesses; steps:", cgbackend.stats().steps)


if __name__ == "__main__":
    main()
