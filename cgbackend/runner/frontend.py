"""How a Runner's model is traced: the call that Dynamo sees, and which axes are tokens and requests."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from cgbackend import _torch
from cgbackend.cache_dir.describe import outline
from cgbackend.config import Config
from cgbackend.dispatch import Plan
from cgbackend.ops import registry
from cgbackend.ops.context import CURRENT, ForwardContext
from cgbackend.passes.lower import lower
from cgbackend.passes.trace import Trace, facts, short_name, update
from cgbackend.runner.filler import REQS, TOKENS, PaddedGraph
from cgbackend.runner.staging import Column, Staging
from cgbackend.scope.reasons import Reason
from cgbackend.traces.table import Hit, Names, Table


def _call(target: tuple[Callable[..., Any], tuple[str, ...], tuple[str, ...]], context: ForwardContext) -> Any:
    model, arguments, staged = target
    # Dynamo drops an input of which only the shape is read, and nothing would then say that its length is padded.
    for name in staged:
        getattr(context, name).detach()
    return model(**{name: getattr(context, name) for name in arguments})


class InStep:
    """Sets the forward context, and gives the traced call's arguments.

    A step is always in inference mode, so that one trace serves whatever mode the caller is in.
    """

    def __init__(self, names: Names) -> None:
        self.names, self.inference = names, _torch.inference_mode(True)

    def __enter__(self) -> Names:
        self.outer, CURRENT.context = getattr(CURRENT, "context", None), self.names["step"]
        self.inference.__enter__()
        return self.names

    def __exit__(self, *error: Any) -> None:
        CURRENT.context = self.outer
        self.inference.__exit__(*error)


class RunnerFrontend:
    limit = 256

    def __init__(self, model: Callable[..., Any], config: Config, staging: Staging, ranks: int | None) -> None:
        """`ranks` is the size of the Runner's group, if it has one."""
        self.config, self.staging, self.ranks = config, staging, ranks
        self.target = model, _argument_names(model, staging.names), tuple(column.name for column in staging.columns)
        self.squeezes = False
        """The model needs a trace of its own for one row."""
        self.uncheckable: set[Hashable] = set()

    def names(self, plan: Plan, tensors: dict[str, Any]) -> Names:
        context = ForwardContext()
        vars(context).update(tensors, plan=plan)
        return {"call": _call, "model": self.target, "step": context}

    def in_filler_step(self, plan: Plan) -> InStep:
        if self.ranks is not None:  # every rank traces and captures the same sizes
            plan = dataclasses.replace(plan, tokens_across_ranks=(plan.num_tokens,) * self.ranks)
        views = self.staging.views(plan.num_tokens, plan.num_reqs)
        return InStep(self.names(plan, views | dict.fromkeys(self.staging.live)))

    def add_trace(self, table: Table, names: Names, key: Hashable, variant: Hashable) -> Hit | str:
        if variant in self.uncheckable:
            return Reason.UNCHECKABLE
        found = table.add(names, key)
        if found == Reason.UNCHECKABLE:
            self.uncheckable.add(variant)
        return found

    def identity(self, model: Any) -> Any:
        return outline(model[0]), [(column.name, column.declared) for column in self.staging.columns]

    def settings(self, step: Any) -> contextlib.AbstractContextManager[Any]:
        # A graph that assumed two rows or more would be wrong for one row that was padded.
        return _torch.sizes_may_be_one(not self.squeezes)

    def lower(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Trace | None:
        if any(map(_torch.squeezes_varying_axis, gm.graph.nodes)):
            was_known, self.squeezes = self.squeezes, True
            if _torch.guard_on_length_one(gm) and not was_known:
                return None  # the trace took a row that `squeeze` removes to stay
        columns = self._columns([short_name(_torch.source_name(n)) for n in gm.graph.find_nodes(op="placeholder")])
        ordered = sorted(columns.items(), key=lambda item: not item[1].per_token)
        axes = [(index, column.declared.axis, column.rows(TOKENS, REQS)) for index, column in ordered]
        trace = lower(gm, example_inputs, self.config.splitting_ops, axes)
        staged = {trace.inputs[index].node for index in columns}
        for node in trace.nodes:  # an op is assumed to write the state that it takes, but step tensors are no state
            if node.target is registry.call_split_op and registry.SPLIT_OPS[str(node.args[0])].mutates is None:
                update(node, writes=tuple(arg for arg in facts(node).writes if facts(arg).root not in staged))
        return trace

    def plan(self, trace: Trace) -> PaddedGraph:
        return PaddedGraph(trace, self.config, self.staging, self._columns([item.name for item in trace.inputs]))

    def _columns(self, inputs: Sequence[str]) -> dict[int, Column]:
        """The step's tensors, by their position among a graph's inputs."""
        by_name = {f"step.{column.name}": column for column in self.staging.columns}
        return {index: by_name[name] for index, name in enumerate(inputs) if name in by_name}


def _argument_names(model: Callable[..., Any], declared: frozenset[str]) -> tuple[str, ...]:
    """The inputs that the model names as parameters. It reads the others from the forward context."""
    if not callable(model):
        raise TypeError(f"model must be a module or a function; got {model!r}")
    parameters = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    missing = [p.name for p in named if p.default is p.empty and p.name not in declared]
    if missing:
        raise ValueError(f"the model takes {', '.join(missing)}, which inputs does not declare")
    names = tuple(p.name for p in named if p.name in declared)
    takes_any = not names and any(p.kind is p.VAR_KEYWORD for p in parameters)
    return tuple(sorted(declared)) if takes_any else names
