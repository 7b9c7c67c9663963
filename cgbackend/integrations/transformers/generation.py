"""One generate() call of an enabled model, from top to bottom.

transformers' code runs between our three entries: `generate` once, `prepare_cache` before its decode loop, and
`forward` for each step. They find the call's Generation in a context variable.
"""

import contextlib
import contextvars
import enum
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers.cache_utils import Cache
from transformers.generation.configuration_utils import ALL_STATIC_CACHE_IMPLEMENTATIONS

from cgbackend import background, scope
from cgbackend.cache_dir.root import find_root
from cgbackend.config import DEFAULT_MODE
from cgbackend.dispatch.rules import FULL, MODES
from cgbackend.integrations.transformers import causal, decode_loop, user_code
from cgbackend.integrations.transformers.enabled import Enabled
from cgbackend.integrations.transformers.static_cache.decoder import StaticDecoder
from cgbackend.integrations.transformers.static_cache.exchange import LONGEST_STEP
from cgbackend.integrations.transformers.static_cache.suitability import NEVER_TRACED, Refusal
from cgbackend.integrations.transformers.static_cache.traced_code import has_history, has_media, marked, token_count
from cgbackend.kernels.cpu import library
from cgbackend.scope import strict
from cgbackend.scope.reasons import Reason

Method = Callable[..., Any]
"""The model's own, which an entry stands in for."""
_STATIC_CACHES = [name for name in ALL_STATIC_CACHE_IMPLEMENTATIONS if "offloaded" not in name]


def generate(enabled: Enabled, own: Method, /, *args: Any, **kwargs: Any) -> Any:
    if is_offloaded(enabled.model):
        with _Untraced(enabled).entered():
            return own(*args, **kwargs)
    enabled.steps.stand_ins.refresh()
    outer = _CURRENT.get()
    if outer is not None and getattr(kwargs.get("generation_config"), "is_assistant", False):
        with outer.draft_by(enabled).entered():
            return own(*args, **kwargs)
    if outer is None:
        background.collect()
    get_ready(enabled)
    is_awaited = outer is not None and outer.enabled is enabled and not outer.is_taken  # as warm_up() makes its calls
    generation = outer if outer is not None and is_awaited else Generation(enabled)
    generation.is_taken = True
    if not user_code.runs_between_steps(enabled.model, args, kwargs):
        generation.static.checked = {}
        if decode_loop.suits(enabled.model, own, args, kwargs):
            kwargs["custom_generate"] = functools.partial(
                decode_loop.decode, generation.static, "position_ids" in kwargs
            )
            generation.is_in_step = True  # that loop runs nothing else
    with contextlib.closing(generation), generation.entered():
        return own(*args, **kwargs)


def get_ready(enabled: Enabled) -> None:
    """Before a sequence's first step."""
    user_code.drop_repeated_hooks(enabled.model)
    if not (enabled.traced.table.traces or background.must_wait()) and enabled.model.device.type == "cpu":
        with scope.entered(enabled.scope):
            library.order(find_root(enabled.config.cache_dir))  # it is built while the model is traced


def is_offloaded(model: Any) -> bool:
    """accelerate fetches a module's weights for each call of it, in a hook that no trace can hold."""
    hooks = [vars(module).get("_hf_hook") for module in model.modules()] if hasattr(model, "_hf_hook") else []
    return any(getattr(each, "offload", False) for hook in hooks for each in getattr(hook, "hooks", [hook]))


def prepare_cache(enabled: Enabled, own: Method, /, *args: Any, **kwargs: Any) -> Any:
    generation = _CURRENT.get()
    if generation is not None and generation.enabled is enabled:
        given = dict(zip(("generation_config", "model_kwargs", "generation_mode"), args, strict=False)) | kwargs
        generation.begin(given["generation_config"], given.get("generation_mode"))
    return own(*args, **kwargs)


def is_generating(enabled: Enabled) -> bool:
    generation = _CURRENT.get()
    return generation is not None and generation.enabled is enabled and generation.is_of_generate


def is_inside_a_step() -> bool:
    generation = _CURRENT.get()
    return generation is not None and generation.is_in_step


def forward(own: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For the model that is generating."""
    generation = _CURRENT.get()
    if generation is None or torch.is_grad_enabled():
        return own(*args, **kwargs)
    kwargs.pop("tokenizer", None)  # it is for `stop_strings`, and would make this another kind of step
    return generation.step(own, args, kwargs)


class Phase(enum.Enum):
    """Where a call is, before its next step."""

    START = enum.auto()
    AFTER_PROMPT = enum.auto()
    AFTER_PROMPTS = enum.auto()
    """Each has made a cache, and it is not yet known which goes on."""
    DECODE = enum.auto()


class Generation:
    """One call: how far it has come, and the cache that it has on loan."""

    is_of_generate = True
    """False for the steps of a loop that the caller runs."""

    def __init__(self, enabled: Enabled) -> None:
        self.enabled, self.static = enabled, StaticDecoder(enabled)
        self.phase = Phase.START
        self.is_taken = False
        self.is_in_step = False
        """Meanwhile an enabled model that is called directly is part of this one's step."""
        self.longest_step = 1
        self.chunk_size = 0
        self.draft: Generation | None = None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            with scope.entered(self.enabled.scope):
                yield
        except Exception:  # a call that is simply wrong cannot be traced either, which says nothing of the next
            self.enabled.traced.not_one_graph.clear()
            self.enabled.traced_drafts.not_one_graph.clear()
            raise
        finally:
            _CURRENT.reset(token)

    def draft_by(self, enabled: Enabled) -> "Generation":
        """A draft model is called once a round. Its cache stays in static memory until the target's call ends."""
        if self.draft is None:
            self.draft = Generation(enabled)
            self.draft.is_taken, self.draft.static.max_length = True, self.static.max_length
            self.draft.static.checked = None if self.static.checked is None else {}
        return self.draft

    def begin(self, settings: Any, mode: Any) -> None:
        """A decode loop is about to start. A model with its own `generate` may run several in one call."""
        static = self.static
        settings.disable_compile = True  # generate() works on its own copy of the settings
        if settings.cache_implementation in _STATIC_CACHES:  # decode gets ours, whose graphs outlive the call
            settings.cache_implementation = settings.max_cache_len = None
        self.phase, self.chunk_size = Phase.START, settings.prefill_chunk_size or 0
        self.longest_step = LONGEST_STEP if settings.is_assistant or mode == "assisted_generation" else 1
        static.max_length = max(settings.max_length, (static.max_length or 0) if settings.is_assistant else 0)
        static.refusal = (Reason.CACHE_CHOSEN, "dynamic") if settings.cache_implementation == "dynamic" else None

    def step(self, own: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        was_in_step, self.is_in_step = self.is_in_step, True
        try:
            return self._step(own, args, kwargs)
        finally:
            self.is_in_step = was_in_step

    def _step(self, own: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        static, steps = self.static, self.enabled.steps
        count = 0 if args else token_count(kwargs, steps.ids_name)
        is_first = self._follow_cache(args, kwargs)
        if is_first:
            static.make_room(kwargs.get(steps.ids_name))
        is_short = 0 < count <= self.longest_step and (not is_first or static.can_start_with(kwargs))
        if is_short and (outputs := self._static_step(kwargs, count)) is not None:
            return outputs
        return self.run_on_ordinary_cache(own, args, kwargs, is_first)

    def _follow_cache(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Returns whether this step is a prompt. Its cache is followed, and not a second one such as guidance's.

        Before decode begins there may be more prompts, each of which makes a cache. The one that is used next counts.
        """
        has_cache = any(isinstance(value, Cache) for value in kwargs.values())
        if self.phase is Phase.START:
            self.phase = Phase.AFTER_PROMPT
            self.static.follow(kwargs)
            return True
        if self.phase is not Phase.DECODE and self.static.exchange is not None and not (args or has_cache):
            self.phase = Phase.AFTER_PROMPTS
            return True
        if self.phase is Phase.AFTER_PROMPTS:
            self.static.follow(kwargs)
        self.phase = Phase.DECODE
        return False

    def run_on_ordinary_cache(self, own: Method, args: tuple[Any, ...], kwargs: dict[str, Any], is_first: bool) -> Any:
        static, steps = self.static, self.enabled.steps
        count = 0 if args else token_count(kwargs, steps.ids_name)
        if not is_first and static.refusal and static.refusal[0] in NEVER_TRACED:
            return self.enabled.traced.run_untraced(own, args, kwargs, Reason(static.refusal[0]))
        if not is_first:
            self._count(static.refusal or self._refuse_length(kwargs, count))
        inputs = {name: marked(name, value) for name, value in kwargs.items()}
        if (is_first or count > self.longest_step) and has_media(kwargs):
            outputs = own(*args, **kwargs)  # encoders branch on their data, and run once a call
        elif is_first:
            if not args and self._is_unpadded_first_turn(kwargs):
                own, args = steps.run_unpadded, (causal.UNPADDED,)
            outputs = self.run_prompt(own, args, inputs)
        else:
            outputs = self.enabled.traced(own, args, inputs, static.checked, None, static.free_memory)
        if is_first and isinstance(outputs, Mapping):
            static.follow(outputs)
        return outputs

    def _static_step(self, kwargs: dict[str, Any], count: int) -> Any:
        """None if the step must run on the ordinary cache."""
        static = self.static
        step = static.prepare(kwargs, count)
        try:
            return step and static.run(step.run, count)
        except BaseException as error:
            if not (isinstance(error, torch.OutOfMemoryError) and static.can_run_ahead):
                static.leave()  # the step may have stopped halfway, and the caller may go on
                raise
        del step  # it holds the static cache
        static.give_up_memory()
        return None

    def _is_unpadded_first_turn(self, kwargs: dict[str, Any]) -> bool:
        cache, config = self.static.cache(), self.static.text_config
        suits = config._attn_implementation == "sdpa" and not self.enabled.model.config.is_encoder_decoder
        is_first_turn = cache is not None and not has_history(cache)
        return suits and is_first_turn and causal.must_be_told(kwargs.get("attention_mask"))

    def run_prompt(self, own: Method, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        cache = self.static.cache()
        kind = "a later turn" if cache is not None and has_history(cache) else "a first turn"
        return self.enabled.traced(own, args, inputs, self.static.checked, kind, self.static.free_memory)

    def _refuse_length(self, kwargs: dict[str, Any], count: int) -> Refusal | None:
        """Later chunks of a prompt, and a second cache's prompt, are long by nature."""
        is_followed = self.static.cache() is None or self.static.name_of_cache(kwargs) is not None
        if count > max(self.longest_step, self.chunk_size) and is_followed:
            return Reason.LONG_STEP, f"the most is {self.longest_step}"
        return None

    def _count(self, refusal: Refusal | None) -> None:
        if refusal is not None and refusal[0] != Reason.COMPILER_OFF:
            if MODES[self.enabled.config.cudagraph_mode or DEFAULT_MODE].uniform is FULL:
                strict.refuse_fallback(*refusal)
            scope.count_reason(refusal[0])
            scope.note(*refusal)

    def close(self) -> None:
        try:
            self.static.end()
        finally:
            if self.draft is not None:
                self.draft.close()


class _Untraced(Generation):
    """Its steps are only counted."""

    def begin(self, settings: Any, mode: Any) -> None:
        pass

    def step(self, own: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.enabled.traced.run_untraced(own, args, kwargs, Reason.OFFLOADED)


_CURRENT: contextvars.ContextVar[Generation | None] = contextvars.ContextVar("cgbackend_generation", default=None)
