"""llama.cpp on a Llama's weights, through its C interface. `pip install -e '.[peers]'` builds it."""

import functools

import llama_cpp
import torch

from bench.gguf_file import write_gguf


@functools.cache
def _sampler(top_k=0, temperature=0):
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    if temperature:
        llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(top_k))
        llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_temp(temperature))
    last = llama_cpp.llama_sampler_init_dist(0) if temperature else llama_cpp.llama_sampler_init_greedy()
    llama_cpp.llama_sampler_chain_add(chain, last)
    return chain


def by_llama_cpp(model, folder, form, batch_size, capacity):
    source, path = folder / "F16.gguf", folder / f"{form}.gguf"
    write_gguf(model, source)
    llama_cpp.llama_backend_init()
    if path != source:
        quantising = llama_cpp.llama_model_quantize_default_params()
        quantising.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{form}")
        assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), quantising) == 0
    loaded = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_seq_max = batch_size * capacity, batch_size
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    context = llama_cpp.llama_init_from_model(loaded, options)
    batch = llama_cpp.llama_batch_init(batch_size * capacity, 0, 1)

    def step(rows, start, sampler):
        """Feed each row's tokens from position `start` on, and choose the next."""
        length = len(rows[0])
        batch.n_tokens = len(rows) * length
        for index in range(batch.n_tokens):
            row, column = divmod(index, length)
            batch.token[index], batch.pos[index] = rows[row][column], start + column
            batch.n_seq_id[index], batch.seq_id[index][0], batch.logits[index] = 1, row, column == length - 1
        assert llama_cpp.llama_decode(context, batch) == 0
        return [[llama_cpp.llama_sampler_sample(sampler, context, (row + 1) * length - 1)] for row in range(len(rows))]

    def generate(prompts, new_tokens, sampling):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        chosen = [step(prompts.tolist(), 0, _sampler(**sampling))]
        while len(chosen) < new_tokens:
            chosen.append(step(chosen[-1], prompts.shape[1] + len(chosen) - 1, _sampler(**sampling)))
        return torch.tensor(chosen)[:, :, 0].T

    return generate
