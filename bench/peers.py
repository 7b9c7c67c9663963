"""The ways to generate that a user would pick from. Each is `generate(prompts, new_tokens, sampling)`, and returns
exactly `new_tokens` for each row. `sampling` has transformers' settings, and is empty for a greedy call. All use the
same weights and torch's number of threads.
"""

import importlib.util

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, StaticCache

from cgbackend.integrations.transformers import enable
from cgbackend.integrations.transformers.comparison import NO_TOKEN, reduce_overhead, twin
from tests.models.compare import CACHE_NAME

TOP_K = {"top_k": 50, "temperature": 0.8}
TOP_P = {"top_k": 0, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.1}
LLAMA_CPP, ONNX_RUNTIME = "llama.cpp", "ONNX Runtime GenAI"
INDUCTOR = "static cache under Inductor"
"""On a GPU that is `reduce-overhead`, as transformers chooses by itself."""


def settings(new_tokens, sampling):
    return {
        "max_new_tokens": new_tokens,
        "pad_token_id": 0,
        "eos_token_id": NO_TOKEN,
        "do_sample": bool(sampling),
    } | sampling


def by_generate(model, more=dict):
    def generate(prompts, new_tokens, sampling):
        options = settings(new_tokens, sampling) | more() | {"attention_mask": torch.ones_like(prompts)}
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


def other_runtimes(model, folder, bits, batch, capacity):
    """Those that are installed, each with its own form of weights of that many bits, or the nearest that it has."""
    found = {}
    if importlib.util.find_spec("llama_cpp"):
        from bench.llama_cpp_peer import by_llama_cpp

        found[LLAMA_CPP] = by_llama_cpp(model, folder, {16: "F16", 8: "Q8_0", 4: "Q4_0"}[bits], batch, capacity)
    if importlib.util.find_spec("onnxruntime_genai"):
        from bench.onnx_peer import by_onnx_runtime

        found[ONNX_RUNTIME] = by_onnx_runtime(model, folder, {16: "fp32", 8: "int8", 4: "int4"}[bits])
    return found


def by_generate_batch(model, batch, capacity):
    """Its cache is no larger than the call needs, and shares no blocks, as a repeated prompt would then be free."""
    model, page = twin(model), 16
    blocks = 2 * batch * (capacity // page + 1)
    batching = {"page_size": page, "num_blocks": blocks, "max_batch_tokens": 512, "allow_block_sharing": False}

    def generate(prompts, new_tokens, sampling):
        config = GenerationConfig(**settings(new_tokens, sampling))
        lists = [list(map(int, prompt)) for prompt in prompts]
        results = model.generate_batch(lists, config, ContinuousBatchingConfig(**batching))
        return torch.tensor([result.generated_tokens for result in results.values()], device=model.device)

    return generate
