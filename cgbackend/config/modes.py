"""The two enums that every layer shares."""

import enum


class CUDAGraphMode(enum.Enum):
    """Which batches are replayed, and how. A Plan only ever has one of the first three."""

    NONE = "NONE"
    PIECEWISE = "PIECEWISE"
    FULL = "FULL"
    FULL_DECODE_ONLY = "FULL_DECODE_ONLY"
    FULL_AND_PIECEWISE = "FULL_AND_PIECEWISE"

    __hash__ = object.__hash__  # each step looks up its Plan, and Enum's own is Python code


class AttentionSupport(enum.IntEnum):
    """The batches for which an attention op may sit inside a FULL graph. `min` gives the weakest."""

    NEVER = 0
    UNIFORM_SINGLE_TOKEN_DECODE = 1
    UNIFORM_BATCH = 2
    ALWAYS = 3
