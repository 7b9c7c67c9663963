"""Pair up the objects of two calls, which must be equal in all but identity and their modules' whole numbers."""

import collections
import functools
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import variables

from cgbackend._torch.graphs import example

_CONSTANTS = (bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size)
_SEQUENCES = (variables.TupleVariable, variables.ListVariable, variables.lists.SizeVariable)
_PLAIN_SIZE = type("Plain", (), {}).__basicsize__
"""That of an object with no state outside its `__dict__`."""


class Unlike(Exception):
    pass


def require(condition: Any) -> None:
    if not condition:
        raise Unlike


class Pairs:
    """A one-to-one map, by identity."""

    def __init__(self) -> None:
        self.by_old: dict[int, tuple[Any, Any]] = {}
        self.by_new: dict[int, Any] = {}

    def add(self, old: Any, new: Any) -> bool:
        """Returns whether they are two objects that have not been compared yet."""
        is_first = id(old) not in self.by_old
        require(self.by_old.setdefault(id(old), (old, new))[1] is new and self.by_new.setdefault(id(new), old) is old)
        return is_first and old is not new

    def get(self, old: Any) -> Any:
        return self.by_old.get(id(old), (old, old))[1]

    def differing(self) -> list[tuple[Any, Any]]:
        return [(old, new) for old, new in self.by_old.values() if old is not new]


class Likeness:
    """Its methods raise Unlike."""

    def __init__(self, side_effects: Any) -> None:
        self.side_effects = side_effects
        self.objects, self.variables, self.nodes = Pairs(), Pairs(), Pairs()
        self.numbers: list[tuple[nn.Module, str]] = []
        """The first call's attributes that hold other whole numbers than the second's, such as `layer_idx`."""
        self.roots: dict[Any, Any] = {}
        """The sources of the objects that differ. All that the two calls read apart lies under these."""

    def pair_objects(self, old: Any, new: Any) -> None:
        kind = type(old)
        require(kind is type(new))
        if kind in _CONSTANTS:
            require(repr(old) == repr(new))
        elif kind is tuple:
            self._pair_each(old, new)
        elif kind is types.MethodType:
            self._pair_each((old.__func__, old.__self__), (new.__func__, new.__self__))
        elif self.objects.add(old, new):
            self._pair_contents(old, new)

    def _pair_contents(self, old: Any, new: Any) -> None:
        kind = type(old)
        if kind is list:
            self._pair_each(old, new)
        elif kind in (dict, collections.OrderedDict):
            self._pair_each(list(old.items()), list(new.items()))
        elif kind is set:
            self._pair_each(list(old), list(new))
        elif kind is functools.partial:
            self._pair_each(*((each.func, each.args, each.keywords, vars(each)) for each in (old, new)))
        elif kind in (Tensor, nn.Parameter):
            require(old.layout is new.layout is torch.strided and layout(old) == layout(new))
            self._pair_each(*([item for item in vars(t).items() if "_dynamo" not in item[0]] for t in (old, new)))
        else:
            require(kind.__basicsize__ == _PLAIN_SIZE and hasattr(old, "__dict__"))
            require(vars(old).keys() == vars(new).keys())
            for name, value in vars(old).items():
                other = vars(new)[name]
                if isinstance(old, nn.Module) and type(value) is type(other) is int and value != other:
                    self.numbers.append((old, name))
                elif type(value) is type(other) is dict and self._is_unread(name, value):
                    continue  # such as the options with which PEFT made a layer, its name among them
                elif value is not other or type(value) not in _CONSTANTS:
                    self.pair_objects(value, other)

    def _is_unread(self, name: str, table: dict[Any, Any]) -> bool:
        """Dynamo makes a variable for each dict that it looks into, but for some of a module's private ones."""
        return not name.startswith("_") and id(table) not in self.side_effects.id_to_variable

    def _pair_each(self, old: Any, new: Any) -> None:
        require(len(old) == len(new))
        for pair in zip(old, new, strict=True):
            self.pair_objects(*pair)

    def pair_variables(self, old: Any, new: Any) -> None:
        """For Dynamo's stand-ins. One that both calls share is left unread, so that it adds no guard."""
        if old.unwrap() is not new.unwrap():
            old, new = old.realize(), new.realize()
        old, new = old.unwrap(), new.unwrap()
        kind = type(old)
        require(kind is type(new))
        if kind is variables.ConstantVariable:
            self.pair_objects(vars(old)["value"], vars(new)["value"])
        elif kind is variables.SymNodeVariable:
            require(old.sym_num.node.expr == new.sym_num.node.expr)
        elif kind is variables.TensorVariable:
            self.variables.add(old, new)
            if self.nodes.add(old.proxy.node, new.proxy.node):
                require(layout(example(old.proxy.node)) == layout(example(new.proxy.node)))
                require(not self.writes_to(old) and not self.writes_to(new))
                if old.source or new.source:
                    self._pair_inputs(old, new)
        elif self.variables.add(old, new):
            self._pair_insides(old, new)

    def _pair_insides(self, old: Any, new: Any) -> None:
        if type(old) in _SEQUENCES:
            self.pair_all(dict(enumerate(old.items)), dict(enumerate(new.items)))
        elif type(old) is variables.ConstDictVariable:
            require(old.python_type() is new.python_type() and not (old.source or new.source))
            self.pair_all(
                *(dict(enumerate(v for k, item in each.items.items() for v in (k.vt, item))) for each in (old, new))
            )
        else:
            require(isinstance(old, variables.UserDefinedObjectVariable))
            self._pair_inputs(old, new)

    def _pair_inputs(self, old: Any, new: Any) -> None:
        """For objects from outside the trace."""
        require(old.source and new.source)
        require(self.roots.setdefault(old.source, new.source) == new.source)
        self.pair_objects(*map(real_value, (old, new)))

    def pair_all(self, old: dict[Any, Any], new: dict[Any, Any]) -> None:
        require(list(old) == list(new))
        for name, variable in old.items():
            self.pair_variables(variable, new[name])

    def writes_to(self, variable: Any) -> dict[str, Any]:
        """The attributes that the trace has set so far. The real object does not have them yet."""
        return self.side_effects.store_attr_mutations.get(variable, {})


def real_value(variable: Any) -> Any:
    if type(variable) is not variables.TensorVariable:
        return variable.value
    argument: Any = variable.proxy.node.meta.get("grapharg")
    require(argument is not None)
    return argument.example


def layout(tensor: Tensor) -> tuple[Any, ...]:
    """Comparing two of these adds no guard."""
    numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    sizes = [number.node.expr if isinstance(number, torch.SymInt) else number for number in numbers]
    return type(tensor), sizes, tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
