"""The Runner: dispatch, staging, capture and replay for an engine with flat token batches."""

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cgbackend import _torch, background, scope
from cgbackend.config import Config, flag
from cgbackend.dispatch import Batch, Dispatcher, Plan, agree
from cgbackend.dispatch.agreement import abandon
from cgbackend.dispatch.rules import FULL, NONE
from cgbackend.graphs.stopwatch import CaptureReport, Stopwatch
from cgbackend.ops import registry
from cgbackend.passes.trace import short_name
from cgbackend.program.schedule import Sizes
from cgbackend.program.whole import Whole
from cgbackend.runner.filler import PaddedGraph, PaddedStep, Unpaddable
from cgbackend.runner.frontend import InStep, RunnerFrontend
from cgbackend.runner.inputs import Live, Staged
from cgbackend.runner.plans import check, checked, dispatch, exact, plans_ahead
from cgbackend.runner.staging import Staging
from cgbackend.runner.together import Ahead, Captures, RunnerDispatcher
from cgbackend.scope import collector, forking, strict
from cgbackend.scope.progress import doing
from cgbackend.scope.reasons import Reason
from cgbackend.session import Session
from cgbackend.traces.calls import run_untraced
from cgbackend.traces.table import Hit, Names, Table, Traced


class Verdict(NamedTuple):
    """What a variant's trace at the largest size showed."""

    graph: PaddedGraph | None
    unsafe: str | None
    """Why the model cannot be padded."""


class Runner:
    """Runs `model` on padded, fixed buffers, replaying graphs where the dispatcher allows.

    The model gets the `inputs` that it names as parameters, and can read all of them from `forward_context()`.
    With `group`, a CPU process group, each `run` of a Batch first agrees with the other ranks.
    With `copy_outputs=False`, outputs are valid only until the next replay on the device.
    With `skip_guards=True`, FULL steps do not check whether the model's Python values have changed.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        config: Config | Mapping[str, Any] | str | None = None,
        inputs: Mapping[str, Staged | Live] | None = None,
        *,
        device: torch.device | str | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
        copy_outputs: bool = True,
        skip_guards: bool = False,
    ) -> None:
        self.config = config if isinstance(config, Config) else Config.from_options(config)
        registry.check_ops_exist(self.config.splitting_ops)
        self._device, self._group = _device_of(model, device), group
        self._copy, self._skip_guards = flag("copy_outputs", copy_outputs), flag("skip_guards", skip_guards)
        module = getattr(model, "__self__", model)
        owners = (self, module) if isinstance(module, torch.nn.Module) else (self,)
        self._session = Session(self.config)
        self._scope = self._session.new_scope(*owners)
        self._scope.has_peers = group is not None
        self._staging = Staging(inputs or {}, self.config, self._device)
        self._frontend = RunnerFrontend(model, self.config, self._staging, None if group is None else group.size())
        self._table = Table(self._frontend)
        self._lock = forking.new_lock()
        self._verdicts: dict[Hashable, Verdict] = {}
        self._dispatcher: Dispatcher | None = None
        self._dispatch = functools.lru_cache(4096)(dispatch)
        self._vouched_for: dict[Hashable, Traced] = {}
        """With `skip_guards`, the trace of each kind of step that has run FULL."""
        self._captures = Captures(self._frontend, self._table, self._lock)

    @property
    def dispatcher(self) -> Dispatcher:
        """For `agree`. The first use traces the model, to learn what its attention supports."""
        if self._dispatcher is not None:
            return self._dispatcher
        with self._lock, scope.entered(self._scope), scope.warming_up():
            graph = (next(iter(self._verdicts.values()), None) or self._verdict(None)).graph
            dispatcher = RunnerDispatcher(self.config, graph, self._captures)
            if dispatcher.blocker:
                scope.note(*dispatcher.blocker)
        if self._verdicts:  # else the model could not be traced just now, and its attention is still unknown
            self._dispatcher = dispatcher
        return dispatcher

    def run(self, batch: Batch | Plan, /, **tensors: Any) -> Any:
        """The model's result on the real rows. Where every rank is idle nothing runs, and the result is None."""
        if not isinstance(batch, Batch | Plan):
            raise TypeError(f"run takes a Batch or a Plan first; got {type(batch).__name__}")
        plan, batch = (batch, batch.batch) if isinstance(batch, Plan) else (None, batch)
        background.collect()
        with scope.entered(self._scope):
            return self._run(batch, plan, tensors)

    def _run(self, batch: Batch, plan: Plan | None, tensors: Mapping[str, Any]) -> Any:
        try:
            check(batch, self.config.max_num_seqs)
            live = self._staging.check(batch, tensors)
            with self._lock:
                verdict = self._verdicts.get(batch.variant) or self._verdict(batch.variant)
            for column in verdict.graph.row_indices if verdict.graph else ():
                column.check_row_indices(tensors.get(column.name), batch)
        except (TypeError, ValueError, strict.StrictError) as error:
            if plan is None and self._group is not None:
                abandon(error, self._group)
            raise
        with self._lock:
            plan = self._plan(batch, verdict.graph) if plan is None else checked(self.dispatcher, plan)
            if not plan.num_tokens:
                return None
            if verdict.graph and verdict.graph.tied and batch.num_tokens == batch.num_reqs:
                plan = dataclasses.replace(plan, num_reqs=plan.num_tokens)
            if verdict.unsafe is not None:
                plan = exact(plan, Unpaddable(Reason.EXACT_SIZES, verdict.unsafe))
            return self._step(plan, tensors, live)

    def _plan(self, batch: Batch, graph: PaddedGraph | None) -> Plan:
        if self._group is not None:
            return agree([(self.dispatcher, batch)], self._group)[0]
        return self._dispatch(self.dispatcher, batch, graph)

    def _step(self, plan: Plan, tensors: Mapping[str, Any], live: dict[str, Any]) -> Any:
        views = self._staging.views(plan.num_tokens, plan.num_reqs)
        inference = torch.is_inference_mode_enabled()
        with InStep(self._frontend.names(plan, views | live)) as names:
            hit = self._find(names, plan)
            if isinstance(hit, str):
                return self._step_without_graphs(hit, plan, tensors, live, inference)
            graph = hit.traced.graph
            if isinstance(graph, Whole):
                return self._step_without_graphs(hit, plan, tensors, live, inference)
            batch, sizes = plan.batch, graph.executor.read_sizes(hit.args)
            padded = graph.plan_step(plan, sizes, self.dispatcher.mode, self._copy)
            if isinstance(padded, PaddedStep):
                self._staging.stage(views, tensors, batch.num_tokens, padded.row_indices)
                outputs = self._run_graph(hit, sizes, padded, plan, inference)
                for name in graph.written_names:
                    if (tensor := tensors.get(name)) is not None:
                        tensor.copy_(views[name][tuple(map(slice, tensor.shape))])
                if hit.traced.finish_names & views.keys():
                    # The result takes an input or its sizes as they are, past the graph that would cut and copy them.
                    if padded.row_indices:  # as the caller gave them, and not wrapped
                        self._staging.stage(views, tensors, batch.num_tokens)
                    names = self._frontend.names(plan, self._staging.real_rows(views, batch) | live)
                return hit.result(names, outputs)
        return self._step(exact(plan, padded), tensors, live)

    def _find(self, names: Names, plan: Plan) -> Hit | str:
        """The step's trace, or the reason that it has none."""
        key, table = _kind(plan), self._table
        vouched_for = self._vouched_for.get(key)
        hit = (vouched_for and table.find_by_weights(vouched_for, names)) or table.find(names, key)
        found = hit or self._frontend.add_trace(table, names, key, plan.batch.variant)
        if self._skip_guards and not isinstance(found, str):
            record = found.traced.record
            if changed := record.changes + record.appends:
                shown = ", ".join(map(short_name, changed))
                raise ValueError(f"skip_guards=True would skip the model's Python side effects, on {shown}")
        return found

    def _run_graph(self, hit: Hit, sizes: Sizes, padded: PaddedStep, plan: Plan, inference: bool) -> list[Any]:
        graph: PaddedGraph = hit.traced.graph
        with contextlib.nullcontext() if plan.batch.num_tokens else graph.without_effect(hit.args):
            outputs, mode = graph.executor.run(hit.args, sizes, padded.step)
        if self._skip_guards and mode is FULL:
            self._vouched_for[_kind(plan)] = hit.traced
        for index, cut in padded.cuts:
            outputs[index] = cut(outputs[index])
        for index in graph.staged_outputs:
            outputs[index] = outputs[index].clone()
        if not inference:
            for index in graph.fresh_outputs:
                outputs[index] = _for_caller(outputs[index])
        return outputs

    def _step_without_graphs(
        self, found: Hit | str, plan: Plan, tensors: Mapping[str, Any], live: dict[str, Any], inference: bool
    ) -> Any:
        """Nothing is known of what the model does with its rows, so it gets the real ones, in memory of their own."""
        reason = found if isinstance(found, str) else found.traced.graph.reason
        strict.refuse_fallback(reason)
        batch = plan.batch
        if (plan.num_tokens, plan.num_reqs) != (batch.num_tokens, batch.num_reqs):
            with _torch.inference_mode(inference):
                return self._step(exact(plan, Unpaddable(Reason.EXACT_SIZES, reason)), tensors, live)
        views = self._staging.views(plan.num_tokens, plan.num_reqs)
        self._staging.stage(views, tensors, batch.num_tokens)
        own = self._staging.real_rows(views, batch)
        versions = {name: _torch.version(tensor) for name, tensor in own.items()}
        with InStep(self._frontend.names(plan, own | live)) as names:
            hit = None if isinstance(found, str) else self._table.find(names, _kind(plan))
            if hit is not None:
                result = hit.result(names, hit.traced.graph(*hit.args))
            else:
                result = run_untraced(self._table, names, found if isinstance(found, str) else Reason.UNCHECKABLE)
        for name, tensor in own.items():
            if (given := tensors.get(name)) is not None and _torch.version(tensor) != versions[name]:
                given.copy_(tensor[tuple(map(slice, given.shape))])
        return result if inference else _torch.tree_map_only(Tensor, _for_caller, result)

    def _verdict(self, variant: Hashable) -> Verdict:
        """Trace at the largest size, where the token axes are symbols and the graph can be judged."""
        num_tokens = max(self.config.sizes[-1], 2)
        batch = Batch(num_tokens, min(num_tokens, max(self.config.max_num_seqs, 2)), variant=variant)
        plan = Plan(NONE, num_tokens, batch.num_reqs, "tracing", batch)
        with self._frontend.in_filler_step(plan) as names:
            try:
                hit = self._find(names, plan)
            except _torch.TracingError as error:
                error.add_note(
                    f"The Runner traces its model whole, at {num_tokens} tokens. Every tensor with a row for each "
                    "token or request must be among its inputs, and code that Dynamo cannot trace in a split_op."
                )
                raise
        if isinstance(hit, str):  # not kept, since the cause may pass
            return Verdict(None, None)
        graph = hit.traced.graph
        if isinstance(graph, Whole):
            self._verdicts[variant] = Verdict(None, f"{graph.reason} {graph.detail}".strip())
        else:
            self._verdicts[variant] = Verdict(graph, graph.unsafe)
        return self._verdicts[variant]

    def capture(self, variant: Hashable = None, *, progress: bool = True) -> CaptureReport:
        """Compile and capture every size now. It changes no state. Ranks whose model has collectives all call it."""
        stopwatch, progress = Stopwatch(self._scope), flag("progress", progress) and self.config.progress
        in_scope = scope.entered(dataclasses.replace(self._scope, progress=progress))
        with self._lock, in_scope, scope.warming_up(), collector.paused():
            graph, unsafe = self._verdicts.get(variant) or self._verdict(variant)
            if self._group is not None and graph and graph.executor.has_collective:
                agree([(self.dispatcher, Batch(0, 0))], self._group)  # with other sizes, the warm-ups would not match
            self._captures.begin(variant)
            plans = [] if unsafe or graph is None else plans_ahead(graph, self.dispatcher, variant)
            captured = []
            for done, plan in enumerate(plans):
                with doing(f"Size {done + 1} of {len(plans)}"):
                    captured.append(self._capture_ahead(plan))
            self._captures.finish(variant, [ahead for ahead in captured if ahead and ahead.plan.mode is FULL])
        if self.config.strict:
            stopwatch.refuse_if_short_of_room(self.config)
        report = stopwatch.report(self._device, unsafe and f"{Reason.EXACT_SIZES}: {unsafe}")
        scope.log.info("%s", report)
        if progress:
            print(f"cgbackend: {report}", file=sys.stderr)
        return report

    def _capture_ahead(self, plan: Plan) -> Ahead | None:
        with self._frontend.in_filler_step(plan) as names:
            hit = self._find(names, plan)
            if isinstance(hit, str) or isinstance(graph := hit.traced.graph, Whole) or graph.unsafe is not None:
                return None
            self._staging.stage(self._staging.views(plan.num_tokens, plan.num_reqs), {}, 0)
            sizes = graph.executor.read_sizes(hit.args)
            route = graph.route(plan, sizes, plan.mode)
            if plan.mode is not NONE and not plan.batch.live_multimodal:
                graph.executor.refuse_fallback(plan.reason)
            entry = graph.executor.capture_ahead(hit.args, sizes, route, graph.without_effect(hit.args))
        return entry and Ahead(plan, hit.traced, route, entry)


def _kind(plan: Plan) -> Hashable:
    """What selects a graph."""
    return plan.mode._value_, plan.num_tokens, plan.num_reqs, plan.query_len, plan.batch.variant


def _for_caller(value: Any) -> Any:
    """A caller outside inference mode must be able to change its results."""
    if not (isinstance(value, Tensor) and value.is_inference()):
        return value
    with _torch.inference_mode(False):
        return value.new_empty(0).set_(value)  # type: ignore[call-overload]


def _device_of(model: Any, device: torch.device | str | None) -> torch.device:
    module = getattr(model, "__self__", model)
    if device is None and isinstance(module, torch.nn.Module):
        device = next((tensor.device for tensor in itertools.chain(module.parameters(), module.buffers())), None)
    result = torch.empty(0, device=device).device
    if result.type not in ("cpu", "cuda"):
        raise ValueError(f"a Runner works on the CPU or on CUDA; got {result}")
    return result
