"""Linear layers that read their weights as they are stored: in int8, or in int4 as torch packs it for the CPU."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from cgbackend import _torch
from cgbackend.kernels import linears
from cgbackend.kernels.cpu import native
from cgbackend.ops.registry import define_kernel

GROUP_STEP = 32
"""The C++ kernel takes groups of a multiple of this many weights."""

Optionals = Sequence[Tensor | None]


def _in_pytorch(x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, zeros: Tensor | None) -> Tensor:
    if weight.dtype == torch.uint8:
        assert scales is not None
        return _torch.int4_product(x, weight, x.shape[1] // len(scales), scales)
    wide = weight.to(x.dtype)
    if scales is not None:
        wide = wide.view(len(weight), scales.numel() // len(weight), -1)
        if zeros is not None:
            wide = wide - zeros.reshape(len(weight), -1, 1)
        wide = (wide * scales.reshape(len(weight), -1, 1)).to(x.dtype).flatten(1)
    return torch.nn.functional.linear(x, wide, bias)


@functools.cache
def _int4_block() -> int:
    """How many outputs torch packs together on this CPU, if that is in the way that cpu/weights.h describes. Or 0."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(16, (128, GROUP_STEP), generator=generator, dtype=torch.int32, device="cpu")
    packed = _torch.pack_int4(values).flatten()
    for block in (32, 64):
        low, high = values.view(-1, 2, block // 2, GROUP_STEP).mT.unbind(1)
        if torch.equal((low + 16 * high).flatten().byte(), packed):
            return block
    return 0


def _as_the_kernel_reads(weight: Tensor, scales: Tensor | None, zeros: Tensor | None) -> list[Tensor | None] | None:
    """Views of the three, or None if it cannot read them."""
    outputs, factors = len(weight), [each for each in (scales, zeros) if each is not None]
    if not (native.takes(weight, *factors) and all(each.is_contiguous() for each in factors)):
        return None
    if weight.dtype == torch.int8:
        return [weight, *(None if each is None else each.view(outputs, -1) for each in (scales, zeros))]
    block, width, groups = _int4_block(), 2 * weight.shape[1], len(factors[0])
    if block < 4 * native.lanes() or outputs % block or width % (groups * GROUP_STEP) or not weight.is_contiguous():
        return None
    return [weight.view(outputs // block, width, block // 2), factors[0].view(groups, -1), None]


def _bind(
    outs: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor], biases: Optionals, scales: Optionals, zeros: Optionals
) -> list[native.Launch]:
    is_faster = x.shape[0] <= linears.most_rows(x.dtype, weights[0].dtype == torch.int8) and native.takes(x)
    ours: list[linears.Layer] = []
    launches: list[native.Launch] = []
    for out, weight, bias, *factors in zip(outs, weights, biases, scales, zeros, strict=True):
        if is_faster and (views := _as_the_kernel_reads(weight, *factors)) and (bias is None or native.takes(bias)):
            ours.append((out, views[0], bias, *views[1:]))
        else:
            launches.append(functools.partial(_write, out, x, weight, bias, *factors))
    return [linears.launch(x, ours), *launches] if ours else launches


def _write(out: Tensor, x: Tensor, weight: Tensor, *more: Tensor | None) -> None:
    out.copy_(_in_pytorch(x, weight, *more))


def _outputs(x: Tensor, weights: Sequence[Tensor], *more: Optionals) -> list[Tensor]:
    return [x.new_empty(x.shape[0], weight.shape[0]) for weight in weights]


def _plain(x: Tensor, weights: Sequence[Tensor], *more: Optionals) -> list[Tensor]:
    outs = _outputs(x, weights)
    native.run(_bind(outs, x, weights, *more))
    return outs


quantised_linears = define_kernel(
    "quantised_linears(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor?[] scales, Tensor?[] zeros) -> Tensor[]",
    plain=_plain,
    cuda=None,
    fake=_outputs,
    bind=_bind,
)
"""As `linears`, for the CPU. The weights have one type, and either all have scales or none has.

An int8 weight [outputs, width] stands for `(weight - zeros) * scales`, with one of each for every group of an output.
A uint8 weight and its scales are those of `aten._weight_int4pack_mm_for_cpu`.
"""
