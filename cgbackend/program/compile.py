"""Compile each distinct piece once, and again only where a size falls outside what the compiler assumed."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from cgbackend import _torch, scope
from cgbackend.cache_dir.folder import Folder
from cgbackend.config import Config
from cgbackend.memo import remembered
from cgbackend.passes.pieces import Piece
from cgbackend.passes.shapes import evaluator
from cgbackend.program import saved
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


class Code:
    """A piece's code. `at(sizes)` takes the piece's tensors."""

    def __init__(self, piece: Piece, settings: Settings, cache_dir: str | None, free: frozenset[int]) -> None:
        self.piece, self.settings, self.cache_dir, self.free = piece, settings, cache_dir, free
        self.variants: dict[Any, list[tuple[Function, Callable[..., bool]]]] = {}
        self.at = remembered(self._at)
        self.eager: Function | None = None
        self.place = ""
        """Where in a model the piece was last found, for messages."""

    def _at(self, sizes: tuple[int, ...]) -> Function:
        return self._inductor(sizes) if self.settings.compiler == "inductor" else self._eager(sizes)

    def forget(self) -> None:
        self.variants, self.eager = {}, None
        self.at.cache_clear()

    def _eager(self, sizes: tuple[int, ...]) -> Function:
        if self.eager is None:
            self.eager = self.piece.module().forward
            scope.count("compiles", int(self.settings.compiler == "eager"))
        return functools.partial(self.eager, *sizes) if sizes else self.eager

    def _inductor(self, sizes: tuple[int, ...]) -> Function:
        piece = self.piece
        # The compiler takes a symbol to be at least 2.
        fixed = {symbol: size for symbol, size in zip(piece.symbols, sizes, strict=True) if size < 2}
        values = [size for size in sizes if size >= 2]
        with _torch.compile_lock():
            variants = self.variants.setdefault(tuple(fixed.items()), [])
            if (function := _valid_for(values, variants)) is None:
                folder = saved.folder_for(self.cache_dir, piece, (self.settings, fixed))
                if folder is not None and not variants:
                    variants += [(loaded, _torch.size_test(condition)) for loaded, condition in saved.load(folder)]
                if not variants and self.free:
                    tuned = [max(n, TUNING_SIZE) if i in self.free else n for i, n in enumerate(sizes) if n >= 2]
                    variants.append(self._compile(fixed, tuned, folder))
                if (function := _valid_for(values, variants)) is None:
                    variants.append(self._compile(fixed, values, folder))
                    function = variants[-1][0]
        owners = [storage if fresh else None for storage, fresh in zip(piece.storages, piece.fresh, strict=True)]
        return functools.partial(call_keeping_apart, function, fresh_groups(owners), *values)

    @signals.passing_on_errors
    def _compile(
        self, fixed: dict[Any, int], hints: list[int], folder: Folder | None
    ) -> tuple[Function, Callable[..., bool]]:
        piece = self.piece
        specs = [spec.replace(fixed) for spec in piece.inputs if spec is not None]
        free = [symbol for symbol in piece.symbols if symbol not in fixed]
        layouts = evaluator(free, tuple((spec.shape, spec.strides) for spec in specs), symbolic=True)

        def make_inputs(*symbols: Any) -> list[Any]:
            pairs = zip(specs, layouts(*symbols), strict=True)
            return [*symbols, *(torch.empty_strided(*layout, dtype=s.dtype, device=s.device) for s, layout in pairs)]

        strict.refuse_preparing("compile", lambda: f"the piece {self.place} has no code for these sizes")
        doing = f"Compiling piece {scope.current().counters.events['compiles'] + 1}, of {len(piece.steps)} nodes"
        try:
            with progress.doing(doing), collector.paused(), _torch.serializable(folder is not None):
                module = piece.module(fixed, self.settings.rewrites)
                options = dict(self.settings.inductor_options)
                function, condition = _torch.compile_piece(module, hints, make_inputs, piece.storages, options)
        except Exception as error:
            require_cpp_compiler(error)
            where = _torch.inductor_cache_folder()
            scope.log.warning("%s (Inductor's cache is in %s)", Reason.COMPILE_FAILED, where, exc_info=True)
            scope.note(Reason.COMPILE_FAILED, f"{type(error).__name__}: {error}".splitlines()[0])
            strict.refuse_fallback(Reason.COMPILE_FAILED)
            scope.count_reason(Reason.COMPILE_FAILED)
            return piece.module(fixed).forward, lambda *values: True
        scope.count("compiles")
        if folder is not None:
            saved.save(folder, function, condition)
        return function, _torch.size_test(condition)


def _valid_for(values: list[int], variants: list[tuple[Function, Callable[..., bool]]]) -> Function | None:
    return next((function for function, holds in variants if holds(*values)), None)


def require_cpp_compiler(error: Exception) -> None:
    if not _torch.has_cpp_compiler():
        raise RuntimeError(
            "Inductor found no working C++ compiler. Install one (such as g++) or name it in CXX, or capture without "
            'generating code: compiler="eager", as in options={"compiler": "eager"}'
        ) from error


_CODE: "weakref.WeakValueDictionary[Any, Code]" = weakref.WeakValueDictionary()


def code_for(piece: Piece, config: Config, compiled: bool, free: frozenset[int] = frozenset()) -> Code:
    """`free` has the positions of the symbols that may take any value. Equal pieces share code, across graphs too."""
    ambient = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")]
    compiler, rewrites = config.compiler if compiled else None, config.rewrites and not any(ambient)
    settings = Settings(compiler, rewrites, config.inductor_compile_config, (*ambient, *_torch.global_state()))
    key = piece, settings, config.cache_dir
    with _torch.compile_lock():
        return _CODE.get(key) or _CODE.setdefault(key, Code(*key, free))


def forget_code() -> None:
    with _torch.compile_lock():
        for code in list(_CODE.values()):
            code.forget()
