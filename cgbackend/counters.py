"""Counts of what really ran: for the process, and for each model or Runner."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from torch.utils.weak import WeakIdKeyDictionary

from cgbackend import _torch, forking, reasons, scope

log = logging.getLogger("cgbackend")

Tally = tuple[str, str | None, int, int]
"""One kind of step: its mode's name, its reason and, if it was replayed, its real and its padded tokens."""
Event = Literal["traces", "compiles", "captures", "evictions"]


@dataclass(eq=False)
class Counters:
    steps: Counter[Tally] = field(default_factory=Counter)
    traffic: Counter[int] = field(default_factory=Counter)
    """The real lengths of the steps that capture sizes apply to."""
    other_reasons: Counter[str] = field(default_factory=Counter)
    """Those that are not in a step's tally."""
    events: Counter[Event] = field(default_factory=Counter)
    details: dict[str, str] = field(default_factory=dict)
    """The latest particulars of each reason."""
    frames_given_up: int = 0
    """Dynamo's count at the last reset."""


COUNTERS = Counters()
LOCK = forking.new_lock()
_OWNED = WeakIdKeyDictionary()


def of(owner: object) -> Counters:
    """The counters of a model, a Runner or a parameter. They last as long as it does."""
    with LOCK:
        return _OWNED.get(owner) or _OWNED.setdefault(owner, Counters())


def found_among(owners: Iterable[object]) -> list[Counters]:
    with LOCK:
        return [_OWNED[owner] for owner in owners if owner in _OWNED]


def _current() -> tuple[Counters, ...]:
    return COUNTERS, *scope.CURRENT.get().counters


def count(event: Event, times: int = 1) -> None:
    with LOCK:
        for each in _current():
            each.events[event] += times


def count_uncaptured(reason: str | None) -> None:
    with LOCK:
        for each in () if scope.WARMING_UP.get() else _current():
            each.steps["NONE", reason, 0, 0] += 1


def count_reason(reason: str | None) -> None:
    if reason is not None:
        with LOCK:
            for each in _current():
                each.other_reasons[reason] += 1


def note(reason: str, detail: str) -> None:
    if COUNTERS.details.get(reason) != detail:
        COUNTERS.details[reason] = detail
        log.info("%s: %s", reason, detail)


def detail(reason: str) -> str:
    return COUNTERS.details.get(reason, "")


def total(parts: Iterable[Counters]) -> Counters:
    """A snapshot of the counts that `stats()` reports."""
    result = Counters()
    with LOCK:
        for part in parts:
            result.steps += part.steps
            result.other_reasons += part.other_reasons
            result.events += part.events
    return result


def steps_by_mode(counted: Counters) -> dict[str, int]:
    steps = {"FULL": 0, "PIECEWISE": 0, "NONE": 0}
    for (mode, *_), times in counted.steps.items():
        steps[mode] += times
    return steps


def fallbacks(counted: Counters) -> dict[str, int]:
    """How often each reason kept a step from the replay that it might have had."""
    found = Counter(counted.other_reasons)
    for (_, reason, *_), times in counted.steps.items():
        if reason is not None:
            found[reason] += times
    return {str(reason): times for reason, times in found.items() if reason not in reasons.EXPECTED}


def replayed_tokens() -> tuple[int, int]:
    """The real tokens, and those with the filler."""
    with LOCK:
        steps = COUNTERS.steps.items()
        return sum(tally[2] * times for tally, times in steps), sum(tally[3] * times for tally, times in steps)


def clear() -> None:
    with LOCK:
        for each in (COUNTERS, *_OWNED.values()):
            vars(each).update(vars(Counters(frames_given_up=_torch.frames_given_up())))
