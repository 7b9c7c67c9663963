"""The tables: what each mode gives a batch, and what attention and DCP leave of a mode."""

import logging
import warnings
from typing import NamedTuple

from cgbackend.config import DEFAULT_MODE, Config
from cgbackend.config.modes import AttentionSupport, CUDAGraphMode
from cgbackend.scope.reasons import Reason

NONE = CUDAGraphMode.NONE
PIECEWISE = CUDAGraphMode.PIECEWISE
FULL = CUDAGraphMode.FULL
FULL_DECODE_ONLY = CUDAGraphMode.FULL_DECODE_ONLY
FULL_AND_PIECEWISE = CUDAGraphMode.FULL_AND_PIECEWISE


class Modes(NamedTuple):
    uniform: CUDAGraphMode
    other: CUDAGraphMode
    without_full: CUDAGraphMode


MODES = {
    NONE: Modes(NONE, NONE, NONE),
    PIECEWISE: Modes(PIECEWISE, PIECEWISE, PIECEWISE),
    FULL: Modes(FULL, FULL, PIECEWISE),
    FULL_DECODE_ONLY: Modes(FULL, NONE, NONE),
    FULL_AND_PIECEWISE: Modes(FULL, PIECEWISE, PIECEWISE),
}

_NO_FULL = dict.fromkeys((FULL, FULL_AND_PIECEWISE, FULL_DECODE_ONLY), PIECEWISE)

# support -> (the modes that change, the reason)
_DOWNGRADES: dict[AttentionSupport, tuple[dict[CUDAGraphMode, CUDAGraphMode], str]] = {
    AttentionSupport.ALWAYS: ({}, ""),
    AttentionSupport.UNIFORM_BATCH: ({FULL: FULL_AND_PIECEWISE}, Reason.ATTENTION_UNIFORM_ONLY),
    AttentionSupport.UNIFORM_SINGLE_TOKEN_DECODE: ({FULL: FULL_AND_PIECEWISE}, Reason.SINGLE_TOKEN_ONLY),
    AttentionSupport.NEVER: (_NO_FULL, Reason.ATTENTION),
}


def resolve_mode(config: Config, support: AttentionSupport, dcp_capturable: bool) -> tuple[CUDAGraphMode, str | None]:
    """The mode after downgrades, and the reason if it changed. A change is reported once."""
    asked = config.cudagraph_mode or DEFAULT_MODE
    changes, reason = _DOWNGRADES[support]
    detail = f"its support is {support.name}"
    # Under NEVER, making DCP capturable would not help, so attention is the cause to name.
    if config.decode_context_parallel_size > 1 and not dcp_capturable and support is not AttentionSupport.NEVER:
        changes, reason = _NO_FULL, Reason.DCP
        detail = (
            f"decode_context_parallel_size is {config.decode_context_parallel_size}; "
            "FULL under DCP needs capture_collectives and attention that is dcp_capturable"
        )
    if asked not in changes:
        return asked, None
    message = f"cudagraph_mode {asked.name} runs as {changes[asked].name}: {reason} ({detail})"
    if config.cudagraph_mode is None:
        logging.getLogger("cgbackend").info("The default %s", message)
    else:
        warnings.warn(message, stacklevel=3)
    return changes[asked], reason
