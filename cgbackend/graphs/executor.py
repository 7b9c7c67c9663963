"""Run one traced graph: warm up, capture, replay, or fall to a weaker mode.

Every way in describes a call as a `Step`, which lists the routes that it may take, best first. The executor takes the
first that is open. A route's first call runs uncaptured, as the warm-up. Its second captures, which computes nothing,
and then replays. So a route that turns out to be closed, meaning that it cannot run this call, has had no effect, and
the call moves on to the next.
"""

import bisect
import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from cgbackend import _torch, background, scope
from cgbackend.background import Job
from cgbackend.cache_dir.root import find_root
from cgbackend.config import Config
from cgbackend.config.modes import AttentionSupport, CUDAGraphMode
from cgbackend.dispatch.rules import FULL, NONE, PIECEWISE
from cgbackend.engines.engine import data_ptr
from cgbackend.engines.undo import run_and_undo
from cgbackend.graphs import limits, timing, verify
from cgbackend.graphs.full import Full
from cgbackend.graphs.piecewise import Piecewise
from cgbackend.graphs.routes import Destination, Route, Step
from cgbackend.graphs.store import Entry, State, store_for
from cgbackend.graphs.variants import Padding, Variant, Variants
from cgbackend.graphs.watch.op_state import Unwatchable
from cgbackend.kernels.cpu import library
from cgbackend.passes.trace import Kind, Trace, describe, facts
from cgbackend.program.schedule import Sizes, picker
from cgbackend.scope import collector, exiting, progress, signals, strict
from cgbackend.scope.reasons import CHOSEN, Reason

_BLOCKERS = {
    Kind.UNDECLARED: Reason.UNDECLARED_OP,
    Kind.COLLECTIVE: Reason.COLLECTIVE,
    Kind.HOST_READ: Reason.HOST_READ,
    Kind.OTHER_DEVICE: Reason.OTHER_DEVICE,
}
_NO_SCOPE = contextlib.nullcontext()
_OF_THE_BATCH = (Reason.OVERSIZE, Reason.MULTIMODAL)
"""No change to the model avoids these. So `strict` lets them pass once a warm-up has shown that they are expected."""


class Executor:
    def __init__(self, trace: Trace, config: Config, padding: Padding, name: str) -> None:
        self.trace, self.config, self.name = trace, config, name
        self.store = store_for(trace.device)
        self.engine = self.store.engine
        self.variants = variants = Variants(trace, config, padding)
        self.read_sizes = trace.size_reader()
        settled = variants.static.union(variants.written, padding.staged_inputs)
        self.settled = picker([index for index in variants.tensors if index in settled])
        self.may_overlap = picker([index for index in variants.tensors if index not in settled and variants.written])
        infos = [info for node in trace.nodes if (info := facts(node).info)]
        self.support = min((info.support for info in infos), default=AttentionSupport.ALWAYS)
        self.has_collective = any(map(_is_collective, trace.nodes))
        # Only a Runner's ranks agree on each step, which graphs with collectives need.
        self.blocker = _find_blocker(trace, config.capture_collectives and bool(padding.staged_inputs))
        self.expected: set[str] = set()
        if self.has_collective:
            scope.current().has_peers = True
            exiting.leave_time_for_gloo()
        if trace.device.type == "cpu":
            library.order(find_root(config.cache_dir))

    def run(
        self, args: Sequence[Any], sizes: Sizes, step: Step, has_warmed_up: bool = False
    ) -> tuple[list[Any], CUDAGraphMode]:
        """The graph's outputs, and the mode that gave them. With `has_warmed_up`, an eager call has had that turn."""
        engine, reason = self.engine, step.reason
        args = self.trace.with_numbers(args, sizes)
        if self.has_collective:  # under `torch.compile`, other scopes than the first share this executor
            scope.current().has_peers = True
        if self.config.strict:
            self._refuse_what_is_not_ready(args, sizes, step)
        for target, source in self.trace.rebindings:
            args[target].data = args[source]
        for route in step.routes:
            if route.mode is NONE:
                break
            closed = route.closed or self._blocked(route)
            if closed is None and engine.unavailable():
                reason = Reason.NESTED
                strict.refuse_fallback(reason)
                break
            if closed is None:
                variant, entry, *_ = self._find(route, args, sizes)
                with engine.lock:
                    graphs = entry.graphs
                    if graphs is not None and graphs.is_stale():
                        entry.drop()
                    if entry.awaited and background.has_news(entry.awaited):
                        entry.forget_graphs()
                        self._warm_up_unseen(variant, entry, args, sizes, route)
                    elif has_warmed_up and not any(stage.foreign for stage in variant.program.stages):
                        self._warm_up_unseen(variant, entry, args, sizes, route)
                    if entry.state is not State.CAPTURED:
                        closed = self._capture_if_warmed_up(variant, entry, args, sizes, route)
                        graphs = entry.graphs
                    if graphs is not None:
                        return self._replay(entry, graphs, args, sizes, step, route, reason), route.mode
            if closed is None:
                outputs = self._warm_up(variant, entry, args, sizes, route)
                scope.count_reason(_counted(route, reason))
                return outputs, NONE
            strict.refuse_fallback(closed)
            if route.mode is PIECEWISE and closed != reason:
                scope.count_reason(_counted(route, reason))
            reason = closed
        return self._uncaptured(args, sizes, route, reason), NONE

    def _warm_up(self, variant: Variant, entry: Entry, args: Sequence[Any], sizes: Sizes, route: Route) -> list[Any]:
        if self.engine.needs_warm_up:  # code that arrives after this needs a warm-up of its own
            entry.awaited = self._awaited(variant, sizes, route)
        outputs = self._uncaptured(args, sizes, route, Reason.WARM_UP)
        entry.warmed_up()  # only a call that ended well is a warm-up
        if scope.is_warming_up():
            with self.engine.lock:
                if entry.state is State.WARM:
                    self._capture(variant, entry, args, sizes, route)
        return outputs

    def _warm_up_unseen(self, variant: Variant, entry: Entry, args: Sequence[Any], sizes: Sizes, route: Route) -> None:
        """So that this very call can be captured and replayed. On a GPU it runs once before, and that is undone.

        What a Python op or a collective has done cannot be. The entry then stays cold, and this call is its warm-up.
        """
        if entry.state is State.COLD and self.engine.needs_warm_up:
            if self.has_collective or any(stage.foreign for stage in variant.program.stages):
                return
            written = [args[index] for index in self.variants.written]
            entry.awaited = self._awaited(variant, sizes, route)
            try:
                with scope.preparing(), verify.preserved(written, self.trace.device):
                    self.call_uncaptured(args, sizes, route)
            except torch.OutOfMemoryError:
                return
        entry.warmed_up()

    def _awaited(self, variant: Variant, sizes: Sizes, route: Route) -> set[Job]:
        """Order the code for the route's graphs. Returns the jobs whose results they must do without for now."""
        program, padded, is_full = variant.program, route.padded or sizes, route.mode is FULL
        jobs = program.awaited(sizes, padded, is_full)
        if self.trace.device.type == "cpu" and library.load() is None:
            jobs.update(library.awaited())
        for contest in timing.contests_in(program, padded, is_full):
            if job := timing.settle(contest, find_root(self.config.cache_dir)):
                jobs.add(job)
        return jobs

    def _refuse_what_is_not_ready(self, args: Sequence[Any], sizes: Sizes, step: Step) -> None:
        self.refuse_fallback(step.reason)
        route = step.routes[0]
        if route.mode is PIECEWISE:  # code between the pieces is otherwise looked up when the step is half done
            self.variants.get(PIECEWISE, route.whole, args).program.functions(sizes, route.padded or sizes)

    def refuse_fallback(self, reason: str) -> None:
        """For the dispatcher's reason, under `strict`."""
        if reason in _OF_THE_BATCH and scope.is_warming_up():
            self.expected.add(reason)
        if reason not in self.expected:
            strict.refuse_fallback(reason)

    def _blocked(self, route: Route) -> str | None:
        if self.engine.unfit_allocator:
            scope.note(Reason.ALLOCATOR, self.engine.unfit_allocator)
            return Reason.ALLOCATOR
        if route.mode is not FULL or self.blocker is None:
            return None
        scope.note(*self.blocker)
        return self.blocker[0]

    def _find(self, route: Route, args: Sequence[Any], sizes: Sizes) -> Destination:
        """Looking through hundreds of inputs is slow, so the answer stands while no address or size has changed."""
        self.store.collect()
        layout = sizes, tuple(map(data_ptr, self.settled(args)))
        found = route.latest
        if (
            found is not None
            and found.layout == layout
            and found.entry.state is State.CAPTURED
            and not any(_holds_any(tensor, found.written) for tensor in self.may_overlap(args))
        ):
            return found
        variant = self.variants.get(route.mode, route.whole, args)
        with self.engine.lock:
            entry = variant.table.entry(variant.held(args), route.key)
        found = Destination(variant, entry, layout, sorted(data_ptr(args[index]) for index in self.variants.written))
        route.latest = None if variant.overlaps else found
        return found

    def _replay(
        self,
        entry: Entry,
        graphs: Piecewise | Full,
        args: Sequence[Any],
        sizes: Sizes,
        step: Step,
        route: Route,
        reason: str,
    ) -> list[Any]:
        engine = self.engine
        entry.count_replay()
        try:
            engine.user = threading.get_ident()
            engine.before_use()
            with _profiled(route.mode, route.padded_tokens):
                if self.config.verify:
                    outputs = graphs.verified(args, sizes, step.copy_outputs, step.trim)
                else:
                    outputs = graphs.replay(args, sizes, step.copy_outputs)
        except RuntimeError as error:
            _torch.raise_if_bad_index(error)
            raise
        finally:
            engine.user = None
        tally = route.mode._value_, _counted(route, reason), step.real_tokens, route.padded_tokens
        scope.count_step(tally, route.traffic)
        return outputs

    def _uncaptured(self, args: Sequence[Any], sizes: Sizes, route: Route, reason: str) -> list[Any]:
        outputs = self.call_uncaptured(args, sizes, route)
        scope.count_uncaptured(reason, route.traffic)
        return outputs

    def call_uncaptured(self, args: Sequence[Any], sizes: Sizes, route: Route) -> list[Any]:
        scope.count_executor(self)
        program = self.variants.get(NONE, route.whole, args).program
        try:
            with _profiled(NONE, route.padded_tokens):
                values = program.run(args, sizes, route.padded)
        except RuntimeError as error:
            _torch.raise_if_bad_index(error)
            raise
        if route.padded not in (None, sizes):  # rows cut from a padded tensor have gaps, which eager's have not
            program.own_outputs(values, sizes)
        return program.results(values, sizes)

    def _capture_if_warmed_up(
        self, variant: Variant, entry: Entry, args: Sequence[Any], sizes: Sizes, route: Route
    ) -> str | None:
        """For an entry without graphs. Returns the reason if the route is closed."""
        if route.mode is FULL and self.has_collective:
            raise RuntimeError(
                "the ranks agreed on FULL, but this rank has no such graph: the model changed after agree(), or took "
                "a path that capture() did not. Call capture() on all ranks, with a variant for each path"
            )
        if entry.failure == Reason.OUT_OF_MEMORY:
            entry.try_again_in_time()
        if closed := entry.failure or self._count_rules_out(variant, route):
            return closed
        entry.sightings += 1
        if variant.table.is_given_up(entry):
            self.variants.copy_what_moves(variant, args)
            return Reason.GIVEN_UP
        if entry.state is State.WARM:
            self._capture(variant, entry, args, sizes, route)
        return entry.failure

    def _count_rules_out(self, variant: Variant, route: Route) -> str | None:
        needed = _graphs_needed(variant, route)
        if needed > self.config.max_graphs:
            return Reason.TOO_MANY_GRAPHS
        if needed and needed + limits.protected_graphs() > self.config.max_graphs:
            return Reason.NO_ROOM
        if route.padded_tokens >= variant.too_many_tokens:
            return Reason.TOO_MANY_BYTES
        return None if needed else Reason.NOTHING

    @signals.passing_on_errors
    @scope.preparing()
    def _capture(self, variant: Variant, entry: Entry, args: Sequence[Any], sizes: Sizes, route: Route) -> None:
        """The caller holds the engine's lock."""
        limits.make_room(_graphs_needed(variant, route), self.config.max_graphs)
        engine, limit = self.engine, self.config.max_graph_bytes
        nbytes = limits.record_bytes(variant.program, route.mode is FULL)
        with progress.doing(f"Capturing {route.mode.name} at {route.padded_tokens} tokens"):
            entry.awaited = self._awaited(variant, sizes, route)  # a capture that fails is tried again with them, too
            for _ in range(2):  # the second attempt has a pool to itself
                graphs = self._record(variant, entry, args, sizes, route)
                if graphs is None:
                    if entry.failure == Reason.OUT_OF_MEMORY and not self.store.live_entries():
                        engine.release()  # what the capture took would be kept from the step that now runs instead
                    return
                priority = 0 if limit is None else limits.make_room_in_bytes(self.store, nbytes, limit)
                if priority is not None:
                    scope.log.debug("captured %s at %d tokens", route.mode.name, route.padded_tokens)
                    entry.capture(graphs, route.padded_tokens, nbytes, priority)
                    scope.count_executor(self)
                    return
                needed, graphs = engine.pool_bytes() + nbytes, None
                if not limits.start_afresh(self.store):
                    entry.fail(Reason.NO_ROOM)
                    return
        entry.fail(Reason.TOO_MANY_BYTES)
        scope.note(Reason.TOO_MANY_BYTES, f"{route.mode.name} at {route.padded_tokens} tokens needs {needed} bytes")
        if route.mode is PIECEWISE:
            variant.too_many_tokens = route.padded_tokens

    def _record(
        self, variant: Variant, entry: Entry, args: Sequence[Any], sizes: Sizes, route: Route
    ) -> Piecewise | Full | None:
        """None if the capture fails. The entry then has the reason."""
        engine, program, variants = self.engine, variant.program, self.variants

        def capture() -> Piecewise | Full:
            collector.pause(entry)
            engine.user = threading.get_ident()
            if route.mode is not FULL:
                return Piecewise(engine, program, args, route.padded or sizes)
            options = self.has_collective, variants.padding.staged_storages, self.config.verify
            return Full(engine, program, args, sizes, variant.copied, variants.written, *options)

        def undo() -> None:
            engine.user = None
            collector.resume(entry)

        try:
            return run_and_undo(capture, undo)
        except strict.StrictError:
            raise
        except Exception as error:
            entry.fail(_failure(error))
            scope.note(_failure(error), f"{type(error).__name__}: {error}".splitlines()[0])
            scope.log.debug("capture failed", exc_info=True)
            return None

    def capture_ahead(
        self, args: Sequence[Any], sizes: Sizes, route: Route, no_effect: contextlib.AbstractContextManager[Any]
    ) -> Entry | None:
        """Compile what the route needs, and capture its graphs if it has any. A warm-up runs inside `no_effect`."""
        scope.count_executor(self)
        args = self.trace.with_numbers(args, sizes)
        variant = self.variants.get(route.mode, route.whole, args)
        variant.program.functions(sizes, route.padded or sizes)
        if route.mode is NONE or self._blocked(route):
            return None
        with self.engine.lock:
            entry = self._find(route, args, sizes).entry
            # Ranks must replay the graphs of one capture, so each takes part in this one.
            if route.mode is FULL and (self.has_collective or (entry.graphs and entry.graphs.is_stale())):
                entry.drop()
            if entry.awaited:
                entry.forget_graphs()
            closed = None if entry.state is State.CAPTURED else self._count_rules_out(variant, route)
            missing = entry.state is not State.CAPTURED and not closed
            needs_warm_up = self.engine.needs_warm_up or any(stage.foreign for stage in variant.program.stages)
            # A warm-up sends the collectives, so there it must not depend on which graphs this rank still has.
            if needs_warm_up and (missing or self.has_collective):
                self._awaited(variant, sizes, route)
                with no_effect:
                    self.call_uncaptured(args, sizes, route)
            if missing:
                self._capture(variant, entry, args, sizes, route)
                closed = entry.failure
            if closed:
                scope.count_reason(closed)
                strict.refuse_fallback(closed)
        return entry

    def would_replay(self, entry: Entry, args: Sequence[Any], route: Route) -> bool:
        sizes = self.read_sizes(args)
        found = self._find(route, self.trace.with_numbers(args, sizes), sizes)
        return found.entry is entry and entry.graphs is not None and not entry.graphs.is_stale()


def _counted(route: Route, reason: str) -> str | None:
    """A replay in the mode that the user chose is no fallback."""
    return route.reason or (None if reason in CHOSEN else reason)


def _holds_any(tensor: Tensor, addresses: list[int]) -> bool:
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    return bisect.bisect_left(addresses, start) != bisect.bisect_left(addresses, start + storage.nbytes())


def _graphs_needed(variant: Variant, route: Route) -> int:
    return 1 if route.mode is FULL else variant.program.num_graphs


def _failure(error: Exception) -> str:
    if isinstance(error, Unwatchable):
        return Reason.HIDDEN
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Reason.OUT_OF_MEMORY
    return Reason.CAPTURE_FAILED


def _profiled(mode: CUDAGraphMode, num_tokens: int) -> contextlib.AbstractContextManager[Any]:
    if not _torch.profiler_enabled():
        return _NO_SCOPE
    return torch.profiler.record_function(f"cgbackend {mode.name} {num_tokens}")


def _is_collective(node: fx.Node) -> bool:
    about = facts(node)
    return about.kind is Kind.COLLECTIVE or (about.info is not None and about.info.collective)


def _find_blocker(trace: Trace, captures_collectives: bool) -> tuple[str, str] | None:
    """What rules out FULL for every call, and where it is."""
    for node in trace.nodes:
        kind = Kind.COLLECTIVE if _is_collective(node) else facts(node).kind
        if kind in _BLOCKERS and not (kind is Kind.COLLECTIVE and captures_collectives):
            return _BLOCKERS[kind], describe(node)
    used = (item for item in trace.inputs if item.node.users and facts(item.node).spec is None)
    return next(((Reason.PYTHON_INPUT, item.name) for item in used), None)
