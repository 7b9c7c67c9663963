"""A paged KV cache: the write, and causal attention over a flat batch of tokens."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cgbackend import _torch
from cgbackend.config import flag
from cgbackend.kernels import paged_torch
from cgbackend.kernels.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    MAX_HEAD_SIZE,
    expect,
    expect_cuda_heads,
    expect_groups,
    expect_shard,
)
from cgbackend.kernels.cpu import native
from cgbackend.kernels.launch import launching
from cgbackend.ops.registry import define_kernel

FEW_QUERIES = 16
"""With more rows than this for each request, the matrix products of SDPA beat the C++ kernel."""


def _check_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    device, dtype = k_cache.device, (k_cache.dtype,)
    expect("k_cache", k_cache, ("blocks", "block_size", "kv_heads", "head_size"), FLOAT_DTYPES, device)
    expect("v_cache", v_cache, k_cache.shape, dtype, device)
    expect("k", k, ("num_tokens", *k_cache.shape[2:]), dtype, device)
    expect("v", v, k.shape, dtype, device)
    expect("slots", slots, k.shape[:1], INDEX_DTYPES, device)


def _is_copy_within(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> bool:
    """Rows that lie in a cache could be overwritten before they are read."""
    spans = [(cache.untyped_storage().data_ptr(), cache.untyped_storage().nbytes()) for cache in (k_cache, v_cache)]
    return any(0 <= rows.data_ptr() - start < size for rows in (k, v) for start, size in spans)


def _bind_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> list[native.Launch]:
    if _is_copy_within(k, v, k_cache, v_cache):
        return [lambda: _write_plain(k.clone(), v.clone(), k_cache, v_cache, slots)]
    if native.takes(k, v, k_cache, v_cache):
        return [native.kernel("write_kv", k, v, k_cache, v_cache, slots)]
    return [functools.partial(paged_torch.write, k, v, k_cache, v_cache, slots)]


def _write_plain(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    _check_write(k, v, k_cache, v_cache, slots)
    native.run(_bind_write(k, v, k_cache, v_cache, slots))
    _torch.bump_versions((k_cache, v_cache))


def _write_cuda(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    _check_write(k, v, k_cache, v_cache, slots)
    if _is_copy_within(k, v, k_cache, v_cache):
        k, v = k.clone(), v.clone()
    with launching("write_kv", k):
        from cgbackend.kernels.cuda import paged as paged_triton

        paged_triton.write(k, v, k_cache, v_cache, slots)


write_kv = define_kernel(
    "write_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots) -> ()",
    plain=_write_plain,
    cuda=_write_cuda,
    fake=_check_write,
    bind=_bind_write,
)
"""Store k and v [T, Hkv, D] in caches [blocks, block_size, Hkv, D] at `slots` [T]. A slot of -1 is skipped."""


def _attention_outputs(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    local_lens: Tensor | None,
    scale: float | None,
    window: int | None,
    return_lse: bool,
    dcp_rank: int,
    dcp_size: int,
    interleave: int,
) -> tuple[Tensor, Tensor]:
    """Check the arguments and allocate the outputs. A log-sum-exp that nobody asked for has no elements."""
    device, dtype = q.device, (q.dtype,)
    expect("q", q, ("num_tokens", "heads", "head_size"), FLOAT_DTYPES, device)
    expect("k_cache", k_cache, ("blocks", "block_size", "kv_heads", q.shape[2]), dtype, device)
    expect("v_cache", v_cache, k_cache.shape, dtype, device)
    expect_groups("k_cache", q.shape[1], k_cache.shape[2])
    expect("seq_lens", seq_lens, ("num_reqs",), INDEX_DTYPES, device)
    num_reqs = seq_lens.shape[0]
    expect("block_table", block_table, (num_reqs, "max_blocks"), INDEX_DTYPES, device)
    expect("query_start_loc", query_start_loc, (num_reqs + 1,), INDEX_DTYPES, device)
    if local_lens is not None:
        expect("local_lens", local_lens, (num_reqs,), INDEX_DTYPES, device)
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, or None for no window, got {window}")
    expect_shard(dcp_rank, dcp_size, interleave)
    return q.new_empty(q.shape), q.new_empty(q.shape[:2] if return_lse else (0,), dtype=torch.float32)


def _bind_attention(out: Tensor, lse: Tensor, q: Tensor, *args: Any) -> Sequence[native.Launch]:
    *tensors, local_lens, scale, window, return_lse, dcp_rank, dcp_size, interleave = args
    k_cache, v_cache, _, _, seq_lens = tensors
    suits = 0 < q.shape[2] <= MAX_HEAD_SIZE and q.shape[0] <= FEW_QUERIES * seq_lens.shape[0]
    if not (suits and native.takes(q, k_cache, v_cache)):
        return [functools.partial(paged_torch.attend, out, lse, q, *args)]
    views = out, lse if return_lse else native.ABSENT, q, *tensors, native.ABSENT if local_lens is None else local_lens
    numbers = q.shape[2] ** -0.5 if scale is None else float(scale), window or 0, dcp_rank, dcp_size, interleave
    return [native.kernel("paged_attention", torch.get_num_threads(), *views, *numbers)]


def _attention_plain(q: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    out, lse = _attention_outputs(q, *args)
    native.run(_bind_attention(out, lse, q, *args))
    return out, lse


def _attention_cuda(q: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    out, lse = _attention_outputs(q, *args)
    expect_cuda_heads("q", q)
    with launching("paged_attention", q):
        from cgbackend.kernels.cuda import paged as paged_triton

        paged_triton.attend(out, lse, q, *args)
    return out, lse


_attention = define_kernel(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor query_start_loc,"
    " Tensor seq_lens, Tensor? local_lens, float? scale, int? window, bool return_lse, int dcp_rank, int dcp_size,"
    " int interleave) -> (Tensor, Tensor)",
    plain=_attention_plain,
    cuda=_attention_cuda,
    fake=_attention_outputs,
    bind=_bind_attention,
)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    return_lse: bool = False,
    local_lens: Tensor | None = None,
    dcp_rank: int = 0,
    dcp_size: int = 1,
    interleave: int = 1,
) -> Any:
    """Causal attention of q [T, H, D] over a cache that already holds this step's keys.

    Request r owns rows `query_start_loc[r]` to `query_start_loc[r + 1]`, which are the last of its `seq_lens[r]`
    tokens. A query sees at most `window` keys, its own included. Under DCP the caches and `block_table` hold this
    rank's shard, whose lengths are `local_lens` (derived if None), while `seq_lens` and `window` stay global.

    Returns a contiguous out [T, H, D], or with `return_lse` the pair (out, float32 log-sum-exp [T, H]). A row that sees
    no key or belongs to no request gives zeros and -inf.
    """
    return_lse = flag("return_lse", return_lse)
    shard = (dcp_rank, dcp_size, interleave)
    out, lse = _attention(
        q, k_cache, v_cache, block_table, query_start_loc, seq_lens, local_lens, scale, window, return_lse, *shard
    )
    return (out, lse) if return_lse else out
