"""The model families of the sweep, as changes to `tiny_model`'s sizes."""

from dataclasses import dataclass, field

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForSeq2SeqLM

from tests.helpers import tiny_model

WINDOW = 12
"""Longer than the sweep's prompts and shorter than its sequences, so that the window starts to slide in decode."""


@dataclass(frozen=True)
class Family:
    name: str
    kind: str
    changes: dict = field(default_factory=dict)

    def build(self, device="cpu", **changes):
        if self.name not in CONFIG_MAPPING:
            pytest.skip(f"this transformers has no {self.name}")
        if self.kind != "encoder-decoder":
            return tiny_model(self.name, device=device, **self.changes | changes)
        config = AutoConfig.for_model(self.name, **self.changes | changes)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return AutoModelForSeq2SeqLM.from_config(config).to(device).eval()


_MHA = {"num_key_value_heads": 4}
_WINDOW = {"sliding_window": WINDOW}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
_ROUTED |= {"n_group": 2, "topk_group": 1}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 16}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_BART = {"vocab_size": 256, "d_model": 64, "pad_token_id": 0, "eos_token_id": None, "forced_eos_token_id": None}
_BART |= {"init_std": 0.2} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
}

_KINDS = {
    "dense": {
        "apertus": {},
        "biogpt": {},
        "bloom": {},
        "cohere": {},
        "ernie4_5": {},
        "gemma": {},
        "glm4": {},
        "gpt2": {},
        "gpt_bigcode": {},
        "gpt_neox": {},
        "gptj": {"rotary_dim": 8},
        "granite": {},
        "llama": {},
        "mpt": {"use_cache": True},
        "nemotron": {},
        "olmo": {},
        "olmo2": {},
        "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.2},
        "phi": {},
        "phi3": {},
        "qwen2": {},
        "qwen3": {},
        "smollm3": {"no_rope_layer_interval": 2},
        "stablelm": {},
        "starcoder2": {},
    },
    "sliding window": {
        "cohere2": _ALTERNATING,
        "gemma2": _ALTERNATING,
        "gemma3_text": _ALTERNATING,
        "mistral": _WINDOW,
        "olmo3": _ALTERNATING,
    },
    "experts": {
        "deepseek_v3": _ROUTED | _LATENT | _MHA,
        "glm4_moe": _ROUTED,
        "gpt_oss": _LOCAL_EXPERTS | _ALTERNATING,
        "granitemoe": _LOCAL_EXPERTS,
        "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128, "no_rope_layer_interval": 2},
        "mixtral": _LOCAL_EXPERTS,
        "olmoe": _EXPERTS,
        "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 32},
        "qwen3_moe": _EXPERTS,
    },
    "state space": {
        "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
        "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 128},
        "jamba": _EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
        "lfm2": {"layer_types": ["conv", "full_attention"]},
        "mamba": {},
        "qwen3_5_text": _HYBRID | _DELTA,
    },
    "encoder-decoder": {"bart": _BART},
    "flex attention": {"llama": {"attn_implementation": "flex_attention"}},
}

FAMILIES = {
    name + "-flex" * (kind == "flex attention"): Family(name, kind, changes)
    for kind, members in _KINDS.items()
    for name, changes in members.items()
}
