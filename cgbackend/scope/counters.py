"""Counts of what really ran. Each session has its own, and the process's are their sum."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import WeakKeyDictionary

from cgbackend.scope import forking, reasons

Tally = tuple[str, str | None, int, int]
"""One kind of step: its mode's name, its reason and, if it was replayed, its real and its padded tokens."""
Event = Literal["traces", "compiles", "captures", "evictions", "nanoseconds"]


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
    executors: WeakKeyDictionary[Any, None] = field(default_factory=WeakKeyDictionary)
    """Those that have run, oldest first."""
    lock: Any = field(default_factory=forking.new_lock)

    def add(self, other: "Counters") -> None:
        with other.lock:
            self.steps += other.steps
            self.traffic += other.traffic
            self.other_reasons += other.other_reasons
            self.events += other.events
            self.details |= other.details
            self.executors |= other.executors

    def clear(self) -> None:
        with self.lock:
            for table in (self.steps, self.traffic, self.other_reasons, self.events, self.details, self.executors):
                table.clear()

    def steps_by_mode(self) -> dict[str, int]:
        steps = {"FULL": 0, "PIECEWISE": 0, "NONE": 0}
        for (mode, *_), times in self.steps.items():
            steps[mode] += times
        return steps

    def fallbacks(self) -> dict[str, int]:
        """How often each reason kept a step from the replay that it might have had."""
        found = Counter(self.other_reasons)
        for (_, reason, *_), times in self.steps.items():
            if reason is not None:
                found[reason] += times
        return {str(reason): times for reason, times in found.items() if reason not in reasons.EXPECTED}

    def replayed_tokens(self) -> tuple[int, int]:
        """The real tokens, and those with the filler."""
        steps = self.steps.items()
        return sum(tally[2] * times for tally, times in steps), sum(tally[3] * times for tally, times in steps)


def total(parts: Iterable[Counters]) -> Counters:
    """A snapshot."""
    result = Counters()
    for part in parts:
        result.add(part)
    return result
