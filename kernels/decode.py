"""Masked SDPA for one query token, reading only the part of a static cache that is in use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cgbackend.kernels import contests
from cgbackend.kernels.checks import FLOAT_DTYPES, MAX_HEAD_SIZE, expect, expect_cuda_heads, expect_groups
from cgbackend.kernels.contests import Contest, Rivals
from cgbackend.kernels.cpu import native
from cgbackend.kernels.launch import launch_or_raise, launched
from cgbackend.ops.registry import define_kernel

BLOCK = 32
"""Extents are whole blocks, so that the PyTorch form, which builds code for each new length, meets few lengths."""


def _extent_output(mask: Tensor) -> Tensor:
    expect("mask", mask, ("batch", "heads", 1, "keys"), (torch.bool,), mask.device)
    return mask.new_full((1,), BLOCK, dtype=torch.int32)


def _bind_extent(extent: Tensor, mask: Tensor) -> list[native.Launch]:
    if native.load() is not None:
        return [native.kernel("mask_extent", extent, mask, BLOCK)]

    def in_pytorch() -> None:
        attended = mask.any((0, 1, 2)).nonzero()
        extent.fill_(BLOCK + (int(attended[-1]) // BLOCK * BLOCK if len(attended) else 0))

    return [in_pytorch]


def _extent_plain(mask: Tensor) -> Tensor:
    extent = _extent_output(mask)
    native.run(_bind_extent(extent, mask))
    return extent


def _extent_cuda(mask: Tensor) -> Tensor:
    extent = _extent_output(mask)
    if launched("mask_extent", mask, lambda kernels: kernels.raise_extent(extent, mask, BLOCK)):
        return extent
    block_ends = torch.arange(mask.shape[3], dtype=torch.int32, device=mask.device) // BLOCK * BLOCK + BLOCK
    return torch.cat([extent, block_ends * mask.any((0, 1, 2))]).amax(0, keepdim=True)


mask_extent = define_kernel(
    "mask_extent(Tensor mask) -> Tensor", plain=_extent_plain, cuda=_extent_cuda, fake=_extent_output, bind=_bind_extent
)
"""The end of the last block in which a bool mask [B|1, H|1, 1, S] attends a key, or of the first, as int32 [1]."""


def _attention_output(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, extent: Tensor, scale: float | None) -> Tensor:
    device, dtype = q.device, (q.dtype,)
    expect("q", q, ("batch", "heads", 1, "head_size"), FLOAT_DTYPES, device)
    batch, heads, _, head_size = q.shape
    expect("k", k, (batch, "kv_heads", "keys", head_size), dtype, device)
    expect("v", v, (*k.shape[:3], "value_size"), dtype, device)
    expect_groups("k", heads, k.shape[1])
    shared = [type(size) is int and size == 1 for size in (*mask.shape, 0, 0)]
    expect("mask", mask, (1 if shared[0] else batch, 1 if shared[1] else heads, 1, k.shape[2]), (torch.bool,), device)
    expect("extent", extent, (1,), (torch.int32,), device)
    return q.new_empty(batch, heads, 1, v.shape[3])


def _by_group(out: Tensor, q: Tensor, mask: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views with a group's heads as the query rows, so that each key is read once for the whole group."""
    out, q = (x[:, :, 0].unflatten(1, (kv_heads, -1)) for x in (out, q))
    if mask.shape[1] != 1:
        mask = mask[:, :, 0].unflatten(1, (kv_heads, -1))
    return out, q, mask


def _bind_attention(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, extent: Tensor, scale: float | None
) -> list[native.Launch]:
    if max(q.shape[3], v.shape[3]) <= MAX_HEAD_SIZE and q.shape[3] and native.takes(q, k, v):
        factor = q.shape[3] ** -0.5 if scale is None else float(scale)
        return [native.kernel("decode_attention", torch.get_num_threads(), out, q, k, v, mask, extent, factor)]
    result, rows, mask = _by_group(out, q, mask, k.shape[1])

    def in_pytorch() -> None:
        end = int(extent)
        result.copy_(scaled_dot_product_attention(rows, k[:, :, :end], v[:, :, :end], mask[..., :end], scale=scale))

    return [in_pytorch]


def _attention_plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, extent: Tensor, scale: float | None) -> Tensor:
    out = _attention_output(q, k, v, mask, extent, scale)
    native.run(_bind_attention(out, q, k, v, mask, extent, scale))
    return out


def _attention_cuda(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, extent: Tensor, scale: float | None) -> Tensor:
    out = _attention_output(q, k, v, mask, extent, scale)
    expect_cuda_heads("q", q)
    expect_cuda_heads("v", v)
    if launched("decode_attention", q, lambda kernels: kernels.attend(out, q, k, v, mask, extent, scale)):
        return out
    # A graph cannot slice at a length on the device. Keys past the extent may hold NaN, so they are replaced by zeros.
    in_use = torch.arange(k.shape[2], device=k.device)[:, None] < extent
    return _sdpa(q, k.where(in_use, 0), v.where(in_use, 0), mask, scale)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    _, rows, mask = _by_group(q, q, mask, k.shape[1])
    out = scaled_dot_product_attention(rows.contiguous(), k, v, mask, scale=scale)
    return out.contiguous().view(*q.shape[:3], v.shape[3])


decode_attention = define_kernel(
    "decode_attention(Tensor q, Tensor k, Tensor v, Tensor mask, Tensor extent, float? scale) -> Tensor",
    plain=_attention_plain,
    cuda=_attention_cuda,
    fake=_attention_output,
    bind=_bind_attention,
)
"""Grouped-query SDPA of q [B, H, 1, D] over k [B, Hkv, S, D] and v [B, Hkv, S, Dv], as a contiguous [B, H, 1, Dv].

`extent` is `mask_extent(mask)`, and no key at or past it is read. A fully masked row gives zeros.
"""


def contest(device: torch.device, dtype: torch.dtype, q: Sequence[int], k: Sequence[int], v: Sequence[int]) -> Contest:
    """For tensors of these shapes."""
    heads = ("heads", q[1]), ("kv_heads", k[1]), ("head_size", q[3]), ("value_size", v[3])
    classes = ("batch", contests.class_of(q[0])), ("slots", contests.class_of(k[2]))
    return Contest("decode_attention", device, dtype, (*classes, *heads))


def rivals(contest: Contest) -> Rivals:
    """On a cache from the middle of the class, of which three quarters are in use."""
    size: Any = dict(contest.sizes)
    batch, slots = (max(size[name] // 2, 1) for name in ("batch", "slots"))
    q = contest.sample(batch, size["heads"], 1, size["head_size"])
    k, v = (contest.sample(batch, size["kv_heads"], slots, size[name]) for name in ("head_size", "value_size"))
    mask = (torch.arange(slots, device=q.device) <= slots * 3 // 4).view(1, 1, 1, -1)
    extent = _extent_output(mask)
    launch_or_raise("mask_extent", mask, lambda kernels: kernels.raise_extent(extent, mask, BLOCK))

    def ours() -> list[Tensor]:
        out = _attention_output(q, k, v, mask, extent, None)
        launch_or_raise("decode_attention", q, lambda kernels: kernels.attend(out, q, k, v, mask, extent, None))
        return [out]

    return Rivals(ours, lambda: [_sdpa(q, k, v, mask, None)])


def _extent_if_used(mask: Tensor) -> Tensor:
    if contests.is_ever_won("decode_attention", mask.device):
        return _extent_cuda(mask)
    return mask.new_full((1,), mask.shape[3], dtype=torch.int32)


def _fastest_cuda(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, extent: Tensor, scale: float | None) -> Tensor:
    if contests.is_won(contest(q.device, q.dtype, q.shape, k.shape, v.shape)):
        return _attention_cuda(q, k, v, mask, extent, scale)
    return _sdpa(q, k, v, mask, scale)


extent_if_used = define_kernel(
    "extent_if_used(Tensor mask) -> Tensor",
    plain=_extent_plain,
    cuda=_extent_if_used,
    fake=_extent_output,
    bind=_bind_extent,
)
fastest_attention = define_kernel(
    "fastest_attention(Tensor q, Tensor k, Tensor v, Tensor mask, Tensor extent, float? scale) -> Tensor",
    plain=_attention_plain,
    cuda=_fastest_cuda,
    fake=_attention_output,
    bind=_bind_attention,
)
"""The backend puts these in place of SDPA: `mask_extent` and `decode_attention`, on CUDA only where they have won."""
