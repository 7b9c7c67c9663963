"""Models that take a value in a way that Dynamo does not guard. Their source is the same in every process.

`KNOB` stands for whatever differs between two processes. No model reads it by that name, which would be guarded.
"""

import abc
import collections
import dataclasses
import enum
import functools
import importlib.util
import inspect
import os
import string
import sys
import types
from typing import NamedTuple

import torch
import torch.distributed as dist

import cgbackend

KNOB = int(os.environ.get("KNOB", "1"))


def new_module(name, source=""):
    module = sys.modules[name] = types.ModuleType(name)
    module.__spec__ = importlib.util.spec_from_loader(name, None)
    exec(source, vars(module))
    return module


def set_up_process():
    """The fake backend gives a rank without any peer or socket."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=KNOB, world_size=KNOB + 1)
    torch.set_autocast_cache_enabled(KNOB == 1)
    string.folded = KNOB
    if KNOB == 2:
        os.environ["ONLY_IN_THE_SECOND"] = "1"
        settings.extra = 1
        Marker.register(Plain)
        shadowed.abs = lambda x: x * 7
        new_module("optional_package")


# ---- Functions that Dynamo calls while it traces


def rank(x):
    return x + dist.get_rank()


def world_size(x):
    return x / dist.get_world_size()


def autocast_switch(x):
    return x + torch.is_autocast_cache_enabled()


def installed_package(x):
    return x + (importlib.util.find_spec("optional_package") is None)


@torch.compiler.assume_constant_result
def knob_times(factor):
    return KNOB * factor


def constant_result(x):
    return x * knob_times(3)


@functools.lru_cache
@torch.compiler.assume_constant_result
def cached_constant():
    return KNOB


def cached_constant_result(x):
    return x * cached_constant()


class Level(enum.Enum):
    LOW = 1
    HIGH = 2

    @classmethod
    def _missing_(cls, value):
        return cls(KNOB)


def enum_lookup(x):
    return x + (Level("default") is Level.LOW)


# ---- The environment, and modules


def getenv(x):
    return x * float(os.getenv("KNOB"))


def environ(x):
    return x * int(os.environ["KNOB"])


def unset_variable(x):
    return x * int(os.getenv("ONLY_IN_THE_SECOND", "5"))


@functools.cache
def cached_getenv():
    return int(os.getenv("KNOB"))


def cached_function(x):
    return x * cached_getenv()


def standard_library_global(x):
    import string

    return x * string.folded


settings = new_module("folded_settings", f"SCALE = {KNOB}")


def inner_import(x):
    from folded_settings import SCALE

    return x * SCALE


def module_has_attribute(x):
    return x + hasattr(settings, "extra")


def module_lacks_attribute(x):
    return x + getattr(settings, "extra", 5)


shadowed = new_module("folded_shadowed", "def magnitude(x): return abs(x)")


def hidden_builtin(x):
    return shadowed.magnitude(x)


# ---- What classes and functions hold


@dataclasses.dataclass
class Options:
    scale: float = float(KNOB)


def dataclass_default(x):
    return x * Options().scale


@dataclasses.dataclass(frozen=True)
class Frozen:
    scales: list = dataclasses.field(default_factory=lambda knob=KNOB: [knob])


def default_factory(x):
    return x * Frozen().scales[0]


class Pair(NamedTuple):
    first: int
    second: int = KNOB


def named_tuple_default(x):
    return x * Pair(0).second


class Built:
    def __init__(self, *, scale=KNOB):
        self.scale = scale


def keyword_default(x):
    return x * Built().scale


class Holder:
    def __init__(self, module=settings):
        self.scale = module.SCALE


def module_in_a_default(x):
    return x * Holder().scale


class Base:
    if KNOB == 2:
        FLAG = True


class Derived(Base):
    pass


def class_has_attribute(x):
    return x + hasattr(Derived, "FLAG")


def with_default(scale=KNOB):
    pass


def signature(x):
    return x * inspect.signature(with_default).parameters["scale"].default


class Marker(abc.ABC):  # noqa: B024
    pass


class Plain:
    pass


PLAIN = Plain()


def registered_subclass(x):
    return x + isinstance(PLAIN, Marker)


class Scale(enum.Enum):
    USUAL = KNOB


def enum_value(x):
    return x * Scale.USUAL.value


ORDERED = set([0, 8] if KNOB == 1 else [8, 0])  # they collide, so the order depends on which came first


def order_of_a_set(x):
    for number in ORDERED:
        x = x * 2 + number
    return x


def set_as_a_list(x):
    return x + list(ORDERED)[0]  # noqa: RUF015


# ---- Look-ups that find nothing, or whose result is not used

TABLE = {"extra": 1} if KNOB == 2 else {}
COUNTS = collections.Counter(TABLE)
SPARSE, LAYER, WEIGHT = Plain(), torch.nn.Identity(), torch.ones(4)
if KNOB == 2:
    SPARSE.extra = LAYER.extra = WEIGHT.extra = with_default.extra = ONLY_IN_THE_SECOND = 1


def succeeds(look_up):
    try:
        look_up()
    except (KeyError, AttributeError):
        return False
    return True


def caught_key_error(x):
    return x + succeeds(lambda: TABLE["extra"])


def missing_count(x):
    return x + COUNTS["extra"]


def caught_attribute_error(x):
    return x + succeeds(lambda: SPARSE.extra)


def layer_lacks_attribute(x):
    return x + succeeds(lambda: LAYER.extra)


def function_lacks_attribute(x):
    return x + getattr(with_default, "extra", 5)


def tensor_lacks_attribute(x):
    return x * WEIGHT + getattr(WEIGHT, "extra", 5)


def key_in_vars(x):
    return x + ("extra" in vars(SPARSE))


def number_of_attributes(x):
    return x + len(vars(SPARSE))


def name_error(x):
    try:
        return x * ONLY_IN_THE_SECOND
    except NameError:
        return x * 5


def imported_module(x):
    return x + ("optional_package" in sys.modules)


# ---- Code that runs without being traced


@cgbackend.split_op(like=lambda x: x.repeat(1, dist.get_world_size()), filler_safe=True)
def gather(x):
    return x.repeat(1, dist.get_world_size())


def split_op_shape(x):
    return x * gather(x).shape[-1]


@torch.library.custom_op("folded::repeat", mutates_args=())
def repeat(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(1, KNOB)


repeat.register_fake(lambda x: x.repeat(1, KNOB))
cgbackend.split_op(repeat, filler_safe=True)


def custom_op_shape(x):
    return x * repeat(x).shape[-1]


class Choosy(type):
    def __instancecheck__(cls, instance):
        return KNOB == 1


class Chosen(metaclass=Choosy):
    pass


def instance_check(x):
    return x + isinstance(PLAIN, Chosen)


class Shifted(torch.Tensor):
    @staticmethod
    def __new__(cls, inside):
        return torch.Tensor._make_wrapper_subclass(cls, inside.shape, dtype=inside.dtype)

    def __init__(self, inside):
        self.inside = inside

    def __tensor_flatten__(self):
        return ["inside"], None

    @staticmethod
    def __tensor_unflatten__(inner, metadata, size, stride):
        return Shifted(inner["inside"])

    def __repr__(self):
        return "Shifted"

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Shifted(args[0].inside)
        return op(*(a.inside + KNOB if isinstance(a, Shifted) else a for a in args), **kwargs or {})


SHIFTED = Shifted(torch.ones(4))


def subclass_dispatch(x):
    return x * SHIFTED


LIBRARY = torch.library.Library("folded", "FRAGMENT")
LIBRARY.define("composite(Tensor x) -> Tensor")
LIBRARY.impl("composite", lambda x: x * KNOB, "CompositeImplicitAutograd")


def composite_op(x):
    return torch.ops.folded.composite(x)


UNLISTED = {"SCALE": KNOB}
exec("def scaled(x): return x * SCALE", UNLISTED)
scaled = UNLISTED["scaled"]


def globals_of_no_module(x):
    return scaled(x)
