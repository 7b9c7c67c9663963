"""The attention that transformers calls in a PagedModel, and its caches."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cgbackend.kernels.merge import merge_attention
from cgbackend.kernels.paged import paged_attention, write_kv
from cgbackend.ops.split import split_op

PAGED = "cgbackend_flat"


class LayerCache(nn.Module):
    k: Tensor
    v: Tensor

    def __init__(self, key: Tensor, window: int | None, num_blocks: int, block_size: int) -> None:
        super().__init__()
        self.window = window
        for name in ("k", "v"):
            cache = key.new_zeros(num_blocks, block_size, key.shape[1], key.shape[3])
            self.register_buffer(name, cache, persistent=False)


@split_op(collective=True, filler_safe=True, mutates=())
class MergeShards(nn.Module):
    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        super().__init__()
        self.group = group

    def forward(self, out: Tensor, lse: Tensor) -> Tensor:
        # The log-sum-exp rides as one more column, so a layer needs one collective.
        mine = torch.cat([out, lse[..., None]], -1)
        shards = mine.new_empty(dist.get_world_size(self.group), *mine.shape)
        _all_gather(shards.flatten(0, 1), mine, self.group)
        return merge_attention(shards[..., :-1], shards[..., -1]).to(out.dtype)


def _all_gather(out: Tensor, mine: Tensor, group: "dist.ProcessGroup | None") -> None:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed after torch 2.11
    gather(out, mine, group=group)


class PagedPass:
    """One forward pass. The n-th attention that the model calls gets the n-th cache."""

    def __init__(
        self,
        caches: nn.ModuleList,
        slots: Tensor,
        requests: tuple[Tensor, Tensor, Tensor],
        merge_shards: MergeShards | None,
        shard: dict[str, Any],
        is_numbered: bool = False,
    ) -> None:
        """`shard` has the arguments of `paged_attention` that say which keys this rank holds.

        With `is_numbered`, that n is the attention's `layer_idx`. A count would make each layer's trace differ.
        """
        self.caches, self.slots, self.requests = list(caches), slots, requests
        self.merge_shards, self.shard = merge_shards, shard
        self.is_numbered, self.calls = is_numbered, 0

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> Tensor:
        cache: Any = self.caches[module.layer_idx if self.is_numbered else self.calls]  # type: ignore[index]
        if not self.is_numbered:
            self.calls += 1
        q, k, v = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)  # [tokens, heads, size]
        write_kv(k, v, cache.k, cache.v, self.slots)
        result = paged_attention(
            q,
            cache.k,
            cache.v,
            *self.requests,
            scale=options.get("scaling"),
            window=cache.window,
            return_lse=self.merge_shards is not None,
            **self.shard,
        )
        return (result if self.merge_shards is None else self.merge_shards(*result))[None]


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    cgbackend_attend: Callable[..., Tensor] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if cgbackend_attend is None:
        raise refusal(module, "is not handed the keyword arguments of the model's forward")
    return cgbackend_attend(module, query, key, value, attention_mask, options), None


def refusal(module: nn.Module, why: str) -> ValueError:
    return ValueError(f"PagedModel cannot run this model: {type(module).__name__} {why}")
