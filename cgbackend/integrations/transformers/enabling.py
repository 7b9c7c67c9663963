"""`enable` and `disable`: put the hooks on a model, and take them off."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

from cgbackend import _torch, releases
from cgbackend.cache_dir.contents import ReadByPath
from cgbackend.config import Config
from cgbackend.integrations.transformers import generation, own_loop
from cgbackend.integrations.transformers.batching import entries
from cgbackend.integrations.transformers.enabled import Enabled
from cgbackend.ops import registry


def _compile(enabled: Enabled, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = own(*args, **kwargs)
    _CompiledCall.put_on(enabled)
    return result


_ENTRIES: dict[str, Callable[..., Any]] = {
    "generate": generation.generate,
    "_prepare_cache_for_generation": generation.prepare_cache,
    "generate_batch": entries.generate_batch,
    "init_continuous_batching": entries.init_manager,
    "forward": own_loop.forward,
    "compile": _compile,
}
_BACKBONE_ENTRIES = ("forward", "compile")
"""Those that a model has even if it cannot generate."""
_PRIVATE_NAMES = (
    "_can_compile_fullgraph",
    "_prefill",
    "_prepare_generation_config",
    "_sample",
    "_update_model_kwargs_for_generation",
)


def enable(model: Any, config: Config | Mapping[str, Any] | str | None = None, **options: Any) -> Any:
    """Make `model.generate(...)`, or a decode loop of yours around the model, replay graphs. Returns the model.

    `model` is a transformers model that can generate, or a backbone such as `LlamaModel`. `config` is a Config, a dict
    or JSON, and `options` override it. Enabling again replaces the options.
    """
    inner = _unwrapped(model)
    _check_model(inner)
    if config is not None and not isinstance(config, Config | Mapping | str):
        raise TypeError(f"config must be a cgbackend.Config, a dict or JSON; got {config!r}")
    if bounds := options.keys() & {"max_batch_size", "max_length"}:
        raise ValueError(f"{min(bounds)} is an argument of warm_up(), which comes after enable()")
    given = dataclasses.asdict(config) if isinstance(config, Config) else config
    checked = Config.from_options(options if given is None else {"compilation_config": given} | options)
    registry.check_ops_exist(checked.splitting_ops)
    with releases.requiring("torch"):
        _torch.look_up_late_names()
    can_generate = isinstance(inner, GenerationMixin)
    with releases.requiring("transformers"):
        for name in (*_ENTRIES, *_PRIVATE_NAMES) if can_generate else ():
            getattr(inner, name)
    disable(inner)
    enabled = Enabled(inner, checked)
    enabled.steps.stand_ins.refresh()
    for name in _ENTRIES if can_generate else _BACKBONE_ENTRIES:
        setattr(inner, name, Hook(enabled, name))
    _CompiledCall.put_on(enabled)
    return model


def _check_model(model: Any) -> None:
    kind = type(model).__name__
    if not isinstance(model, GenerationMixin | PreTrainedModel):
        raise TypeError(
            f"enable() takes a transformers model; got {kind}. If that is a wrapper, such as the result of "
            'torch.compile, pass the model inside it. For any other model, use torch.compile(backend="cgbackend")'
        )
    parameters = inspect.signature(type(model).forward).parameters
    passes_all_on = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
    if not (isinstance(model, GenerationMixin) or passes_all_on or own_loop.CACHE_PARAMETERS & parameters.keys()):
        raise TypeError(
            f"enable() takes a model that decodes, and {kind} can neither generate nor take a cache. "
            'Pass the decoder inside it, or use torch.compile(backend="cgbackend")'
        )


def disable(model: Any) -> None:
    """Undo `enable`, and free the cache that it kept. Does nothing to a model that is not enabled."""
    hooks = _hooks_on(model)
    for hook in hooks:
        hook.remove()
    for enabled in {hook.enabled for hook in hooks}:
        _CompiledCall.take_off(enabled)
        enabled.close()


def enabled_for(model: Any) -> Enabled:
    if hooks := _hooks_on(model):
        return hooks[0].enabled
    raise ValueError("this model is not enabled; call enable(model) first")


def _hooks_on(model: Any) -> list["Hook"]:
    """Not those that another library's wrapper keeps under a name of its own."""
    attributes = getattr(_unwrapped(model), "__dict__", {})
    return [hook for name in _ENTRIES if isinstance(hook := attributes.get(name), Hook)]


def _mend_forward(enabled: Enabled) -> None:
    """Code that takes its wrapper off `forward`, as accelerate's `unwrap_model` does, takes our hook off too.

    And under `model.forward = torch.compile(model.forward)`, Dynamo would pass the hook by.
    """
    now = vars(enabled.model).get("forward")
    if isinstance(now, Hook):
        return
    if now is None or _torch.is_compiled(now) or _function_of(now) in _beneath_the_hook(enabled):
        enabled.steps.own_forward = now
        enabled.model.forward = Hook(enabled, "forward")


def _beneath_the_hook(enabled: Enabled) -> list[Any]:
    found = []
    for function in (enabled.steps.own_forward, type(enabled.model).forward):
        while function is not None:
            found.append(_function_of(function))
            function = getattr(function, "__wrapped__", None)
    return found


def _function_of(method: Any) -> Any:
    return getattr(method, "__func__", method)


def _unwrapped(model: Any) -> Any:
    """A PEFT model generates through the transformers model inside it."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


class Hook(ReadByPath):
    """Stands in for one method of one model. The class's method is looked up in each call, as Python would."""

    def __init__(self, enabled: Enabled, name: str) -> None:
        self.enabled, self.name, self.shadowed = enabled, name, vars(enabled.model).get(name)
        self.signed: tuple[Callable[..., Any], inspect.Signature] | None = None
        for label in functools.WRAPPER_ASSIGNMENTS:
            if hasattr(self.__wrapped__, label):
                setattr(self, label, getattr(self.__wrapped__, label))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        model = self.enabled.model
        return self.shadowed or getattr(type(model), self.name).__get__(model, type(model))

    @property
    def __func__(self) -> Callable[..., Any]:
        """Code such as accelerate's wraps this and binds the result. A copy of the model then binds that to itself."""
        plain = self.__wrapped__.__func__  # type: ignore[attr-defined]

        @functools.wraps(plain)
        def unbound(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs) if model is self.enabled.model else plain(model, *args, **kwargs)

        return unbound

    @property
    def __signature__(self) -> inspect.Signature:
        """generate() decides by it which inputs to pass, and asks a dozen times in each call."""
        own = self.__wrapped__
        if self.signed is None or self.signed[0] != own:
            self.signed = own, inspect.signature(own)
        return self.signed[1]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Not is_compiling(), which is true while any thread compiles. A user's wrapper may keep a hook past disable().
        if self.enabled.is_on and not torch.compiler.is_dynamo_compiling():
            if self.name == "generate":
                _mend_forward(self.enabled)
            return _ENTRIES[self.name](self.enabled, self.__wrapped__, *args, **kwargs)
        if self.enabled.is_on and self.name == "generate":  # inside another model's step, or a compiled function
            return _call_outside_dynamo(self, args, kwargs)
        if self.shadowed is not None:
            return self.shadowed(*args, **kwargs)
        return getattr(type(self.enabled.model), self.name)(self.enabled.model, *args, **kwargs)

    def remove(self) -> None:
        if self.shadowed is not None:
            setattr(self.enabled.model, self.name, self.shadowed)
        else:
            delattr(self.enabled.model, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets its plain method, and not one that runs the original's weights."""
        return _identity, (self.__wrapped__,)


@torch.compiler.disable
def _call_outside_dynamo(hook: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo goes on to trace what follows. It is told that the batch varies, or it would do so again for the next."""
    result = hook(*args, **kwargs)
    for value in _torch.tree_leaves(list(result.values()) if isinstance(result, Mapping) else result):
        if isinstance(value, torch.Tensor) and value.ndim > 0:
            _torch.mark_dynamic(value, 0)
    return result


class _CompiledCall:
    """Stands in for what `model.compile()` has made, which goes on serving the calls that `enable` leaves alone."""

    def __init__(self, enabled: Enabled, compiled: Callable[..., Any]) -> None:
        self.enabled, self.compiled = enabled, compiled

    @classmethod
    def put_on(cls, enabled: Enabled) -> None:
        compiled = getattr(enabled.model, _torch.COMPILED_CALL)
        if compiled is not None and not isinstance(compiled, cls):
            setattr(enabled.model, _torch.COMPILED_CALL, cls(enabled, compiled))

    @classmethod
    def take_off(cls, enabled: Enabled) -> None:
        if isinstance(call := getattr(enabled.model, _torch.COMPILED_CALL), cls):
            setattr(enabled.model, _torch.COMPILED_CALL, call.compiled)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or own_loop.takes(self.enabled, args, kwargs):
            return _torch.uncompiled_call(self.enabled.model)(*args, **kwargs)
        return self.compiled(*args, **kwargs)


def _identity(value: Any) -> Any:
    return value
