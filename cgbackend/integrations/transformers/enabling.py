"""`enable` and `disable`: put the hooks on a model, and take them off."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformers import GenerationMixin

from cgbackend import registry
from cgbackend.config import Config
from cgbackend.integrations.transformers.hooks import Enabled, Hook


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
    if bounds := options.keys() & {"max_batch_size", "max_length"}:
        raise ValueError(f"{min(bounds)} is an argument of warm_up(), which comes after enable()")
    given = dataclasses.asdict(config) if isinstance(config, Config) else config
    checked = Config.from_options(options if given is None else {"compilation_config": given} | options)
    registry.check_ops_exist(checked.splitting_ops)
    disable(inner)
    enabled = Enabled(inner, checked)
    Hook(enabled, "forward", enabled.forward)
    Hook(enabled, "_prepare_cache_for_generation", enabled.prepare_cache)
    Hook(enabled, "_prefill", enabled.prefill)
    Hook(enabled, "generate", enabled.generate)
    return model


def disable(model: Any) -> None:
    """Undo `enable`, and free the cache that it kept. Does nothing to a model that is not enabled."""
    hooks = [value for value in vars(_unwrapped(model)).values() if isinstance(value, Hook)]
    for hook in hooks:
        hook.remove()
    for enabled in {hook.enabled for hook in hooks}:
        enabled.shelf.release()
        enabled.traced.forget()
        enabled.traced_drafts.forget()


def enabled_for(model: Any) -> Enabled:
    hook = getattr(_unwrapped(model), "__dict__", {}).get("_prefill")
    if not isinstance(hook, Hook):
        raise ValueError("this model is not enabled; call enable(model) first")
    return hook.enabled


def _unwrapped(model: Any) -> Any:
    """A PEFT model generates through the transformers model inside it."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model
