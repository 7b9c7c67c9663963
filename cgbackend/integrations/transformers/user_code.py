"""Whether user code can run between the steps of a generate() call, or in what we stand in for."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from cgbackend._torch import forward_hooks, global_forward_hooks

_BETWEEN_STEPS = (
    "__call__",
    "forward",
    "generate",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_get_logits_processor",
    "_get_stopping_criteria",
    "_get_candidate_generator",
    "_has_unfinished_sequences",
    "_reorder_cache",
    "_prefill",
    "_sample",
    "_beam_search",
    "_assisted_decoding",
)
_SETS_REQUIRES_GRAD = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"
_PLAIN_DATA = ("builtins", "torch", "transformers", "numpy")


def runs_between_steps(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """For the arguments of generate(). Anything that is not known to be harmless counts as user code."""
    if forward_hooks(model) or global_forward_hooks() or any(value is not None for value in args[2:]):
        return True
    if type(model).__call__ is not torch.nn.Module.__call__:
        return True
    for name in _BETWEEN_STEPS:
        method = getattr(model, name, None)
        if name in vars(model) and not _is_our_hook(method):  # even torch's own wrapper, such as autocast, must run
            return True
        if method is not None and name != "forward" and not _is_library_code(method):  # forward is the step itself
            return True
    for settings in (model.generation_config, kwargs.get("generation_config"), *args[1:2]):
        if not _is_plain_data(getattr(settings, "watermarking_config", None)):
            return True
        if getattr(settings, "assistant_early_exit", None):  # the draft is this model with a changed config
            return True
    for name, value in kwargs.items():
        if value is None:
            continue
        if name == "assistant_model":
            if runs_between_steps(value, (), {}):
                return True
        elif name in ("streamer", "custom_generate", "assistant_early_exit") or not _is_plain_data(value):
            return True
    return False


def drop_repeated_hooks(model: Any) -> None:
    """Turning gradient checkpointing on adds a hook to the embeddings, and turning it off leaves the hook there.

    A trainer does both around each rollout, so that no two would find the same model. The hook only sets a flag on its
    output, so one that directly follows its like does nothing.
    """
    for handle in getattr(model, "_require_grads_hooks", ()):
        hooks = handle.hooks_dict_ref() or {}
        for (_, first), (number, second) in itertools.pairwise(list(hooks.items())):
            if all(getattr(hook, "__qualname__", None) == _SETS_REQUIRES_GRAD for hook in (first, second)):
                hooks.pop(number, None)


def are_all(items: Any, *kinds: type) -> bool:
    """Whether these criteria or processors are all of these classes, as transformers wrote them."""
    found = set(map(type, items))
    return found <= set(kinds) and not any(map(patched_method, {type(items), *found}))


def patched_method(kind: type) -> str | None:
    """For a class of transformers' that we stand in for: the name of a method that other code has replaced."""
    for base in (base for base in kind.__mro__ if base.__module__.startswith("transformers.")):
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if callable(function) and not isinstance(function, type) and not _is_library_code(function):
                return f"{base.__name__}.{name}"
    return None


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain_data, value))
    is_code = callable(value) and not isinstance(value, PreTrainedTokenizerBase)
    return not is_code and type(value).__module__.partition(".")[0] in _PLAIN_DATA


def _is_our_hook(function: Any) -> bool:
    return type(function).__module__.startswith("cgbackend.")


def _is_library_code(function: Any) -> bool:
    """By where it and all that it wraps were defined. `functools.wraps` copies `__module__`, so that cannot tell."""
    if not _is_our_hook(function):
        module = getattr(function, "__globals__", {}).get("__name__", "")
        if module.partition(".")[0] not in ("transformers", "torch"):
            return False
    return not hasattr(function, "__wrapped__") or _is_library_code(function.__wrapped__)
