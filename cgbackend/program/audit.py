"""Check that a split op writes only the arguments that it was declared to write."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from cgbackend.engines.guard import capturing
from cgbackend.passes.trace import describe

MAX_AUDITED_BYTES = 1 << 26


def audited(node: fx.Node, unwritten: Sequence[int], function: Callable[..., Any], *inputs: Any) -> Any:
    """Call a split op, and refuse it if it writes one of the `unwritten` inputs: a replay would lose that write."""
    tensors = [t for t in map(inputs.__getitem__, unwritten) if isinstance(t, Tensor) and t.nbytes <= MAX_AUDITED_BYTES]
    if capturing() or (any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing()):
        return function(*inputs)
    saved = list(map(_bits, tensors))
    result = function(*inputs)
    for tensor, bits in zip(tensors, saved, strict=True):
        if not torch.equal(_bits(tensor), bits):
            raise ValueError(
                f"{describe(node)} wrote to an argument of shape {list(tensor.shape)} without saying so; "
                "name it in split_op(mutates=...), or in a custom op's mutates_args"
            )
    return result


def _bits(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor).view(-1).view(torch.uint8)
