"""Seeded inputs and float64 references. Nothing here calls the code under test."""

from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch

DTYPES = [pytest.param(getattr(torch, name), id=name) for name in ("float32", "float16", "bfloat16")]

# Half precision rounds the weights and the output once each. float32's bound is far below the 1e-3 of TF32.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def scattered(tensor):
    """The same values with no unit stride, off the allocation's alignment, and with junk between the elements."""
    junk = torch.nan if tensor.is_floating_point() else 1
    wide = tensor.new_full([2 * size + 1 for size in tensor.shape], junk)
    return wide[(slice(1, None, 2),) * tensor.ndim].copy_(tensor)


def far_apart(tensor, axis):
    """The same values, with the last index of `axis` past element 2**31. The pages between are never touched."""
    rest = tensor.select(axis, 0).contiguous()
    step = 2**31 // (tensor.shape[axis] - 1) // 64 * 64 + 64
    assert rest.numel() <= step < 2**31, "the stride must fit in int32, so that only its multiples overflow"
    strides = [*rest.stride()[:axis], step, *rest.stride()[axis:]]
    size = (step * (tensor.shape[axis] - 1) + rest.numel()) * tensor.element_size()
    storage = torch.UntypedStorage(size, device=tensor.device)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, strides).copy_(tensor)


def assert_near(actual, expected, dtype):
    assert actual.dtype == dtype
    assert actual.is_contiguous()
    torch.testing.assert_close(actual.cpu().double(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def attend(q, k, v, visible, scale=None):
    """q [T, H, D] over k and v [S, Hkv, *] where `visible` [T|1, H|1, S]: out [T, H, Dv] and log-sum-exp [T, H]."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    scores = torch.einsum("thd,shd->ths", q.double(), k) * (q.shape[2] ** -0.5 if scale is None else scale)
    scores = scores.masked_fill(~visible, -torch.inf)
    weights = torch.where(visible.any(-1, keepdim=True), scores.softmax(-1), 0)
    return torch.einsum("ths,shd->thd", weights, v), scores.logsumexp(-1)


def positions_on(rank, size, interleave, length):
    """Deal positions to the ranks in turn, `interleave` at a time."""
    turns = [list(range(first, min(first + interleave, length))) for first in range(0, length, interleave)]
    return [position for turn in turns[rank::size] for position in turn]


@dataclass(frozen=True)
class Step:
    """A flat batch, with each request's keys and values as dense tensors that `arguments` then pages."""

    requests: list[tuple[int, int]]
    """(query_len, seq_len)"""
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    block_size: int = 16
    dtype: torch.dtype = torch.float32
    window: int | None = None
    spare_rows: int = 0
    """Rows at the end of q that belong to no request."""

    @property
    def starts(self):
        return [0, *accumulate(query_len for query_len, _ in self.requests)]

    def queries(self):
        """NaN in the filler rows."""
        q = normal(self.starts[-1] + self.spare_rows, self.heads, self.head_size, dtype=self.dtype)
        q[self.starts[-1] :] = torch.nan
        for start, (query_len, seq_len) in zip(self.starts, self.requests, strict=False):
            if seq_len == 0:
                q[start : start + query_len] = torch.nan
        return q

    def context(self, request):
        """Keys and values, as [2, seq_len, Hkv, D]."""
        return normal(2, self.requests[request][1], self.kv_heads, self.head_size, dtype=self.dtype, seed=1 + request)

    def arguments(self, device, shard=(0, 1, 1)):
        """The tensors of `paged_attention`, over shuffled blocks.

        Every slot that no query sees holds NaN, and every table entry that names only such slots is -1.
        """
        held = [positions_on(*shard, seq_len) for _, seq_len in self.requests]
        num_blocks = sum(-(-len(positions) // self.block_size) for positions in held) + 2
        free = (1 + torch.randperm(num_blocks - 1, generator=torch.Generator().manual_seed(0))).tolist()
        caches = torch.full((2, num_blocks, self.block_size, self.kv_heads, self.head_size), torch.nan).to(self.dtype)
        table = [[-1] * (max(map(len, held)) // self.block_size + 1) for _ in held]
        for request, (query_len, seq_len) in enumerate(self.requests):
            context = self.context(request)
            for index, position in enumerate(held[request]):
                if self.window is None or position > seq_len - query_len - self.window:
                    entry, offset = divmod(index, self.block_size)
                    if table[request][entry] < 0:
                        table[request][entry] = free.pop()
                    caches[:, table[request][entry], offset] = context[:, position]
        seq_lens = [seq_len for _, seq_len in self.requests]
        indices = [torch.tensor(values, dtype=torch.int32) for values in (table, self.starts, seq_lens)]
        names = ("q", "k_cache", "v_cache", "block_table", "query_start_loc", "seq_lens")
        return {name: x.to(device) for name, x in zip(names, (self.queries(), *caches, *indices), strict=True)}

    def expected(self, shard=(0, 1, 1), scale=None):
        q = self.queries()
        out, lse = torch.zeros(q.shape).double(), torch.full(q.shape[:2], -torch.inf).double()
        for request, (query_len, seq_len) in enumerate(self.requests):
            held = torch.tensor(positions_on(*shard, seq_len), dtype=torch.int64)
            age = torch.arange(seq_len - query_len, seq_len)[:, None, None] - held
            visible = (age >= 0) & (age < (self.window or seq_len))
            rows = slice(self.starts[request], self.starts[request + 1])
            out[rows], lse[rows] = attend(q[rows], *self.context(request)[:, held], visible, scale)
        return out, lse
