"""Which ways of widening a weight are recognised. All must keep their values, whether they are or not."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from cgbackend.passes.pieces import Piece
from tests.helpers import compiled, counting
from tests.kernels.test_quantised import packed_int4
from tests.passes.test_rewrites import steps_of_latest_graph

SIZE = 64
"""Of both axes, so that no shape gives a missed transposition away."""


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        packed, both, *_ = packed_int4(torch.randn(SIZE, SIZE))
        tensors = {"packed": packed, "both": both, "bias": torch.randn(SIZE), "s": torch.rand(SIZE) / 50}
        tensors |= {"w": torch.randint(-128, 128, (SIZE, SIZE), dtype=torch.int8)}
        for groups in (2, 4):
            tensors[f"s{groups}"] = torch.rand(SIZE, groups) / 50
            tensors[f"z{groups}"] = torch.randint(-99, 99, (SIZE, groups), dtype=torch.int8)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.function(self, x).sin() * 2


def in_groups(m, scales, zeros):
    return ((m.w.view(SIZE, zeros.shape[1], -1).float() - zeros[..., None].float()) * scales[..., None]).view(SIZE, -1)


def changed_in_place(m, x):
    wide = m.w.float()
    wide[0] = 0
    return F.linear(x, wide) * m.s


def used_twice(m, x):
    wide = m.w.float() * m.s[:, None]
    return F.linear(x, wide) + wide.sum(0)


RECOGNISED = {
    "scaled after": lambda m, x: F.linear(x, m.w.to(dtype=x.dtype)) * m.s,
    "scaled before": lambda m, x: F.linear(x, m.s[:, None] * m.w.type_as(x), m.bias),
    "promoted": lambda m, x: F.linear(x, m.w * m.s.unsqueeze(1)),
    "transposed": lambda m, x: x @ (m.w.T.float() * m.s),
    "addmm": lambda m, x: torch.addmm(m.bias, x, m.w.float().t()) * m.s,
    "groups": lambda m, x: F.linear(x, in_groups(m, m.s2, m.z2)),
    "used twice": used_twice,
    "torch's int8 op": lambda m, x: torch._weight_int8pack_mm(x, m.w, m.s),
    "torch's int4 op": lambda m, x: torch._weight_int4pack_mm_for_cpu(x, m.packed, 32, m.both),
}
LOOK_ALIKES = {
    "outputs along the rows": lambda m, x: x @ m.w.float() * m.s,
    "a transposition of nothing": lambda m, x: x @ m.w.float().permute(0, 1) * m.s,
    "a scale for each input": lambda m, x: F.linear(x, m.w.float() * m.s),
    "that, transposed": lambda m, x: x @ (m.w.T.float() * m.s[:, None]),
    "zeros in groups, and one scale": lambda m, x: (
        x @ ((m.w.view(SIZE, 2, -1).float() - m.z2[..., None]).view(SIZE, -1).T * m.s)
    ),
    "one zero, and scales in groups": lambda m, x: F.linear(
        x, ((m.w.float() - m.z2[:, :1]).view(SIZE, 2, -1) * m.s2[..., None]).view(SIZE, -1)
    ),
    "small groups": lambda m, x: F.linear(x, in_groups(m, m.s4, m.z4)),
    "a difference that wraps": lambda m, x: F.linear(x, (m.w - m.z2[:, :1]) * m.s[:, None]),
    "an offset after the scale": lambda m, x: F.linear(x, m.w * m.s[:, None] - m.s2[:, :1]),
    "the weight subtracted": lambda m, x: F.linear(x, (m.bias[:, None] - m.w) * m.s[:, None]),
    "rounded on the way": lambda m, x: F.linear(x, (m.w * m.s[:, None]).bfloat16().float()),
    "changed in place": changed_in_place,
    "addmm with a factor": lambda m, x: torch.addmm(m.bias, x, m.w.float().t(), alpha=0.01),
}


@pytest.mark.parametrize("name", RECOGNISED | LOOK_ALIKES)
def test_the_rewrite_keeps_the_values(name, monkeypatch):
    module = Piece.module
    monkeypatch.setattr(Piece, "module", lambda piece: module(piece, rewrites=True))  # as a stand-in has them
    layer = Layer((RECOGNISED | LOOK_ALIKES)[name])
    fast = compiled(layer, cudagraph_mode="FULL")
    with counting() as steps:
        for x in torch.randn(3, 3, SIZE):
            assert_close(fast(x), layer(x), atol=2e-4, rtol=1e-4)
    assert steps == {"NONE": 1, "FULL": 2}
    (step,) = steps_of_latest_graph()
    code = step.code.piece.module().code
    if name in RECOGNISED:
        assert "quantised_linears" in code and ("float()" in code) == (name == "used twice")
    else:
        assert "quantised_linears" not in code or name == "a difference that wraps"


@pytest.mark.inductor
def test_layers_of_one_input_are_one_launch_and_any_length_is_padded():
    def three(m, x):
        outs = [x.view(-1, SIZE).mm(m.w.t().to(x.dtype)).add_(m.bias) * m.s for _ in range(3)]
        return torch._weight_int4pack_mm_for_cpu(sum(outs), m.packed, 32, m.both) / 100

    layer = Layer(three)
    fast = compiled(layer, dynamic=True, compiler="inductor")
    with counting() as steps:
        for x in (torch.randn(1, length, SIZE) for length in (7, 7, 5, 100, 99)):
            assert_close(fast(x), layer(x), atol=2e-4, rtol=1e-4)
    assert steps == {"NONE": 2, "PIECEWISE": 3}
    (step,) = steps_of_latest_graph()
    assert list(map(len, step.code.piece.linears)) == [3, 1]
