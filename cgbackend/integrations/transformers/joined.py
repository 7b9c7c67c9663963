"""Join the choice of the next token to a step's graph. The model's trace is the one that all other calls use."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from cgbackend import _torch
from cgbackend.dropin.graph import DropIn
from cgbackend.integrations.transformers.choosing import Chooser
from cgbackend.ops import registry
from cgbackend.passes.shapes import Spec
from cgbackend.passes.trace import Facts, Input, Kind, Trace, facts
from cgbackend.traces.calls import Found
from cgbackend.traces.table import Traced

_WRITTEN = ("tokens", "positions", "unfinished", "too_short", "seen")
_BY_ROW = ("tokens", "positions", "unfinished", "seen", "noise")
_GRAPHS: weakref.WeakKeyDictionary[Traced, dict[Any, DropIn]] = weakref.WeakKeyDictionary()


class JoinedSteps:
    """One call's steps on one trace."""

    def __init__(self, found: Found, chooser: Chooser) -> None:
        self.traced, record = found.traced, found.traced.record
        self.needs_finish = bool(record.changes or record.appends)
        state = {name: tensor for name, tensor in chooser.state.items() if tensor is not None}
        given = {name: _position_of(tensor, found.hit.args) for name, tensor in state.items()}
        self.more_args = [state[name] for name, position in given.items() if position is None]
        key = *given.items(), *(_shape(name, tensor, None) for name, tensor in state.items())
        graphs, plain = _GRAPHS.setdefault(found.traced, {}), found.traced.graph
        if key not in graphs:
            joined = _with_choice(plain.trace, chooser, given, self.needs_finish)
            graphs.setdefault(key, DropIn(joined, plain.config, plain.executor.name))
        self.graph = graphs[key]

    def run(self, found: Found) -> Tensor:
        """Returns what `accept` does."""
        *outputs, report = self.graph(*found.hit.args, *self.more_args)
        if self.needs_finish:
            found.hit.result(found.names, outputs)
        return report


def can_join(traced: Traced, chooser: Chooser) -> bool:
    """A joined step's noise is drawn before it, so the step itself must draw nothing."""
    record = traced.record
    if not isinstance(traced.graph, DropIn) or (chooser.is_random and (record.is_random or record.runs_user_code)):
        return False
    trace: Any = record.graph
    logits = None if trace.findings.logits is None else trace.outputs[trace.findings.logits]
    spec = facts(logits).spec if isinstance(logits, fx.Node) else None
    return spec is not None and len(spec.shape) == 3 and spec.device == trace.device


def _position_of(tensor: Tensor, args: Sequence[Any]) -> int | None:
    """The model reads its tokens, and maybe its positions, from the very memory that the choice writes."""
    return next((i for i, arg in enumerate(args) if type(arg) is Tensor and arg.is_set_to(tensor)), None)


def _with_choice(trace: Trace, chooser: Chooser, given: dict[str, int | None], keeps_outputs: bool) -> Trace:
    """`given` has the position of each of the chooser's tensors among the inputs. Those without one are added."""
    trace = trace.copy()
    logits = trace.outputs[trace.findings.logits]
    batch, nodes = facts(logits).spec.shape[0], {}  # type: ignore[union-attr]
    for name, position in given.items():
        if position is None:
            with trace.graph.inserting_after(trace.inputs[-1].node):
                node = trace.graph.placeholder(name)
            node.meta["facts"] = Facts(node, _spec(name, chooser.state[name], batch))
            trace.inputs.append(Input(node, name, static=True))
        nodes[name] = trace.inputs[-1 if position is None else position].node
    report = trace.graph.call_function(chooser.op, (logits, *map(nodes.get, chooser.state)))
    report.meta["facts"] = Facts(
        root=report,
        spec=Spec((2, batch), (batch, 1), torch.long, trace.device),
        kind=Kind.DECLARED,
        writes=tuple(nodes[name] for name in _WRITTEN if name in nodes),
        info=registry.OPS[_torch.op_name(chooser.op)],
    )
    trace.outputs = [*(trace.outputs if keeps_outputs else ()), report]
    return trace


def _shape(name: str, tensor: Tensor, batch: Any) -> tuple[Any, ...]:
    batch_axis = max(tensor.ndim - 2, 0) if name in _BY_ROW else None
    return tuple(batch if axis == batch_axis else size for axis, size in enumerate(tensor.shape))


def _spec(name: str, tensor: Tensor, batch: Any) -> Spec:
    shape = _shape(name, tensor, batch)
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return Spec(shape, tuple(strides), tensor.dtype, tensor.device)
