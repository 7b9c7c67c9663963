"""Graphs that cannot be cut into pieces."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from cgbackend import _torch, scope
from cgbackend.config import Config
from cgbackend.ops import registry
from cgbackend.passes.probe import Unsupported
from cgbackend.program.compile import require_cpp_compiler
from cgbackend.program.sharing import Groups, call_keeping_apart, fresh_groups
from cgbackend.scope import progress, strict
from cgbackend.scope.reasons import Reason


class Whole:
    """Runs a graph that cannot be cut into pieces: compiled if possible, never captured, and counted."""

    def __init__(
        self, gm: fx.GraphModule, example_inputs: Sequence[Any], config: Config, unsupported: Unsupported
    ) -> None:
        self.reason, self.detail = str(unsupported), unsupported.detail
        scope.note(self.reason, self.detail)
        if self.reason == Reason.GRADIENTS:
            _warn_about_gradients()
        self.function: Callable[..., Any] = gm.forward
        has_split_op = any(node.target is registry.call_split_op for node in gm.graph.nodes)
        rebinds = any(map(_torch.is_rebinding, gm.graph.nodes))  # Inductor takes that for a write
        if config.compiler == "inductor" and not (has_split_op or rebinds or self.reason == Reason.SUBCLASS_CHANGES):
            fresh = _fresh_outputs(gm.graph)
            try:
                with progress.doing("Compiling a graph that cannot be cut into pieces"):
                    compiled = _torch.plain_inductor(gm, example_inputs, dict(config.inductor_compile_config))
            except Exception:
                require_cpp_compiler()
                raise
            self.function = functools.partial(call_keeping_apart, compiled, fresh)
            scope.count("compiles")

    def __call__(self, *args: Any) -> Any:
        strict.refuse_fallback(self.reason, self.detail)
        scope.count_uncaptured(self.reason)
        try:
            return self.function(*args)
        except RuntimeError as error:
            _torch.raise_if_bad_index(error)
            raise


def _fresh_outputs(graph: fx.Graph) -> Groups:
    def storage(node: Any) -> Any:
        value = _torch.example(node) if isinstance(node, fx.Node) else None
        return value.untyped_storage() if isinstance(value, Tensor) and _torch.is_plain(value) else None

    given = {storage(node) for node in graph.nodes if node.op in ("placeholder", "get_attr")}
    outputs: Any = graph.output_node().args[0]
    return fresh_groups([None if owner in given else owner for owner in map(storage, outputs)])


@functools.cache
def _warn_about_gradients() -> None:
    warnings.warn(
        "cgbackend replays nothing for a call that needs gradients, and runs it through plain Inductor. "
        "For inference, call the model under torch.no_grad().",
        stacklevel=1,
    )
