"""Requests, what plain `generate()` makes of them, and a record of each Runner step."""

import random
from typing import NamedTuple

import torch

from cgbackend import Batch
from examples.paging import Request
from tests.helpers import counting

# Prompts of one token, of exactly a block, of one token more than a step, and of several steps.
LENGTHS = [5, 1, 17, 4, 33, 2, 9, 16, 3, 40, 7, 12, 21, 6, 27, 8]


def random_requests(count=16, vocabulary=200):
    rng = random.Random(0)
    return [
        Request([rng.randrange(2, vocabulary) for _ in range(length)], rng.randint(1, 12), arrival=3 * index)
        for index, length in enumerate(LENGTHS[:count])
    ]


def generated(model, request, **inputs):
    ids = torch.tensor([request.prompt], device=model.device)
    options = {"max_new_tokens": request.max_new_tokens, "eos_token_id": list(request.stop_tokens) or None}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options, **inputs)
    return output[0, ids.shape[1] :].tolist()


class Step(NamedTuple):
    batch: Batch
    mode: str
    """The one that really ran."""


def record(runner):
    """A list that gets a Step for each `run` from now on."""
    steps, run = [], runner.run

    def recording(batch, **tensors):
        with counting() as modes:
            result = run(batch, **tensors)
        (mode,) = modes.elements()
        steps.append(Step(batch, mode))
        return result

    runner.run = recording
    return steps


def modes(steps, decode):
    return {step.mode for step in steps if step.batch.uniform_decode == decode}


class Uncaptured:
    """In place of a Runner: the model itself, with no compiler, no buffers and no filler."""

    def __init__(self, model):
        self.model, self.device = model, next(model.parameters()).device

    def run(self, batch, **tensors):
        return self.model(**{name: tensor.to(self.device) for name, tensor in tensors.items()})


def assert_same_caches(model, reference, tolerance=1e-4):
    assert all(cache.any() for cache in reference.caches.buffers())
    actual, expected = dict(model.caches.named_buffers()), dict(reference.caches.named_buffers())
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
