"""Several linear layers of one input, such as q, k and v, in one launch where the input has few rows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cgbackend.kernels import contests
from cgbackend.kernels.contests import Contest, Rivals
from cgbackend.kernels.cpu import native
from cgbackend.kernels.launch import launch_or_raise, launched
from cgbackend.ops.registry import define_kernel

MOST_WEIGHTS = 3
CUDA_ROWS = 16
"""The least that a tensor core's product takes. With more rows cuBLAS runs."""
_MATRIX_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}

Biases = Sequence[Tensor | None]
Layer = tuple[Tensor | None, ...]
"""The fields of the C++ kernel's: out, weight, bias, scales and zeros."""


@functools.cache
def most_rows(dtype: torch.dtype, is_int8: bool = False) -> float:
    """For the C++ kernel. With more rows arithmetic is the limit, and the library is as fast or faster.

    The kernel works in float32, but for AVX-512's products of two bfloat16. int8 weights do not use those.
    """
    if dtype not in _MATRIX_INSTRUCTIONS:
        return 64
    found = [name for name in _MATRIX_INSTRUCTIONS[dtype] if torch.cpu.get_capabilities().get(name)]
    if found == ["avx512_bf16"]:
        return 32 if is_int8 else 256
    return 8 if found else math.inf  # without such instructions the library has to convert too


def _outputs(x: Tensor, weights: Sequence[Tensor], biases: Biases) -> list[Tensor]:
    return [x.new_empty(x.shape[0], weight.shape[0]) for weight in weights]


def launch(x: Tensor, layers: Sequence[Layer]) -> native.Launches:
    views = [native.ABSENT if tensor is None else tensor for layer in layers for tensor in layer]
    return native.kernel("linears", torch.get_num_threads(), len(layers), x, *views)


def _bind(outs: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor], biases: Biases) -> list[native.Launch]:
    layers = list(zip(outs, weights, biases, strict=True))
    if x.shape[0] <= most_rows(x.dtype) and native.takes(x, *weights, *(b for b in biases if b is not None)):
        return [launch(x, [(*layer, None, None) for layer in layers])]
    return [
        native.product("mm", x, weight.T, out=out)
        if bias is None
        else native.product("addmm", bias, x, weight.T, out=out)
        for out, weight, bias in layers
    ]


def _plain(x: Tensor, weights: Sequence[Tensor], biases: Biases) -> list[Tensor]:
    outs = _outputs(x, weights, biases)
    native.run(_bind(outs, x, weights, biases))
    return outs


def contest(
    device: torch.device, dtype: torch.dtype, x: Sequence[int], weights: Sequence[Sequence[int]]
) -> Contest | None:
    """For tensors of these shapes. None if the Triton kernel does not take them."""
    rows, outputs = math.prod(x[:-1]), tuple(weight[0] for weight in weights)
    sizes = ("rows", contests.class_of(rows)), ("width", x[-1]), ("outputs", outputs)
    return Contest("linears", device, dtype, sizes) if 0 < rows <= CUDA_ROWS else None


def rivals(contest: Contest) -> Rivals:
    size: Any = dict(contest.sizes)
    x = contest.sample(size["rows"], size["width"])
    weights = [contest.sample(outputs, size["width"]) for outputs in size["outputs"]]
    biases = [None] * len(weights)

    def ours() -> list[Tensor]:
        outs = _outputs(x, weights, biases)
        launch_or_raise("linears", x, lambda kernels: kernels.multiply(outs, x, weights, biases, CUDA_ROWS))
        return outs

    return Rivals(ours, functools.partial(_cublas, x, weights, biases))


def _cublas(x: Tensor, weights: Sequence[Tensor], biases: Biases) -> list[Tensor]:
    return [torch.nn.functional.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def _cuda(x: Tensor, weights: Sequence[Tensor], biases: Biases) -> list[Tensor]:
    found = contest(x.device, x.dtype, x.shape, [weight.shape for weight in weights])
    if found and contests.is_won(found):
        outs = _outputs(x, weights, biases)
        if launched("linears", x, lambda kernels: kernels.multiply(outs, x, weights, biases, CUDA_ROWS)):
            return outs
    return _cublas(x, weights, biases)


linears = define_kernel(
    "linears(Tensor x, Tensor[] weights, Tensor?[] biases) -> Tensor[]",
    plain=_plain,
    cuda=_cuda,
    fake=_outputs,
    bind=_bind,
)
"""`[F.linear(x, weight, bias) for each]`, for x [rows, width] and at most MOST_WEIGHTS weights [outputs, width].

Only the backend calls it, in place of linears that Dynamo has checked, so it does not check its arguments.
"""
