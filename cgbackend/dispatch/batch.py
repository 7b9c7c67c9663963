"""What the caller says about a step, and what the dispatcher answers."""

import contextlib
import operator
from collections.abc import Hashable, Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from cgbackend.config import flag
from cgbackend.config.modes import CUDAGraphMode


@dataclass(frozen=True, slots=True)
class Batch:
    """One pass over a flat batch of tokens. `Batch(0, 0)` is an idle rank.

    A Batch is checked when it is dispatched, not when it is made: a rank with a bad one must still
    reach `agree`, or the others would wait for it.
    """

    num_tokens: int
    num_reqs: int
    uniform_decode: bool = False
    """Every request is decoding, with the same number of tokens. Never guessed from the counts."""
    live_multimodal: bool = False
    """There are multimodal inputs outside the graph's buffers. A mask or a list of embeddings is judged by content."""
    variant: Hashable = None
    """Whatever else selects a graph, such as an adapter's name."""

    def __post_init__(self) -> None:
        if type(self.num_tokens) is not int or type(self.num_reqs) is not int:
            with contextlib.suppress(TypeError):  # `check` names it
                object.__setattr__(self, "num_tokens", operator.index(self.num_tokens))
                object.__setattr__(self, "num_reqs", operator.index(self.num_reqs))
        if type(self.uniform_decode) is not bool:
            # Not by truth alone: a flag per request, even [False], would select the decode graph.
            with contextlib.suppress(RuntimeError, ValueError):  # from an array of them; `check` names it
                if isinstance(self.uniform_decode, str):
                    object.__setattr__(self, "uniform_decode", flag("uniform_decode", self.uniform_decode))
                elif self.uniform_decode in (True, False, None):
                    object.__setattr__(self, "uniform_decode", bool(self.uniform_decode))
        if isinstance(self.live_multimodal, str):
            with contextlib.suppress(ValueError):  # `check` names it
                object.__setattr__(self, "live_multimodal", flag("live_multimodal", self.live_multimodal))
        elif type(self.live_multimodal) is not bool:
            object.__setattr__(self, "live_multimodal", _is_live(self.live_multimodal))

    def check(self, max_num_seqs: int) -> None:
        """Raise ValueError if no real batch could look like this."""
        num_tokens, num_reqs = self.num_tokens, self.num_reqs
        if type(num_tokens) is not int or type(num_reqs) is not int:
            raise ValueError(f"{self}: the counts must be integers")
        if type(self.uniform_decode) is not bool:
            raise ValueError(f"{self}: uniform_decode must be one flag for the whole batch, True or False")
        if type(self.live_multimodal) is not bool:
            raise ValueError(f"{self}: live_multimodal must be True or False")
        if num_tokens < 0 or num_reqs < 0:
            raise ValueError(f"{self}: a count is negative")
        if (num_tokens == 0) != (num_reqs == 0):
            raise ValueError(f"{self}: only one count is zero; an idle rank is Batch(0, 0)")
        if num_reqs > num_tokens:
            raise ValueError(f"{self}: more requests than tokens")
        if num_reqs > max_num_seqs:
            raise ValueError(f"{self}: more requests than max_num_seqs={max_num_seqs}; raise that option")
        if self.uniform_decode and num_reqs and num_tokens % num_reqs:
            raise ValueError(f"{self}: the tokens of a uniform decode must be a multiple of its requests")
        try:
            hash(self.variant)
        except TypeError:
            raise ValueError(f"{self}: the variant must be hashable, such as a name or a tuple") from None


@dataclass(frozen=True, slots=True)
class Plan:
    """How one batch runs. The counts are as padded; the real ones are in `batch`."""

    mode: CUDAGraphMode
    """NONE, PIECEWISE or FULL."""
    num_tokens: int
    num_reqs: int
    reason: str
    """A fixed phrase with no numbers in it, so that reasons can be counted."""
    batch: Batch
    """This rank's own."""
    query_len: int | None = None
    """Tokens per request for a uniform decode's FULL graph; None for every other plan."""
    tokens_across_ranks: tuple[int, ...] | None = None
    """Each rank's `num_tokens`; None outside ranks."""


def is_present(value: Any) -> bool:
    """For a live input. It is absent only if it is None, empty, or a boolean mask that is all false."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(is_present, _items(value)))
    if hasattr(value, "shape"):
        return bool(value.any()) if "bool" in _dtype(value) else 0 not in value.shape
    if isinstance(value, Sized):
        return len(value) > 0
    return value is not None and value is not False


def is_set(mask: Any) -> bool:
    """For what is known to be a mask or a flag, where an integer zero means false too."""
    if isinstance(mask, Mapping | list | tuple):
        return any(map(is_set, _items(mask)))
    if hasattr(mask, "shape") and "float" in _dtype(mask):
        return 0 not in mask.shape  # embeddings that happen to be zero still replace the tokens'
    return bool(mask.any() if hasattr(mask, "any") else mask)


def _is_live(value: Any) -> bool:
    """`live_multimodal` takes flags, one or a row of them, and also the inputs themselves, such as images."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_is_live, _items(value)))
    return is_present(value) if len(getattr(value, "shape", ())) > 1 else is_set(value)


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, Mapping) else container


def _dtype(array: Any) -> str:
    """As text, which serves for torch and NumPy alike."""
    return str(getattr(array, "dtype", ""))
