"""What both example loops share: requests, their cache blocks, and the tensors of a step."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cgbackend import local_lengths, local_slots
from cgbackend.integrations.paged import PagedModel


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    arrival: int = 0
    """The step at which it comes in."""
    stop_tokens: Sequence[int] = ()
    multimodal: Mapping[int, Tensor] = field(default_factory=dict)
    """By position in the prompt, embeddings that replace the tokens' own."""
    # Set by the loop that runs it:
    output: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    cached: int = 0
    """How many of `tokens` have their keys in the cache."""
    blocks: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.prompt or self.max_new_tokens < 1:
            raise ValueError("a request needs at least one prompt token and one new token")
        self.tokens = list(self.prompt)

    @property
    def done(self) -> bool:
        return len(self.output) == self.max_new_tokens or (bool(self.output) and self.output[-1] in self.stop_tokens)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.output.append(token)


@dataclass(frozen=True, slots=True)
class Span:
    """One request's part of a step."""

    request: Request
    start: int
    """The position of the first token."""
    tokens: list[int]


class Pages:
    """Hands out blocks. A request gets all that it can need when it starts, so none is ever preempted."""

    def __init__(self, model: PagedModel, max_len: int) -> None:
        self.model, self.max_len = model, max_len
        self.max_blocks = self.blocks_for(max_len)
        if self.max_blocks > model.num_blocks:
            raise ValueError(f"max_len={max_len} needs {self.max_blocks} blocks, but the cache has {model.num_blocks}")
        self.free = list(range(model.num_blocks))
        self.held: dict[Request, tuple[Tensor, list[int]]] = {}
        """Each request's row of the block table, and the slot of each of its positions."""

    def blocks_for(self, length: int) -> int:
        """Counted for rank 0, whose shard is the longest, so that all ranks admit the same requests."""
        model = self.model
        return -(-int(local_lengths(torch.tensor(length), 0, model.dcp_size, model.interleave)) // model.block_size)

    def reserve(self, request: Request, length: int) -> bool:
        model, count = self.model, self.blocks_for(length)
        if count > len(self.free):
            return False
        request.blocks, self.free = self.free[:count], self.free[count:]
        row = torch.tensor(request.blocks + [0] * (self.max_blocks - count), dtype=torch.int32)
        shard = model.dcp_rank, model.dcp_size, model.interleave
        self.held[request] = (
            row,
            local_slots(torch.arange(length), row.expand(length, -1), model.block_size, *shard).tolist(),
        )
        return True

    def release(self, request: Request) -> None:
        del self.held[request]
        self.free += request.blocks

    def tensors(self, spans: Sequence[Span]) -> dict[str, Tensor]:
        """PagedModel's inputs, on the CPU. The logits are those of each span's last row."""
        model = self.model
        positions: list[int] = []
        ids, slots, rows, lengths = [], [], [], []
        for span in spans:
            row, all_slots = self.held[span.request]
            end = span.start + len(span.tokens)
            ids += span.tokens
            positions += range(span.start, end)
            slots += all_slots[span.start : end]
            rows.append(row)
            lengths.append(end)
        starts = [0, *itertools.accumulate(len(span.tokens) for span in spans)]
        tensors = {
            "input_ids": torch.tensor(ids),
            "positions": torch.tensor(positions),
            "slots": torch.tensor(slots),
            "block_table": torch.stack(rows),
            "query_start_loc": torch.tensor(starts, dtype=torch.int32),
            "seq_lens": torch.tensor(lengths, dtype=torch.int32),
            "logits_indices": torch.tensor([end - 1 for end in starts[1:]]),
        }
        if model.dcp_size > 1:
            tensors["local_lens"] = local_lengths(tensors["seq_lens"], model.dcp_rank, model.dcp_size, model.interleave)
        return tensors


def multimodal_tensors(spans: Sequence[Span], shift: int = 0) -> dict[str, Tensor]:
    """The embeddings and their mask, or nothing for text. Row p of a span holds the request's token p + `shift`."""
    if not any(span.request.multimodal for span in spans):
        return {}
    rows = [span.request.multimodal.get(span.start + shift + i) for span in spans for i in range(len(span.tokens))]
    if not (found := [row for row in rows if row is not None]):
        return {}
    return {"multimodal": torch.stack(found), "multimodal_mask": torch.tensor([row is not None for row in rows])}
