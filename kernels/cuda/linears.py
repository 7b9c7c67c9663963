# mypy: disable-error-code="no-untyped-def"
"""The Triton form of `linears`. Each program makes a few columns of one output, so even one row fills the GPU."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from cgbackend.kernels.cuda.tiles import launch_fitting

COLUMNS = 16
"""The least that a tensor core's product takes."""
STEP_BYTES = 512
"""Of each weight row, in one turn of the loop."""


@triton.jit
def _columns(
    out_ptr,
    x_ptr,
    weight_ptr,
    bias_ptr,
    x_strides,
    weight_strides,
    num_rows,
    block,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    rows = tl.arange(0, ROWS).to(tl.int64)[:, None]
    columns = (block * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, STEP):
        inner = (first + tl.arange(0, STEP)).to(tl.int64)
        x_mask = (rows < num_rows) & (inner[None, :] < WIDTH)
        x = tl.load(x_ptr + rows * x_strides[0] + inner[None, :] * x_strides[1], x_mask, 0.0)
        weight_mask = (columns < OUTPUTS) & (inner[:, None] < WIDTH)
        weight = tl.load(
            weight_ptr + columns * weight_strides[0] + inner[:, None] * weight_strides[1], weight_mask, 0.0
        )
        total = tl.dot(x, weight, total, input_precision="ieee")
    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns, columns < OUTPUTS, 0.0).to(tl.float32)
    out = total.to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + rows * OUTPUTS + columns, out, (rows < num_rows) & (columns < OUTPUTS))


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x_ptr,
    x_strides,
    num_rows,
    out0_ptr,
    weight0_ptr,
    strides0,
    bias0_ptr,
    out1_ptr,
    weight1_ptr,
    strides1,
    bias1_ptr,
    out2_ptr,
    weight2_ptr,
    strides2,
    bias2_ptr,
    OUTPUTS0: tl.constexpr,
    OUTPUTS1: tl.constexpr,
    OUTPUTS2: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    block = tl.program_id(0)
    second = (OUTPUTS0 + COLUMNS - 1) // COLUMNS
    third = second + (OUTPUTS1 + COLUMNS - 1) // COLUMNS
    if block < second:
        _columns(
            out0_ptr, x_ptr, weight0_ptr, bias0_ptr, x_strides, strides0, num_rows, block,
            OUTPUTS0, WIDTH, ROWS, COLUMNS, STEP,
        )  # fmt: skip
    elif block < third:
        _columns(
            out1_ptr, x_ptr, weight1_ptr, bias1_ptr, x_strides, strides1, num_rows, block - second,
            OUTPUTS1, WIDTH, ROWS, COLUMNS, STEP,
        )  # fmt: skip
    elif OUTPUTS2 > 0:
        _columns(
            out2_ptr, x_ptr, weight2_ptr, bias2_ptr, x_strides, strides2, num_rows, block - third,
            OUTPUTS2, WIDTH, ROWS, COLUMNS, STEP,
        )  # fmt: skip


def multiply(
    outs: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], most_rows: int
) -> None:
    """Fill the contiguous `outs`, of which there are at most three."""
    layers = [
        (out, weight, weight.stride(), None if bias is None else bias.contiguous())
        for out, weight, bias in zip(outs, weights, biases, strict=True)
    ]
    outputs = [weight.shape[0] for weight in weights]
    unused = 3 - len(layers)
    grid = (sum(triton.cdiv(count, COLUMNS) for count in outputs),)
    launch_fitting(
        _multiply[grid],
        ("STEP",),
        x,
        x.stride(),
        x.shape[0],
        *(argument for layer in layers + layers[:1] * unused for argument in layer),
        *outputs,
        *[0] * unused,
        WIDTH=x.shape[1],
        ROWS=most_rows,
        COLUMNS=COLUMNS,
        STEP=min(STEP_BYTES // x.element_size(), max(triton.next_power_of_2(x.shape[1]), 16)),
        num_stages=4,
    )
