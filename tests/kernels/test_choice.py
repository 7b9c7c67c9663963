"""The greedy choice, against argmax and the plain form of `accept`."""

import pytest
import torch

from cgbackend.kernels.choice import Rows, accept, choose_greedily


def make_rows(batch, too_short, unfinished, device):
    values = [[0]] * batch, [[5]] * batch, unfinished, [2, 3, -1], 1, too_short
    return Rows(*(torch.tensor(value, device=device) for value in values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("vocabulary", [5, 16, 1003])
def test_it_chooses_as_argmax_does(dtype, vocabulary, device):
    logits = torch.randn(8, 2, vocabulary, generator=torch.Generator().manual_seed(0)).round(decimals=1).to(dtype)
    last = logits[:, -1]
    last[0], last[1], last[2, 2], last[3, 3:], last[4, -1] = -torch.inf, -1, 50, torch.nan, 50
    last[5] -= 100
    logits = logits.to(device)
    for too_short, unfinished in [(0, [True] * 8), (1, [True] * 8), (-3, [True] * 7 + [False]), (0, [False] * 8)]:
        found, wanted = (make_rows(8, too_short, unfinished, device) for _ in range(2))
        scores = logits[:, -1].float().clone()
        if too_short > 0:
            scores[:, 2:4] = -torch.inf
        wanted.too_short.sub_(1)
        torch.testing.assert_close(
            (choose_greedily(logits, *found), *found), (accept(wanted, scores.argmax(-1)), *wanted)
        )
