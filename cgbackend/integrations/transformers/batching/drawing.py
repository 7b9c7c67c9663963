"""The draw of a token for each row of a batch, by the op that `generate()` uses."""

import torch
from torch import Tensor

from cgbackend.kernels import sampling
from cgbackend.kernels.choice import Rows


def empty_noise(logits: Tensor) -> Tensor:
    """For `sampling.draw_noise` to fill."""
    return torch.empty_like(logits, dtype=sampling.noise_dtype(logits.device))


def draw(logits: Tensor, settings: sampling.Settings, noise: Tensor, seen: Tensor | None = None) -> Tensor:
    """Tokens from logits [rows, vocabulary]. `seen` marks those that have the penalty."""
    if logits.is_cuda and settings.temperature:  # there the op asserts on the device, which would end every request
        largest = logits.amax(-1).float() * max(settings.penalty, 1 / settings.penalty) / settings.temperature
        if not largest.isfinite().all():
            raise RuntimeError(sampling.NO_PROBABILITIES)
    count, zero = len(logits), logits.new_zeros((), dtype=torch.long)
    rows = Rows(
        tokens=zero.new_empty(count, 1),
        positions=None,
        unfinished=zero.new_ones(count, dtype=torch.bool),
        eos=zero.new_empty(0),
        pad=zero,
        too_short=zero.clone(),
    )
    seen = torch.zeros_like(logits, dtype=torch.bool) if seen is None else seen
    values = torch.tensor(settings, dtype=torch.float64, device=logits.device)
    return sampling.choose_by_settings(logits[:, None], *rows, seen, noise, values)[0]
