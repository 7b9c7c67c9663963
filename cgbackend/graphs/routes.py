"""How a way in describes a call to the executor: the routes that it may take, best first."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cgbackend.config.modes import CUDAGraphMode
from cgbackend.dispatch import Plan, rules
from cgbackend.dispatch.rules import FULL, NONE
from cgbackend.graphs.store import Entry
from cgbackend.graphs.variants import Variant
from cgbackend.graphs.verify import Trim
from cgbackend.program.schedule import Sizes


class Destination(NamedTuple):
    """Where a route led, and for which inputs."""

    variant: Variant
    entry: Entry
    layout: tuple[Sizes, tuple[int, ...]]
    """The sizes, and the addresses of the tensors that seldom move."""
    written: list[int]
    """The addresses of the written inputs, in rising order."""


@dataclass(slots=True)
class Route:
    """One way to run a call."""

    mode: CUDAGraphMode
    padded_tokens: int
    key: Hashable = None
    """With the addresses of the held inputs, it selects the graphs."""
    padded: Sizes | None = None
    """The sizes inside captured pieces, where the backend does the padding."""
    whole: bool = False
    """Use the program that is cut at attention only."""
    reason: str | None = None
    """To be counted for a call that takes this route."""
    closed: str | None = None
    """Why no call can take it."""
    traffic: int | None = None
    """The call's real length, if the capture sizes apply to it."""
    latest: Destination | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """Calls of one size and plan share a Step, so the work of planning them is done once."""

    routes: Sequence[Route]
    """The last is NONE."""
    reason: str
    """The dispatcher's, for the first route."""
    real_tokens: int
    copy_outputs: bool = True
    trim: Trim = lambda node, value: value


def plan_routes(plan: Plan, setting: CUDAGraphMode, route: Callable[[CUDAGraphMode], Route], **options: Any) -> Step:
    """A route for the Plan's mode, and one for each weaker mode that the `cudagraph_mode` setting allows."""
    below = rules.MODES[setting].without_full if plan.mode is FULL else NONE
    routes = [route(mode) for mode in dict.fromkeys((plan.mode, below, NONE))]
    return Step(routes, plan.reason, plan.batch.num_tokens, **options)
