"""What runs in an enabled model's generate(): hooks send each forward call to the ordinary or the static cache."""

import contextvars
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from cgbackend import counters, scope, strict
from cgbackend.config import DEFAULT_MODE, Config
from cgbackend.dispatch.rules import FULL, ROUTES
from cgbackend.dropin import IS_PROMPT, TracedCalls
from cgbackend.integrations.transformers import loop, suitability, user_code
from cgbackend.integrations.transformers.exchange import LONGEST_STEP, Exchange, halves
from cgbackend.integrations.transformers.layers import lengths
from cgbackend.integrations.transformers.memory import Memory, Shelf
from cgbackend.integrations.transformers.steps import TOKEN_AXES, Steps, marked
from cgbackend.reasons import Reason

ALWAYS_KEPT_BYTES = 2**28


class Rehearsing(NamedTuple):
    """What differs in a call that `warm_up` makes."""

    memory: Memory
    min_capacity: int
    run_prompt: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Hook:
    """Stands in for one method of one model, with that method's signature, which `generate()` inspects."""

    def __init__(self, enabled: "Enabled", name: str, around: Callable[..., Any]) -> None:
        self.enabled, self.name, self.around = enabled, name, around
        self.inner, self.shadows = getattr(enabled.model, name), name in vars(enabled.model)
        functools.update_wrapper(self, self.inner, updated=())
        self.__signature__ = inspect.signature(self.inner)
        setattr(enabled.model, name, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # not is_compiling(), which is true while any thread compiles
            return self.inner(*args, **kwargs)
        return self.around(self.inner, *args, **kwargs)

    def remove(self) -> None:
        if self.shadows:
            setattr(self.enabled.model, self.name, self.inner)
        else:
            delattr(self.enabled.model, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets its plain method, and not one that runs the original's weights."""
        return _identity, (self.inner,)


def _identity(value: Any) -> Any:
    return value


class Enabled:
    """What one model keeps between calls."""

    def __init__(self, model: Any, config: Config) -> None:
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self.ids_name, self.positions_name = prefix + "input_ids", prefix + "position_ids"
        self.mask_name = prefix + "attention_mask"
        if self.mask_name not in inspect.signature(model.forward).parameters:
            self.mask_name = ""
        self.model, self.steps = model, Steps(model, self.mask_name)
        self.run, self.greedy = self.steps.run, self.steps.greedy
        self.trials = suitability.Trials(model, self.steps)
        self.traced = TracedCalls(model, config)
        self.traced_drafts = TracedCalls(model, dataclasses.replace(config, num_speculative_tokens=LONGEST_STEP - 1))
        """For steps that verify drafted tokens. Apart, since short prompts would otherwise count as such steps."""
        self.config, self.shelf = config, Shelf()
        self.scope = scope.Scope((counters.of(model),), config.strict, config.progress)
        self.wants_full = ROUTES[config.cudagraph_mode or DEFAULT_MODE].uniform is FULL
        self.warmed_up: list[Any] = []
        """The requests that calls of `warm_up` have covered."""

    def generate(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = _CALL.get()
        is_draft = outer is not None and getattr(kwargs.get("generation_config"), "is_assistant", False)
        if outer is not None and is_draft:
            # A draft model is called once a round. Its cache stays in static memory until the target's call ends.
            outer.draft = outer.draft or Call(self, outer.checked is not None, outer.max_length)
            call = outer.draft
        else:
            is_undisturbed = not user_code.runs_between_steps(self.model, args, kwargs)
            call = Call(self, is_undisturbed, rehearsing=REHEARSING.get() if outer is None else None)
            if call.checked is not None and loop.suits(self.model, inner, args, kwargs):
                kwargs["custom_generate"] = functools.partial(loop.decode, call, "position_ids" in kwargs)
        token = _CALL.set(call)
        try:
            with scope.entered(self.scope):
                return inner(*args, **kwargs)
        finally:
            _CALL.reset(token)
            if not is_draft:
                call.end()

    def _current_call(self) -> "Call | None":
        call = _CALL.get()
        return call if call is not None and call.enabled is self else None

    def prepare_cache(
        self, inner: Callable[..., Any], /, settings: Any, inputs: dict[str, Any], mode: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if (call := self._current_call()) is not None:
            settings.disable_compile = True  # generate() works on its own copy of the settings
            call.begin(settings, mode)
        return inner(settings, inputs, mode, *args, **kwargs)

    def prefill(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Lets our loop hand a call to transformers' loop after the prompt has run."""
        call = self._current_call()
        if call is None:
            return inner(*args, **kwargs)
        if call.prefilled:
            return call.prefilled.pop()
        call.is_prefilling = True
        try:
            return inner(*args, **kwargs)
        finally:
            call.is_prefilling = False

    def forward(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = self._current_call()
        if call is None:
            return inner(*args, **kwargs)
        kwargs.pop("tokenizer", None)  # it is for `stop_strings`, and would make this another kind of step
        tokens = kwargs.get(self.ids_name)
        if tokens is None:
            tokens = kwargs.get("inputs_embeds")
        count = tokens.shape[1] if isinstance(tokens, Tensor) and tokens.ndim > 1 and not args else 0
        inputs = call.static_inputs(kwargs, count)
        if inputs is None:
            return call.ordinary_step(inner, args, kwargs, count)
        return call.static_step(inputs, count)


class Call:
    """One generate() call, and the cache that it decodes on."""

    def __init__(
        self, enabled: Enabled, is_undisturbed: bool, max_length: int = 0, rehearsing: Rehearsing | None = None
    ) -> None:
        self.enabled, self.max_length = enabled, max_length
        self.checked: dict[Any, Any] | None = {} if is_undisturbed else None
        """For TracedCalls. None if user code may change the model between steps."""
        self.config = enabled.model.config.get_text_config(decoder=True)
        self.rehearsing = rehearsing
        self.memory = rehearsing.memory if rehearsing else None
        self.exchange: Exchange | None = None
        self.cache_name = ""
        self.has_started = self.is_prefilling = False
        self.longest_step = 1
        self.refusal: suitability.Refusal | None = None
        """Once set, the rest of the call stays on the ordinary cache."""
        self.last_step: tuple[Any, ...] = ()
        """The form of the last step on the static cache. One of the same form needs no new checks or marks."""
        self.draft: Call | None = None
        self.prefilled: list[Any] = []

    def begin(self, settings: Any, mode: Any) -> None:
        """A decode loop is about to start. A model with its own `generate` may run several in one call."""
        self.has_started, self.refusal = False, None
        self.max_length = max(settings.max_length, self.max_length if settings.is_assistant else 0)
        self.longest_step = LONGEST_STEP if settings.is_assistant or mode == "assisted_generation" else 1
        if settings.cache_implementation == "dynamic":
            self.refusal = Reason.CACHE_CHOSEN, "dynamic"

    def static_inputs(self, kwargs: dict[str, Any], count: int) -> dict[str, Any] | None:
        """The inputs for this step on the static cache, or None if it runs on the ordinary one."""
        exchange, mask_name = self.exchange, self.enabled.mask_name
        cache = kwargs.get(self.cache_name)
        if exchange is None or cache is None or cache is not exchange.cache() or not 0 < count <= self.longest_step:
            return None
        mask = kwargs.get(mask_name)
        is_entered = exchange.static is not None and exchange.layout.length + count <= exchange.limit
        mask_fits = is_entered and (mask is None or getattr(mask, "shape", ())[1:] == (exchange.layout.length + count,))
        form = (count, mask is None, *kwargs)
        if not mask_fits or form != self.last_step:
            if not self._enter(exchange, kwargs, count):
                return None
            kwargs = {name: value if value is cache else marked(name, value) for name, value in kwargs.items()}
        self.last_step = form
        inputs = kwargs | {self.cache_name: exchange.static}
        if mask_name:
            inputs[mask_name] = exchange.layout.mask
        if mask is not None:
            for part, first in exchange.mask_parts:
                part[:, : mask.shape[1] - first] = mask[:, first:]
        if count > 1 and type(inputs.get("logits_to_keep")) is int and inputs["logits_to_keep"] == count:
            inputs["logits_to_keep"] = 0  # all of them, said in a way that does not change with the count
        return inputs

    def _enter(self, exchange: Exchange, kwargs: dict[str, Any], count: int) -> bool:
        """Make sure of a static cache with room for this step. Returns False if the step may not use one."""
        enabled, cache, mask = self.enabled, exchange.cache(), kwargs.get(self.enabled.mask_name)
        if exchange.static is None:
            length = 0 if cache.is_compileable else max(lengths(halves(cache)[0]), default=0)
            # A cache of fixed size needs no exchange, and an empty one is about to be given its prompt.
            if length == 0:
                return False
            self.refusal = self.refusal or suitability.refuse_cache(cache)
        else:
            length = exchange.layout.length
        if not self.has_started and _has_media(kwargs):
            return False
        self.refusal = self.refusal or suitability.refuse_step(self.config, kwargs, mask, length + count)
        if self.refusal is None:
            exchange.make_room(count)
            self.refusal = enabled.trials.refuse(exchange, kwargs, (self.cache_name, enabled.mask_name), count)
        if self.refusal is not None:
            return False
        exchange.make_room(count)  # a trial copies the cache, which makes it leave
        if mask is None:
            exchange.layout.mask.fill_(1)
        return True

    def static_step(self, inputs: dict[str, Any], count: int) -> Any:
        enabled, exchange = self.enabled, self.exchange
        assert exchange is not None
        self.has_started = True
        traced = enabled.traced if count == 1 else enabled.traced_drafts
        try:
            outputs = traced(enabled.run, (self.cache_name,), inputs, self.checked)
        except BaseException:
            exchange.leave()  # the step may have stopped halfway, and the caller may go on
            raise
        exchange.layout.length += count
        if isinstance(outputs, tuple):
            return tuple(exchange.cache() if value is exchange.static else value for value in outputs)
        for name in [name for name, value in outputs.items() if value is exchange.static]:
            outputs[name] = exchange.cache()
        return outputs

    def ordinary_step(
        self, inner: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], count: int
    ) -> Any:
        is_first = not self.has_started  # only its cache is followed, and not a second one such as guidance's
        if is_first and self._follow(kwargs) and (inputs := self.static_inputs(kwargs, count)) is not None:
            return self.static_step(inputs, count)  # a cache with history, and a single new token
        self.has_started = True
        exchange = self.exchange if is_first else None
        known = 0
        if exchange is not None and exchange.static is None and exchange.cache() is kwargs.get(self.cache_name):
            known = exchange.last_turn_s_length()
        if not is_first and (refusal := self.refusal or self._refuse_length(kwargs, count)):
            if self.enabled.wants_full:
                strict.refuse_fallback(*refusal)
            counters.count_reason(refusal[0])
            counters.note(*refusal)
        inputs = {name: marked(name, value) for name, value in kwargs.items()}
        if (is_first or count > self.longest_step) and _has_media(kwargs):
            outputs = inner(*args, **kwargs)  # encoders branch on their data, and run once a call
        elif is_first:
            outputs = self._run_prompt(inner, args, inputs)
        else:
            outputs = self.enabled.traced(inner, args, inputs, self.checked)
        if exchange is not None and known and suitability.refuse_cache(exchange.cache()) is None:
            # Now, before any user code can change the history, only the new tokens need to be copied.
            exchange.enter(1, known)
            self.last_step = ()
        elif is_first and isinstance(outputs, Mapping):
            self._follow(outputs)
        return outputs

    def _run_prompt(self, inner: Callable[..., Any], args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        token = IS_PROMPT.set(True)
        try:
            if self.rehearsing:
                return self.rehearsing.run_prompt(inner, args, inputs)
            return self.enabled.traced(inner, args, inputs, self.checked)
        finally:
            IS_PROMPT.reset(token)

    def _refuse_length(self, kwargs: dict[str, Any], count: int) -> suitability.Refusal | None:
        """Later chunks of a prompt, and a second cache's prompt, are long by nature."""
        is_followed = self.exchange is None or kwargs.get(self.cache_name) is self.exchange.cache()
        if count > self.longest_step and is_followed and not self.is_prefilling:
            return Reason.LONG_STEP, f"the most is {self.longest_step}"
        return None

    def _follow(self, values: Mapping[str, Any]) -> bool:
        """Decode on the cache among `values`. Returns whether that is a change."""
        name = next((name for name, value in values.items() if isinstance(value, Cache)), None)
        if name is None or (self.exchange is not None and self.exchange.cache() is values[name]):
            return False
        if self.exchange is not None:
            self.exchange.leave()
        self.memory = self.memory or self.enabled.shelf.take()
        min_capacity = self.rehearsing.min_capacity if self.rehearsing else 0
        self.cache_name = name
        self.exchange = Exchange(values[name], self.memory, self.config, self.max_length, min_capacity)
        return True

    def end(self) -> None:
        """Give the cache its tensors back, and keep the memory for the next call unless it outweighs the model."""
        try:
            if self.exchange is not None:
                self.exchange.leave()
        finally:
            if self.draft is not None:
                self.draft.end()
        memory, self.memory, self.exchange = self.memory, None, None
        if memory is not None and not self.rehearsing:
            if memory.nbytes > ALWAYS_KEPT_BYTES and memory.nbytes > self.enabled.model.get_memory_footprint():
                memory.drop_unreserved()
            self.enabled.shelf.put(memory)


def _has_media(inputs: Mapping[str, Any]) -> bool:
    return any(itertools.starmap(_is_media, inputs.items()))


def _is_media(name: str, value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and name not in TOKEN_AXES and not name.endswith("attention_mask")
    return name == "mm_encoder_outputs" and bool(value)


_CALL: contextvars.ContextVar[Call | None] = contextvars.ContextVar("cgbackend_generate", default=None)
REHEARSING: contextvars.ContextVar[Rehearsing | None] = contextvars.ContextVar("cgbackend_warm_up", default=None)
