"""Sizes as sympy expressions, and their translation to Python."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from cgbackend import _torch

Size = Any
"""An int, or a sympy expression in the graph's symbols."""


@dataclass(frozen=True)
class Sym:
    """An argument of a node that is computed from sizes alone. Each piece computes it for itself."""

    expr: sympy.Expr


@dataclass(frozen=True)
class Spec:
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device

    @functools.cached_property
    def shape_symbols(self) -> frozenset[sympy.Symbol]:
        return frozenset(symbols_in(self.shape))

    def replace(self, names: Mapping[sympy.Symbol, Size]) -> "Spec":
        shape, strides = (tuple(substitute(size, names) for size in sizes) for sizes in (self.shape, self.strides))
        return Spec(shape, strides, self.dtype, self.device)

    def dense(self, hints: Mapping[sympy.Symbol, int]) -> "Spec":
        """The same order of axes in memory with no gaps. Expanded axes stay expanded."""
        strides: list[Size] = [0] * len(self.shape)
        stored = [d for d, size in enumerate(self.shape) if size != 1 and self.strides[d] != 0]
        step: Size = 1
        for d in sorted(stored, key=lambda d: (substitute(self.strides[d], hints), -d)):
            strides[d], step = step, step * self.shape[d]
        return Spec(self.shape, tuple(strides), self.dtype, self.device).normal()

    def normal(self) -> "Spec":
        """The stride of an axis of length 1 means nothing. Give it the one it has in a contiguous tensor."""
        strides = list(self.strides)
        for d in reversed(range(len(strides))):
            if self.shape[d] == 1:
                strides[d] = (strides[d + 1] * self.shape[d + 1] or 1) if d + 1 < len(strides) else 1
        return Spec(self.shape, tuple(strides), self.dtype, self.device)


def plain(size: Any) -> Size:
    """An int where the size is a constant."""
    if isinstance(size, torch.SymInt):
        size = _torch.sympy_expr(size)
    return int(size) if isinstance(size, sympy.Integer) else size


def substitute(size: Size, names: Mapping[sympy.Symbol, Size]) -> Size:
    if isinstance(size, int) or not names:
        return size
    return plain(size.xreplace({s: sympy.sympify(names[s]) for s in size.free_symbols if s in names}))


def symbols_in(sizes: Iterable[Size]) -> list[sympy.Symbol]:
    """In order of first use."""
    found = (symbol for size in sizes if not isinstance(size, int) for symbol in _ordered_symbols(size))
    return list(dict.fromkeys(found))


@functools.lru_cache(4096)
def _ordered_symbols(expr: sympy.Basic) -> list[sympy.Symbol]:
    return sorted(expr.free_symbols, key=str)


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that is whole for every value of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    result = sympy.sympify(size) / divisor
    return (
        plain(result) if all(f.is_Integer or f.is_Symbol or _is_power(f) for f in sympy.Mul.make_args(result)) else None
    )


def _is_power(expr: sympy.Basic) -> bool:
    return expr.is_Pow and expr.exp.is_Integer and expr.exp > 0


_INFIX = {
    "Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%", "PowByNatural": "**",
    "Equality": "==", "Unequality": "!=", "LessThan": "<=", "StrictLessThan": "<", "GreaterThan": ">=",
    "StrictGreaterThan": ">", "And": "and", "Or": "or",
}  # fmt: skip
_CALLS = {"Max": "max", "Min": "min"}


@functools.lru_cache(4096)
def python_text(size: Size) -> str | None:
    """Python for a size or a condition on sizes, or None if it is not plain integer arithmetic."""
    if isinstance(size, int) or size.is_Integer or size.is_Symbol or size in (sympy.true, sympy.false):
        return f"({size})" if str(size).startswith("-") else str(size)  # it may be the base of a power
    kind, parts = type(size).__name__, [python_text(arg) for arg in size.args]
    texts = [part for part in parts if part is not None]
    if len(texts) < len(parts):
        return None
    if _is_power(size):
        return f"({' * '.join([texts[0]] * int(size.exp))})"
    if kind in _CALLS:
        return functools.reduce(lambda a, b: f"{_CALLS[kind]}({a}, {b})", texts)
    return f"({f' {_INFIX[kind]} '.join(texts)})" if kind in _INFIX else None


def evaluator(symbols: Sequence[sympy.Symbol], sizes: Any, symbolic: bool = False) -> Callable[..., Any]:
    """A function from the symbols' values to `sizes`, which may be nested tuples.

    With `symbolic` it also takes SymInts and FX proxies.
    """

    def text(item: Any) -> str:
        return f"({''.join(text(part) + ', ' for part in item)})" if isinstance(item, tuple) else str(python_text(item))

    names = {"max": torch.sym_max, "min": torch.sym_min} if symbolic else {}
    return eval(f"lambda {', '.join(map(str, symbols))}: {text(sizes)}", names)


def condition_test(symbols: Sequence[sympy.Symbol], conditions: Sequence[sympy.Basic]) -> Callable[..., bool]:
    """A function from the symbols' values to whether all conditions hold. One on other symbols counts as broken."""
    known = [c if c.free_symbols <= set(symbols) else sympy.false for c in conditions]
    each = evaluator(symbols, tuple(c for c in known if python_text(c)))
    others = [c for c in known if not python_text(c)]  # such as an estimate of a cost, in floats

    def test(*sizes: int) -> bool:
        values = dict(zip(symbols, map(sympy.Integer, sizes), strict=True)) if others else {}
        return all(each(*sizes)) and all(c.xreplace(values) is sympy.true for c in others)

    return test


def product(sizes: Iterable[Size]) -> Size:
    return plain(math.prod(sizes))
