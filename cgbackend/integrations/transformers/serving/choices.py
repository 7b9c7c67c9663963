"""The next token of each request in a batch, as generate() would choose it with that request's settings."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, GenerationMixin, MaxLengthCriteria, StoppingCriteriaList, StopStringCriteria

from cgbackend.integrations.transformers import choosing
from cgbackend.integrations.transformers.batching import drawing
from cgbackend.kernels import sampling

KEY = "cgbackend_request"
"""Of a Request among the `logit_processor_kwargs` of its state."""


@dataclass
class Request:
    max_new_tokens: int
    eos_tokens: list[int]
    do_sample: bool
    processors: Any
    by_op: sampling.Settings | None
    """The same as the processors, if our op can do what they do. Requests with equal settings share one call of it."""
    criteria: Any
    """Those that the scheduler does not know, such as stop strings."""
    generator: torch.Generator | None
    """With a seed. It draws as if the request ran alone."""

    def __deepcopy__(self, memo: Any) -> "Request":
        """The scheduler copies a request that it has to start again, which goes on with these very objects."""
        return self


def request_for(model: Any, tokenizer: Any, prompt: list[int], settings: dict[str, Any]) -> Request | None:
    """None if the settings ask for more than one token for each step. generate() itself reads them, and may raise."""
    given = {name: value for name, value in settings.items() if value is not None}
    seed, stop_strings = given.pop("seed", None), given.pop("stop_strings", model.generation_config.stop_strings)
    ids = torch.tensor([prompt], device=model.device)
    if not 0 <= min(prompt) <= max(prompt) < len(model.get_input_embeddings().weight):
        return None
    given |= {"cache_implementation": None, "stop_strings": None}
    rows, processors, criteria, search = GenerationMixin.generate(
        model, ids, attention_mask=torch.ones_like(ids), custom_generate=_what_a_loop_gets, **given
    )
    if rows != 1 or search.get_generation_mode() not in ("greedy_search", "sample"):
        return None
    others = [each for each in criteria if type(each) not in (MaxLengthCriteria, EosTokenCriteria)]
    if stop_strings is not None:
        others.append(StopStringCriteria(tokenizer, stop_strings))
    eos, may_end = search._eos_token_tensor, choosing.shortest_length(processors) <= len(prompt)
    return Request(
        max_new_tokens=int(search.max_length) - len(prompt),
        eos_tokens=[] if eos is None else eos.tolist(),
        do_sample=bool(search.do_sample),
        processors=processors,
        by_op=choosing.settings_of(processors, search.do_sample, ids) if may_end else None,
        criteria=StoppingCriteriaList(others),
        generator=None if seed is None else torch.Generator(model.device).manual_seed(seed),
    )


def _what_a_loop_gets(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **kwargs: Any
) -> tuple[int, Any, Any, Any]:
    return len(input_ids), logits_processor, stopping_criteria, generation_config


class Chooser:
    """A batch processor's `choose`. A request whose choice raises ends with that error, and the others go on."""

    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device).manual_seed(int(torch.randint(2**62, ())))
        """For requests without a seed. The global one is left to generate(), which may have been given a seed."""

    def __call__(self, states: Sequence[Any], logits: Tensor) -> list[int]:
        noise = drawing.empty_noise(logits)
        tokens: dict[int, int] = {}
        groups: dict[Any, list[int]] = collections.defaultdict(list)
        for row, request in enumerate(map(_request, states)):
            groups[request.by_op or row].append(row)
            if request.do_sample:
                sampling.draw_noise(noise[row : row + 1], request.generator or self.generator)
        waiting = list(groups.values())
        while waiting:
            rows = waiting.pop()
            some = slice(None) if len(rows) == len(states) else rows
            try:
                tokens.update(zip(rows, _choose([states[row] for row in rows], logits[some], noise[some]), strict=True))
            except Exception as error:
                if len(rows) > 1:
                    waiting += [[row] for row in rows]
                else:
                    states[rows[0]].error, tokens[rows[0]] = f"{type(error).__name__}: {error}", 0
                    _end_at(states[rows[0]], 0)
        return [tokens[row] for row in range(len(states))]


def _choose(states: Sequence[Any], logits: Tensor, noise: Tensor) -> list[int]:
    """For one request, or for several with the same `by_op`."""
    request, seen = _request(states[0]), None
    settings = request.by_op
    if settings is None:
        logits = request.processors(_history(states[0], logits), logits.to(torch.float32, copy=True))
        settings = sampling.Settings(temperature=float(request.do_sample))
    if settings.penalty != 1:
        seen = torch.zeros_like(logits, dtype=torch.bool)
        for row, state in enumerate(states):
            seen[row].scatter_(0, _history(state, logits)[0], True)
    tokens = drawing.draw(logits, settings, noise, seen).tolist()
    for state, token in zip(states, tokens, strict=True):
        if (criteria := _request(state).criteria) and criteria(_history(state, logits, token), None):
            _end_at(state, token)
    return tokens


def _request(state: Any) -> Request:
    return state.logit_processor_kwargs[KEY]


def _history(state: Any, beside: Tensor, *more: int) -> Tensor:
    return torch.tensor([[*state.initial_tokens, *state.generated_tokens, *more]], device=beside.device)


def _end_at(state: Any, token: int) -> None:
    """The scheduler ends a request only at its length or at an eos token."""
    state._eos_token_ids.add(token)
