"""`enable` and `disable`, and the methods of the model that they replace."""

import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from cgbackend import counters, registry, scope
from cgbackend.config import DEFAULT_MODE, Config
from cgbackend.dispatch.rules import FULL, ROUTES
from cgbackend.integrations.transformers import loop, suitability, user_code
from cgbackend.integrations.transformers.call import Call, Rehearsing
from cgbackend.integrations.transformers.exchange import LONGEST_STEP
from cgbackend.integrations.transformers.memory import Shelf
from cgbackend.integrations.transformers.steps import Steps
from cgbackend.traced_calls import TracedCalls


def enable(model: Any, config: Config | Mapping[str, Any] | str | None = None, **options: Any) -> Any:
    """Make `model.generate(...)` replay graphs, and return the model.

    `config` is a Config, a dict or JSON, and `options` override it. Other calls to the model stay as they are.
    Enabling again replaces the options.
    """
    inner = _unwrapped(model)
    if not isinstance(inner, GenerationMixin):
        raise TypeError(
            f"enable() takes a transformers model that can generate; got {type(inner).__name__}. "
            "If that is a wrapper, such as the result of torch.compile, pass the model inside it"
        )
    if getattr(inner, "_compiled_call_impl", None) is not None:
        raise ValueError("this model was compiled with model.compile(), which enable() replaces; leave that call out")
    if config is not None and not isinstance(config, Config | Mapping | str):
        raise TypeError(f"config must be a cgbackend.Config, a dict or JSON; got {config!r}")
    given = dataclasses.asdict(config) if isinstance(config, Config) else config
    checked = Config.from_options(options if given is None else {"compilation_config": given} | options)
    registry.check_ops_exist(checked.splitting_ops)
    disable(inner)
    enabled = Enabled(inner, checked)
    _Hook(enabled, "forward", enabled.forward)
    _Hook(enabled, "_prepare_cache_for_generation", enabled.prepare_cache)
    _Hook(enabled, "_prefill", enabled.prefill)
    _Hook(enabled, "generate", enabled.generate)
    return model


def disable(model: Any) -> None:
    """Undo `enable`, and free the cache that it kept. Does nothing to a model that is not enabled."""
    hooks = [value for value in vars(_unwrapped(model)).values() if isinstance(value, _Hook)]
    for hook in hooks:
        hook.remove()
    for enabled in {hook.enabled for hook in hooks}:
        enabled.shelf.release()
        enabled.traced.forget()
        enabled.traced_drafts.forget()


def enabled_for(model: Any) -> "Enabled":
    hook = getattr(_unwrapped(model), "__dict__", {}).get("_prefill")
    if not isinstance(hook, _Hook):
        raise ValueError("this model is not enabled; call enable(model) first")
    return hook.enabled


def _unwrapped(model: Any) -> Any:
    """A PEFT model generates through the transformers model inside it."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


class _Hook:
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

    def _current_call(self) -> Call | None:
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
        tokens = kwargs.get(self.ids_name)
        if tokens is None:
            tokens = kwargs.get("inputs_embeds")
        count = tokens.shape[1] if isinstance(tokens, Tensor) and tokens.ndim > 1 and not args else 0
        inputs = call.static_inputs(kwargs, count)
        if inputs is None:
            return call.ordinary_step(inner, args, kwargs, count)
        return call.static_step(inputs, count)


_CALL: contextvars.ContextVar[Call | None] = contextvars.ContextVar("cgbackend_generate", default=None)
REHEARSING: contextvars.ContextVar[Rehearsing | None] = contextvars.ContextVar("cgbackend_warm_up", default=None)
