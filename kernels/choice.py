"""Make a decode step's result the next step's input, in place."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cgbackend.kernels.cpu import native
from cgbackend.ops.registry import define_kernel


class Rows(NamedTuple):
    """What a decode loop knows of each sequence. The tensors are contiguous, and are written in place."""

    tokens: Tensor
    """[batch, 1]: the next step's input."""
    positions: Tensor | None
    unfinished: Tensor
    eos: Tensor
    pad: Tensor
    too_short: Tensor
    """For this many more steps, `choose_greedily` may not choose an eos token."""


def accept(rows: Rows, chosen: Tensor) -> Tensor:
    """Make `chosen` the next input. Returns [2, batch]: each row's token, and whether the row goes on."""
    # A step that runs ahead of the last row's end is not given the pad token, which may be outside the vocabulary.
    tokens = torch.where(rows.unfinished | ~rows.unfinished.any(), chosen, rows.pad)
    rows.unfinished.logical_and_((tokens[:, None] != rows.eos).all(-1))
    rows.tokens.copy_(tokens[:, None])
    if rows.positions is not None:
        rows.positions.add_(1)
    return torch.stack([tokens, rows.unfinished.long()])


def _report(logits: Tensor, *state: Any) -> Tensor:
    return logits.new_empty(2, logits.shape[0], dtype=torch.long)


def _in_pytorch(logits: Tensor, *state: Any) -> Tensor:
    rows = Rows(*state)
    is_eos = (torch.arange(logits.shape[2], device=logits.device)[:, None] == rows.eos).any(-1)
    chosen = logits[:, -1].float().masked_fill(is_eos & (rows.too_short > 0), -torch.inf).argmax(-1)
    rows.too_short.sub_(1)
    return accept(rows, chosen)


def _bind(report: Tensor, logits: Tensor, *state: Any) -> list[native.Launch]:
    are_wide = all(each is None or each.dtype in (torch.long, torch.bool) for each in state)
    if are_wide and native.takes(logits):
        flat = [native.ABSENT if each is None else each.view(-1) for each in state]
        return [native.kernel("choose_greedily", report, logits[:, -1], *flat)]
    return [lambda: report.copy_(_in_pytorch(logits, *state))]


def _plain(logits: Tensor, *state: Any) -> Tensor:
    report = _report(logits)
    native.run(_bind(report, logits, *state))
    return report


choose_greedily = define_kernel(
    "choose_greedily(Tensor logits, Tensor(a!) tokens, Tensor(b!)? positions, Tensor(c!) unfinished, Tensor eos,"
    " Tensor pad, Tensor(d!) too_short) -> Tensor",
    plain=_plain,
    cuda=_in_pytorch,
    fake=_report,
    bind=_bind,
)
"""`accept` for the best token at the last position of logits [batch, length, vocabulary]. It takes the Rows' fields."""
