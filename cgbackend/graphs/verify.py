"""`verify=True`: compare each replay with the uncaptured run, and name the first piece that differs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from cgbackend import _torch
from cgbackend.passes.trace import facts
from cgbackend.program import rows
from cgbackend.program.interpret import PieceGraph, Program, Sizes, Stage

Trim = Callable[[fx.Node, Tensor], Tensor]
"""Gives the real rows of a node's value, where the caller has padded the inputs."""
TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 5e-2, torch.float32: 2e-3}
"""As a share of a tensor's largest value. Padding changes how a matrix product is blocked, and so how it rounds."""


def snapshot(values: Sequence[Any]) -> list[Any]:
    return [value.clone() if isinstance(value, Tensor) else None for value in values]


@contextlib.contextmanager
def preserved(tensors: Sequence[Tensor], device: torch.device) -> Iterator[None]:
    """Put back the tensors' values and the random state on exit."""
    saved = snapshot(tensors)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        with _torch.inference_mode(True):
            for tensor, value in zip(tensors, saved, strict=True):
                rows.copy_into(tensor, value)


def full(
    program: Program,
    args: Sequence[Any],
    sizes: Sizes,
    state: Sequence[Tensor],
    replay: Callable[[], list[Any]],
    replayed: Sequence[Sequence[Any]],
    trim: Trim,
) -> list[Any]:
    """`replayed` has each stage's outputs once `replay` has run."""
    expected: list[list[Any]] = []
    with preserved(state, program.trace.device):
        program.run(args, sizes, observe=lambda stage, outputs: expected.append(snapshot(outputs)))
        expected_state = snapshot(state)
    results = replay()
    for stage, found, wanted in zip(program.stages, replayed, expected, strict=True):
        _compare_stage("FULL", program, stage, found, wanted, trim)
    for found_state, wanted_state in zip(state, expected_state, strict=True):
        if difference := _difference(found_state, wanted_state):
            writers = (
                stage for stage in program.stages if stage.foreign or any(facts(n).writes for n in stage.segment.nodes)
            )
            raise RuntimeError(
                f"verify: the FULL replay left other state ({difference}); first written {next(writers)}"
            )
    return results


def piecewise(
    program: Program,
    args: Sequence[Any],
    sizes: Sizes,
    padded: Sizes,
    graphs: Sequence[PieceGraph | None],
    trim: Trim,
) -> list[Any]:
    """Captured pieces have no effects, so each is simply run again, on the real rows."""
    values = dict(enumerate(args))

    def observe(stage: Stage, outputs: Sequence[Any]) -> None:
        if stage.captured:
            cut = functools.partial(program.padded_axes, sizes=sizes, padded=padded)
            outputs = [
                rows.cut(t, cut(program.axes(node))).clone()
                for node, t in zip(stage.output_nodes, outputs, strict=True)
            ]
            inputs = [values[slot] for slot in stage.input_slots]
            wanted = stage.call_piece(stage.code.at(stage.sizes(sizes)), sizes, inputs)
            _compare_stage("PIECEWISE", program, stage, outputs, wanted, trim)
        values.update(zip(stage.outputs, outputs, strict=True))
        for slot in stage.frees:
            values.pop(slot, None)

    return program.run(args, sizes, padded, graphs, observe)


def _compare_stage(
    mode: str,
    program: Program,
    stage: Stage,
    found: Sequence[Any],
    wanted: Sequence[Any],
    trim: Trim,
) -> None:
    for node, a, b in zip(stage.output_nodes, found, wanted, strict=True):
        # A tensor that is written later may not be initialised yet. It is compared through its readers.
        comparable = isinstance(b, Tensor) and facts(node).root not in program.written
        if comparable and (difference := _difference(trim(node, a), trim(node, b))):
            raise RuntimeError(
                f"verify: the {mode} replay differs from the uncaptured run ({difference}), first in piece "
                f"{program.stages.index(stage) + 1} of {len(program.stages)}, {stage}"
            )


def _difference(found: Tensor, wanted: Tensor) -> str:
    if not wanted.numel():
        return ""
    if not (wanted.is_floating_point() or wanted.is_complex()):
        wrong = found != wanted
    else:
        tolerance = TOLERANCES.get(wanted.dtype, 1e-6)
        found, wanted = (t if t.is_complex() else t.double() for t in (found, wanted))
        sizes = wanted.abs().nan_to_num(0, 0, 0)
        scale = float(sizes.masked_fill(sizes > 1e30, 0).max())  # a mask's "minus infinity" is no measure
        wrong = ~torch.isclose(found, wanted, tolerance, tolerance * scale, equal_nan=True)
    return f"{int(wrong.sum())} of {wrong.numel()} values" if wrong.any() else ""
