"""A manager's settings as our step needs them, or the reason that it cannot serve the manager."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from transformers import ContinuousBatchingConfig

from cgbackend import releases
from cgbackend.integrations.transformers.batching.keeping import Refused, Steppers
from cgbackend.integrations.transformers.batching.stepper import Stepper

HIDDEN_STATES_IN_A_STEP = 32
"""A generous bound on a layer's activations for one token, in hidden states."""
BYTES_FOR_A_LOGIT = 32
"""In float32, with the copies and indices that sampling makes."""
SPARE_SHARE = 0.2
"""The scheduler admits no prompt once less than 15% of the cache is free."""
TOKENS_ON_THE_CPU = 2**15
"""More than a CPU serves at one time. transformers would take 60% of the machine's memory, whatever else runs there."""
_WITHOUT_THEIR_GRAPHS = {
    "use_cuda_graph": False,
    "use_async_batching": False,
    "auto_switch_to_flash": False,
    "max_blocks_per_request": 0,
    "default_compile_level": 0,
    "varlen_compile_config": None,
    "decode_compile_config": None,
}


class Checked(ContinuousBatchingConfig):
    """Settings on their way to the one manager that they were made for. They leave graphs and attention to us."""


def settings_for(
    steppers: Steppers, search: Any, given: Any, lengths: Sequence[int] = (), longest: int | None = None
) -> Any:
    """From the user's GenerationConfig and ContinuousBatchingConfig. Raises Refused.

    `lengths` are the most tokens of each request, if all are known. Else `longest` may bound them.
    """
    if isinstance(given, Checked):
        return given
    _check_placement(steppers.model)
    settings = copy.copy(given or getattr(search, "continuous_batching_config", None) or ContinuousBatchingConfig())
    settings.__class__ = Checked
    vars(settings).update(_WITHOUT_THEIR_GRAPHS)
    settings.max_requests_per_batch = settings.max_requests_per_batch or steppers.config.max_num_seqs
    if steppers.config.strict:  # a larger step would not be replayed, and so would raise
        settings.max_batch_tokens = settings.max_batch_tokens or steppers.config.sizes[-1]
    stepper = steppers.take(settings.page_size)
    longest = max(lengths, default=longest or stepper.positions)
    try:
        blocks = settings.num_blocks if settings.num_sectors is None else settings.num_sectors
        if blocks is None:
            blocks = _default_blocks(stepper, settings, lengths, longest)
    finally:
        steppers.put(stepper)
    if blocks < 1:
        raise Refused("there is no room for a cache")
    if any(stepper.windows) and blocks * settings.page_size < longest:
        raise Refused(f"a request of {longest} tokens fits in the cache only if sliding layers drop their old keys")
    settings.num_blocks, settings.num_sectors = blocks, None
    return settings


def _check_placement(model: Any) -> None:
    if not releases.is_at_least("transformers", releases.OLDEST_FOR_BATCHING):
        raise Refused(f"that needs transformers {releases.OLDEST_FOR_BATCHING} or later")
    if getattr(model, "_device_mesh", None) is not None:
        raise Refused("the model is spread over ranks")
    if {weight.device for weight in model.parameters()} != {model.device} or model.device.type not in ("cpu", "cuda"):
        raise Refused("its weights are not all on the CPU or on one GPU")


def _default_blocks(stepper: Stepper, settings: Any, lengths: Sequence[int], longest: int) -> int:
    """As many as fit in memory, but no more than the requests could fill."""

    def blocks_for(*tokens: int) -> int:
        return math.ceil(sum(-(-count // settings.page_size) for count in tokens) / (1 - SPARE_SHARE))

    bounds = [blocks_for(*sorted(lengths)[-settings.max_requests_per_batch :])] if lengths else []
    if stepper.model.device.type == "cpu" and settings.max_memory_percent is None:
        bounds.append(blocks_for(max(longest, TOKENS_ON_THE_CPU)))
    kept = 0 if stepper.cache is None else stepper.cache.num_sectors
    return kept if bounds and kept >= min(bounds) else min([*bounds, _blocks_in_memory(stepper, settings)])


def _blocks_in_memory(stepper: Stepper, settings: Any) -> int:
    """transformers measures its own step for this, whose masks take more for each token than the cache does."""
    from transformers.generation.continuous_batching.initialization import resolve_continuous_batching_config
    from transformers.generation.continuous_batching.utils import get_device_and_memory_breakdown

    model = stepper.model
    resolved = resolve_continuous_batching_config(model.config.get_text_config(), settings, None, model.device)
    _, total, reserved, allocated = get_device_and_memory_breakdown()
    vocabulary, hidden_size = model.get_input_embeddings().weight.shape
    activations = resolved.max_batch_tokens * HIDDEN_STATES_IN_A_STEP * hidden_size * model.dtype.itemsize
    logits = resolved.max_requests_per_batch * vocabulary * BYTES_FOR_A_LOGIT
    free = (total - max(reserved, allocated)) * resolved.max_memory_percent - activations - logits
    return int(free) // stepper.block_bytes - 2  # transformers adds two that it never hands out
