"""See what a split op's Python reads, by watching it run.

Watching starts from the op's own function, and spreads to each value that the op gets hold of:

| A value that is | Is watched through |
|---|---|
| a function | its closure, defaults and globals, from the moment that it is called |
| a function's globals | keys that report when they are compared, which every look-up does |
| a Python object or module | a `__getattribute__` that reports each name, found or not |
| a container, a class or a SimpleNamespace | everything in it, since its look-ups cannot be seen |
| a library's object, such as a process group | its identity alone |

Any other value, such as an iterator, stops the op before it is used. Hooks report for one thread, and are removed.
"""

import builtins
import collections
import contextlib
import contextvars
import enum
import functools
import gc
import itertools
import logging
import numbers
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, MutableMapping
from sys import _getframe, settrace  # an op may reach `sys`, and its hook must not call itself
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from cgbackend import _torch
from cgbackend.dispatch import Batch, Plan
from cgbackend.engines.guard import capturing
from cgbackend.graphs.watch.places import Places
from cgbackend.ops.context import ForwardContext

MAX_READS = 100_000
_Missing = enum.Enum("_Missing", "ABSENT")
ABSENT = _Missing.ABSENT
CONSTANTS = (types.NoneType, types.EllipsisType, numbers.Number, str, bytes, range, slice, enum.Enum, torch.dtype,
             torch.device, torch.Size)  # fmt: skip
SEQUENCES = (list, tuple, collections.deque)
KEYED = (dict, collections.OrderedDict, collections.defaultdict, types.MappingProxyType, set, frozenset)

# The objects of these packages are taken to behave alike on every step.
_LIBRARIES = {"torch", "cgbackend", "triton", "sympy", "logging", "typing", "re", "operator", "_thread", "_abc"}
# So is the code of these, but their objects hold the user's values.
TRUSTED = _LIBRARIES | {"builtins", "math", "_operator", "itertools", "functools", "_functools", "collections", "abc",
    "contextlib", "contextvars", "dataclasses", "enum", "copy", "types", "warnings", "weakref", "threading",
    "numpy"}  # fmt: skip
_FIELDS: dict[type, tuple[str, ...]] = {
    object: (),
    types.ModuleType: (),
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.SimpleNamespace: ("__dict__",),
    threading.local: ("__dict__",),
}
_HOOKS = ("__getattribute__", "__setattr__", "__delattr__")

Getter = Callable[[Any, Any], Any]


class Stop(BaseException):
    """Ends the op's run. It is no Exception, so that the op does not catch it."""


class Read(NamedTuple):
    """`get(holder, key)` gave `value`. The holder is an earlier Read's value, or None."""

    holder: Any
    get: Getter
    key: Any
    value: Any


class Reads(contextlib.ExitStack):
    """The log of one run. Leaving the `with` block removes every hook."""

    def __init__(self, by_name: bool = False) -> None:
        """`by_name` notes only the names that are looked up in a SimpleNamespace, and so misses a loop over them."""
        super().__init__()
        self.by_name = by_name
        self.log: dict[tuple[int, Getter, Any], Read] = {}
        self.reached: set[int] = set()
        self.places = Places()
        self.hooked: dict[int, Any] = {}  # classes and globals
        self.waiting: dict[types.CodeType, list[Any]] = {}  # functions that were reached, until they are called
        self.called: set[str] = set()
        self.fault: str | None = None
        self.thread: int | None = None
        self.tracer = sys.gettrace()

    def __enter__(self) -> "Reads":
        _torch.never_compile(Reads)  # an op may call a compiled function, and a capture allows no compiling
        self.callback(self.listen, False)
        self.callback(setattr, builtins, "__import__", builtins.__import__)
        builtins.__import__ = functools.partial(self._import, builtins.__import__)
        return self

    def listen(self, on: bool) -> None:
        self.thread = threading.get_ident() if on else None
        settrace(self._on_event if on else self.tracer)

    def stop(self, fault: str) -> NoReturn:
        self.fault = self.fault or fault
        raise Stop(fault)

    def note(self, holder: Any, get: Getter, key: Any) -> None:
        if (id(holder), get, key) in self.log:
            return
        if len(self.log) >= MAX_READS:
            self.stop(f"reaches more than {MAX_READS} values")
        value = get(holder, key)
        self.log[id(holder), get, key] = Read(holder, get, key, value)
        if get is not contents and not issubclass(type(value), CONSTANTS) and id(value) not in self.reached:
            self.reached.add(id(value))
            self._open(value)

    def root(self, value: Any) -> None:
        """For a value that is not found through another."""
        if id(value) not in self.reached:
            self.note(None, called, weakref.ref(value))

    def _report(self, handle: Callable[..., None], *args: Any) -> None:
        """Every hook comes through here, so that other threads and the log's own reads are left out."""
        if self.thread == threading.get_ident():
            self.thread = None
            try:
                handle(*args)
            finally:
                self.thread = threading.get_ident()

    def _open(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, type | Tensor | types.FunctionType):
            self.places.note(value)
            self._open_whole(value)
        elif kind is types.BuiltinFunctionType and value.__module__ is None:  # a method, such as `table.get`
            self.note(value, getattr, "__self__")
        elif kind is types.BuiltinFunctionType:
            self._refuse_if_impure(value)
        elif kind is types.ModuleType:
            if not _is_in(TRUSTED - {"numpy"}, value.__name__):  # numpy leads to numpy.random
                value.__class__ = type("module", (kind,), {})
                self.callback(setattr, value, "__class__", kind)
                self._hook_class(type(value))
        elif not is_library_object(value):
            native = native_base(kind)
            self._open_native(value, native)
            if kind is not native:
                self.root(kind)
                self._hook_class(kind)

    def _refuse_if_impure(self, native: Any) -> None:
        if _is_in(sys.stdlib_module_names - TRUSTED, native.__module__):
            self.stop(f"uses {native.__module__}.{native.__name__}")

    def _open_whole(self, value: Any) -> None:
        """Note all the attributes of a class, a tensor or a function."""
        if isinstance(value, types.FunctionType):
            self.waiting.setdefault(value.__code__, []).append(value)
        elif isinstance(value, type):
            if _is_native(value):
                return self._refuse_if_impure(value)
            if issubclass(value, enum.Enum) or _is_in(TRUSTED, value.__module__):
                return None
            for base in value.__bases__:
                if not _is_in(TRUSTED, base.__module__):
                    self.root(base)
        for name, member in list(vars(value).items()):
            is_method = isinstance(value, type) and isinstance(member, types.FunctionType)
            if is_method or not name.startswith(("__", "_dynamo")):
                self.note(value, attribute, name)
        return None

    def _open_native(self, value: Any, native: type) -> None:
        """Note the part of an object that is written in C."""
        if native in SEQUENCES + KEYED and value is not sys.modules:
            self.note(value, contents, None)
            keys = list(range(len(value)) if native in SEQUENCES else value)
            if not all(isinstance(key, CONSTANTS) for key in keys):
                self.note(value, applied, tuple)
            for key in keys if hasattr(native, "__getitem__") else ():
                self.note(value, operator.getitem, key)
        elif self.by_name and _FIELDS.get(native) == ("__dict__",):
            self._note_names(value, "__dict__")
        elif native in _FIELDS:
            for name in _FIELDS[native]:
                self.note(value, getattr, name)
        elif native is weakref.ref:
            self.note(value, applied, weakref.ref.__call__)
        elif native is contextvars.ContextVar:
            self.note(value, variable, None)
        elif not hasattr(native, "__set__") and native is not types.MethodDescriptorType:  # these have no state
            self.stop(f"reaches a {native.__qualname__} object, whose state cannot be seen")

    def _hook_class(self, cls: type) -> None:
        if id(cls) in self.hooked:
            return
        self.hooked[id(cls)] = cls

        def reporting(original: Callable[..., Any]) -> Callable[..., Any]:
            def hook(holder: Any, key: str, *args: Any) -> Any:
                self._report(self._on_attribute, holder, key, _getframe(1).f_code)
                return original(holder, key, *args)

            return hook

        for name in _HOOKS:
            if name in vars(cls):
                self.callback(type.__setattr__, cls, name, vars(cls)[name])
            else:
                self.callback(type.__delattr__, cls, name)
            type.__setattr__(cls, name, reporting(getattr(cls, name)))

    def _on_attribute(self, holder: Any, name: str, caller: types.CodeType) -> None:
        if id(holder) not in self.reached:
            return
        has_dict = type(holder).__dictoffset__ != 0
        if isinstance(getattr(type(holder), name, None), types.MemberDescriptorType) and not name.startswith("__"):
            self.note(holder, slot, name)
        elif name in ("__dict__", "__dir__", "__reduce_ex__", "__getstate__"):
            # A Module looks there for one member, whose name has been noted.
            if has_dict and caller not in (nn.Module.__getattr__.__code__, nn.Module.__setattr__.__code__):
                self.note(holder, getattr, "__dict__")
        elif has_dict and not name.startswith("__"):
            self.note(holder, attribute, name)

    def _note_names(self, holder: Any, field: str) -> None:
        """Note a dict of names, and from now on each look-up in it."""
        names = getattr(holder, field)
        self.reached.add(id(names))
        self.note(holder, getattr, field)
        if id(names) in self.hooked:
            return
        self.hooked[id(names)] = names
        unseen = {name: getattr(builtins, name) for name in ("globals", "open", "print") if name not in names}

        def on_look_up(name: str) -> None:
            if name in unseen:
                self.stop(f"calls {name}()")
            if not name.startswith("__"):
                self.note(names, named, name)

        report = functools.partial(self._report, on_look_up)

        class Name(str):
            __hash__ = str.__hash__

            def __eq__(self, other: object) -> bool:
                report(str(self))
                return str.__eq__(self, other)

        for name in unseen:
            self.callback(names.pop, name, None)
        names.update(unseen)
        self.callback(_convert_keys, names, str, sys.intern)
        _convert_keys(names, Name)

    def _import(self, original: Callable[..., Any], name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
        module = original(name, globals, *args, **kwargs)
        if id(globals or _getframe(1).f_globals) in self.hooked:
            self._report(self.root, module)
        return module

    def _on_event(self, frame: types.FrameType, event: str, detail: Any) -> Any:
        if event == "call":
            self._report(self._on_call, frame)
        elif event == "exception" and detail[0] is NameError:
            self.fault = "looks for a global that does not exist"
        frame.f_trace_lines = False
        return self._on_event if id(frame.f_globals) in self.hooked else None

    def _on_call(self, frame: types.FrameType) -> None:
        code = _torch.code_as_written(frame.f_code)
        if code is logging.Logger.isEnabledFor.__code__ or code is logging.Logger.handle.__code__:
            self._on_logging(frame.f_locals["self"], frame.f_locals.get("level"))
        if not _is_in(TRUSTED, frame.f_globals.get("__name__")) and code not in self.waiting:
            self._find_kernel(frame)
        while self.waiting.get(code):
            function = self.waiting[code].pop()
            self.called.add(code.co_qualname)
            for index in range(len(function.__closure__ or ())):
                self.note(function, cell, index)
            if not _is_in(TRUSTED, function.__globals__.get("__name__")):
                for name in ("__defaults__", "__kwdefaults__"):
                    if getattr(function, name):
                        self.note(function, getattr, name)
                self._note_names(function, "__globals__")

    def _on_logging(self, logger: logging.Logger, level: int | None) -> None:
        """The logger is asked about a level, or with None is given a record. One that is off may be turned on later."""
        if _is_in(TRUSTED, logger.name):
            return
        if level is None:
            self.stop(f"writes to the log {logger.name!r}")
        self.note(None, called, functools.partial(logger.isEnabledFor, level))

    def _find_kernel(self, frame: Any) -> None:
        """Torch calls a function that nothing led to, such as one given to `Library.impl`. Only C++ refers to it."""
        module, maker = frame.f_globals.get("__name__"), frame.f_code.co_qualname.rpartition(".<locals>.")[0]
        if not (capturing() and module and _is_in({"torch"}, frame.f_back.f_globals.get("__name__"))):
            return
        if maker not in self.called and not _is_in(sys.stdlib_module_names, module):
            code = _torch.code_as_written(frame.f_code)
            functions = [item for item in gc.get_referrers(code) if type(item) is types.FunctionType]
            bound = [
                item for item in gc.get_referrers(*functions) if type(item) in (types.MethodType, functools.partial)
            ]
            for item in functions + bound:
                self.root(item)


def _convert_keys(names: dict[str, Any], *conversions: Callable[[Any], Any]) -> None:
    """All three steps run within one call into C, so no other thread can find the dict empty."""
    keys: Any = itertools.chain(names)
    for convert in conversions:
        keys = map(convert, keys)
    items: list[Any] = []
    save = functools.partial(items.extend, zip(keys, itertools.chain(names.values()), strict=True))
    steps: Any = save, names.clear, functools.partial(names.update, items)
    list(map(operator.call, steps))


def _is_in(packages: Collection[str], module: str | None) -> bool:
    return (module or "").partition(".")[0] in packages


def _is_native(cls: type) -> bool:
    """Written in C: immutable (`Py_TPFLAGS_IMMUTABLETYPE`), or with a constructor in C."""
    return bool(cls.__flags__ & 1 << 8) or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def native_base(cls: type) -> type:
    return next(filter(_is_native, cls.__mro__))


def is_library_object(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, nn.Module | ForwardContext | Plan | Batch | threading.local):
        return False
    return _is_in(_LIBRARIES, kind.__module__) or (kind.__module__.startswith("numpy") and callable(value))


# The getters. None of them runs the user's code.


def home(holder: Any, name: str) -> MutableMapping[str, Any]:
    """The dict that an attribute is stored in."""
    own = holder.__dict__
    if name not in own and isinstance(holder, nn.Module):
        for members in (own["_parameters"], own["_buffers"], own["_modules"]):
            if name in members:
                return members
    return own


def attribute(holder: Any, name: str) -> Any:
    return home(holder, name).get(name, ABSENT)


def named(names: dict[str, Any], name: str) -> Any:
    return names.get(name, ABSENT)


def slot(holder: Any, name: str) -> Any:
    try:
        return object.__getattribute__(holder, name)
    except AttributeError:
        return ABSENT


def cell(function: Any, index: int) -> Any:
    return slot(function.__closure__[index], "cell_contents")


def variable(holder: contextvars.ContextVar[Any], _: None) -> Any:
    return holder.get(ABSENT)


def contents(holder: Any, _: None) -> Any:
    return dict(holder) if isinstance(holder, dict) else list(holder)


def applied(holder: Any, function: Callable[[Any], Any]) -> Any:
    return function(holder)


def called(_: None, function: Callable[[], Any]) -> Any:
    return function()
