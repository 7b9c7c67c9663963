"""One adapter for each kind of cache layer, and the static layers that the model's forward sees."""

import contextlib
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
    StaticLayer,
)

from cgbackend import _torch
from cgbackend.integrations.transformers.static_cache.memory import Memory

_KEYS_AND_VALUES = ("keys", "values")


@dataclass
class Slots:
    """Where a cache's tokens are while it is in static memory. A token's position counts from the sequence's start."""

    length: int
    counter: Tensor
    """The length, on the device."""
    capacity: int
    """The slots of a layer that keeps every token."""
    window_slots: int
    """The slots of a layer whose window slides, or 0 if none has to."""
    start: int
    """The position of the token in the first of those slots."""
    start_counter: Tensor
    mask: Tensor
    """The padding mask [batch, slots]: for the layers that keep every token, and then for those that slide."""


class StaticKeys(StaticLayer):
    """Keys and values in fixed slots. All layers share one count of tokens, which a step advances at its end."""

    cumulative_length: Tensor
    written: int
    """The tokens that the running step has added to this layer."""
    start: Tensor | None
    """The position of the token in slot 0, if the layer slides."""
    mask: Tensor
    sliding_window: int

    @property
    def max_cache_len(self) -> int:
        return self.keys.shape[2]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        slots = torch.arange(key_states.shape[2], device=self.keys.device) + self._next_slot()
        for held, new in ((self.keys, key_states), (self.values, value_states)):
            held.index_copy_(2, slots, new.to(torch.promote_types(held.dtype, new.dtype)))  # as `cat` would
        self.written += key_states.shape[2]
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.cumulative_length.to(self.keys.device) + self.written

    def hide_dropped_tokens(self, mask: Tensor, window: int) -> Tensor:
        """The mask without the tokens that an ordinary sliding layer would have dropped, and the slots still hold."""
        columns = torch.arange(mask.shape[1], device=mask.device)
        return mask * (columns > self._next_slot() - window)

    def _next_slot(self) -> Tensor:
        if self.start is None:
            return self.get_seq_length()
        return self.get_seq_length() - self.start.to(self.keys.device)

    # transformers needs the keys' offset as a Python int, which a graph would freeze. So for a sliding layer, keys and
    # queries are numbered by their columns in the padding mask. A window depends only on the distance between them.

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self.start is None:
            return self.max_cache_len, 0
        return self.max_cache_len, self.mask.shape[1] - self.max_cache_len

    def get_query_offset(self) -> Tensor:
        return self._next_slot() + self.get_mask_sizes(0)[1]


class StaticKeysAndStates(StaticKeys, LinearAttentionLayer):
    """A layer with both attention and recurrent states."""


class Adapter:
    """Moves the tensors of an ordinary layer, the source, to a static layer and back."""

    def __init__(self, source: Any, static: Any, memory: Memory, name: Hashable) -> None:
        self.source, self.static, self.memory, self.name = weakref.ref(source), static, memory, name

    def enter(self, source: Any, layout: Slots) -> None:
        """Fill the static layer. The source is not changed."""
        raise NotImplementedError

    def leave(self, source: Any, layout: Slots) -> None:
        """Give the source what it would hold had the steps run on it, in memory of its own."""
        raise NotImplementedError

    def hand_over(self, source: Any, layout: Slots) -> None:
        """As `leave`, for static memory that is given up: the source may get views of it, which take no more."""
        self.leave(source, layout)

    def reorder(self, layout: Slots, rows: Tensor) -> None:
        """In place, since new tensors would need a new graph for every step of a beam search."""
        raise NotImplementedError

    def can_cut_back(self, layout: Slots, length: int) -> bool:
        """Whether the source's own `crop` could go back to this length."""
        return True

    def cut_back(self, length: int) -> None:
        """The layout's length alone says which slots are in use, so most layers have nothing to do."""


class Keys(Adapter):
    """Attention over every earlier token."""

    first = 0
    """The position of the oldest token that the source would hold."""
    start = 0
    """The position of the token in slot 0."""

    def enter(self, source: Any, layout: Slots) -> None:
        self._copy_in(source, layout.capacity)
        static = self.static
        static.cumulative_length, static.written, static.start, static.mask = layout.counter, 0, None, layout.mask

    def _copy_in(self, source: Any, slots: int) -> None:
        for part in _KEYS_AND_VALUES:
            placed = self.memory.copy_in((self.name, part), getattr(source, part), slots, self.first - self.start)
            setattr(self.static, part, placed)

    def _slots_in_use(self, layout: Slots) -> tuple[int, int]:
        return self.first - self.start, layout.length - self.start

    def leave(self, source: Any, layout: Slots) -> None:
        self.hand_over(source, layout, copies=True)

    def hand_over(self, source: Any, layout: Slots, copies: bool = False) -> None:
        begin, end = self._slots_in_use(layout)
        for part in _KEYS_AND_VALUES:
            states = getattr(self.static, part)[:, :, begin:end]
            setattr(source, part, states.clone(memory_format=torch.contiguous_format) if copies else states)

    def reorder(self, layout: Slots, rows: Tensor) -> None:
        begin, end = self._slots_in_use(layout)
        for states in (self.static.keys, self.static.values):
            _reorder(states[:, :, begin:end], rows)


class WindowKeys(Keys):
    """Attention over a sliding window. The source drops older tokens: at once, or at `crop` if it records its past."""

    def enter(self, source: Any, layout: Slots) -> None:
        self.first = layout.length - source.keys.shape[2]
        static = self.static
        static.cumulative_length, static.written, static.start, static.mask = layout.counter, 0, None, layout.mask
        static.is_sliding = True
        if layout.window_slots:
            self.start, static.start = layout.start, layout.start_counter
        self._copy_in(source, layout.window_slots or layout.capacity)

    def _oldest_needed(self, length: int) -> int:
        return max(0, length - self.static.sliding_window + 1)

    def hand_over(self, source: Any, layout: Slots, copies: bool = False) -> None:
        if not self.static.record_past:
            self.cut_back(layout.length)
        super().hand_over(source, layout, copies)
        source.cumulative_length = layout.length

    def can_cut_back(self, layout: Slots, length: int) -> bool:
        recorded = self.static.record_past and self.first <= self._oldest_needed(length)
        return recorded or layout.length < self.static.sliding_window

    def cut_back(self, length: int) -> None:
        self.first = max(self.first, self._oldest_needed(length))


class EncoderKeys(Keys):
    """Cross-attention. The keys are written once, by the first step."""

    def enter(self, source: Any, layout: Slots) -> None:
        self._copy_in(source, source.keys.shape[2])

    def _slots_in_use(self, layout: Slots) -> tuple[int, int]:
        return 0, self.static.keys.shape[2]


class States(Adapter):
    """Recurrent and convolution states. Their size is fixed already; in kept memory their address is too."""

    parts = ("conv_states", "recurrent_states")
    count = "cumulative_length_linear"

    def enter(self, source: Any, layout: Slots) -> None:
        for part in self.parts:
            held = dict(getattr(source, part))
            for index, state in held.items():
                if state is not None:
                    held[index] = self.memory.hold((self.name, part, index), state)
            setattr(self.static, part, held)
        if hasattr(source, self.count):  # older releases of transformers do not count
            setattr(self.static, self.count, self.memory.hold((self.name, self.count), getattr(source, self.count)))

    def leave(self, source: Any, layout: Slots) -> None:
        for part in (*self.parts, self.count):
            if hasattr(self.static, part):
                setattr(source, part, _torch.tree_map_only(Tensor, Tensor.clone, getattr(self.static, part)))

    def reorder(self, layout: Slots, rows: Tensor) -> None:
        for part in self.parts:
            for state in getattr(self.static, part).values():
                if state is not None:
                    _reorder(state, rows)

    def can_cut_back(self, layout: Slots, length: int) -> bool:
        return False


def _reorder(states: Tensor, rows: Tensor) -> None:
    states.copy_(states.index_select(0, rows.to(states.device)))


Kind = tuple[type, tuple[type[Adapter], ...]]

DECODER_KINDS: dict[type, Kind] = {
    DynamicLayer: (StaticKeys, (Keys,)),
    DynamicSlidingWindowLayer: (StaticKeys, (WindowKeys,)),
    LinearAttentionLayer: (LinearAttentionLayer, (States,)),
    LinearAttentionAndFullAttentionLayer: (StaticKeysAndStates, (Keys, States)),
    LinearAttentionAndSlidingWindowAttentionLayer: (StaticKeysAndStates, (WindowKeys, States)),
}
"""For the exact class of an ordinary layer: the class of its static layer, and the adapters that fill that."""

ENCODER_KINDS: dict[type, Kind] = {DynamicLayer: (DynamicLayer, (EncoderKeys,))}


def make_contiguous(layer: Any) -> None:
    """After `hand_over`. It frees the static memory that the layer had views of, and can be done without."""
    with contextlib.suppress(torch.OutOfMemoryError):
        for part in _KEYS_AND_VALUES if has_keys(layer) else ():
            setattr(layer, part, getattr(layer, part).contiguous())


def has_keys(layer: Any) -> bool:
    return isinstance(getattr(layer, "keys", None), Tensor)


def lengths(cache: Any) -> set[int]:
    """Those of the layers that hold keys. After a `crop`, some releases of transformers count in a tensor."""
    return {int(layer.get_seq_length()) for layer in cache.layers if has_keys(layer)}


def is_unused(layer: Any) -> bool:
    """Such as a layer that reads another's keys. It goes into the static cache as it is."""
    return not has_keys(layer) and not isinstance(layer, LinearAttentionLayer)
