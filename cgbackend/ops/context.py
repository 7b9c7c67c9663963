"""The forward context: how attention, deep inside a model, reaches the step's staged tensors."""

import threading
from typing import TYPE_CHECKING, Any

from cgbackend.dispatch import Plan


class ForwardContext:
    """Has each of the Runner's inputs as an attribute, padded, and the Plan as `plan`."""

    plan: Plan

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


# Dynamo can trace through a thread-local, and not through a ContextVar.
CURRENT = threading.local()


def forward_context() -> ForwardContext:
    """The step that a Runner is running in this thread. Compiled code and split ops may both call it."""
    context = getattr(CURRENT, "context", None)
    if context is None:
        raise RuntimeError("forward_context() has no step: call the model through Runner.run")
    return context
