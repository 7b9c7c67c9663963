"""A PagedModel is compared with its model when it is built."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from cgbackend.integrations.paged import PagedModel, self_check
from tests.helpers import SMOL, tiny_model

DTYPES = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["roberta", "xlm-roberta-xl"])
def test_a_model_that_numbers_positions_its_own_way_is_refused(family, dtype, device):
    model = tiny_model(family, device=device, is_decoder=True).to(dtype)
    with pytest.raises(ValueError, match=r"PagedModel cannot run this model: .* does not number a request's positions"):
        PagedModel(model, 4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_that_does_more_than_it_declares_is_refused(dtype, device):
    def hide_the_first_key(module, args, kwargs):
        if "cgbackend_attend" not in kwargs:
            mask = torch.ones(2 * kwargs["hidden_states"].shape[1:2], dtype=torch.bool, device=device).tril()
            mask[1:, 0] = False
            return args, kwargs | {"attention_mask": mask[None, None]}

    model = tiny_model(device=device).to(dtype)
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(hide_the_first_key, with_kwargs=True)
    with pytest.raises(ValueError, match=r"differs from its own forward .* in a prefill"):
        PagedModel(model, 4)


def test_a_model_that_is_wrong_only_in_decode_is_refused(device):
    def count_from_the_first_row(module, args, kwargs):
        positions = kwargs["position_ids"]
        return args, kwargs | {"position_ids": positions - positions.min()}

    model = tiny_model(device=device)
    model.model.rotary_emb.register_forward_pre_hook(count_from_the_first_row, with_kwargs=True)
    with pytest.raises(ValueError, match=r"differs from its own forward .* in a decode step"):
        PagedModel(model, 4)


def test_the_check_leaves_no_trace(device):
    class Group:
        """No process group stands behind this, so a collective would raise."""

        def rank(self):
            return 1

        def size(self):
            return 2

    model = tiny_model(device=device, attention_dropout=0.5).train()
    model.lm_head.register_forward_hook(lambda module, args, output: output + 0 * torch.rand_like(output))
    weights, random_state = {name: t.clone() for name, t in model.state_dict().items()}, torch.get_rng_state()
    built = PagedModel(model, 1, 1, dcp_group=Group())
    assert not any(cache.k.any() or cache.v.any() for cache in built.caches)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("loader", "name"),
    [(AutoModelForCausalLM, SMOL), (AutoModelForImageTextToText, "HuggingFaceTB/SmolVLM-256M-Instruct")],
    ids=["SmolLM2", "SmolVLM"],
)
def test_trained_models_pass_in_bfloat16_with_room_to_spare(loader, name, device, monkeypatch):
    monkeypatch.setitem(self_check._ROUNDING, torch.bfloat16, self_check._ROUNDING[torch.bfloat16] / 3)
    assert len(PagedModel(loader.from_pretrained(name, dtype=torch.bfloat16).to(device), 1).caches) == 30
