"""`functools.lru_cache` for methods. Their objects hold graphs, and so must not wait for the garbage collector."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def remembered(method: Callable[..., T], size: int = 4096) -> "functools._lru_cache_wrapper[T]":
    """To be kept on the object that `method` is bound to. It refers to that object weakly."""
    bound: Any = method
    function, owner = bound.__func__, weakref.ref(bound.__self__)
    return functools.lru_cache(size)(lambda *args: function(owner(), *args))
