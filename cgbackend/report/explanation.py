"""`explain()`: the verdict, and then what was given up on, cut and captured, for people."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from cgbackend import _torch, background
from cgbackend.dispatch.sizes import best_sizes
from cgbackend.graphs import timing
from cgbackend.graphs.executor import Executor
from cgbackend.kernels.cpu import library
from cgbackend.passes.trace import Kind, describe
from cgbackend.program.interpret import Program
from cgbackend.program.schedule import Stage
from cgbackend.report.statistics import Stats, stats
from cgbackend.scope import reasons
from cgbackend.scope.counters import Counters
from cgbackend.scope.reasons import Reason
from cgbackend.session import PROCESS

MAX_CUTS = 12
NOTICEABLE = 0.2
"""From this share on, first calls or padding are worth a change."""
_HEADINGS = ("Verdict", "Best change", "Fallback", "Waiting", "Kernels", "Cuts", "Traces")

NEVER_CALLED = (
    "{} since the last reset. torch.compile(model).generate() runs the uncompiled model: "
    'use model.compile(backend="cgbackend"), or cgbackend.enable(model).'
)
GAVE_UP = (
    "Raise torch._dynamo.config.recompile_limit, mark varying axes as dynamic, or use enable(). Dynamo reached its "
    "recompile limit and gave up on a function, so calls that need a new trace run eagerly and never reach cgbackend."
)


def explain(of: Any = None, file: TextIO | None = None) -> None:
    """Print the share of steps in each mode and the change that would help most. Then the details behind that.

    That is for the whole process, or for one model or Runner. An open file may also come first, alone.
    """
    if file is None and (hasattr(of, "write") or isinstance(of, str | os.PathLike)):
        of, file = None, of
    if file is not None and not hasattr(file, "write"):
        raise TypeError(f"file must be an open file; got {type(file).__name__}")
    gave_up = of is None and _torch.frames_given_up() > PROCESS.frames_given_up
    console = Console(file=file)
    for line in _lines(stats(of), PROCESS.counted(of), gave_up, of is None):
        is_heading = line.lstrip("\n").startswith(_HEADINGS)
        console.print(Text(line, "bold" if is_heading else ""), soft_wrap=True)  # as Text, brackets are not markup


def _lines(now: Stats, counted: Counters, gave_up: bool, is_process: bool) -> Iterator[str]:
    total = sum(now.steps.values())
    if not (total or now.traces or now.captures or gave_up):
        yield NEVER_CALLED.format("cgbackend has not been called" if is_process else "No step of this model has run")
        return
    full, piecewise, none = (_percent(count, total) for count in now.steps.values())
    yield (
        f"Verdict: {full} of steps ran FULL, {piecewise} PIECEWISE and {none} NONE."
        if total
        else "Verdict: no step yet."
    )
    yield f"Best change: {GAVE_UP if gave_up else _best_change(now, counted)}"

    yield "\nSteps: " + ", ".join(f"{count} {mode}" for mode, count in now.steps.items())
    mebibytes = now.graph_bytes / 2**20
    yield f"Graph memory: {mebibytes:.1f} MiB for {now.live_graphs} live graphs, of {now.captures} captured."
    real, padded = counted.replayed_tokens()
    if padded:
        yield f"Padding waste: {padded - real} of {padded} replayed tokens ({1 - real / padded:.1%})."

    for reason, count in now.reasons.most_common():
        yield f"\nFallback ({count}x): {reason}"
        if detail := counted.details.get(reason):
            yield f"  Where: {detail}"
        yield f"  Fix: {reasons.fix_for(reason)}"

    executors = list(counted.executors)
    yield from _waiting_lines(executors)
    yield from _kernel_lines(executors)
    yield from _cut_lines(executors)
    yield f"\nTraces: {now.traces} made in this process, and {now.compiles} distinct pieces given to the compiler."
    yield f"  Callers have waited {now.preparing_seconds:.1f} s for tracing, loading, compiling and capturing."
    for name, traces in Counter((each.name, each.trace.device) for each in executors).items():
        yield f"  {traces} in use for {name[0]} on {name[1]}."
        alike = [each for each in executors if (each.name, each.trace.device) == name]
        for mode, sizes in captured_sizes(alike).items():
            yield f"    {captured_as(mode, sizes)}"


def _percent(count: int, total: int) -> str:
    """Rounding must not show a few steps as none, or nearly all as all."""
    rounded = round(100 * count / max(total, 1))
    if 0 < count < total and rounded in (0, 100):
        return "under 1%" if rounded == 0 else "over 99%"
    return f"{rounded}%"


def _best_change(now: Stats, counted: Counters) -> str:
    causes = [reason for reason in now.reasons if not reasons.fix_for(reason, "").startswith("None needed")]
    if causes:
        # A growing context is often just the result of another reason, which is counted for the same steps.
        reason = max(causes, key=lambda each: (now.reasons[each], each != Reason.GROWING))
        where = counted.details.get(reason)
        cause = f"{reason} ({where})" if where else reason
        return f"{reasons.fix_for(reason, 'Remove this cause.')} Counted {now.reasons[reason]}x: {cause}."
    if now.reasons[Reason.WARM_UP] > NOTICEABLE * sum(now.steps.values()):
        return "Capture ahead of time, with warm_up() or Runner.capture(). The uncaptured steps were first calls."
    real, padded = counted.replayed_tokens()
    if padded - real > NOTICEABLE * padded and (sizes := best_sizes(counted.traffic, 8)):
        return f"Add {sizes} to cudagraph_capture_sizes, which would save padding."
    return "None. Apart from first calls, every step ran in the best mode for its batch."


def _waiting_lines(executors: list[Executor]) -> Iterator[str]:
    programs = [program for executor in executors for program in list(executor.variants.programs.values())]
    codes = dict.fromkeys(stage.code for program in programs for stage in program.stages)
    codes = {code: None for code in codes if any(not job.error for job in list(code.jobs.values()))}
    waiting = [f"the piece {code.place}, of {len(code.piece.steps)} nodes" for code in codes]
    if library.awaited() and any(executor.trace.device.type == "cpu" for executor in executors):
        waiting.append("cgbackend's CPU kernels")
    if waiting:
        state = (
            "whose process was lost" if background.is_lost() else "and swapped in at the first call after it is done"
        )
        yield f"\nWaiting for the compiler, {state}:"
        yield from (f"  {text}" for text in waiting)


def _kernel_lines(executors: list[Executor]) -> Iterator[str]:
    for device in dict.fromkeys(executor.trace.device for executor in executors):
        contests = [contest for contest in (*timing.OUTCOMES, *timing.JOBS) if contest.device == device]
        if contests:
            yield f"\nKernels on {device}, ours against the library's:"
        yield from (f"  {contest}: {_choice(timing.OUTCOMES.get(contest))}" for contest in contests)


def _choice(outcome: timing.Outcome | None) -> str:
    if outcome is None:
        return "the library's, until both are timed"
    if outcome.fault:
        return f"the library's, since ours was not timed: {outcome.fault}"
    winner = "ours" if outcome.is_win else "the library's"
    return f"{winner}, at {1000 * outcome.ours:.1f} us against {1000 * outcome.library:.1f} us"


def cuts_at(stage: Stage) -> list[tuple[str, str]]:
    """The first node for each cause that keeps this stage out of the PIECEWISE graphs, with that cause."""
    first = {cause: node for node, cause in reversed(stage.segment.causes)}
    return [(describe(node), cause) for cause, node in reversed(first.items())]


def _cut_lines(executors: list[Executor]) -> Iterator[str]:
    """A cut is listed once, however many layers and traces have it. Attention, which is always cut, comes last."""
    cuts: Counter[tuple[str, str]] = Counter()
    for executor in executors:
        for program in list(executor.variants.programs.values()):
            cuts |= Counter(cut for stage in program.stages for cut in cuts_at(stage))
    ordered = sorted(cuts.items(), key=lambda item: (item[0][1] == Kind.ATTENTION.value, -item[1]))
    if ordered:
        yield "\nCuts, with the most times that each comes in one step:"
    for (where, cause), times in ordered[:MAX_CUTS]:
        yield f"  {times}x {where} ({cause})"
    if len(ordered) > MAX_CUTS:
        yield f"  and {len(ordered) - MAX_CUTS} more, which cgbackend.draw() shows"


def captured_sizes(executors: list[Executor], program: Program | None = None) -> dict[str, set[int]]:
    """For each mode, the token counts of the live graphs: of all programs, or of one."""
    sizes: dict[str, set[int]] = {}
    for executor in executors:
        with executor.engine.lock:
            for (mode, _, _), variant in list(executor.variants.by_mode.items()):
                bindings = list(variant.table.bindings.values()) if program in (None, variant.program) else []
                if live := {entry.num_tokens for each in bindings for entry in each.entries.values() if entry.graphs}:
                    sizes.setdefault(mode.name, set()).update(live)
    return sizes


def captured_as(mode: str, sizes: set[int]) -> str:
    listed = ", ".join(map(str, sorted(sizes)))
    if len(sizes) > 8:
        listed = f"{len(sizes)} sizes from {min(sizes)} to {max(sizes)}"
    return f"Captured as {mode} at {listed} tokens"
