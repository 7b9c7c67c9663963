"""The models and steps that the benchmarks share."""

import math

import torch
from transformers import AutoModelForCausalLM, StaticCache

from bench.harness import Contender, compile_as
from cgbackend import Batch, Config, Runner
from cgbackend.integrations.paged import PagedModel
from cgbackend.integrations.transformers.comparison import weight_reader
from tests.helpers import SMOL, tiny_model
from tests.precision import in_float64

CONTEXT = 100


def smol():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16).eval()


def thin(layers=30, device="cpu"):
    """So small that a step is all host overhead, as a small model's is on a GPU."""
    return tiny_model(layers=layers, device=device, initializer_range=0.02)


def half_billion():
    """A Llama with Qwen2.5-0.5B's sizes and seeded weights."""
    sizes = {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864, "tie_word_embeddings": True}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2, "head_dim": 64}
    return tiny_model(layers=24, initializer_range=0.02, **sizes, **heads).bfloat16()


def qwen_shaped():
    """Qwen3-0.6B's shapes with seeded weights, for a GPU with no network."""
    sizes = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "tie_word_embeddings": True}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    with torch.device("cuda"):
        return tiny_model("qwen3", 28, device="cuda", initializer_range=0.02, **sizes, **heads).bfloat16()


def tokens(model, *shape):
    ids = torch.randint(2, model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    return ids.to(model.device)


def forward(model, ids, cache):
    return model(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits


def static_cache(model, batch, capacity):
    """A cache that holds CONTEXT tokens, and a function that takes it back to them."""
    cache = StaticCache(config=model.config, max_cache_len=capacity)
    forward(model, tokens(model, batch, CONTEXT), cache)
    return cache, lambda: [layer.cumulative_length.fill_(CONTEXT) for layer in cache.layers]


def static_decode(name, model, batch=1, capacity=256):
    cache, rewind = static_cache(model, batch, capacity)
    step, ids = compile_as(name, forward, dynamic=False), tokens(model, batch, 1)
    return Contender(lambda: step(model, ids, cache), rewind)


def read_weights(model):
    """The floor of a decode step at batch 1: a sum over as many bytes as the weights have."""
    read, _ = weight_reader(model, most_bytes=math.inf)
    return lambda: read().item()


def paged_step(model, batch):
    """A paged model that holds CONTEXT tokens for each request, and the tensors of the next decode step."""
    blocks, device = CONTEXT // 16 + 1, model.device
    paged, requests = PagedModel(model, batch * blocks), torch.arange(batch, device=device)

    def tensors(ids, start):
        length = ids.shape[1]
        positions = torch.arange(start, start + length, device=device)
        return {
            "input_ids": ids.flatten(),
            "positions": positions.repeat(batch),
            "slots": (requests[:, None] * blocks * 16 + positions).flatten(),
            "block_table": torch.arange(batch * blocks, dtype=torch.int32, device=device).view(batch, blocks),
            "query_start_loc": torch.arange(batch + 1, dtype=torch.int32, device=device) * length,
            "seq_lens": torch.full((batch,), start + length, dtype=torch.int32, device=device),
            "logits_indices": (requests + 1) * length - 1,
        }

    paged(**tensors(tokens(model, batch, CONTEXT), 0))
    return paged, tensors(tokens(model, batch, 1), CONTEXT)


def exact_paged_step(model, batch):
    """What `paged_step` gives, from the model's own forward in float64."""
    ids = torch.cat([tokens(model, batch, CONTEXT), tokens(model, batch, 1)], 1)
    logits = forward(in_float64(model), ids, None)[:, 0]
    return Contender(lambda: logits)


def runner_decode(paged, tensors, **options):
    batch = len(tensors["seq_lens"])
    runner = Runner(paged, Config(), paged.inputs(tensors["block_table"].shape[1]), **options)
    return Contender(lambda: runner.run(Batch(batch, batch, uniform_decode=True), **tensors))


def call_with(model, tensors):
    return model(**tensors)
