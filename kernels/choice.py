"""Make a decode step's result the next step's input, in place."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cgbackend.kernels.cpu import native
from cgbackend.ops.registry import define_kernel

ARGUMENTS = (
    "Tensor logits, Tensor(a!) tokens, Tensor(b!)? positions, Tensor(c!) unfinished, Tensor eos, Tensor pad,"
    " Tensor(d!) too_short"
)


class Rows(NamedTuple):
    """What a decode loop knows of each sequence. The tensors are contiguous, and are written in place."""

    tokens: Tensor
    """[batch, 1]: the next step's input."""
    positions: Tensor | None
    unfinished: Tensor
    eos: Tensor
    pad: Tensor
    too_short: Tensor
    """For this many more steps, an op may not choose an eos token."""


def accept(rows: Rows, chosen: Tensor) -> Tensor:
    """Make `chosen` the next input. Returns [2, batch]: each row's token, and whether the row goes on."""
    # A step that runs ahead of the last row's end is not given the pad token, which may be outside the vocabulary.
    tokens = torch.where(rows.unfinished | ~rows.unfinished.any(), chosen, rows.pad)
    rows.unfinished.logical_and_((tokens[:, None] != rows.eos).all(-1))
    rows.tokens.copy_(tokens[:, None])
    if rows.positions is not None:
        rows.positions.add_(1)
    return torch.stack([tokens, rows.unfinished.long()])


def empty_report(logits: Tensor, *state: Any) -> Tensor:
    return logits.new_empty(2, logits.shape[0], dtype=torch.long)


def without_early_eos(scores: Tensor, rows: Rows) -> Tensor:
    is_eos = (torch.arange(scores.shape[1], device=scores.device)[:, None] == rows.eos).any(-1)
    return scores.masked_fill(is_eos & (rows.too_short > 0), -torch.inf)


def native_fields(report: Tensor, logits: Tensor, rows: Rows) -> list[Any] | None:
    """Those of the C++ kernels' `Choice`, if they can take these tensors."""
    if not (all(each is None or each.dtype in (torch.long, torch.bool) for each in rows) and native.takes(logits)):
        return None
    return [report, logits[:, -1], *(native.ABSENT if each is None else each.view(-1) for each in rows)]


def _in_pytorch(logits: Tensor, *state: Any) -> Tensor:
    rows = Rows(*state)
    chosen = without_early_eos(logits[:, -1].float(), rows).argmax(-1)
    rows.too_short.sub_(1)
    return accept(rows, chosen)


def _bind(report: Tensor, logits: Tensor, *state: Any) -> list[native.Launch]:
    if fields := native_fields(report, logits, Rows(*state)):
        return [native.kernel("choose_greedily", *fields)]
    return [lambda: report.copy_(_in_pytorch(logits, *state))]


def _plain(logits: Tensor, *state: Any) -> Tensor:
    report = empty_report(logits)
    native.run(_bind(report, logits, *state))
    return report


choose_greedily = define_kernel(
    f"choose_greedily({ARGUMENTS}) -> Tensor",
    plain=_plain,
    cuda=_in_pytorch,
    fake=empty_report,
    bind=_bind,
)
"""`accept` for the best token at the last position of logits [batch, length, vocabulary]. It takes the Rows' fields."""
