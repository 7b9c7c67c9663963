"""The Triton kernels without a GPU: their results in the interpreter, and what they compile to."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from cgbackend.kernels import decode, linears, merge, paged
from tests.kernels.reference import DTYPES

triton = pytest.importorskip("triton")

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
"""By compute capability, the most that one program may use."""


@pytest.mark.parametrize("selection", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_in_the_interpreter(selection):
    files = [f"tests/kernels/test_{name}.py" for name in ("paged", "merge", "decode", "linears")]
    plugins = ["-p", "tests.kernels.interpreter", "-p", "no:cacheprovider"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", selection, *plugins, *files],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(params=SHARED_KIB, ids="sm_{}".format)
def compiled(request, monkeypatch):
    """Launches compile for this architecture instead of running, and their kernels collect in the returned list.

    The real launchers choose the tiles and Triton specialises the arguments, as on a GPU. The tensors have no data, so
    a launcher that read one on the host would raise.
    """
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    kernels, run = [], triton.JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        assert kernel.asm["cubin"]
        assert f".target sm_{request.param}" in kernel.asm["ptx"]
        if kernel.metadata.shared > (limit := 1024 * SHARED_KIB[request.param]):  # as Triton would when it loads it
            raise triton.OutOfResources(kernel.metadata.shared, limit, "shared memory")
        kernels.append(kernel)

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels


def meta(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_paged(query_len, head_size, dtype, *, window=None, return_lse=False, shard=(0, 1, 1), indices=torch.int32):
    q, cache = meta(4 * query_len, 32, head_size, dtype=dtype), meta(1024, 16, 8, head_size, dtype=dtype)
    metadata = (meta(4, 256, dtype=indices), meta(5, dtype=indices), meta(4, dtype=indices))
    paged._attention_cuda(q, cache, cache, *metadata, None, None, window, return_lse, *shard)


def launch_decode(head_size, dtype, *, num_keys=4096, mask_heads=1):
    q, cache = meta(2, 32, 1, head_size, dtype=dtype), meta(2, 8, num_keys, head_size, dtype=dtype)
    decode._attention_cuda(q, cache, cache, meta(2, mask_heads, 1, num_keys, dtype=torch.bool), meta(1), None)


def check_arithmetic(kernel, dtype):
    """From sm_80 on, half precision uses tensor cores. float32 must not, since they would round it to TF32."""
    has_tensor_cores = bool(re.search(r"mma\.sync|wgmma\.mma_async", kernel.asm["ptx"]))
    assert has_tensor_cores == (dtype != torch.float32) or (kernel.metadata.target.arch == 75 and not has_tensor_cores)


LAUNCHES = {
    "paged decode": lambda *args: launch_paged(1, *args),
    "paged prefill": lambda *args: launch_paged(512, *args),
    "static decode": launch_decode,
}
# The first two use the most shared memory.
QUICK = {("paged prefill", 256, "bfloat16"), ("static decode", 256, "float32"), ("paged decode", 80, "float16")}


@pytest.mark.parametrize(
    ("kind", "head_size", "dtype"),
    [
        pytest.param(
            kind,
            head_size,
            *dtype.values,
            id=f"{kind}-{head_size}-{dtype.id}",
            marks=() if (kind, head_size, dtype.id) in QUICK else pytest.mark.slow,
        )
        for kind in LAUNCHES
        for head_size in (20, 64, 80, 128, 256)
        for dtype in DTYPES
    ],
)
def test_attention_compiles(compiled, kind, head_size, dtype):
    LAUNCHES[kind](head_size, dtype)
    check_arithmetic(compiled[0], dtype)
    # These shapes split the keys of a decode, and a prefill fills the GPU without.
    assert [kernel.name for kernel in compiled] == ["_attend", *["_merge_attention"] * ("decode" in kind)]


def test_optional_paths_compile(compiled):
    launch_paged(1, 64, torch.bfloat16, window=100, return_lse=True, shard=(1, 3, 4), indices=torch.int64)
    launch_decode(64, torch.bfloat16, num_keys=100, mask_heads=32)
    assert [kernel.name for kernel in compiled] == ["_attend", "_attend"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("outputs", [(2048, 2048, 2048), (4096, 1024, 1024)], ids=str)
def test_linears_compile(compiled, dtype, outputs):
    weights = [meta(count, outputs[0], dtype=dtype) for count in outputs]
    linears._cuda(meta(1, outputs[0], dtype=dtype), weights, [None, None, meta(outputs[2], dtype=dtype)])
    (kernel,) = compiled
    check_arithmetic(kernel, dtype)


def test_other_kernels_compile(compiled):
    dtype = torch.bfloat16
    k, cache = meta(5, 3, 80, dtype=dtype), meta(9, 16, 3, 80, dtype=dtype)
    paged._write_cuda(k, k, cache, cache, meta(5))
    merge._attention_cuda(meta(2, 5, 3, 80, dtype=dtype), meta(2, 5, 3, dtype=torch.float32))
    merge._embeddings_cuda(meta(5, 576, dtype=dtype), meta(1, 576, dtype=dtype), meta(5, dtype=torch.bool))
    decode._extent_cuda(meta(2, 1, 1, 100, dtype=torch.bool))
    assert [kernel.name for kernel in compiled] == ["_write", "_merge_attention", "_merge_embeddings", "_raise_extent"]


@pytest.mark.parametrize("kind", LAUNCHES)
def test_limits_on_cuda(kind):
    with pytest.raises(ValueError, match="q has head size 320, and the limit on CUDA is 256"):
        LAUNCHES[kind](320, torch.float16)
    with pytest.raises(TypeError, match="q must be float16, bfloat16 or float32 on CUDA"):
        LAUNCHES[kind](64, torch.float64)
