"""`PagedModel`."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cgbackend.config import flag
from cgbackend.integrations.paged.attention import PAGED, LayerCache, MergeShards, PagedPass
from cgbackend.integrations.paged.self_check import check_config, compare_with_own, survey, twin
from cgbackend.kernels.checks import expect_shard
from cgbackend.kernels.merge import merge_embeddings
from cgbackend.runner.inputs import Live, PerRequest, PerToken, RequestOffsets, Staged


class PagedModel(nn.Module):
    """`model`, whose weights it shares, with one paged cache for each attention. `model` itself is not changed.

    A call returns the logits of the rows in `logits_indices`: [requests, vocabulary], or with `logits_per_request=n`
    [requests, n, vocabulary]. With `hidden_states` it returns them in a pair with every token's last hidden state.
    `multimodal` is "staged" or "live" for a model whose masked tokens take their embeddings from the caller.
    With `dcp_group`, the caches hold this rank's shard of the keys, and every rank must be given the same tokens.

    Raises ValueError for a model that it would get wrong. To find out, it runs a few tokens both ways.
    """

    def __init__(
        self,
        model: Any,
        num_blocks: int,
        block_size: int = 16,
        *,
        logits_per_request: int | None = None,
        hidden_states: bool = False,
        multimodal: str | None = None,
        dcp_group: "dist.ProcessGroup | None" = None,
        interleave: int = 1,
    ) -> None:
        super().__init__()
        hidden_states = flag("hidden_states", hidden_states)
        counts = {"num_blocks": num_blocks, "block_size": block_size}
        counts |= {} if logits_per_request is None else {"logits_per_request": logits_per_request}
        for name, count in counts.items():
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a positive integer; got {count!r}")
        if multimodal not in (None, "staged", "live"):
            raise ValueError(f'multimodal must be None, "staged" or "live"; got {multimodal!r}')
        self.num_blocks, self.block_size, self.interleave = num_blocks, block_size, interleave
        self.logits_per_request, self.hidden_states, self.multimodal = logits_per_request, hidden_states, multimodal
        self.dcp_rank, self.dcp_size = (0, 1) if dcp_group is None else (dcp_group.rank(), dcp_group.size())
        expect_shard(self.dcp_rank, self.dcp_size, interleave)
        self.merge_shards = MergeShards(dcp_group) if self.dcp_size > 1 else None

        check_config(model)
        self.model = self._twin(model)
        self.picks_rows = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
        with torch.no_grad(), torch.random.fork_rng(gpus):
            found, self.is_numbered = survey(self.model, hidden_states)
            self.model.config._attn_implementation = PAGED
            compare_with_own(self.model, self._twin(model), found, block_size)
        self.caches = nn.ModuleList(LayerCache(key, window, num_blocks, block_size) for key, window in found)

    def _twin(self, model: Any) -> Any:
        return twin(model)

    def inputs(self, max_blocks: int) -> dict[str, Staged | Live]:
        """The Runner's `inputs`, for requests that hold at most `max_blocks` blocks."""
        inputs: dict[str, Staged | Live] = {
            "input_ids": PerToken(),
            "positions": PerToken(),
            "slots": PerToken(filler=-1),
            "block_table": PerRequest(torch.int32, width=max_blocks),
            "query_start_loc": RequestOffsets(torch.int32),
            "seq_lens": PerRequest(torch.int32),
            "logits_indices": PerRequest(shape=() if self.logits_per_request is None else (self.logits_per_request,)),
        }
        if self.dcp_size > 1:
            inputs["local_lens"] = PerRequest(torch.int32)
        if self.multimodal:
            table = self.model.get_input_embeddings().weight
            staged = PerToken(table.dtype, (table.shape[1],), optional=True)
            inputs["multimodal"] = staged if self.multimodal == "staged" else Live(mask="multimodal_mask")
            inputs["multimodal_mask"] = PerToken(torch.bool, optional=True)
        return inputs

    def embed(
        self, input_ids: Tensor, multimodal: Tensor | None = None, multimodal_mask: Tensor | None = None
    ) -> Tensor:
        """Token embeddings [tokens, width], in which the i-th masked row is `multimodal[i]`."""
        embeds = self.model.get_input_embeddings()(input_ids)
        return embeds if multimodal is None else merge_embeddings(embeds, multimodal, multimodal_mask)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        slots: Tensor,
        block_table: Tensor,
        query_start_loc: Tensor,
        seq_lens: Tensor,
        logits_indices: Tensor,
        local_lens: Tensor | None = None,
        multimodal: Tensor | None = None,
        multimodal_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        if inputs_embeds is None and multimodal is not None:
            inputs_embeds = self.embed(input_ids, multimodal, multimodal_mask)
        rows = logits_indices if self.logits_per_request is None else logits_indices.flatten()
        requests = block_table, query_start_loc, seq_lens
        shard = {
            "local_lens": local_lens,
            "dcp_rank": self.dcp_rank,
            "dcp_size": self.dcp_size,
            "interleave": self.interleave,
        }
        output = self.model(
            **({"input_ids": input_ids[None]} if inputs_embeds is None else {"inputs_embeds": inputs_embeds[None]}),
            **({"logits_to_keep": rows} if self.picks_rows else {}),
            position_ids=positions[None],
            use_cache=False,
            return_dict=True,
            output_hidden_states=self.hidden_states,
            cgbackend_attend=PagedPass(self.caches, slots, requests, self.merge_shards, shard, self.is_numbered),
        )
        logits = output.logits[0] if self.picks_rows else output.logits[0][rows]
        if self.logits_per_request is not None:
            logits = logits.unflatten(0, (-1, self.logits_per_request))
        return (logits, output.hidden_states[-1][0]) if self.hidden_states else logits
