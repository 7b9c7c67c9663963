"""A transformers model whose weights are DTensors, from `tp_plan="auto"`."""

import os

import torch
from transformers import AutoModelForCausalLM

import cgbackend
from cgbackend.integrations.transformers import enable
from cgbackend.scope.reasons import Reason
from tests.distributed.support import on_ranks
from tests.helpers import details as noted
from tests.helpers import tiny_model
from tests.models.compare import generate_both, prompts


def generate(rank, world_size, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    model, plain = (AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto") for _ in range(2))
    assert isinstance(model.model.layers[0].mlp.up_proj.weight, torch.distributed.tensor.DTensor)
    enable(model, compiler="eager")
    torch.manual_seed(0)
    inputs = prompts(5, batch=2, padding=2)
    generate_both(model, plain, inputs)
    return (
        generate_both(model, plain, inputs).modes,
        set(cgbackend.stats().reasons),
        noted(),
    )


def test_two_ranks_replay_piecewise(tmp_path):
    tiny_model(layers=1).save_pretrained(tmp_path)
    for modes, reasons, details in on_ranks(generate, 2, tmp_path):
        assert modes == ["PIECEWISE"] * 6, (reasons, details)
        assert Reason.SUBCLASS not in reasons
