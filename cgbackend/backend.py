"""The callable that `torch.compile(backend="cgbackend")` finds."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from cgbackend import _torch, registry
from cgbackend.config import Config
from cgbackend.dispatch.rules import NONE
from cgbackend.passes.floats import specialize_floats
from cgbackend.passes.lower import GRADIENTS, lower
from cgbackend.passes.probe import Unsupported
from cgbackend.runtime import counters
from cgbackend.runtime.compiler import require_cpp_compiler
from cgbackend.runtime.dropin import DropIn

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
"""The modes of `torch.compile`. Callers send them whatever the backend, and they change nothing here."""


def backend(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    if mode is not None and mode not in MODES:
        raise ValueError(
            f"unknown mode {mode!r}; choose from {', '.join(MODES)}. "
            f'To choose which steps are replayed, pass options={{"cudagraph_mode": ...}}'
        )
    config = Config.from_options(options)
    registry.check_ops_exist(config.splitting_ops)
    try:
        trace = lower(gm, example_inputs, config.splitting_ops, constants=specialize_floats(gm))
    except Unsupported as unsupported:
        return whole_graph(gm, example_inputs, config, unsupported)
    return DropIn(trace, config).__call__


def whole_graph(
    gm: fx.GraphModule, example_inputs: Sequence[Any], config: Config, unsupported: Unsupported
) -> Callable[..., Any]:
    """Run a graph that cannot be cut into pieces: compiled if possible, never captured, and counted."""
    reason = str(unsupported)
    counters.COUNTERS.traces += 1
    counters.note(reason, unsupported.detail)
    if reason == GRADIENTS:
        _warn_about_gradients()
    function: Callable[..., Any] = gm.forward
    if config.compiler == "inductor" and all(node.target is not registry.call_split_op for node in gm.graph.nodes):
        try:
            function = _torch.plain_inductor(gm, example_inputs)
        except Exception as error:
            require_cpp_compiler(error)
            raise
        counters.COUNTERS.compiles += 1

    def call(*args: Any) -> Any:
        counters.count_step(NONE, reason)
        return function(*args)

    return call


@functools.cache
def _warn_about_gradients() -> None:
    warnings.warn(
        "cgbackend replays nothing for a call that needs gradients, and runs it through plain Inductor. "
        "For inference, call the model under torch.no_grad().",
        stacklevel=1,
    )
