"""Where Triton cannot build our kernels, decoding falls back to PyTorch and the other ops name the cause."""

import collections
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from cgbackend.kernels import decode
from tests.helpers import tiny_model
from tests.kernels import test_decode, test_linears
from tests.kernels.reference import DTYPES
from tests.kernels.test_ops import op, sample
from tests.models.compare import generate_both, prompts

triton = pytest.importorskip("triton")


def too_little_shared_memory(monkeypatch):
    monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", lambda device: 0)
    return "OutOfResources: out of resource: shared memory"


def unknown_to_ptxas(monkeypatch):
    """As for a GPU that is newer than Triton's copy of ptxas, which then ends with an error."""
    compiler = triton.backends.nvidia.compiler
    failing = SimpleNamespace(path=shutil.which("false"), version=compiler.get_ptxas(90).version)
    monkeypatch.setattr(compiler, "get_ptxas", lambda architecture: failing)
    monkeypatch.setattr(triton.knobs.compilation, "always_compile", True)
    return "PTXASError"


def old_architecture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (6, 1))
    return "compute capability is 6.1"


def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    return "ModuleNotFoundError"


@pytest.fixture(autouse=True)
def nothing_built(monkeypatch):
    """Triton remembers each build, failed or not, so these tests get caches of their own."""
    from cgbackend.kernels.cuda import decode as decode_triton
    from cgbackend.kernels.cuda import merge as merge_triton
    from cgbackend.kernels.cuda import paged as paged_triton

    for module in (decode_triton, merge_triton, paged_triton):
        for kernel in vars(module).values():
            if isinstance(kernel, triton.JITFunction):
                monkeypatch.setattr(kernel, "device_caches", collections.defaultdict(kernel.create_binder))
    monkeypatch.setattr("cgbackend.kernels.launch._UNBUILT", set())


@pytest.mark.parametrize("obstacle", [too_little_shared_memory, old_architecture])
def test_a_model_still_gets_full_replay_and_eagers_tokens(obstacle, monkeypatch):
    model, plain = tiny_model(device="cuda"), tiny_model(device="cuda")
    model.compile(backend="cgbackend", options={"compiler": "eager"})
    inputs = prompts(6, batch=2, padding=2, device="cuda")
    with pytest.warns(UserWarning, match=obstacle(monkeypatch)) as warnings:
        steps = generate_both(
            model, plain, inputs, max_new_tokens=8, cache_implementation="static", disable_compile=True
        )
    assert steps.modes[2:] == ["FULL"] * 6
    texts = [str(warning.message) for warning in warnings if "Triton cannot build" in str(warning.message)]
    assert len(texts) == len(set(texts)) <= 2  # one for each kernel


def test_one_kernel_that_fails_leaves_the_others_on(driver_counts, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="linears kernel.*" + no_triton(patch)):
        test_linears.check("cuda", rows=2, width=40, outputs=(24, 8))
    before = driver_counts()
    test_decode.check("cuda", test_decode.spans(100, (0, 40)), sizes=(20, 8))
    assert (driver_counts() - before)["triton"] == 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask_heads", [1, 6])
def test_the_fallback_keeps_the_contract_of_the_kernels(dtype, mask_heads, monkeypatch):
    """`check` puts NaN past the extent. The last request is fully masked."""
    mask = test_decode.spans(100, (0, 40), (7, 33), (0, 0)).repeat(1, mask_heads, 1, 1)
    mask[:, 1:2, :, 9] = False
    with pytest.warns(UserWarning, match=no_triton(monkeypatch)):
        test_decode.check("cuda", mask, sizes=(20, 8), dtype=dtype)
    assert [decode.mask_extent(part.cuda()).item() for part in (mask, mask[2:], mask[..., :0])] == [64, 32, 32]


@pytest.mark.parametrize(
    ("name", "obstacle"),
    [
        ("paged_attention", too_little_shared_memory),
        ("write_kv", unknown_to_ptxas),
        ("merge_attention", no_triton),
        ("merge_embeddings", old_architecture),
    ],
)
def test_an_op_without_a_fallback_names_the_cause(name, obstacle, monkeypatch):
    cause = obstacle(monkeypatch)
    with pytest.raises(RuntimeError, match=f"Triton cannot build cgbackend's {name} kernel for cuda:0.*{cause}"):
        op(name)(**sample(name, "cuda"))


def test_no_c_compiler(monkeypatch, tmp_path):
    utilities = triton.backends.nvidia.driver.CudaUtils
    monkeypatch.delattr(utilities, "instance", raising=False)
    monkeypatch.setattr(triton.runtime, "driver", type(triton.runtime.driver)())
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.knobs.build, "impl", lambda *args: subprocess.run([tmp_path / "cc"], check=True))
    with pytest.warns(UserWarning, match="a C compiler.*FileNotFoundError"):
        assert decode.mask_extent(torch.ones(1, 1, 1, 40, dtype=torch.bool, device="cuda")).item() == 64


def test_linears_fall_back_to_cublas(monkeypatch):
    with pytest.warns(UserWarning, match=no_triton(monkeypatch)):
        test_linears.check("cuda", rows=2, width=40, outputs=(24, 8))
