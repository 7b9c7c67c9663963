"""Time each of our CUDA kernels against the library's, once for a device and a class of shapes, and keep the winner.

The compiler's process does it, and the library's runs meanwhile. A caller who needs the final code does it itself.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from cgbackend import _torch, background, scope
from cgbackend.background import Job
from cgbackend.cache_dir.folder import Folder, describe_device, digest
from cgbackend.cache_dir.root import Root
from cgbackend.engines import engine_for
from cgbackend.kernels import contests, decode, linears
from cgbackend.kernels.contests import Contest
from cgbackend.passes.trace import facts
from cgbackend.program import pickling
from cgbackend.program.interpret import Program
from cgbackend.program.schedule import Sizes
from cgbackend.scope import signals

Clock = Callable[[Callable[[], None]], float]
"""Gives the milliseconds that a graph's replay takes."""

CLOCK: Clock = _torch.gpu_milliseconds
MARGIN = 0.97
"""Ours wins if it takes less than this share of the library's time."""
_RIVALS = {"linears": linears.rivals, "decode_attention": decode.rivals}
_ENTRY = "outcome"


class Outcome(NamedTuple):
    ours: float = 0.0
    library: float = 0.0
    fault: str = ""
    """Why ours could not be timed."""

    @property
    def is_win(self) -> bool:
        return not self.fault and self.ours < MARGIN * self.library


OUTCOMES: dict[Contest, Outcome] = {}
JOBS: dict[Contest, Job] = {}
_AGREED: set[Contest] = set()


def contests_in(program: Program, padded: Sizes, is_full: bool) -> Iterator[Contest]:
    """Those of the ops that graphs of these sizes would hold."""
    device = program.trace.device
    stages = [stage for stage in program.stages if device.type == "cuda" and (is_full or stage.captured)]

    def shapes(nodes: Sequence[Any]) -> Any:
        return program.evaluator(tuple(_spec(node).shape for node in nodes))(*padded)

    for stage in {(stage.code, stage.sizes(padded)): stage for stage in stages}.values():
        nodes: Any = stage.segment.nodes
        if nodes[-1].target is decode.fastest_attention:
            yield decode.contest(device, _spec(nodes[-1]).dtype, *shapes(nodes[-1].args[:3]))
        settings = stage.code.settings
        for group in stage.code.piece.linears if settings.compiler == "inductor" and settings.rewrites else ():
            products = [nodes[layer.result - len(stage.input_slots)] for layer in group]
            x, *weights = shapes([products[0].args[0], *(product.args[1] for product in products)])
            if contest := linears.contest(device, _spec(products[0]).dtype, x, weights):
                yield contest


def _spec(node: fx.Node) -> Any:
    return facts(node).spec


@signals.passing_on_errors
@scope.preparing()
def settle(contest: Contest, root: Root | None) -> Job | None:
    """Put the contest's winner to use, or return the job that will find it. No step may be running on the device."""
    with engine_for(contest.device).lock:
        outcome = OUTCOMES.get(contest) or _find(contest, root)
        if not isinstance(outcome, Outcome):
            return outcome
        OUTCOMES[contest] = outcome = _agreed(contest, outcome)
        (contests.WON.add if outcome.is_win else contests.WON.discard)(contest)
    return None


def _find(contest: Contest, root: Root | None) -> Outcome | Job | None:
    if job := JOBS.get(contest):
        if not background.has_news([job]):
            return job
        background.withdraw(JOBS.pop(contest))
        if job.result or job.error:
            return job.result or Outcome(fault=str(job.error).strip().splitlines()[-1])
    if scope.current().strict and not scope.is_warming_up():
        return None
    folder = root and Folder(root, "timings", (_name(contest), describe_device(contest.device)))
    if saved := _load(folder):
        return saved
    if background.must_wait():
        return hold(contest, CLOCK, folder)
    request = pickling.dumps(functools.partial(hold, contest, CLOCK, folder))
    JOBS[contest] = background.submit(request, saves=folder is not None)
    return JOBS[contest]


def hold(contest: Contest, clock: Clock, folder: Folder | None) -> Outcome:
    """In this process or the compiler's. A fault is not saved, since it may be a want of memory or of a C compiler."""
    if saved := _load(folder):  # another rank's compiler was quicker
        return saved
    try:
        with torch.cuda.device(contest.device), torch.no_grad(), torch.autocast("cuda", enabled=False):
            outcome = _race(contest, clock)
    except RuntimeError as error:
        outcome = Outcome(fault=str(error).partition("\n")[0])
    if folder is not None and not outcome.fault:
        folder.write(_ENTRY, json.dumps(outcome).encode())
    return outcome


def _race(contest: Contest, clock: Clock) -> Outcome:
    engine, rivals = engine_for(contest.device), _RIVALS[contest.op](contest)
    for ours, theirs in zip(rivals.ours(), rivals.library(), strict=True):  # this is also their warm-up
        if not (ours.float() - theirs.float()).norm() <= 0.05 * theirs.float().norm():
            return Outcome(fault="its results are not the library's")
    engine.before_use()
    ours_graph, library_graph = (engine.capture(rival) for rival in rivals)
    return Outcome(clock(ours_graph.replay), clock(library_graph.replay))


def _load(folder: Folder | None) -> Outcome | None:
    if folder is None or not folder.names() or not (contents := folder.read(_ENTRY)):
        return None
    folder.touch(_ENTRY)
    return Outcome(*json.loads(contents))


def _agreed(contest: Contest, outcome: Outcome) -> Outcome:
    """The ranks of a job must round alike, so all take the first outcome that any has. None waits."""
    if contest not in _AGREED and (store := _torch.store_of_job()) is not None:
        _AGREED.add(contest)
        with contextlib.suppress(RuntimeError):  # the rank that kept the store has ended
            first = store.compare_set(f"cgbackend/timing/{_name(contest)}", "", json.dumps(outcome))
            return Outcome(*json.loads(first))
    return outcome


def _name(contest: Contest) -> str:
    """The same on each rank's device."""
    return digest(str(contest))


def forget() -> None:
    for job in JOBS.values():
        background.withdraw(job)
    for table in (JOBS, OUTCOMES, _AGREED, contests.WON):
        table.clear()
