"""Models as people load them: with the Hub's kernels, flash attention, accelerate's wrappers or offloaded layers."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from transformers import modeling_flash_attention_utils as flash
from transformers.utils import is_kernels_available

import cgbackend
from cgbackend.scope.reasons import Reason
from tests.helpers import loaded_twins, tiny_model
from tests.models.compare import generate_both, generate_unwatched, prompts, twins

CALLS = []


@torch.library.custom_op("hub_stand_in::silu", mutates_args=())
def hub_silu(x: torch.Tensor) -> torch.Tensor:
    CALLS.append("silu")
    return F.silu(x)


@torch.library.custom_op("hub_stand_in::rotate", mutates_args=())
def hub_rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    CALLS.append("rotate")
    first, second = x.chunk(2, -1)
    return (x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).contiguous()


hub_silu.register_fake(torch.empty_like)
hub_rotate.register_fake(lambda x, cos, sin: x.new_empty(x.shape))


class Silu(torch.nn.Module):
    def forward(self, input):
        return hub_silu(input)


class Rotary(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return hub_rotate(q, cos, sin), hub_rotate(k, cos, sin)


class Repository:
    """In place of one on the Hub, whose kernels are compiled ops like these."""

    def __init__(self, layer):
        self.layer = layer

    def load(self):
        return self.layer


@pytest.fixture
def hub(monkeypatch, device):
    """`from_pretrained` and the `kernels` package do their usual work, with our repositories as the default ones."""
    if not is_kernels_available():  # in a checkout, `import kernels` would find our own folder
        pytest.skip("needs the kernels package")
    from transformers.integrations import hub_kernels

    import kernels

    layers = {"SiLU": Silu, "rotary_pos_emb": Rotary}
    mapping = {name: {device.type: Repository(layer)} for name, layer in layers.items()}
    monkeypatch.setattr(hub_kernels, "_KERNEL_MAPPING_CACHE", mapping)
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield {"use_kernels": None, "device_map": device}


def hub_ops_in(call):
    CALLS.clear()
    call()
    return set(CALLS)


def test_the_hubs_kernels_give_way_and_come_back(hub, device, tmp_path):
    (model, plain), inputs = loaded_twins(tmp_path, hub, layers=3), prompts(5, 2, 1, device)
    assert hub_ops_in(lambda: plain(**inputs)) == {"silu", "rotate"}
    assert generate_both(model, plain, inputs).modes == ["NONE", "NONE", *["FULL"] * 4]
    model.train().eval()  # which puts them back
    assert generate_both(model, plain, inputs).modes == ["PIECEWISE", *["FULL"] * 5]
    assert hub_ops_in(lambda: model.generate(**inputs, max_new_tokens=1)) == {"rotate"}
    cgbackend.disable(model)
    assert hub_ops_in(lambda: model(**inputs)) == {"silu", "rotate"}


def test_two_functions_of_one_name_stay_apart(hub, device):
    """As a vision tower's rotation and its text model's may be."""
    import kernels

    @kernels.use_kernel_forward_from_hub("rotary_pos_emb")
    def apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=1):
        return q, k

    @kernels.use_kernelized_func(apply_rotary_pos_emb)
    class Tower(torch.nn.Module):
        def forward(self):
            pass

    model, plain = (tiny_model(layers=1, device=device) for _ in range(2))
    model.model.embed_tokens.tower = Tower()
    model.set_use_kernels(True)
    assert (
        generate_both(cgbackend.enable(model, compiler="eager"), plain, prompts(5, device=device)).decode["FULL"] == 4
    )


def test_a_forward_of_the_users_over_the_hubs_stays(hub, device, tmp_path):
    model, plain = loaded_twins(tmp_path, hub, layers=1)
    for twin in (model, plain):
        activation = twin.model.layers[0].mlp.act_fn
        activation.forward = types.MethodType(lambda self, x: x.tanh(), activation)
    inputs = prompts(5, device=device)
    assert generate_both(model, plain, inputs).decode["FULL"] == 4
    cgbackend.disable(model)
    torch.testing.assert_close(model(**inputs).logits, plain(**inputs).logits)


def attend(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """As flash_attn's `flash_attn_func`."""
    q, k, v = (x.transpose(1, 2).float().repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    scores = q @ k.mT * softmax_scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ages = torch.arange(-q.shape[2], 0, device=q.device)[:, None] - torch.arange(-k.shape[2], 0, device=q.device)
    hidden = (ages < 0) | (ages > window_size[0]) if window_size[0] >= 0 else ages < 0
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(1, 2)


def attend_to_each(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    """As its `flash_attn_varlen_func`."""
    starts = cu_seqlens_q, cu_seqlens_k, cu_seqlens_k
    parts = zip(*(x.split(at.diff().tolist()) for x, at in zip((q, k, v), starts, strict=True)), strict=True)
    options = dropout_p, softmax_scale, causal, window_size, softcap
    return torch.cat([attend(*(x[None] for x in part), *options)[0] for part in parts])


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("gemma2", {"sliding_window": 4, "attn_logit_softcapping": 1.0})],
    ids=["llama", "capped scores and a window"],
)
def test_flash_attention_decodes_full(family, changes, device, monkeypatch):
    """transformers' own integration runs, over plain functions in place of the package's kernels."""
    functions = *map(torch.compiler.disable, (attend, attend_to_each)), None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *args, **kwargs: functions)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    flash.lazy_import_flash_attention("flash_attention_2")
    model, plain = twins(device, family, layers=2, **changes)
    for twin in (model, plain):
        twin.config._attn_implementation = "flash_attention_2"
    for inputs in (prompts(6, 2, 2, device), prompts(6, 2, 0, device)):
        assert generate_both(model, plain, inputs).modes[2:] == ["FULL"] * 4
    assert model.config._attn_implementation == "flash_attention_2"


@pytest.mark.parametrize("keeps_wrapper", [True, False], ids=["kept", "taken off"])
@pytest.mark.parametrize("is_enabled_first", [True, False], ids=["enable, prepare", "prepare, enable"])
def test_accelerates_mixed_precision(is_enabled_first, keeps_wrapper, device):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(mixed_precision="bf16", cpu=device.type == "cpu")
    model, plain = (tiny_model(layers=1, device=device) for _ in range(2))
    try:
        if is_enabled_first:
            cgbackend.enable(model, compiler="eager")
        model, plain = accelerator.prepare(model, plain)
        if not is_enabled_first:
            cgbackend.enable(model, compiler="eager")
        model, plain = (accelerator.unwrap_model(twin, keep_fp32_wrapper=keeps_wrapper) for twin in (model, plain))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    tolerance = 0.1 if keeps_wrapper else 1e-4
    inputs = prompts(5, 2, 1, device)
    assert generate_both(model, plain, inputs, tolerance, tie=tolerance).decode == {"NONE": 1, "FULL": 4}
    assert torch.equal(model(inputs["input_ids"]).logits, plain(inputs["input_ids"]).logits)
    duplicate = copy.deepcopy(model)
    duplicate.lm_head.weight.zero_()
    assert not duplicate(**inputs).logits.any(), "a copy ran the original's weights"
    cgbackend.disable(model)
    assert torch.equal(model(**inputs).logits, plain(**inputs).logits)


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_offloaded_layers_are_left_alone(place, device, tmp_path):
    if place == device.type:
        pytest.skip("on the CPU, that is no offloading")
    main = 0 if device.type == "cuda" else "cpu"
    names = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
    loading = {
        "device_map": dict.fromkeys(names, main) | {"model.layers.1": place},
        "offload_folder": tmp_path / "away",
    }
    model, plain = loaded_twins(tmp_path, loading)
    for _ in range(3):
        assert generate_unwatched(model, plain, prompts(5, 2, 1, device))[1] == {"NONE": 6}
    assert cgbackend.stats().reasons == {Reason.OFFLOADED: 18} and cgbackend.stats().traces == 0
    with pytest.raises(cgbackend.StrictError, match="offloaded"):
        cgbackend.enable(model, strict=True).generate(**prompts(5, device=device), max_new_tokens=2)
