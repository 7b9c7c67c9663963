"""The model's steps on a cache of transformers' continuous batching."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cgbackend import _torch, scope
from cgbackend.config import Config
from cgbackend.dispatch import Batch
from cgbackend.integrations.transformers.batching.model import LayerPages, OnOwnModules
from cgbackend.integrations.transformers.static_cache.stand_ins import StandIns
from cgbackend.runner.runner import Runner
from cgbackend.scope import Scope, strict
from cgbackend.scope.reasons import Reason

LEAST_TABLE_WIDTH = 32


class Span(NamedTuple):
    """One request's part of a step."""

    tokens: list[int]
    start: int
    """The position of the first of them."""
    blocks: list[int]
    is_last: bool
    """It ends the request's known tokens, so the next is chosen from its logits."""


class _ModelsRunner(Runner):
    """Its counts and graphs are the enabled model's."""

    def __init__(self, owner: Scope, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scope = owner

    def skip_guards(self) -> None:
        """For a caller who alone has the model, after a capture. Does nothing if the step changes Python objects."""
        records = [traced.record for traced in self._table.traces]
        self._skip_guards = not any(record.changes or record.appends for record in records)


class Stepper:
    """It serves one manager at a time. Raises ValueError for a model that paging would get wrong."""

    def __init__(
        self, model: Any, stand_ins: StandIns, config: Config, owner: Scope, lock: Any, page_size: int, outline: Any
    ) -> None:
        self.model, self.config, self.scope, self.lock = model, config, owner, lock
        self.page_size, self.outline = page_size, outline
        with self._as_in_a_step():
            self.paged = OnOwnModules(model, stand_ins, page_size)
        text_config = model.config.get_text_config()
        self.windows, self.positions = self.paged.windows, getattr(text_config, "max_position_embeddings", None) or 0
        if len(self.windows) != text_config.num_hidden_layers or len(self.paged.key_kinds) > 1:
            raise ValueError("its layers do not each keep keys of one shape and type")
        ((self.heads, self.head_size, self.dtype),) = self.paged.key_kinds
        self.page_bytes = page_size * self.heads * self.head_size * self.dtype.itemsize
        self.block_bytes = 2 * len(self.windows) * self.page_bytes
        self.cache: Any = None
        self.address = 0
        """Of the cache's memory, when the layers got their parts of it."""
        self.runners: list[_ModelsRunner] = []
        """A step takes the first whose sizes hold it, or the last."""
        self.table_width = 0
        self.is_one_graph = True

    def _as_in_a_step(self) -> torch.autocast:
        """The manager's thread does not inherit its caller's autocast."""
        return torch.autocast(self.model.device.type, enabled=False)

    def attach(self, cache: Any, max_requests: int) -> None:
        if cache is not self.cache:
            self.cache, self.address = cache, 0
        if max_requests > self.config.max_num_seqs:
            self.config, self.runners = dataclasses.replace(self.config, max_num_seqs=max_requests), []
        self.is_one_graph = True

    def detach(self) -> None:
        """Its memory is freed, and with that the FULL graphs."""
        self.cache, self.address, self.paged.caches = None, 0, []

    def capture(self) -> None:
        with scope.entered(self.scope), self._as_in_a_step():
            try:
                self._prepare(0)
                for runner in self.runners:
                    runner.capture()
            except _torch.TracingError as error:
                self._give_up_tracing(error)

    def run(self, spans: Sequence[Span]) -> Tensor:
        """Logits with a row for each span. Those of the spans that are last come first, and the others mean nothing."""
        tensors = _tensors(spans, self.page_size)
        num_tokens = len(tensors["input_ids"])
        with self.lock, scope.entered(self.scope):
            self._prepare(tensors["block_table"].shape[1])
            runner = next((each for each in self.runners if num_tokens <= each.config.sizes[-1]), self.runners[-1])
            if self.is_one_graph:
                try:
                    return runner.run(Batch(num_tokens, len(spans), num_tokens == len(spans)), **tensors)
                except _torch.TracingError as error:
                    self._give_up_tracing(error)
            scope.count_uncaptured(Reason.BATCH_UNTRACED)
            return self.paged.step(**{name: tensor.to(self.model.device) for name, tensor in tensors.items()})

    def _give_up_tracing(self, error: Exception) -> None:
        scope.note(Reason.BATCH_UNTRACED, str(error).partition("\n")[0])
        strict.refuse_fallback(Reason.BATCH_UNTRACED)
        self.is_one_graph = False

    def _prepare(self, blocks: int) -> None:
        """For a step whose longest request has this many blocks."""
        memory = self.cache.cache_tensor
        if memory.data_ptr() != self.address:  # `pause(release_memory=True)` may move it
            self.paged.caches, self.address = self._layers(memory), memory.data_ptr()
        if not self.runners or blocks > self.table_width:
            usual = max(LEAST_TABLE_WIDTH, -(-self.positions // self.page_size))
            self.table_width = usual if blocks <= usual else 2 * blocks
            inputs = self.paged.inputs(self.table_width)
            self.runners = [
                _ModelsRunner(self.scope, self.paged.step, config, inputs, device=self.model.device)
                for config in self._configs()
            ]

    def _configs(self) -> list[Config]:
        """A Runner judges its model at its largest size. So steps that can gather their experts get their own."""
        sizes, keys = self.config.sizes, self.paged.caches[0].k
        small = tuple(size for size in sizes if self.paged.stand_ins.should_gather_experts(keys, size))
        if small in ((), sizes):
            return [self.config]
        return [
            dataclasses.replace(self.config, cudagraph_capture_sizes=small, max_cudagraph_capture_size=None),
            self.config,
        ]

    def _layers(self, memory: Tensor) -> list[LayerPages]:
        """A block has a page of keys and then one of values for each layer in turn, as transformers lays it out."""
        shape = len(memory) // self.block_bytes, self.page_size, self.heads, self.head_size
        strides = self.block_bytes // self.dtype.itemsize, self.heads * self.head_size, self.head_size, 1
        pages = []
        for start in range(0, self.block_bytes, self.page_bytes):
            part = _torch.over_storage(_torch.part_of(memory, start, len(memory) - start, self.dtype), shape, strides)
            _torch.mark_static_address(part)
            _torch.mark_dynamic(part, 0)  # so one trace serves a cache of any size
            pages.append(part)
        return list(map(LayerPages, pages[::2], pages[1::2], self.windows))


def _tensors(spans: Sequence[Span], page_size: int) -> dict[str, Tensor]:
    """The step's inputs, on the host."""
    lengths, starts = np.array([(len(span.tokens), span.start) for span in spans]).T
    ends = lengths.cumsum()
    table = np.zeros((len(spans), max(len(span.blocks) for span in spans)), np.int32)
    for row, span in zip(table, spans, strict=True):
        row[: len(span.blocks)] = span.blocks
    owners = np.arange(len(spans)).repeat(lengths)
    positions = np.arange(ends[-1]) + (starts + lengths - ends)[owners]
    chosen_from = ends[[span.is_last for span in spans]] - 1
    arrays = {
        "input_ids": np.array([int(token) for span in spans for token in span.tokens], np.int64),
        "positions": positions,
        "slots": table[owners, positions // page_size].astype(np.int64) * page_size + positions % page_size,
        "block_table": table,
        "query_start_loc": np.concatenate([[0], ends]).astype(np.int32),
        "seq_lens": (starts + lengths).astype(np.int32),
        "logits_indices": np.concatenate([chosen_from, np.zeros(len(spans) - len(chosen_from), np.int64)]),
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
