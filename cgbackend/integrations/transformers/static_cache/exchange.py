"""Move one ordinary cache into static memory, and back."""

import abc
import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache, StaticCache

from cgbackend import _torch, scope
from cgbackend.integrations.transformers.static_cache import layers
from cgbackend.integrations.transformers.static_cache.layers import Adapter, Slots, StaticKeys, has_keys
from cgbackend.integrations.transformers.static_cache.memory import Memory, is_ample
from cgbackend.scope import forking

MIN_CAPACITY = 256
LOOK_AHEAD = 1024
"""A static cache starts with room for at most this many new tokens, as most calls stop far short of their limit."""
SPARE_SHARE = 0.1
"""A large static cache has this share of its own bytes and the weights' as room for new tokens."""
TIGHT_STEP = 16
"""The slots of a large static cache are a multiple of this."""
LONGEST_STEP = 64
"""The most tokens of one step on a static cache. A sliding layer has at least this many slots beyond its window."""


def halves(cache: Any) -> list[Any]:
    """The decoder's own cache, and then that of its cross-attention if it has one."""
    if type(cache) is EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


class DecodeCache(StaticCache):
    """The cache that the model's forward sees."""

    is_compileable = True

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        if layer_idx < len(self.layers) and isinstance(self.layers[layer_idx], StaticKeys):
            return self.layers[layer_idx].get_query_offset()
        return super().get_query_offset(layer_idx)


class LentCache(DynamicCache):
    """The class of an ordinary cache while its tensors are in static memory.

    What a decode loop asks between steps is answered here, from the host. Any other use goes through `layers`, which
    first brings the tensors back and makes this a plain DynamicCache again. The next step then enters anew.
    """

    is_compileable = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """For code that makes another with `type(cache)(...)`."""
        return DynamicCache(*args, **kwargs)

    @property
    def layers(self) -> list[Any]:
        _bring_back(self)
        return self.layers

    @layers.setter
    def layers(self, value: list[Any]) -> None:
        _bring_back(self)
        self.layers = value

    def __reduce_ex__(self, protocol: Any) -> Any:
        _bring_back(self)
        return self.__reduce_ex__(protocol)

    def __len__(self) -> int:
        return len(vars(self)["layers"])

    @torch.compiler.disable  # a step that asks this of the lent cache would get the length before the step
    def get_seq_length(self, layer_idx: int = 0) -> Any:
        with _while_lent(self) as (exchange, adapters):
            if exchange and layer_idx == 0 and adapters is exchange.decoder:
                return exchange.layout.length
        return DynamicCache.get_seq_length(self, layer_idx)

    @torch.compiler.disable
    def reorder_cache(self, beam_idx: Tensor) -> None:
        with _while_lent(self) as (exchange, adapters):
            if exchange and beam_idx.shape == exchange.layout.mask.shape[:1]:
                for adapter in adapters:
                    adapter.reorder(exchange.layout, beam_idx)
                return
        DynamicCache.reorder_cache(self, beam_idx)

    @torch.compiler.disable
    def crop(self, tokens_to_remove: int) -> None:
        with _while_lent(self) as (exchange, adapters):
            if exchange and adapters is exchange.decoder:
                layout = exchange.layout
                length = layout.length + int(tokens_to_remove)
                if 0 < length <= layout.length and all(each.can_cut_back(layout, length) for each in adapters):
                    exchange.cut_back(length)
                    return
        DynamicCache.crop(self, tokens_to_remove)


class LentLayer(abc.ABC):  # noqa: B024 - an object can change only to a class that has the same base
    """The class of a lent cache's layers, for code that took one earlier. Any use brings the tensors back."""

    def __getattribute__(self, name: str) -> Any:
        _bring_back(self)
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _bring_back(self)
        setattr(self, name, value)


@torch.compiler.disable
def _bring_back(lent: Any) -> None:
    if exchange := _fields(lent).get("_exchange"):
        exchange.leave()


@contextlib.contextmanager
def _while_lent(cache: LentCache) -> Iterator[tuple["Exchange | None", list[Adapter]]]:
    """Another thread that needs the memory may give the tensors back at any time, but not in this block."""
    exchange = vars(cache).get("_exchange")
    with exchange.lock if exchange else contextlib.nullcontext():
        adapters = vars(cache).get("_adapters")
        yield (None, []) if adapters is None else (exchange, adapters)


class _Attributes:
    """Those of a layer, to be written whatever its class is."""

    def __init__(self, layer: Any) -> None:
        self.__dict__ = _fields(layer)


def _fields(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")


class Exchange:
    """One cache, and where its tensors are. It and its layers are held weakly: nothing is copied back to the dead."""

    layout: Slots

    def __init__(self, cache: Any, memory: Memory, model: Any, max_length: int | None, min_capacity: int = 0) -> None:
        config = model.config.get_text_config(decoder=True)
        self.model = weakref.proxy(model)  # a lent cache refers to this exchange, and may outlive the model
        self.lock = forking.new_lock()
        self.cache: Callable[[], Any] = weakref.ref(cache)
        self.memory, self.max_length, self.min_capacity = memory, max_length, max(min_capacity, MIN_CAPACITY)
        self.positions = getattr(config, "max_position_embeddings", None) or 0
        # The borders of attention's chunks are at fixed positions, so such a layer's tokens cannot change slots.
        self.may_slide = getattr(config, "attention_chunk_size", None) is None
        self.static: Any = None
        """The cache for the model's forward, while the tensors are in static memory."""
        self.is_tight = False
        """The static cache is large. It has little room to spare, and its memory goes when the tensors leave it."""
        self.limit = 0
        """The length at which the static cache is full."""
        self.mask_parts: list[tuple[Tensor, int]] = []
        """Each part of the layout's mask, with the position of its first column."""
        self.entered_ids: list[int] = []
        self.decoder: list[Adapter] = []
        self.adapters: list[Adapter] = []
        self.lent: list[tuple[weakref.ref[Any], type]] = []
        """Each cache or layer whose class is changed, with its own class."""

    def has_states(self) -> bool:
        """Whether the static cache holds recurrent states, which cannot be cut back."""
        return any(isinstance(adapter, layers.States) for adapter in self.decoder)

    def leave_if_rearranged(self) -> None:
        """Code that took `cache.layers` before the call can change that list unnoticed."""
        if self.static is not None and self._layer_ids() != self.entered_ids:
            self.leave()

    def _layer_ids(self) -> list[int]:
        return [id(layer) for half in halves(self.cache()) for layer in vars(half)["layers"]]

    def has_room(self, tokens: int) -> bool:
        return self.static is not None and self.layout.length + tokens <= self.limit

    def enter(self, tokens: int, mask: Tensor | None) -> None:
        """Make a static cache with room for a step of `tokens`, and for masks of this one's kind."""
        self.leave()
        cache = self.cache()
        attention = [layer for layer in halves(cache)[0].layers if has_keys(layer)]
        self.layout = self._lay_out(attention, tokens, mask_dtype(mask))
        try:
            static, self.decoder = self._enter_half(halves(cache)[0], DecodeCache, layers.DECODER_KINDS)
            if type(cache) is EncoderDecoderCache:
                encoder, _ = self._enter_half(cache.cross_attention_cache, DynamicCache, layers.ENCODER_KINDS)
                decoder, static = static, copy.copy(cache)
                static.self_attention_cache, static.cross_attention_cache = decoder, encoder
            self.static, self.entered_ids = static, self._layer_ids()
        except BaseException:
            self.leave()
            raise

    def put_mask(self, mask: Tensor) -> None:
        for part, first in self.mask_parts:
            part[:, : mask.shape[1] - first] = mask[:, first:]

    def _lay_out(self, attention: list[Any], tokens: int, mask_type: torch.dtype) -> Slots:
        memory, keys, length = self.memory, attention[0].keys, int(attention[0].get_seq_length())
        capacity = self._capacity(attention, length, tokens)
        memory.slots = max(memory.slots, keys.shape[0] * capacity)
        sliding = [layer for layer in attention if layer.is_sliding and self.may_slide]
        held = max((layer.keys.shape[2] for layer in sliding), default=0)
        window = max((layer.sliding_window for layer in sliding), default=capacity)
        # When the spare slots are used up, the cache leaves and enters again, which moves the window to the front.
        window_slots = -(-max(held, window) // LONGEST_STEP) * LONGEST_STEP + LONGEST_STEP
        start = length - held
        if window_slots >= capacity:
            window_slots, parts = 0, [(capacity, 0)]
        elif len(sliding) == len(attention):
            parts = [(window_slots, start)]
        else:
            parts = [(capacity, 0), (window_slots, start)]
        sizes = [slots for slots, _ in parts]
        mask = memory.take(("mask", mask_type), (keys.shape[0], sum(sizes)), mask_type, keys.device).fill_(1)
        _torch.mark_dynamic(mask, 1)
        self.mask_parts = [(part, first) for part, (_, first) in zip(mask.split(sizes, 1), parts, strict=True)]
        self.limit = min(capacity, *(first + slots for slots, first in parts))
        counter = memory.take("length", (), torch.long, keys.device).fill_(length)
        start_counter = memory.take("start", (), torch.long, keys.device).fill_(start)
        return Slots(length, counter, capacity, window_slots, start, start_counter, mask)

    def _capacity(self, attention: list[Any], length: int, tokens: int) -> int:
        """A power of two, so that few graphs serve all lengths. Where that is much memory, near the need."""

        def nbytes(slots: int) -> int:
            return sum(_bytes_in_slots(layer, slots) for layer in attention)

        look_ahead = 0 if self.max_length is None else LOOK_AHEAD  # the caller's own loop may be of a few steps
        capacity = max(self.min_capacity, 1 << (self._wanted(length, tokens, look_ahead) - 1).bit_length())
        is_prepared = scope.is_warming_up() or nbytes(capacity) <= self.memory.reserved_bytes
        self.is_tight = False
        if not (is_prepared or is_ample(nbytes(capacity), self.model)):
            spare = int(SPARE_SHARE * (nbytes(length) + self.model.get_memory_footprint()) / nbytes(1))
            wanted = self._wanted(length, tokens, min(max(spare, TIGHT_STEP), LOOK_AHEAD))
            capacity = -(-wanted // TIGHT_STEP) * TIGHT_STEP
            self.is_tight = not is_ample(nbytes(capacity), self.model)
        if self.is_tight:
            self.memory.drop_unreserved()
        # Some models slice a table of this size by the cache's length.
        return min(capacity, self.positions) if self.positions >= length + tokens else capacity

    def _wanted(self, length: int, tokens: int, look_ahead: int) -> int:
        wanted = length + look_ahead
        if self.max_length is not None and length < self.max_length < wanted:
            wanted = int(self.max_length)  # generate() takes any kind of number
        return max(wanted, length + tokens)

    def _enter_half(self, cache: Any, static_class: type, kinds: dict[type, layers.Kind]) -> tuple[Any, list[Adapter]]:
        static = _as_class(cache, static_class)
        static.layers = list(cache.layers)
        static.layer_class_to_replicate = None  # it has all its layers, and one trace serves caches made either way
        used = {index: source for index, source in enumerate(cache.layers) if not layers.is_unused(source)}
        adapters: list[Adapter] = []
        for index, source in used.items():  # one at a time, so that each frees its memory for the next
            layer_class, adapter_classes = kinds[type(source)]
            static.layers[index] = _as_class(source, layer_class)
            entered = [
                kind(source, static.layers[index], self.memory, (static_class, index)) for kind in adapter_classes
            ]
            for adapter in entered:
                adapter.enter(source, self.layout)
            # Up to here an error leaves the layer as it was. From here on `leave` restores it.
            self.lent.append((weakref.ref(source), type(source)))
            self.adapters += entered
            adapters += entered
            if has_keys(source):
                source.keys = source.values = None
            source._exchange, source.__class__ = self, LentLayer
        self.lent.append((weakref.ref(cache), type(cache)))
        cache._exchange, cache._adapters, cache.__class__ = self, adapters, LentCache
        return static, adapters

    @torch.compiler.disable
    def leave(self) -> None:
        """Give the tensors back. Does nothing if the cache has them."""
        with self.lock, torch.inference_mode(False):  # the cache may be used next in another mode than it is now
            self.static = None
            with_views = self.give_back(self.adapters)
            lent = [(each, own_class) for reference, own_class in self.lent if (each := reference()) is not None]
            self.adapters, self.decoder = [], []
            for each, _ in lent:
                _fields(each).pop("_adapters", None)  # they hold static memory, which the next loop is to free
            for source in with_views:
                layers.make_contiguous(source)
            for each, own_class in lent:  # last, so that another thread which looks has to wait
                object.__setattr__(each, "__class__", own_class)
                vars(each).pop("_exchange", None)
            self.lent = []

    def give_back(self, adapters: list[Adapter]) -> list[Any]:
        """With copies. If memory is short it goes to the layers instead, and those are returned."""
        sources = [(adapter, adapter.source()) for adapter in adapters]
        alive = [(adapter, _Attributes(source)) for adapter, source in sources if source is not None]
        if not (self.is_tight and adapters):
            with contextlib.suppress(torch.OutOfMemoryError):
                for adapter, source in alive:
                    adapter.leave(source, self.layout)
                return []
        static = [adapter.static for adapter in adapters if has_keys(adapter.static)]
        self.memory.give_up([states for layer in static for states in (layer.keys, layer.values)])
        for adapter, source in alive:
            adapter.hand_over(source, self.layout)
        return [source for _, source in alive]

    def cut_back(self, length: int) -> None:
        if length != self.layout.length:
            self.layout.length = length
            self.layout.counter.fill_(length)
        for adapter in self.decoder:
            adapter.cut_back(length)


def _bytes_in_slots(layer: Any, capacity: int) -> int:
    slots = min(capacity, layer.sliding_window) if layer.is_sliding else capacity
    return slots * (layer.keys.nbytes + layer.values.nbytes) // max(layer.keys.shape[2], 1)


def mask_dtype(mask: Tensor | None) -> torch.dtype:
    """One trace serves every mask of whole numbers, and calls without a mask."""
    return mask.dtype if mask is not None and mask.is_floating_point() else torch.long


def _as_class(value: Any, new_class: type) -> Any:
    """A shallow copy of `value` that is of another class."""
    result: Any = object.__new__(new_class)
    vars(result).update(vars(value))
    vars(result).pop("_is_user_defined", None)  # set by generate(); one trace serves caches with and without it
    return result
