"""Compile each distinct piece once, and again only where a size falls outside what the compiler assumed.

The compiler works in another process. Until its code arrives, the piece's own ops stand in for it.
"""

import functools
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from cgbackend import _torch, background, scope
from cgbackend.background import Job
from cgbackend.cache_dir.folder import Folder
from cgbackend.cache_dir.root import Root
from cgbackend.config import Config
from cgbackend.memo import remembered
from cgbackend.passes.pieces import Piece
from cgbackend.program import pickling, saved
from cgbackend.program.recipe import Recipe, compile_for_parent
from cgbackend.program.sharing import call_keeping_apart, fresh_groups
from cgbackend.scope import collector, progress, signals, strict
from cgbackend.scope.reasons import Reason

TUNING_SIZE = 128
"""The size at which a piece is compiled fixes its tuning, threads included, so token axes get at least this."""

Function = Callable[..., Sequence[Any]]


class Settings(NamedTuple):
    """All that shapes a piece's code, besides the piece."""

    compiler: str | None
    rewrites: bool
    inductor_options: tuple[tuple[str, Any], ...]
    torch_state: tuple[Any, ...]

    def __hash__(self) -> int:
        return hash((self.compiler, self.rewrites, self.torch_state))  # some of Inductor's options are lists or dicts


class StandIn(functools.partial[Sequence[Any]]):
    """A piece's ops, uncompiled."""

    job: Job
    """The one that compiles them."""


class Code:
    """A piece's code. `at(sizes)` takes the piece's tensors."""

    def __init__(self, piece: Piece, settings: Settings, root: Root | None, free: frozenset[int]) -> None:
        self.piece, self.settings, self.root, self.free = piece, settings, root, free
        self.variants: dict[Any, list[saved.Compiled]] = {}
        self.jobs: dict[Any, Job] = {}
        """Both are by the symbols that are fixed."""
        self._remembered = remembered(self._at)
        self.eager: Function | None = None
        self.place = ""
        """Where in a model the piece was last found, for messages."""

    def at(self, sizes: tuple[int, ...]) -> Function:
        function = self._remembered(sizes)
        if type(function) is StandIn and background.has_news([function.job]):
            self._remembered.cache_clear()
            return self._remembered(sizes)
        return function

    def _at(self, sizes: tuple[int, ...]) -> Function:
        if self.settings.compiler == "inductor":
            with _torch.compile_lock():
                return self._inductor(sizes)
        if self.eager is None:
            self.eager = self.piece.module().forward
            scope.count("compiles", int(self.settings.compiler == "eager"))
        return functools.partial(self.eager, *sizes) if sizes else self.eager

    def forget(self) -> None:
        for job in self.jobs.values():
            background.withdraw(job)
        self.variants, self.jobs, self.eager = {}, {}, None
        self._remembered.cache_clear()

    def _inductor(self, sizes: tuple[int, ...]) -> Function:
        piece = self.piece
        # The compiler takes a symbol to be at least 2.
        fixed = {symbol: size for symbol, size in zip(piece.symbols, sizes, strict=True) if size < 2}
        values = [size for size in sizes if size >= 2]
        variants = self.variants.setdefault(tuple(fixed.items()), [])
        while (function := _valid_for(values, variants)) is None:
            is_tuned = not variants and self.free
            hints = [max(n, TUNING_SIZE) if is_tuned and i in self.free else n for i, n in enumerate(sizes) if n >= 2]
            recipe = Recipe(piece, fixed, hints, self.settings.rewrites, dict(self.settings.inductor_options))
            if job := self._add_variant(recipe, variants):
                return self._stand_in(sizes, job)
        owners = [storage if fresh else None for storage, fresh in zip(piece.storages, piece.fresh, strict=True)]
        return functools.partial(call_keeping_apart, function, fresh_groups(owners), *values)

    def _stand_in(self, sizes: tuple[int, ...], job: Job) -> StandIn:
        if self.eager is None:
            is_on_cpu = all(spec.device.type == "cpu" for spec in self.piece.inputs if spec)  # Triton would compile
            self.eager = self.piece.module(rewrites=self.settings.rewrites and is_on_cpu).forward
        function = StandIn(self.eager, *sizes)
        function.job = job
        return function

    @signals.passing_on_errors
    @scope.preparing()
    def _add_variant(self, recipe: Recipe, variants: list[saved.Compiled]) -> Job | None:
        """From the compiler's process, from the folder or by compiling. Returns the job if that is still to come."""
        which = tuple(recipe.fixed.items())
        job = self.jobs.get(which)
        if job is not None and not background.has_news([job]):
            return job
        if job is not None:
            if not job.has_ended:
                background.collect()
            background.withdraw(self.jobs.pop(which))
            if job.error and not background.must_wait():
                # The cause may be that process's own, such as no room on the GPU, so a warm-up tries again here.
                _report_failure(job.error)
                self.jobs[which] = Job(error=job.error)
                return self.jobs[which]
            if compiled := job.result and saved.loads(job.result):
                variants.append(compiled)
                return None
        key = saved.portable_key(self.root, self.piece, (self.settings, recipe.fixed))
        folder = Folder(self.root, "pieces", key) if self.root and key else None
        if folder is not None and not variants and (loaded := saved.load(folder)):
            variants += loaded
            return None
        strict.refuse_preparing("compile", lambda: f"the piece {self.place} has no code for these sizes")
        has_stand_in = not any(step.body for step in self.piece.steps)  # uncompiled, flex attention keeps every score
        if key is None or job is not None or not has_stand_in or background.must_wait():
            variants.append(self._compile(recipe, folder))
            scope.count("compiles", int(job is None))
            return None
        require_cpp_compiler()
        request = functools.partial(compile_for_parent, recipe, _torch.compiler_state(), folder)
        self.jobs[which] = background.submit(pickling.dumps(request), saves=folder is not None)
        scope.count("compiles")
        return self.jobs[which]

    def _compile(self, recipe: Recipe, folder: Folder | None) -> saved.Compiled:
        doing = f"Compiling piece {scope.current().counters.events['compiles'] + 1}, of {len(self.piece.steps)} nodes"
        try:
            with progress.doing(doing), collector.paused():
                function, condition = recipe.compile(to_save=folder is not None)
        except Exception:
            require_cpp_compiler()
            _report_failure(traceback.format_exc())
            return self.piece.module(recipe.fixed).forward, lambda *values: True
        if folder is not None:
            saved.save(folder, function, condition)
        return function, _torch.size_test(condition)


def _report_failure(error: str) -> None:
    """`error` is a traceback."""
    where = _torch.inductor_cache_folder()
    scope.log.warning("%s (Inductor's cache is in %s)\n%s", Reason.COMPILE_FAILED, where, error)
    scope.note(Reason.COMPILE_FAILED, _cause(error))
    strict.refuse_fallback(Reason.COMPILE_FAILED)
    scope.count_reason(Reason.COMPILE_FAILED)


def _cause(error: str) -> str:
    """The first line of the last error's text, in a traceback."""
    lines = error.rpartition("Traceback (most recent call last):\n")[2].splitlines()
    return next((line for line in lines if not line.startswith(" ")), "")


def _valid_for(values: list[int], variants: list[saved.Compiled]) -> Function | None:
    return next((function for function, holds in variants if holds(*values)), None)


def require_cpp_compiler() -> None:
    if not _torch.has_cpp_compiler():
        raise RuntimeError(
            "Inductor found no working C++ compiler. Install one (such as g++) or name it in CXX, or capture without "
            'generating code: compiler="eager", as in options={"compiler": "eager"}'
        )


_CODE: "weakref.WeakValueDictionary[Any, Code]" = weakref.WeakValueDictionary()


def code_for(piece: Piece, config: Config, root: Root | None, compiled: bool, free: frozenset[int]) -> Code:
    """`free` has the positions of the symbols that may take any value. Equal pieces share code, across graphs too."""
    ambient = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")]
    compiler, rewrites = config.compiler if compiled else None, config.rewrites and not any(ambient)
    settings = Settings(compiler, rewrites, config.inductor_compile_config, (*ambient, *_torch.global_state()))
    key = piece, settings, root
    with _torch.compile_lock():
        return _CODE.get(key) or _CODE.setdefault(key, Code(*key, free))


def forget_code() -> None:
    with _torch.compile_lock():
        for code in list(_CODE.values()):
            code.forget()
