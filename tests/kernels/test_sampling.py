"""The choice by settings, against transformers' processors and torch's draw from the same seed."""

import random

import pytest
import torch
import transformers

from cgbackend.kernels import sampling
from cgbackend.kernels.choice import accept
from cgbackend.kernels.cpu import native
from cgbackend.kernels.sampling import Sampling, Settings, choose_by_settings
from tests.kernels.test_choice import make_rows


def by_transformers(scores, history, settings, forbids_eos):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(settings.penalty),
        forbids_eos and transformers.MinLengthLogitsProcessor(100, [2, 3], scores.device),
        settings.temperature and transformers.TemperatureLogitsWarper(settings.temperature),
        settings.top_k and transformers.TopKLogitsWarper(settings.top_k),
        settings.top_p < 1 and transformers.TopPLogitsWarper(settings.top_p),
        settings.min_p and transformers.MinPLogitsWarper(settings.min_p),
    ]
    processors = processors if settings.temperature else processors[:2]
    scores = transformers.LogitsProcessorList(filter(None, processors))(history, scores.float())
    return torch.multinomial(scores.softmax(-1), 1)[:, 0] if settings.temperature else scores.argmax(-1)


def state_for(logits, history, settings):
    shape, device = (len(logits), logits.shape[2]), logits.device
    seen = torch.zeros(shape, dtype=torch.bool, device=device).scatter_(1, history, True)
    noise = torch.zeros(shape, dtype=sampling.noise_dtype(device), device=device)
    if settings.temperature:
        sampling.draw_noise(noise)
    return Sampling(seen, noise, torch.tensor(settings, dtype=torch.float64, device=device))


def check(device, cases):
    """The logits are coarse, as in half precision, so that tokens tie at the edges of top-k and top-p."""
    pick = random.Random(0).choice
    for case in range(cases):
        settings = Settings(
            penalty=pick([1.0, 1.3, 0.7]),
            temperature=pick([1.0, 1.0, 0.3, 2.5, 0.0]),
            top_k=pick([0, 0, 1, 3, 50, 256, 5000]),
            top_p=pick([1.0, 0.93, 0.93, 0.41, 0.0]),
            min_p=pick([0.0, 0.0, 0.2, 1.0]),
        )
        if not sampling.can_choose(settings, torch.device(device)):
            assert torch.device(device).type == "cuda"
            continue
        torch.manual_seed(case)
        vocabulary, too_short, fineness = pick([35, 48, 1003]), pick([0, 1]), pick([0.5, 4, 1000])
        logits = (torch.randn(6, 2, vocabulary) * pick([0.7, 3]) * fineness).round() / fineness
        logits[0, :, :2] = -torch.inf
        logits = logits.to(device, pick([torch.float32, torch.bfloat16, torch.float16]))
        history = logits[:, 0].float().topk(3).indices
        found, wanted = (make_rows(6, too_short, [True] * 5 + [False], device) for _ in range(2))
        torch.manual_seed(case)
        chosen, after = by_transformers(logits[:, -1], history, settings, too_short), torch.rand(1, device=device)
        torch.manual_seed(case)
        state = state_for(logits, history, settings)
        seen = state.seen.scatter(1, chosen[:, None], True)
        wanted.too_short.sub_(1)
        torch.testing.assert_close(
            (choose_by_settings(logits, *found, *state), *found, state.seen, torch.rand(1, device=device)),
            (accept(wanted, chosen), *wanted, seen, after),
            msg=lambda text, case=case, settings=settings: f"case {case}, {settings}: {text}",
        )


def test_it_chooses_as_eager_does(device):
    check(device, 600 if device.type == "cpu" else 40)


@pytest.mark.parametrize("has_library", [True, False])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_give_no_probabilities_are_an_error_as_in_eager(value, has_library, monkeypatch):
    if not has_library:
        monkeypatch.setattr(native, "load", lambda: None)
    logits, rows = torch.randn(2, 1, 40), make_rows(2, 0, [True, True], "cpu")
    logits[1, 0, 0 if value == -torch.inf else 39 :] = value
    state = state_for(logits, torch.zeros(2, 1, dtype=torch.long), Settings(top_k=5))
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        choose_by_settings(logits, *rows, *state)
    assert not rows.tokens.any()
