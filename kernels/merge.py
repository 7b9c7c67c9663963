"""Merges that a graph can capture: attention over shards of the keys, and multimodal embeddings into text."""

import torch
from torch import Tensor

from cgbackend.kernels.checks import FLOAT_DTYPES, expect, expect_cuda_heads
from cgbackend.kernels.launch import launching
from cgbackend.ops.registry import define_kernel


def _attention_output(outs: Tensor, lses: Tensor) -> Tensor:
    expect("outs", outs, ("shards", "num_tokens", "heads", "head_size"), FLOAT_DTYPES, outs.device)
    expect("lses", lses, outs.shape[:3], FLOAT_DTYPES, outs.device)
    return outs.new_empty(outs.shape[1:])


def _attention_plain(outs: Tensor, lses: Tensor) -> Tensor:
    out = _attention_output(outs, lses)
    lses = lses[..., None]
    weights = lses.softmax(0, dtype=torch.promote_types(outs.dtype, torch.float32))
    # Selected, not multiplied by zero: an empty shard may hold NaN, as do the weights of a row that is all empty.
    return out.copy_((outs * weights).masked_fill_(lses.isneginf(), 0).sum(0))


def _attention_cuda(outs: Tensor, lses: Tensor) -> Tensor:
    out = _attention_output(outs, lses)
    expect_cuda_heads("outs", outs)
    with launching("merge_attention", outs):
        from cgbackend.kernels.cuda import merge as merge_triton

        merge_triton.attention(out, None, outs, lses)
    return out


merge_attention = define_kernel(
    "merge_attention(Tensor outs, Tensor lses) -> Tensor",
    plain=_attention_plain,
    cuda=_attention_cuda,
    fake=_attention_output,
)
"""Merge outs [N, T, H, D] by their log-sum-exps [N, T, H] into [T, H, D]. A shard whose lse is -inf is ignored."""


def _embeddings_output(embeds: Tensor, multimodal: Tensor, mask: Tensor) -> Tensor:
    expect("embeds", embeds, ("num_tokens", "width"), FLOAT_DTYPES, embeds.device)
    expect("multimodal", multimodal, ("rows", embeds.shape[1]), (embeds.dtype,), embeds.device)
    expect("mask", mask, embeds.shape[:1], (torch.bool,), embeds.device)
    return embeds.new_empty(embeds.shape)


def _embeddings_plain(embeds: Tensor, multimodal: Tensor, mask: Tensor) -> Tensor:
    out = _embeddings_output(embeds, multimodal, mask)
    rows = mask.nonzero().view(-1)
    if len(rows) > len(multimodal):
        raise ValueError(f"mask selects {len(rows)} rows, but multimodal has only {len(multimodal)}")
    return out.copy_(embeds).index_copy_(0, rows, multimodal[: len(rows)])


def _embeddings_cuda(embeds: Tensor, multimodal: Tensor, mask: Tensor) -> Tensor:
    out = _embeddings_output(embeds, multimodal, mask)
    with launching("merge_embeddings", embeds):
        from cgbackend.kernels.cuda import merge as merge_triton

        merge_triton.embeddings(out, embeds, multimodal, mask)
    return out


merge_embeddings = define_kernel(
    "merge_embeddings(Tensor embeds, Tensor multimodal, Tensor mask) -> Tensor",
    plain=_embeddings_plain,
    cuda=_embeddings_cuda,
    fake=_embeddings_output,
)
"""A copy of embeds [T, E] in which the i-th true row of mask [T] is row i of multimodal [M, E].

True rows past the M-th are an error on the CPU. CUDA cannot raise without reading the host, so there they are NaN.
"""
