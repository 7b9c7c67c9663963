"""A whole generate() under `enable`, beside eager, `reduce-overhead` and the time that reading the weights takes."""

import copy
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig, StaticCache

from cgbackend import scope
from cgbackend.integrations.transformers.decode_loop import CACHE_FIELD
from cgbackend.integrations.transformers.enabling import enable
from cgbackend.report.statistics import stats

NO_TOKEN = 10**9
"""As the eos token: the stop check runs, and every call has the same length."""
RIGHT, FULL = "Each token is eager's choice, up to rounding", "Every decode step is FULL"
SPEED, FIRST_CALL = "Speed over reduce-overhead's", "First call's time over reduce-overhead's"

Row = tuple[str, bool | float]


def compare(model: Any, prompt: Tensor, new_tokens: int, rounds: int = 5, **options: Any) -> Iterator[Row]:
    """Each row comes as soon as it is known. `model` is not enabled, and stays as it is. `options` are `enable`'s."""
    settings = {"max_new_tokens": new_tokens, "do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
    settings |= {"eos_token_id": NO_TOKEN, "pad_token_id": 0}

    def generate(model: Any, **more: Any) -> Tensor:
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings, **more)

    fast, rival = enable(twin(model), **options), twin(model)
    cache, config = StaticCache(config=model.config, max_cache_len=prompt.shape[1] + new_tokens), reduce_overhead()

    def eager() -> Tensor:
        return generate(model, disable_compile=True)

    def ours() -> Tensor:
        return generate(fast)

    def theirs() -> Tensor:
        cache.reset()  # it is kept, so that its graph is too
        return generate(rival, **{CACHE_FIELD: cache}, compile_config=config)

    eager()
    our_first, first_tokens = _timed(ours, prompt.device)
    yield "First call, cgbackend, seconds", our_first
    with scope.warming_up():
        ours()
    before = Counter(stats(fast).steps)
    tokens = ours()
    yield FULL, (Counter(stats(fast).steps) - before)["FULL"] >= new_tokens - 1
    yield RIGHT, all(_is_eagers_choice(model, each, new_tokens) for each in (first_tokens, tokens))

    read, share = weight_reader(model)
    calls = {"eager": eager, "cgbackend": ours, "floor": lambda: [read() for _ in range(new_tokens)]}
    seconds = _take_turns(calls, rounds, prompt.device)
    for name in ("eager", "cgbackend"):
        yield f"Tokens a second, {name}", len(prompt) * new_tokens / seconds[name]
    yield "Speed over eager's", seconds["eager"] / seconds["cgbackend"]
    yield "Time over that of reading the weights once a token", seconds["cgbackend"] * share / seconds["floor"]

    their_first, _ = _timed(theirs, prompt.device)
    yield "First call, reduce-overhead, seconds", their_first
    yield FIRST_CALL, our_first / their_first
    theirs()
    seconds = _take_turns({"reduce-overhead": theirs, "cgbackend": ours}, rounds, prompt.device)
    yield "Tokens a second, reduce-overhead", len(prompt) * new_tokens / seconds["reduce-overhead"]
    yield SPEED, seconds["reduce-overhead"] / seconds["cgbackend"]


def as_text(value: bool | float) -> str:
    return ("yes" if value else "NO") if isinstance(value, bool) else f"{value:.2f}"


def twin(model: Any) -> Any:
    """The same weights in modules of their own, so that one contender's hooks and settings do not reach another."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def reduce_overhead() -> Any:
    """transformers compiles the decode step of a static cache this way. On the CPU it is Inductor without graphs."""
    config = CompileConfig(mode="reduce-overhead", dynamic=False)
    config._compile_all_devices = True
    return config


def weight_reader(model: Any, most_bytes: float = 2**30) -> tuple[Callable[[], Tensor], float]:
    """A function that reads as many bytes as some share of the weights have, and that share."""
    nbytes = sum(weight.nbytes for weight in model.parameters())
    numbers = torch.ones(int(min(nbytes, most_bytes)) // 4, dtype=torch.float32, device=model.device)
    return numbers.sum, numbers.nbytes / nbytes


@torch.no_grad()
def _is_eagers_choice(model: Any, tokens: Tensor, new_tokens: int) -> bool:
    """After a near tie two right answers differ for good, so eager is given these very tokens."""
    logits = model(tokens[:, :-1]).logits[:, -new_tokens:].float()
    shortfall = logits.amax(-1) - logits.gather(-1, tokens[:, -new_tokens:, None])[..., 0]
    return bool((shortfall <= max(4 * torch.finfo(model.dtype).eps, 1e-4) * logits.abs().amax(-1)).all())


def _timed(call: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start, result = time.perf_counter(), call()
    wait(device)
    return time.perf_counter() - start, result


def _take_turns(calls: Mapping[str, Callable[[], Any]], rounds: int, device: torch.device) -> dict[str, float]:
    times = [[_timed(call, device)[0] for call in calls.values()] for _ in range(rounds)]
    return dict(zip(calls, map(statistics.median, zip(*times, strict=True)), strict=True))
