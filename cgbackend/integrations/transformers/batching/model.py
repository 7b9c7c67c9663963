"""A PagedModel that runs the user's own modules, so that each step sees their hooks and adapters as they are then."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from cgbackend.integrations.paged import PagedModel
from cgbackend.integrations.paged.attention import PAGED
from cgbackend.integrations.paged.self_check import twin
from cgbackend.integrations.transformers.static_cache.stand_ins import StandIns, call_with

_ATTENTION = "_attn_implementation_internal"


class LayerPages(NamedTuple):
    k: Tensor
    v: Tensor
    window: int | None


def configs_in(model: Any) -> list[Any]:
    """Each module reads the name of its attention from one of these."""
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())


def _unpacked(values: Iterable[Any]) -> Iterator[Any]:
    """With the contents of each container in its place, at any depth."""
    waiting, opened = list(values), set()
    while waiting:
        value = waiting.pop()
        if not isinstance(value, dict | list | tuple | set):
            yield value
        elif id(value) not in opened:
            opened.add(id(value))
            waiting += value.values() if isinstance(value, dict) else value


class OnOwnModules(PagedModel):
    """Its `caches` are LayerPages, which the caller sets."""

    caches: Any

    def __init__(self, model: Any, stand_ins: StandIns, page_size: int) -> None:
        super().__init__(model, 1, page_size)
        self.windows: list[int | None] = [cache.window for cache in self.caches]
        self.key_kinds = {(*cache.k.shape[2:], cache.k.dtype) for cache in self.caches}
        """The heads, the head size and the type of each layer's keys."""
        del self.caches
        self.model, self.stand_ins, self.configs = model, stand_ins, configs_in(model)

    def _twin(self, model: Any) -> Any:
        """Only for the self-check. It shares what cannot lead to a module, such as a lock or a kept manager."""
        values = _unpacked(vars(module) for module in model.modules())
        copy = twin(model, [value for value in values if not (callable(value) or isinstance(value, PreTrainedConfig))])
        vars(copy).pop("forward", None)  # a wrapper, such as TRL's, would lead back to the model
        return copy

    def step(
        self,
        input_ids: Tensor,
        positions: Tensor,
        slots: Tensor,
        block_table: Tensor,
        query_start_loc: Tensor,
        seq_lens: Tensor,
        logits_indices: Tensor,
    ) -> Tensor:
        """A trace holds no change of the configs, so generate() in another thread keeps its own attention."""
        inputs = input_ids, positions, slots, block_table, query_start_loc, seq_lens, logits_indices
        names = [(config, config._attn_implementation) for config in self.configs]
        if not torch.compiler.is_dynamo_compiling():
            swaps: list[Any] = [(config, _ATTENTION, name, _PagedInThisThread(name)) for config, name in names]
            return call_with(swaps, self._untraced, *inputs)
        swaps = self.stand_ins.swaps(self.caches[0].k, input_ids.shape[0])
        return call_with(swaps + [(config, _ATTENTION, name, PAGED) for config, name in names], self.forward, *inputs)

    def _untraced(self, *inputs: Tensor) -> Tensor:
        logits = self.forward(*inputs)
        if any(config._attn_implementation != PAGED for config in self.configs):
            raise RuntimeError("another thread has set the model's attention during a step of continuous batching")
        return logits


class _PagedInThisThread(str):
    """The name of an attention, for a step that does change the configs. Other threads still find the model's own."""

    def __init__(self, own: str) -> None:
        self.own, self.thread = own, threading.get_ident()

    def _name(self) -> str:
        return PAGED if threading.get_ident() == self.thread else self.own

    def __eq__(self, other: object) -> bool:
        return self._name() == other

    def __ne__(self, other: object) -> bool:
        return self._name() != other

    def __hash__(self) -> int:
        return hash(self._name())
