"""transformers' standard logits processors and torch's draw, as one op whose settings are a tensor.

`torch.multinomial` takes the token with the largest probability over exponential noise. The op is given that noise, so
it needs no generator inside a graph, and a seed gives the tokens that it gives in eager.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cgbackend import _torch
from cgbackend.kernels import choice
from cgbackend.kernels.cpu import native
from cgbackend.ops.registry import define_kernel

RANKED_ON_CUDA = 256
"""A graph cannot size a tensor by a setting, so on CUDA the op always ranks this many tokens."""
NO_PROBABILITIES = "probability tensor contains either `inf`, `nan` or element < 0"


class Settings(NamedTuple):
    """They apply in this order, with the minimum length after the penalty. Each default has no effect."""

    penalty: float = 1.0
    temperature: float = 1.0
    """0 takes the best token."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Sampling(NamedTuple):
    seen: Tensor
    """Bool [batch, vocabulary]: the tokens that have the penalty. The op adds its choice."""
    noise: Tensor
    """[batch, vocabulary], from `draw_noise`."""
    settings: Tensor
    """Their fields, in float64."""


def noise_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type == "cpu" else torch.float32


def draw_noise(noise: Tensor, generator: torch.Generator | None = None) -> None:
    """On the CPU, only the uniform numbers behind it. Their logarithms take most of the time, and few are needed."""
    if noise.is_cuda:
        noise.exponential_(generator=generator)
    else:
        noise.uniform_(generator=generator)


def can_choose(settings: Settings, device: torch.device) -> bool:
    if device.type == "cuda":
        return settings.top_k <= RANKED_ON_CUDA and (settings.top_k > 0 or settings.top_p == 1)
    return device.type == "cpu" and (not settings.temperature or _is_noise_from_uniform())


@functools.cache
def _is_noise_from_uniform() -> bool:
    """A build of torch may take exponential noise from MKL instead."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    uniform = torch.empty(2, 64, dtype=torch.float64, device="cpu").uniform_(generator=ours)
    noise = torch.empty(2, 64, dtype=torch.float32, device="cpu").exponential_(generator=theirs)
    return torch.allclose(_exponential(uniform), noise) and torch.equal(ours.get_state(), theirs.get_state())


def _exponential(uniform: Tensor) -> Tensor:
    return uniform.neg().log1p_().neg_().float()


def _scores(logits: Tensor, rows: choice.Rows, seen: Tensor, penalty: Any) -> Tensor:
    """After the penalty and the minimum length."""
    scores = logits.float()
    scores = torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
    return choice.without_early_eos(scores, rows)


def _on_the_host(logits: Tensor, rows: choice.Rows, seen: Tensor, noise: Tensor, settings: Settings) -> Tensor:
    """For logits [batch, vocabulary]. torch's sort decides which of equal scores top-p keeps, as in eager."""
    scores = _scores(logits, rows, seen, settings.penalty)
    if not settings.temperature:
        return scores.argmax(-1)
    scores /= settings.temperature
    if not scores.amax(-1).isfinite().all():
        raise RuntimeError(NO_PROBABILITIES)
    if 0 < settings.top_k < scores.shape[1]:
        scores.masked_fill_(scores < scores.topk(int(settings.top_k)).values[:, -1:], -torch.inf)
    if settings.top_p < 1:
        rising, order = scores.sort()
        is_dropped = rising.softmax(-1).cumsum(-1) <= 1 - settings.top_p
        scores.scatter_(1, order[:, :-1], rising.masked_fill_(is_dropped, -torch.inf))
    weights = (scores - scores.amax(-1, keepdim=True)).exp_()
    return (weights.masked_fill_(weights < settings.min_p, 0) / _exponential(noise)).argmax(-1)


def _on_the_device(logits: Tensor, *state: Any) -> Tensor:
    """Nothing here reads a value on the host, or sorts the vocabulary."""
    rows, (seen, noise, settings) = choice.Rows(*state[:-3]), state[-3:]
    penalty, temperature, top_k, top_p, min_p = settings.unbind()
    scores = _scores(logits[:, -1], rows, seen, penalty) / torch.where(temperature > 0, temperature, 1)
    best = scores.topk(min(RANKED_ON_CUDA, scores.shape[1])).values
    _torch.assert_on_device(best[:, 0].isfinite().all() | (temperature == 0), NO_PROBABILITIES)
    kth = best.index_select(1, (top_k.long().clamp(1, best.shape[1]) - 1).view(1))
    weights = (scores - best[:, :1]).exp().masked_fill((scores < kth) & (top_k > 0), 0)
    is_dropped = _outside_nucleus(scores, weights, best, top_p) | (weights < min_p)
    chosen = torch.where(temperature > 0, weights.masked_fill(is_dropped, 0) / noise, scores).argmax(-1)
    return _accept(chosen, rows, seen)


def _outside_nucleus(scores: Tensor, weights: Tensor, best: Tensor, top_p: Tensor) -> Tensor:
    """Of tokens that tie at its edge the later ones stay, as CUDA's sort is stable. Some may not be in `best`."""
    share = weights.sum(-1, keepdim=True) * top_p
    ranked = (best - best[:, :1]).exp()
    edge = best.gather(1, (ranked[:, :-1].cumsum(-1) < share).sum(-1, keepdim=True))
    above, is_tied = (weights * (scores > edge)).sum(-1, keepdim=True), scores == edge
    ahead = above + (is_tied.sum(-1, keepdim=True) - is_tied.cumsum(-1)) * weights
    return ((scores < edge) | (is_tied & (ahead >= share) & (ahead > 0))) & (top_p < 1)


def _accept(chosen: Tensor, rows: choice.Rows, seen: Tensor) -> Tensor:
    report = choice.accept(rows, chosen)
    rows.too_short.sub_(1)
    seen.scatter_(1, chosen[:, None], True)
    return report


def _bind(report: Tensor, logits: Tensor, *state: Any) -> list[native.Launch]:
    rows, (seen, noise, settings), drawn = choice.Rows(*state[:-3]), state[-3:], report[0]

    def tokens_for(which: Any) -> Tensor:
        return _on_the_host(logits[which, -1], rows, seen[which], noise[which], Settings(*settings.tolist()))

    def settle_the_undecided() -> None:
        if undecided := [row for row, token in enumerate(drawn.tolist()) if token < 0]:
            drawn[undecided] = tokens_for(undecided)

    if fields := choice.native_fields(report, logits, rows):
        fields += seen, noise, settings, torch.get_num_threads()
        return [native.kernel("draw_tokens", *fields), settle_the_undecided, native.kernel("accept_drawn", *fields)]
    return [lambda: report.copy_(_accept(tokens_for(slice(None)), rows, seen))]


def _plain(logits: Tensor, *state: Any) -> Tensor:
    report = choice.empty_report(logits)
    native.run(_bind(report, logits, *state))
    return report


choose_by_settings = define_kernel(
    f"choose_by_settings({choice.ARGUMENTS}, Tensor(e!) seen, Tensor noise, Tensor settings) -> Tensor",
    plain=_plain,
    cuda=_on_the_device,
    fake=choice.empty_report,
    bind=_bind,
)
"""As `choose_greedily`, with Sampling's fields after the Rows'. `can_choose` says which settings it takes."""
