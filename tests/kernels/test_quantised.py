"""Linear layers on quantised weights, against float64 and beside the ops that they replace."""

import pytest
import torch
import torch.nn.functional as F

from cgbackend.kernels import quantised
from cgbackend.kernels.cpu import native
from cgbackend.kernels.quantised import quantised_linears
from tests.kernels.reference import assert_near, normal
from tests.precision import assert_as_accurate

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _levels(weight, group, levels):
    """Each weight's level, and each group's step and least weight."""
    groups = weight.float().view(len(weight), -1, group)
    least = groups.amin(-1, keepdim=True)
    step = (groups.amax(-1, keepdim=True) - least) / (levels - 1)
    return ((groups - least) / step).round(), step.to(weight.dtype), least


def plain_int8(weight):
    values = (weight.float() * (127 / weight.abs().max().item())).round().to(torch.int8)
    return values, None, None, values.double()


def scaled_int8(weight):
    values, scales = plain_int8(weight)[0], weight.float().abs().amax(1) / 127
    return values, scales, None, values * scales.double()[:, None]


def grouped_int8(weight, group=32):
    levels, scales, least = _levels(weight, group, 200)
    values, zeros = (levels - 100).to(torch.int8), (-least / scales - 100).round().clamp(-128, 127).to(torch.int8)
    return values.flatten(1), scales[..., 0], zeros[..., 0], ((values.double() - zeros) * scales).flatten(1)


def packed_int4(weight, group=32):
    levels, scales, least = _levels(weight, group, 16)
    offsets = (least + 8 * scales).to(weight.dtype)
    packed = torch._convert_weight_to_int4pack_for_cpu(levels.flatten(1).int(), 1)
    both = torch.cat([scales, offsets], -1).transpose(0, 1).contiguous()
    return packed, both, None, ((levels.double() - 8) * scales + offsets).flatten(1)


FORMS = {
    "int8": plain_int8,
    "int8 with scales": scaled_int8,
    "int8 in groups": grouped_int8,
    "packed int4": packed_int4,
}
"""Each gives the weight, its scales and its zeros as the op takes them, and what they stand for in float64."""
SHAPES = {
    "int8": [(301, (130, 33, 2), {}), (2, (3,), {})],
    "int8 with scales": [(301, (130, 33, 2), {})],
    "int8 in groups": [(608, (67, 5), {}), (288, (17,), {"group": 96})],
    "packed int4": [(96, (192, 64), {}), (384, (128,), {"group": 128})],
}


def check(form, rows, dtype, shapes=None):
    for width, outputs, options in shapes or SHAPES[form]:
        x = normal(rows, width, dtype=dtype)
        weights = [(normal(count, width, seed=count) * width**-0.5).to(dtype) for count in outputs]
        *stored, exacts = zip(*(FORMS[form](weight, **options) for weight in weights), strict=True)
        biases = [normal(n, dtype=dtype) if i == 0 and form != "packed int4" else None for i, n in enumerate(outputs)]
        found = quantised_linears(x, stored[0], biases, *stored[1:])
        for out, exact, weight, bias, *factors in zip(found, exacts, stored[0], biases, *stored[1:], strict=True):
            wanted = F.linear(x.double(), exact, None if bias is None else bias.double())
            spread = 2.0 ** wanted.abs().max().log2().floor()
            assert_near(out / spread, wanted / spread, dtype)
            if dtype != torch.float32 and out.numel() > 50:
                assert_as_accurate(form, out, quantised._in_pytorch(x, weight, bias, *factors), wanted)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_on_awkward_shapes(form, dtype, monkeypatch):
    monkeypatch.setattr(quantised.linears, "most_rows", lambda *form: 1000)
    if form != "packed int4" or quantised._int4_block() >= 4 * native.lanes():
        monkeypatch.setattr(quantised, "_write", None)  # so the C++ kernel must take them
    for rows in (1, 2, 7, 25, 49, 401):
        check(form, rows, dtype)


def test_what_the_kernel_cannot_read_is_left_to_torch():
    check("packed int4", 3, torch.bfloat16, [(64, (80, 64), {})])
    values, scales, zeros, exact = grouped_int8(normal(8, 64))
    x = normal(3, 64)
    (found,) = quantised_linears(x, [values], [None], [scales.T.contiguous().T], [zeros])
    assert_near(found, x.double() @ exact.T, torch.float32)


def test_no_rows():
    values = plain_int8(normal(8, 64))[0]
    assert quantised_linears(normal(0, 64), [values], [None], [None], [None])[0].shape == (0, 8)
