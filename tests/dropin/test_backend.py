"""Modes, options and errors of `torch.compile(backend="cgbackend")`."""

import copy
import logging
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import cgbackend
from cgbackend.scope.reasons import Reason
from tests.helpers import compiled, counting


class Decoder(torch.nn.Module):
    """One attention layer over a static cache."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(16, 48), torch.nn.Linear(16, 16)

    def forward(self, x, positions, keys, values):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        keys.index_copy_(2, positions, k)
        values.index_copy_(2, positions, v)
        mask = torch.arange(keys.shape[2], device=x.device) <= positions[:, None]
        return self.out(F.scaled_dot_product_attention(q, keys, values, mask[None, None])[:, 0])


def drive(model, fast, lengths, device):
    """Runs each length in turn against one cache, and returns the mode of the last call."""
    ours, theirs = ([torch.zeros(1, 1, 32, 16, device=device) for _ in range(2)] for _ in range(2))
    for start, length in enumerate(lengths):
        x, positions = torch.randn(1, length, 16, device=device), torch.arange(start, start + length, device=device)
        with counting() as steps:
            found = fast(x, positions, *ours)
        assert_close((found, ours), (model(x, positions, *theirs), theirs))
    (mode,) = steps
    return mode


@pytest.mark.parametrize(
    ("mode", "decode", "prefill"),
    [
        (None, "FULL", "PIECEWISE"),
        ("none", "NONE", "NONE"),
        (" Piecewise ", "PIECEWISE", "PIECEWISE"),
        ("FULL", "FULL", "FULL"),
        ("full_decode_only", "FULL", "NONE"),
        (cgbackend.CUDAGraphMode.FULL_AND_PIECEWISE, "FULL", "PIECEWISE"),
    ],
)
def test_each_mode(mode, decode, prefill, device):
    model = Decoder().to(device)
    fast = compiled(model, cudagraph_mode=mode)
    assert drive(model, fast, [1, 1, 1], device) == decode
    assert drive(model, fast, [3, 5, 6, 5], device) == prefill


def test_speculative_tokens_widen_the_decode(device):
    model = Decoder().to(device)
    assert drive(model, compiled(model, num_speculative_tokens=2), [3, 3, 3], device) == "FULL"


def test_more_tokens_than_the_largest_size(device):
    model = Decoder().to(device)
    assert drive(model, compiled(model, cudagraph_capture_sizes=[4]), [5, 5, 5], device) == "NONE"
    assert cgbackend.stats().reasons == {Reason.OVERSIZE: 3}


def test_reset_drops_graphs_and_counters_and_the_model_warms_up_again(device):
    model = Decoder().to(device)
    fast = compiled(model)
    drive(model, fast, [4, 4], device)
    assert cgbackend.stats().live_graphs > 0
    cgbackend.reset()
    now = cgbackend.stats()
    assert (now.live_graphs, now.captures, now.compiles, now.pool_bytes, now.reasons) == (0, 0, 0, 0, {})
    assert now.steps == {"FULL": 0, "PIECEWISE": 0, "NONE": 0}
    assert [drive(model, fast, [4], device) for _ in range(2)] == ["NONE", "PIECEWISE"]


def test_the_mode_that_transformers_sends_is_accepted():
    def fn(x):
        return x.t()

    x = torch.randn(2, 3)
    assert_close(torch.compile(fn, backend="cgbackend", mode="reduce-overhead")(x), x.t())
    assert cgbackend.stats().reasons == {Reason.NOTHING: 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"cudagraph_mod": "FULL"}}, "unknown option 'cudagraph_mod'.*cudagraph_mode"),
        ({"options": {"cudagraph_mode": "fast"}}, "'fast'.*FULL_AND_PIECEWISE"),
        ({"options": {"cudagraph_capture_sizes": [0, 4]}}, "cudagraph_capture_sizes.*from 1"),
        ({"options": {"splitting_ops": ["nobody::nothing"]}}, "nobody::nothing"),
        ({"mode": "FULL"}, "unknown mode 'FULL'.*cudagraph_mode"),
    ],
)
def test_a_bad_option_is_named(arguments, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="cgbackend", **arguments)(torch.ones(2))


def test_floats_that_dynamic_makes_symbolic_are_still_captured(device):
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x * self.scale) + self.scale * 2

    model = Scaled(4, 4).to(device)
    fast = compiled(model, dynamic=True)
    for model.scale in (0.5, 0.5, 0.25, 0.25, 0.125):
        x = torch.randn(3, 4, device=device)
        with counting() as steps:
            assert_close(fast(x), model(x))
    assert steps == {"PIECEWISE": 1}
    assert cgbackend.stats().traces == 2  # a constant at first, and symbolic once it has changed


def test_a_tensor_that_each_call_replaces_on_its_module_ends_up_copied(device):
    class Recurrent(torch.nn.Linear):
        def forward(self, x):
            self.state = super().forward(x + self.state).tanh()
            return self.state * 2

    model = Recurrent(4, 4).to(device)
    model.state = torch.zeros(3, 4, device=device)
    reference, fast = copy.deepcopy(model), compiled(model)
    for _ in range(14):
        x = torch.randn(3, 4, device=device)
        with counting() as steps:
            assert_close((fast(x), model.state), (reference(x), reference.state))
    assert steps == {"PIECEWISE": 1}


def test_steps_show_in_the_profiler_and_captures_in_the_log(caplog):
    model = Decoder()
    fast = compiled(model)
    with caplog.at_level(logging.DEBUG, "cgbackend"):
        drive(model, fast, [1, 1, 3, 5], "cpu")
    with torch.profiler.profile() as profile:
        drive(model, fast, [1, 1, 6], "cpu")
    assert {"cgbackend NONE 1", "cgbackend FULL 1", "cgbackend PIECEWISE 8"} <= {e.name for e in profile.events()}
    assert "captured FULL at 1 tokens" in caplog.messages


@pytest.mark.inductor
def test_without_a_cpp_compiler_the_error_names_the_eager_compiler(tmp_path):
    program = "import torch, cgbackend; torch.compile(lambda x: x.sin() * 2 + 1, backend='cgbackend')(torch.ones(8))"
    env = os.environ | {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode != 0
    assert 'compiler="eager"' in done.stderr.splitlines()[-1]


@pytest.mark.inductor
def test_flex_attention_through_inductor():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda batch, head, query, key: query >= key, 1, 1, 8, 8, device="cpu")

    def attend(x):
        return flex_attention(x.sin(), x.cos(), x * 2, block_mask=mask).tanh()

    fast = compiled(attend, compiler="inductor", cudagraph_mode="FULL")
    with counting() as steps:
        for x in torch.randn(3, 1, 2, 8, 64):
            torch.testing.assert_close(fast(x), attend(x))
    assert steps == {"NONE": 1, "FULL": 2}
