"""Inductor's CPU flex attention on AVX2, where it mishandles a last block of 8 keys."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import cgbackend
from tests.helpers import compiled, counting


def attend(tensors, masks):
    return [flex_attention(x.sin(), x.cos(), x * 2, block_mask=mask) for x, mask in zip(tensors, masks, strict=True)]


def compare_with_eager():
    assert torch.backends.cpu.get_cpu_capability() == "AVX2"
    fast = compiled(attend, dynamic=False, compiler="inductor", cudagraph_mode="FULL")
    shapes = [(24, 16), (40, 8)]  # length and head size
    masks = [create_block_mask(lambda b, h, query, key: query >= key, 1, 1, n, n, device="cpu") for n, _ in shapes]
    with torch.no_grad(), counting() as steps:
        for _ in range(2):
            tensors = [torch.randn(1, 2, *shape) for shape in shapes]
            torch.testing.assert_close(fast(tensors, masks), attend(tensors, masks))
    assert steps == {"NONE": 1, "FULL": 1}, cgbackend.stats().reasons


@pytest.mark.inductor
@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2")
def test_small_heads_on_avx2():
    """Torch reads the variable as it starts, so this needs a process of its own."""
    command = [sys.executable, "-c", f"import {__name__} as tests; tests.compare_with_eager()"]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}}
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stderr[-3000:]
