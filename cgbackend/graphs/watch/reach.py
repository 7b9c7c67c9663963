"""What Python code may read or change on any of its paths, found without running it.

Every name that the code mentions is tried on every object that it can reach, until nothing new turns up. That finds too
much rather than too little. The standard library, and the libraries that `reads.py` trusts, are not searched.
"""

import contextvars
import dis
import gc
import operator
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from cgbackend.graphs.watch import reads

_LOADS_OF_NAMES = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_READS_ANY_GLOBAL = {"globals", "eval", "exec"}
_READS_ANY_NAME = _READS_ANY_GLOBAL | {"vars", "__dict__", "__getattribute__", "attrgetter", "asdict", "astuple"}
_AFTER_AN_ARGUMENT = ("LOAD_CONST", "LOAD_SMALL_INT", "PRECALL", "CALL")


class Reach:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.opened: dict[int, Any] = {}
        self.whole: set[int] = set()
        """The ids of containers and closures' cells, of which everything counts as read."""
        self.members: dict[int, dict[str, Any]] = {}
        """By their holder's id, the attributes and globals, which are read by name."""
        self.globals: set[int] = set()
        """The holders that are a function's globals, and have not been reached as a module."""
        self.names = {"forward"}
        self.stored: set[str] = set()
        """The attributes and variables that the code assigns, on any object."""
        self.cells: dict[int, str] = {}
        """By a cell's id, its variable."""
        self.computes_names = False
        self.computes_globals = False
        pending = list(roots)
        while pending:
            while pending:
                pending += self._open(pending.pop())
            pending = self._take_named_members()

    def includes(self, holder: int, name: str | None) -> bool:
        """Whether the code may read this attribute or global, or with None any part, of the object with this id."""
        is_named = name is None or name in self.names or self._may_compute_names(holder)
        return holder in self.whole or (holder in self.members and is_named)

    def may_change(self, holder: int, name: str | None) -> bool:
        if holder in self.cells:
            return self.cells[holder] in self.stored
        return holder in self.whole or (holder in self.members and (name in self.stored or "setattr" in self.names))

    def _may_compute_names(self, holder: int) -> bool:
        return self.computes_globals if holder in self.globals else self.computes_names

    def _take_named_members(self) -> list[Any]:
        taken = []
        for holder, members in self.members.items():
            for name, member in list(members.items()):
                is_data = not (callable(member) or isinstance(member, types.ModuleType) or name.startswith("__"))
                if name in self.names or (is_data and self._may_compute_names(holder)):
                    taken.append(members.pop(name))
        return taken

    def _open(self, value: Any) -> list[Any]:
        """Note a value, and return those of its parts that are reached without a name."""
        if type(value) is str:
            self.names.add(value)
        if isinstance(value, reads.CONSTANTS) or id(value) in self.opened:
            return []
        self.opened[id(value)] = value
        if isinstance(value, types.FunctionType):
            return self._open_function(value)
        if isinstance(value, type):
            return self._open_class(value)
        if isinstance(value, types.ModuleType):
            if _is_searched(value.__name__):
                self._note_members(vars(value), vars(value))
                self.globals.discard(id(vars(value)))
            return []
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, contextvars.ContextVar):
            return [value.get(None)]
        if reads.is_library_object(value) and not isinstance(value, Tensor | operator.attrgetter):
            return []
        return [type(value), *self._open_object(value)]

    def _note_members(self, holder: Any, members: Any) -> None:
        if id(holder) not in self.members:
            self.members[id(holder)] = {name: member for name, member in members.items() if isinstance(name, str)}

    def _open_function(self, function: types.FunctionType) -> list[Any]:
        cells = function.__closure__ or ()
        self.cells.update(zip(map(id, cells), function.__code__.co_freevars, strict=True))
        parts = [*cells, function.__defaults__, function.__kwdefaults__]
        self._note_members(function, vars(function))
        if _is_searched(function.__globals__.get("__name__")):
            if id(function.__globals__) not in self.members:
                self.globals.add(id(function.__globals__))
            self._note_members(function.__globals__, function.__globals__)
            parts += self._read_code(function.__code__)
        return parts

    def _open_class(self, cls: type) -> list[Any]:
        """Python calls special methods without naming them."""
        if not _is_searched(cls.__module__):
            return []
        self._note_members(cls, vars(cls))
        special = [member for name, member in vars(cls).items() if name.startswith("__") and name != "__init__"]
        return [*cls.__bases__, *(member for member in special if isinstance(member, types.FunctionType))]

    def _open_object(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, nn.Module):
            own = vars(value)
            self._note_members(value, own | own["_parameters"] | own["_buffers"] | own["_modules"])
            return [] if _is_searched(kind.__module__) else list(value.children())  # as a Sequential calls its own
        if reads.native_base(kind) in (object, types.SimpleNamespace, threading.local) or isinstance(value, Tensor):
            fields = (item for cls in kind.__mro__ for item in vars(cls).items())
            slots = {
                name: reads.slot(value, name) for name, field in fields if type(field) is types.MemberDescriptorType
            }
            self._note_members(value, slots | _own_attributes(value))
            return []
        self.whole.add(id(value))  # written in C, as a container, a method or a `partial` is
        return gc.get_referents(value)

    def _read_code(self, code: types.CodeType) -> Iterator[Any]:
        """Note the names that it loads, and yield its constants and the modules that it imports."""
        instructions = list(dis.get_instructions(code))
        for position, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname in _LOADS_OF_NAMES:
                self.names.add(name)
                self.computes_globals |= name in _READS_ANY_GLOBAL
                if name in _READS_ANY_NAME or (name == "getattr" and not _has_literal_name(instructions[position:])):
                    self.computes_names = True
            elif instruction.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
                self.stored.add(name)
            elif instruction.opname == "IMPORT_NAME":
                yield from (sys.modules.get(name), sys.modules.get(name.partition(".")[0]))
        for constant in code.co_consts:
            yield from self._read_code(constant) if isinstance(constant, types.CodeType) else [constant]


def _own_attributes(value: Any) -> dict[str, Any]:
    """Without running its class's `__getattr__`, which may raise anything."""
    base: Any = reads.native_base(type(value))
    try:
        return base.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _has_literal_name(call: list[dis.Instruction]) -> bool:
    """`call` starts with the load of `getattr`. It is `getattr(a.b, "name")`, with a constant default or none."""
    _, _, name, after, *_ = [each.opname for each in call if each.opname != "LOAD_ATTR"] + [""] * 3
    return name == "LOAD_CONST" and after.startswith(_AFTER_AN_ARGUMENT)


def _is_searched(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package not in reads.TRUSTED and (package == "__main__" or package not in sys.stdlib_module_names)
