"""The Plans that a Runner's steps follow."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable

from cgbackend import scope
from cgbackend.dispatch import Batch, Dispatcher, Plan
from cgbackend.dispatch.rules import FULL, NONE
from cgbackend.runner.filler import PaddedGraph, Unpaddable


def check(batch: Batch, max_num_seqs: int) -> None:
    try:
        _check_once(batch, max_num_seqs)
    except TypeError:  # a field cannot be hashed, and the check names it
        batch.check(max_num_seqs)
        raise


_check_once = functools.lru_cache(4096)(Batch.check)


def dispatch(dispatcher: Dispatcher, batch: Batch, graph: PaddedGraph | None) -> Plan:
    if graph and (blocker := graph.executor.blocker):
        scope.note(*blocker)
        return dispatcher.without_full(batch, blocker[0])
    return dispatcher.dispatch(batch)


def checked(dispatcher: Dispatcher, plan: Plan) -> Plan:
    """For a Plan that the caller brings."""
    batch = plan.batch
    holds = plan.num_tokens >= batch.num_tokens and plan.num_reqs >= batch.num_reqs
    if not holds or (plan.mode is not NONE and plan.num_tokens > dispatcher.config.sizes[-1]):
        raise ValueError(f"{plan} does not fit its batch or this Runner's sizes; take Plans from runner.dispatcher")
    if plan.mode is FULL:
        allowed = dispatcher.dispatch(Batch(plan.num_tokens, plan.num_reqs, plan.query_len is not None))
        if allowed.mode is not FULL or batch.live_multimodal:
            raise ValueError(f"this Runner may not run {plan} as FULL; take Plans from runner.dispatcher")
    return plan


def exact(plan: Plan, refusal: Unpaddable) -> Plan:
    """The Plan without its padding."""
    batch, (reason, detail) = plan.batch, refusal
    if plan.tokens_across_ranks is not None:  # even under NONE, where an idle rank alone would have filler
        raise ValueError(f"ranks must pad to one size, but this model cannot be padded: {detail}")
    scope.note(reason, detail)
    scope.count_reason(reason)
    return dataclasses.replace(plan, num_tokens=batch.num_tokens, num_reqs=batch.num_reqs)


def plans_ahead(graph: PaddedGraph, dispatcher: Dispatcher, variant: Hashable) -> list[Plan]:
    """One for each graph, and then uncaptured ones, so that the code for few requests is compiled too."""
    config = dispatcher.config
    batches = [dataclasses.replace(batch, variant=variant) for batch in dispatcher.capture_batches()]
    plans = [dispatch(dispatcher, batch, graph) for batch in batches]
    for size, count in itertools.product((*config.sizes[:4], config.sizes[-1]), (1, 2, config.max_num_seqs)):
        batch = Batch(size, min(size, count, config.max_num_seqs), variant=variant)
        plans.append(Plan(NONE, size, batch.num_reqs, "compiling", batch))
    return [dataclasses.replace(plan, num_reqs=plan.num_tokens) for plan in plans] if graph.tied else plans
