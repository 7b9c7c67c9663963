"""Any of transformers' causal language models, shrunk by one rule: each size that a config has gets a small value."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.models.families import FAMILIES, WINDOW

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_PARAMETERS = 30_000_000

_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers depth"
_NAMES = {
    2: "num_experts_per_tok moe_topk moe_k num_experts_per_token top_k_experts num_selected_experts "
    "linear_num_key_heads",
    1: "first_k_dense_replace n_group topk_group n_shared_experts num_shared_experts num_dense_layers "
    "mamba_n_groups n_groups moe_layer_start_index",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_kv_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads zero_expert_num num_global_key_value_heads index_n_heads linear_num_heads "
    "swa_num_attention_heads swa_num_key_value_heads",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim mamba_n_heads mamba_num_heads mamba_d_state state_size "
    "ssm_state_size hidden_size_per_layer_input",
    WINDOW: "sliding_window window_size attention_window_size sliding_window_size",
    16: "head_dim v_head_dim qk_head_dim kv_channels kv_lora_rank mamba_d_head mamba_head_dim mamba_chunk_size "
    "chunk_size linear_key_head_dim linear_value_head_dim linear_head_dim global_head_dim index_head_dim "
    "swa_head_dim",
    32: "q_lora_rank moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size",
    64: "hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size embedding_dim",
    128: "intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim mamba_d_ssm "
    "intermediate_size_mlp dense_intermediate_size",
    256: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings n_positions",
    0.2: "initializer_range init_std",
}
_SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
_EVEN_IF_UNSET = (
    "num_key_value_heads",
    "pad_token_id",
    "head_dim",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
)
_ATTENTION_SECOND = {"layer_types": ["linear_attention", "full_attention"]}
_FURTHER_CHANGES = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "bailing_hybrid": {"num_expert_group": 1},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dory": {
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"],
    },
    "dots3_note_text": {"layer_types": ["indexed_attention"] * 2},
    "gemma3": {"image_token_index": 255},
    "inkling2_loop_text": {"unpadded_vocab_size": 256},
    "inkling2_text": {"unpadded_vocab_size": 256},
    "kolibri1_1": {"index_layers": [1], "index_num_heads": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 32], "attn_layers": ["local", "local"]},
    "xlstm": {"num_blocks": 2, "hidden_size": 256, "embedding_dim": 256},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {"attention_hidden_size": 128, "hybrid_layer_ids": [1], "mamba_headdim": 16, "attention_head_dim": 32},
    "granitemoehybrid": _ATTENTION_SECOND,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(defaults, layers):
    depth = next((defaults[name] for name in _DEPTHS.split() if isinstance(defaults.get(name), int)), None)
    changes = {}
    for name, value in defaults.items():
        if name in ("head_dim", "qk_head_dim") and "qk_rope_head_dim" in defaults:
            changes[name] = _SIZES["qk_rope_head_dim" if name == "head_dim" else name]
        elif name == "per_layer_config":
            changes[name] = None
        elif name in _DEPTHS.split() and type(value) is int:
            changes[name] = layers
        elif name in _SIZES and (type(value) in (int, float) or name in _EVEN_IF_UNSET):
            changes[name] = _SIZES[name]
        elif isinstance(value, dict) and name.endswith("_config"):
            changes[name] = value | _shrunk(value, layers)
        elif isinstance(value, list) and len(value) == depth and depth > 2:  # one for each layer: keep two kinds
            changes[name] = [value[0]] * (layers - 1) + [next((item for item in value if item != value[0]), value[0])]
            if name in _SIZES:
                changes[name] = [_SIZES[name]] * layers
        elif name.endswith(("bos_token_id", "eos_token_id")) and value is not None:
            changes[name] = 1
        elif name == "is_decoder":
            changes[name] = True
    return changes


def small_model(model_type, layers):
    """Raises whatever transformers does where the sizes do not fit together, and MemoryError for a large model."""
    if model_type in FAMILIES and FAMILIES[model_type].kind != "encoder-decoder":
        return FAMILIES[model_type].build(layers=layers)
    config_class = CONFIG_MAPPING[model_type]
    config = config_class(**_shrunk(config_class().to_dict(), layers) | _FURTHER_CHANGES.get(model_type, {}))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise MemoryError("it stays large")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
