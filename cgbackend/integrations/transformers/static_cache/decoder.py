"""One call's steps on the static cache."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.cache_utils import Cache

from cgbackend import scope
from cgbackend.graphs import limits
from cgbackend.integrations.transformers.enabled import Enabled
from cgbackend.integrations.transformers.static_cache import suitability
from cgbackend.integrations.transformers.static_cache.exchange import Exchange, halves, mask_dtype
from cgbackend.integrations.transformers.static_cache.layers import has_keys, lengths
from cgbackend.integrations.transformers.static_cache.memory import Memory, is_ample
from cgbackend.integrations.transformers.static_cache.traced_code import has_media, marked, with_plain_strides
from cgbackend.scope.reasons import Reason
from cgbackend.traces.calls import Found, TracedCalls


class StaticDecoder:
    """Follows one cache. A step is first prepared, which has no effect on it and may be refused, and then run."""

    def __init__(self, enabled: Enabled) -> None:
        self.enabled = enabled
        self.checked: dict[Any, Any] | None = None
        """For TracedCalls. None if user code may change the model between steps."""
        self.text_config = enabled.model.config.get_text_config(decoder=True)
        self.memory: Memory | None = None
        self.is_memory_borrowed = False
        """It came from the model's shelf, and goes back there."""
        self.max_length: int | None = 0
        """That of the call, 0 if it does not say, or None in the caller's own loop."""
        self.min_capacity = 0
        self.exchange: Exchange | None = None
        self.cache_name = ""
        self.refusal: suitability.Refusal | None = None
        """Once set, the rest of the call stays on the ordinary cache."""
        self.can_run_ahead = False
        """Whether `take_back` would leave no sign of the step that was prepared last."""
        self.is_midway = False
        """A step has begun and not ended."""
        self._form: tuple[Any, ...] = ()
        """That of the last step. One of the same form needs no new checks or marks."""
        self._passes_mask = False
        self._approved: Any = None
        """The trace of the last step, if it was found to suit the cache as that is now laid out."""

    def take_memory(self) -> Memory:
        if self.memory is None:
            self.memory, self.is_memory_borrowed = self.enabled.shelf.take(), True
        self.memory.use_current_streams()
        return self.memory

    def move_to(self, memory: Memory) -> None:
        """Give the cache its tensors back, and use this memory from now on."""
        self.leave()
        self.memory = memory
        if self.exchange is not None:
            self.exchange.memory = memory

    def has_large_cache(self) -> bool:
        return self.exchange is not None and self.exchange.is_tight

    def follow(self, values: Mapping[str, Any]) -> None:
        """Decode on the cache among `values`, if there is one."""
        name = next((name for name, value in values.items() if isinstance(value, Cache)), None)
        if name is not None and values[name] is not self.cache():
            self.leave()
            memory = self.take_memory()
            self.exchange = Exchange(values[name], memory, self.enabled.model, self.max_length, self.min_capacity)

    def cache(self) -> Any:
        """The ordinary one."""
        return None if self.exchange is None else self.exchange.cache()

    def name_of_cache(self, kwargs: dict[str, Any]) -> str | None:
        """None if the step is not on the cache that is followed."""
        cache = self.cache()
        return None if cache is None else next((name for name, value in kwargs.items() if value is cache), None)

    def prepare(self, kwargs: dict[str, Any], count: int) -> Found | None:
        """A step of `count` tokens. `kwargs` are its inputs on the ordinary cache."""
        try:
            return self._prepare(kwargs, count)
        except torch.OutOfMemoryError:
            pass  # the error's frames hold memory, too
        self.give_up_memory()
        return None

    def give_up_memory(self) -> None:
        """The rest of the call runs on the ordinary cache, with no more memory than in eager."""
        self.refusal = Reason.NO_ROOM_FOR_CACHE, ""
        self.free_memory()

    def free_memory(self) -> None:
        self.leave()
        self.take_memory().drop_unreserved()
        if not scope.current().strict:
            limits.give_memory_back()

    def make_room(self, prompt: Any) -> None:
        """Kept memory that is too small for this prompt's keys would only be in their way."""
        if self.memory is not None and isinstance(prompt, torch.Tensor) and prompt.numel() > self.memory.slots:
            self.memory.drop_unreserved()

    def _prepare(self, kwargs: dict[str, Any], count: int) -> Found | None:
        exchange, name = self.exchange, self.name_of_cache(kwargs)
        if exchange is None or name is None or self.refusal:
            return None
        self.cache_name = name
        exchange.leave_if_rearranged()
        inputs = self._inputs(exchange, kwargs, count)
        if inputs is None:
            return None
        found = self._traced(count).find(self.enabled.steps.run, (self.cache_name,), inputs, self.checked)
        if exchange.static is None:
            self.refusal = Reason.CACHE_SHAPE_SEEN, "the step reaches its cache other than through its arguments"
        elif isinstance(found, Reason):
            self.refusal = suitability.refuse_untraced(found)
        elif found.traced is not self._approved:
            self.refusal = self._refuse_step(kwargs, exchange.layout.length + count)
            self.refusal = self.refusal or self.enabled.trials.refuse(
                found.traced.record, exchange, kwargs, inputs, count
            )
            if exchange.static is None and not self.refusal:  # a trial copies the cache, which makes it leave
                return self._prepare(kwargs, count)
            self._approved = found.traced
            self.can_run_ahead = not self.refusal and suitability.can_run_ahead(found.traced.record, exchange)
        if self.refusal or isinstance(found, Reason):
            exchange.leave()
            return None
        return found

    def prepare_again(self, last: Found) -> Found | None:
        """The next step of one token, if all that has changed since `last` is in its tensors' contents."""
        assert self.exchange is not None
        found = self._traced(1).find_again(last, self.checked) if self.exchange.has_room(1) else None
        return found if found is not None and found.traced is self._approved else None

    def run(self, step: Callable[[], Any], count: int) -> Any:
        """`step` runs what `prepare` has found."""
        exchange = self.exchange
        assert exchange is not None
        adapters, static = exchange.adapters, exchange.static
        self.is_midway = True
        outputs = step()
        self.is_midway = False
        exchange.layout.length += count
        if exchange.static is None:  # another thread has looked at the cache meanwhile, and got it without this step
            exchange.give_back(adapters)
        if isinstance(outputs, tuple):
            return tuple(exchange.cache() if value is static else value for value in outputs)
        if isinstance(outputs, dict):
            for name in [name for name, value in outputs.items() if value is static]:
                outputs[name] = exchange.cache()
        return outputs

    def take_back(self, steps: int) -> None:
        assert self.exchange is not None
        self.exchange.cut_back(self.exchange.layout.length - steps)

    def leave(self) -> None:
        if self.exchange is not None:
            self.exchange.leave()

    def end(self) -> None:
        """Give the cache its tensors back, and keep the memory for the next call unless it is large."""
        self.leave()
        memory, self.memory, self.exchange = self.memory, None, None
        if memory is not None and self.is_memory_borrowed:
            if not is_ample(memory.nbytes, self.enabled.model):
                (memory.reserve if scope.is_warming_up() else memory.drop_unreserved)()
            self.enabled.shelf.put(memory)

    def can_start_with(self, kwargs: dict[str, Any]) -> bool:
        """For a call's first step. On the ordinary cache, that one would bring older keys to the model's type."""
        if self.cache() is None or has_media(kwargs):
            return False
        if self.exchange is not None and self.exchange.static is not None:  # a draft's, from its last round
            return True
        layers = getattr(halves(self.cache())[0], "layers", ())
        return all(layer.keys.dtype == self.enabled.model.dtype for layer in layers if has_keys(layer))

    def _traced(self, count: int) -> TracedCalls:
        return self.enabled.traced if count == 1 else self.enabled.traced_drafts

    def _inputs(self, exchange: Exchange, kwargs: dict[str, Any], count: int) -> dict[str, Any] | None:
        mask_name = self.enabled.steps.mask_name
        mask = kwargs.get(mask_name)
        form = (count, getattr(mask, "dtype", type(mask)), *kwargs)
        fits = exchange.has_room(count) and form == self._form
        if not fits or (mask is not None and mask.shape[1:] != (exchange.layout.length + count,)):
            if not self._enter(exchange, kwargs, count):
                return None
            self._form, self._approved = form, None
            self._passes_mask = mask is not None or self.enabled.steps.takes_mask()
            rows = exchange.layout.mask.shape[0]
            kwargs = {name: marked(name, value, rows) for name, value in kwargs.items() if name != self.cache_name}
        inputs = {name: with_plain_strides(value) for name, value in kwargs.items()}
        inputs[self.cache_name] = exchange.static
        if self._passes_mask:
            inputs[mask_name] = exchange.layout.mask
        if mask is not None:
            exchange.put_mask(mask)
        if count > 1 and type(inputs.get("logits_to_keep")) is int and inputs["logits_to_keep"] == count:
            inputs["logits_to_keep"] = 0  # all of them, said in a way that does not change with the count
        return inputs

    def _refuse_step(self, kwargs: dict[str, Any], length_after: int) -> suitability.Refusal | None:
        steps = self.enabled.steps
        attention = steps.stand_ins.attention_of(self.text_config)
        return suitability.refuse_step(self.text_config, attention, kwargs, kwargs.get(steps.mask_name), length_after)

    def _enter(self, exchange: Exchange, kwargs: dict[str, Any], count: int) -> bool:
        """Make sure of a static cache with room for this step. Returns False if the step may not use one."""
        cache, mask = exchange.cache(), kwargs.get(self.enabled.steps.mask_name)
        if exchange.static is None:
            length = 0 if cache.is_compileable else max(lengths(halves(cache)[0]), default=0)
            # A cache of fixed size needs no exchange, and an empty one is about to be given its prompt.
            if length == 0:
                return False
            self.refusal = suitability.refuse_cache(cache)
        else:
            length = exchange.layout.length
        self.refusal = self.refusal or self._refuse_step(kwargs, length + count)
        if self.refusal:
            return False
        if not exchange.has_room(count) or exchange.layout.mask.dtype != mask_dtype(mask):
            exchange.enter(count, mask)
        elif mask is None:
            exchange.layout.mask.fill_(1)
        return True
