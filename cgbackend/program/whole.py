"""Graphs that cannot be cut into pieces."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from cgbackend import _torch, counters, progress, registry, strict
from cgbackend.config import Config
from cgbackend.passes.probe import Unsupported
from cgbackend.program.compile import require_cpp_compiler
from cgbackend.reasons import Reason


class Whole:
    """Runs a graph that cannot be cut into pieces: compiled if possible, never captured, and counted."""

    def __init__(
        self, gm: fx.GraphModule, example_inputs: Sequence[Any], config: Config, unsupported: Unsupported
    ) -> None:
        self.reason, self.detail = str(unsupported), unsupported.detail
        counters.note(self.reason, self.detail)
        if self.reason == Reason.GRADIENTS:
            _warn_about_gradients()
        self.function: Callable[..., Any] = gm.forward
        has_split_op = any(node.target is registry.call_split_op for node in gm.graph.nodes)
        if config.compiler == "inductor" and not has_split_op and self.reason != Reason.SUBCLASS_CHANGES:
            try:
                with progress.doing("Compiling a graph that cannot be cut into pieces"):
                    self.function = _torch.plain_inductor(gm, example_inputs, dict(config.inductor_compile_config))
            except Exception as error:
                require_cpp_compiler(error)
                raise
            counters.count("compiles")

    def __call__(self, *args: Any) -> Any:
        strict.refuse_fallback(self.reason, self.detail)
        counters.count_uncaptured(self.reason)
        return self.function(*args)


@functools.cache
def _warn_about_gradients() -> None:
    warnings.warn(
        "cgbackend replays nothing for a call that needs gradients, and runs it through plain Inductor. "
        "For inference, call the model under torch.no_grad().",
        stacklevel=1,
    )
