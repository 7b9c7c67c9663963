"""Timing and checking whole calls. A contender is `generate(prompts, new_tokens, sampling)`, as in peers.py."""

import copy
import functools
import statistics
import time

import torch
from transformers import RepetitionPenaltyLogitsProcessor

from bench.harness import check_choices, seconds

PROMPT, NEW_TOKENS = 32, 64
CAPACITY = PROMPT + NEW_TOKENS
ROUNDS, SECONDS_EACH = 7, 6


def medians_of(calls, rounds=ROUNDS):
    """They take turns, and each drops out once it has had its seconds. Returns the medians and the first results."""
    times, results = {name: [] for name in calls}, {}
    for _ in range(rounds):
        for name, call in calls.items():
            if sum(times[name]) < SECONDS_EACH:
                time.sleep(0.1)  # a runtime's threads go on spinning for a while after its call
                times[name].append(seconds(lambda name=name, call=call: results.setdefault(name, call())))
    return {name: statistics.median(each) for name, each in times.items()}, results


class Checker:
    """Runs eager on a contender's own tokens, for the first row and the last."""

    def __init__(self, model, exact=None):
        self.model, self.given_exact = model, exact

    @functools.cached_property
    def exact(self):
        wider = torch.float64 if self.model.dtype is torch.float32 else torch.float32
        return self.given_exact or copy.deepcopy(self.model).to(wider)

    def logits(self, model, prompts, chosen):
        ids = torch.cat([prompts, chosen], 1)[:: max(len(prompts) - 1, 1)]
        return ids, model(ids[:, :-1], logits_to_keep=chosen.shape[1]).logits

    def __call__(self, name, prompts, chosen, sampling):
        assert len(chosen) == len(prompts), name
        (ids, eager), (_, exact) = (self.logits(model, prompts, chosen) for model in (self.model, self.exact))
        start, among = prompts.shape[1], sampling.get("top_k", 1)
        if "repetition_penalty" in sampling:
            penalise = RepetitionPenaltyLogitsProcessor(sampling["repetition_penalty"])
            for logits in (eager, exact):
                for step in range(chosen.shape[1]):
                    logits[:, step] = penalise(ids[:, : start + step], logits[:, step])
        if "top_p" in sampling:
            ranked = (exact / sampling["temperature"]).softmax(-1).sort(descending=True).values
            among = (ranked.cumsum(-1) < sampling["top_p"]).sum(-1) + 1
        check_choices(name, ids[:, start:], eager, exact, among)

    def roughly(self, name, prompts, chosen):
        """For greedy tokens from weights that a peer has quantised in its own way."""
        ids, exact = self.logits(self.exact, prompts, chosen)
        is_good = (exact.topk(5).indices == ids[:, prompts.shape[1] :, None]).any(-1)
        assert is_good.float().mean() >= 0.8, f"only {is_good.float().mean():.0%} of {name}'s tokens are near the best"
