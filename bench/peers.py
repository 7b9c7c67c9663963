"""The ways to generate that a user would pick from. Each is `generate(prompts, new_tokens, sample)`, and returns
exactly `new_tokens` for each row. All use the same weights and torch's number of threads.
"""

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, StaticCache

from cgbackend.integrations.transformers import enable
from cgbackend.integrations.transformers.comparison import NO_TOKEN, reduce_overhead, twin
from tests.models.compare import CACHE_NAME

TOP_K = 50
INDUCTOR = "static cache under Inductor"
"""On a GPU that is `reduce-overhead`, as transformers chooses by itself."""


def settings(new_tokens, sample):
    sampling = {"do_sample": True, "top_k": TOP_K, "temperature": 0.8} if sample else {"do_sample": False}
    return {"max_new_tokens": new_tokens, "pad_token_id": 0, "eos_token_id": NO_TOKEN} | sampling


def by_generate(model, more=dict):
    def generate(prompts, new_tokens, sample):
        options = settings(new_tokens, sample) | more() | {"attention_mask": torch.ones_like(prompts)}
        return model.generate(prompts, **options)[:, prompts.shape[1] :]

    return generate


def ours(model):
    return by_generate(enable(twin(model)))


def under_inductor(model, capacity):
    """The cache is no longer than the call needs, and is kept between calls."""
    cache, config = StaticCache(config=model.config, max_cache_len=capacity), reduce_overhead()

    def more():
        cache.reset()
        return {CACHE_NAME: cache, "compile_config": config}

    return by_generate(twin(model), more)


def by_generate_batch(model, batch, capacity):
    """Its cache is no larger than the call needs, and shares no blocks, as a repeated prompt would then be free."""
    model, page = twin(model), 16
    blocks = 2 * batch * (capacity // page + 1)
    batching = {"page_size": page, "num_blocks": blocks, "max_batch_tokens": 512, "allow_block_sharing": False}

    def generate(prompts, new_tokens, sample):
        config = GenerationConfig(**settings(new_tokens, sample))
        lists = [list(map(int, prompt)) for prompt in prompts]
        results = model.generate_batch(lists, config, ContinuousBatchingConfig(**batching))
        return torch.tensor([result.generated_tokens for result in results.values()], device=model.device)

    return generate
