"""What stands in for `generate_batch` and `init_continuous_batching`. What we cannot serve runs as without us."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from transformers import ContinuousBatchingConfig, ContinuousBatchingManager

from cgbackend import releases, scope
from cgbackend.integrations.transformers import user_code
from cgbackend.integrations.transformers.batching.keeping import Refused, kept_manager
from cgbackend.integrations.transformers.batching.settings import settings_for
from cgbackend.integrations.transformers.enabled import Enabled
from cgbackend.scope import Scope, strict
from cgbackend.scope.reasons import Reason


def generate_batch(enabled: Enabled, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """All requests are known here, so the cache need not take most of the memory, and a small one can be kept."""
    call = inspect.signature(own).bind(*args, **kwargs)
    given = call.arguments
    search = given.get("generation_config") or enabled.model.generation_config
    new_tokens = kwargs.get("max_new_tokens") or search.max_new_tokens
    if new_tokens and given["inputs"] and not (given.get("persistent_manager") or kept_manager(enabled.model)):
        lengths = [len(prompt) + new_tokens for prompt in given["inputs"]] * (search.num_return_sequences or 1)
        with contextlib.suppress(Refused):  # `init_manager` finds the same, and counts it
            settings = settings_for(enabled.steppers, search, given.get("continuous_batching_config"), lengths)
            given["continuous_batching_config"] = settings
    return own(*call.args, **call.kwargs)


def init_manager(
    enabled: Enabled,
    own: Callable[..., Any],
    /,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    model, settings = enabled.model, continuous_batching_config
    enabled.steps.stand_ins.refresh()
    user_code.drop_repeated_hooks(model)
    kept = kept_manager(model)
    if kept is not None and type(kept) is not ContinuousBatchingManager:
        return own(generation_config, settings, *args, **kwargs)
    try:
        if kept is not None:
            raise Refused("the model has kept a manager from before enable()")
        settings = settings_for(enabled.steppers, generation_config or model.generation_config, settings)
    except Refused as refusal:
        with scope.entered(enabled.scope):
            scope.note(Reason.NOT_BATCHED, str(refusal))
            strict.refuse_fallback(Reason.NOT_BATCHED)
        manager = own(generation_config, settings, *args, **kwargs)
        manager.__class__, manager.counted_for = _CountedManager, enabled.scope
        return manager
    settings.__class__ = ContinuousBatchingConfig  # the manager shows them, and they may go on to another model
    with releases.requiring("transformers"):
        from cgbackend.integrations.transformers.batching.manager import Manager
    return Manager.take_over(own(generation_config, settings, *args, **kwargs), enabled.steppers)


class _CountedManager(ContinuousBatchingManager):
    counted_for: Scope

    def _generation_step(self) -> None:
        super()._generation_step()
        with scope.entered(self.counted_for):
            scope.count_uncaptured(Reason.NOT_BATCHED)
