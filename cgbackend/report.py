"""`explain()`: the verdict, and then what was given up on, cut and captured, for people."""

from collections import Counter
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from cgbackend import _torch, counters, reasons
from cgbackend.graphs.executor import EXECUTORS, Executor
from cgbackend.passes.trace import Kind, describe
from cgbackend.program.interpret import Program
from cgbackend.program.schedule import Step
from cgbackend.reasons import Reason
from cgbackend.statistics import Stats, stats, suggest_sizes

MAX_CUTS = 12
NOTICEABLE = 0.2
"""From this share on, first calls or padding are worth a change."""

NEVER_CALLED = (
    "cgbackend has not been called since the last reset. torch.compile(model).generate() runs the uncompiled model: "
    'use model.compile(backend="cgbackend"), or cgbackend.integrations.transformers.enable(model).'
)
GAVE_UP = (
    "Raise torch._dynamo.config.recompile_limit, mark varying axes as dynamic, or use enable(). Dynamo reached its "
    "recompile limit and gave up on a function, so calls that need a new trace run eagerly and never reach cgbackend."
)


def explain(file: TextIO | None = None) -> None:
    """Print the share of steps in each mode and the change that would help most. Then the details behind that."""
    if file is not None and not hasattr(file, "write"):
        raise TypeError(f"explain() reports on all models, and takes only an open file; got {type(file).__name__}")
    console = Console(file=file)
    for line in _lines(stats()):
        is_heading = line.lstrip("\n").startswith(("Verdict", "Best change", "Fallback", "Cuts", "Traces"))
        console.print(Text(line, "bold" if is_heading else ""), soft_wrap=True)  # as Text, brackets are not markup


def _lines(now: Stats) -> Iterator[str]:
    total = sum(now.steps.values())
    if not (total or now.traces or now.captures or _dynamo_gave_up()):
        yield NEVER_CALLED
        return
    full, piecewise, none = (_percent(count, total) for count in now.steps.values())
    yield (
        f"Verdict: {full} of steps ran FULL, {piecewise} PIECEWISE and {none} NONE."
        if total
        else "Verdict: no step yet."
    )
    yield f"Best change: {_best_change(now)}"

    yield "\nSteps: " + ", ".join(f"{count} {mode}" for mode, count in now.steps.items())
    mebibytes = now.graph_bytes / 2**20
    yield f"Graph memory: {mebibytes:.1f} MiB for {now.live_graphs} live graphs, of {now.captures} captured."
    real, padded = counters.replayed_tokens()
    if padded:
        yield f"Padding waste: {padded - real} of {padded} replayed tokens ({1 - real / padded:.1%})."

    for reason, count in now.reasons.most_common():
        yield f"\nFallback ({count}x): {reason}"
        if detail := counters.COUNTERS.details.get(reason):
            yield f"  Where: {detail}"
        yield f"  Fix: {reasons.fix_for(reason)}"

    yield from _cut_lines(in_use())
    yield f"\nTraces: {now.traces} made, and {now.compiles} distinct pieces compiled."
    for name, traces in Counter((each.name, each.trace.device) for each in in_use()).items():
        yield f"  {traces} in use for {name[0]} on {name[1]}."
        alike = [each for each in in_use() if (each.name, each.trace.device) == name]
        for mode, sizes in captured_sizes(alike).items():
            yield f"    {captured_as(mode, sizes)}"


def _percent(count: int, total: int) -> str:
    """Rounding must not show a few steps as none, or nearly all as all."""
    rounded = round(100 * count / max(total, 1))
    if 0 < count < total and rounded in (0, 100):
        return "under 1%" if rounded == 0 else "over 99%"
    return f"{rounded}%"


def _dynamo_gave_up() -> bool:
    return _torch.frames_given_up() > counters.COUNTERS.frames_given_up


def _best_change(now: Stats) -> str:
    if _dynamo_gave_up():
        return GAVE_UP
    causes = [reason for reason in now.reasons if not reasons.fix_for(reason, "").startswith("None needed")]
    if causes:
        # A growing context is often just the result of another reason, which is counted for the same steps.
        reason = max(causes, key=lambda each: (now.reasons[each], each != Reason.GROWING))
        where = counters.COUNTERS.details.get(reason)
        cause = f"{reason} ({where})" if where else reason
        return f"{reasons.fix_for(reason, 'Remove this cause.')} Counted {now.reasons[reason]}x: {cause}."
    if now.reasons[Reason.WARM_UP] > NOTICEABLE * sum(now.steps.values()):
        return "Capture ahead of time, with warm_up() or Runner.capture(). The uncaptured steps were first calls."
    real, padded = counters.replayed_tokens()
    if padded - real > NOTICEABLE * padded and (sizes := suggest_sizes(8)):
        return f"Add {sizes} to cudagraph_capture_sizes, which would save padding."
    return "None. Apart from first calls, every step ran in the best mode for its batch."


def in_use() -> list[Executor]:
    return [each for each in list(EXECUTORS.values()) if each.is_in_use]


def cuts_at(step: Step) -> list[tuple[str, str]]:
    """The first node for each cause that keeps this step out of the PIECEWISE graphs, with that cause."""
    first = {cause: node for node, cause in reversed(step.segment.causes)}
    return [(describe(node), cause) for cause, node in reversed(first.items())]


def _cut_lines(executors: list[Executor]) -> Iterator[str]:
    """A cut is listed once, however many layers and traces have it. Attention, which is always cut, comes last."""
    cuts: Counter[tuple[str, str]] = Counter()
    for executor in executors:
        for program in list(executor.variants.programs.values()):
            cuts |= Counter(cut for step in program.steps for cut in cuts_at(step))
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
                bindings = list(variant.store.bindings.values()) if program in (None, variant.program) else []
                if live := {entry.num_tokens for each in bindings for entry in each.entries.values() if entry.graphs}:
                    sizes.setdefault(mode.name, set()).update(live)
    return sizes


def captured_as(mode: str, sizes: set[int]) -> str:
    listed = ", ".join(map(str, sorted(sizes)))
    if len(sizes) > 8:
        listed = f"{len(sizes)} sizes from {min(sizes)} to {max(sizes)}"
    return f"Captured as {mode} at {listed} tokens"
