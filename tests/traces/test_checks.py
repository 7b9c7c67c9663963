"""Checks that an equal value, or an error from elsewhere, must not get past."""

import dataclasses
import functools
import signal
import sys
import types

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner
from tests.faults.twins import Between, Net, Twins, rows
from tests.helpers import counting

SOURCE = """
def hook(module, args, out):
    return out * SCALE

def nested(module, args, out):
    return (lambda: out * SCALE)()

def forward(self, x):
    return self.first(x) * SCALE
"""


@pytest.fixture(params=["equal code", "the same code"])
def modules(request, monkeypatch):
    """Two modules from one source, whose `SCALE` differs."""
    made, code = [], compile(SOURCE, "steering.py", "exec")
    for scale in (2.0, -3.0):
        made.append(module := types.ModuleType(f"steering_{request.param_index}_{len(made)}_{next(SERIALS)}"))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(code if request.param == "the same code" else SOURCE, vars(module))
        module.SCALE = scale
    return made


SERIALS = iter(range(1000))
"""Dynamo remembers a module by its name."""


@pytest.mark.parametrize(("name", "door"), [("hook", "runner"), ("nested", "runner"), ("hook", "drop-in")])
def test_hooks_from_one_source_use_their_own_globals(modules, name, door):
    pair = Twins(Net(), door, "FULL")
    for module in (*modules, modules[0]):
        handles = [model.first.register_forward_hook(getattr(module, name)) for model in (pair.model, pair.eager)]
        assert pair.steps(3, 3)[-1] == "FULL"
        for handle in handles:
            handle.remove()
    assert cgbackend.stats().traces == 2


def test_methods_from_one_source_use_their_own_globals(modules):
    class Model(Net):
        pass

    pair = Twins(Model(), "runner", "FULL")
    for module in modules:
        Model.forward = module.forward
        assert pair.steps(3, 3)[-1] == "FULL"


class Tagged(torch.Tensor):
    """Stands for `inside * find(metadata)[0]`."""

    @staticmethod
    def __new__(cls, inside, metadata):
        return torch.Tensor._make_wrapper_subclass(cls, inside.shape, dtype=inside.dtype)

    def __init__(self, inside, metadata):
        self.inside, self.metadata = inside, metadata

    def __tensor_flatten__(self):
        return ["inside"], self.metadata

    @staticmethod
    def __tensor_unflatten__(inner, metadata, size, stride):
        return Tagged(inner["inside"], metadata)

    def __repr__(self):
        return "Tagged"

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Tagged(args[0].inside, args[0].metadata)
        args = tree_map_only(Tagged, lambda t: t.inside * find(t.metadata)[0], args)
        return op(*args, **kwargs or {})


@dataclasses.dataclass
class Fields:
    scales: list


class Plain:
    def __init__(self, scales):
        self.scales = scales


def find(metadata):
    """The list of scales."""
    if isinstance(metadata, tuple):
        return find(metadata[0])
    return metadata["scales"] if isinstance(metadata, dict) else metadata.scales


@pytest.mark.parametrize(
    "wrap",
    [lambda s: {"scales": s}, lambda s: ({"scales": s}, 4), Fields, Plain],
    ids=["dict", "tuple", "dataclass", "object"],
)
def test_a_list_in_a_subclass_s_metadata_that_changes_in_place(wrap):
    scales = [2.0]
    weight, x = Tagged(torch.randn(8), wrap(scales)), rows(3)
    runner = Runner(lambda x: x * weight, Config(compiler="eager"), {"x": PerToken(torch.float32, 8)})
    for scales[0] in (2.0, 5.0):
        with counting() as steps:
            for _ in range(2):
                assert_close(runner.run(Batch(3, 3, True), x=x), x * weight)
        assert steps == {"NONE": 1, "FULL": 1}


def under_autocast(self, h):
    with torch.autocast("cpu"):
        return self.first(h * 100).float()


def to_the_autocast_dtype(self, h):
    return (h * 100).to(torch.get_autocast_dtype("cpu")).float()


@pytest.mark.parametrize(
    ("middle", "compiler"),
    [
        (under_autocast, "eager"),
        (to_the_autocast_dtype, "eager"),
        pytest.param(under_autocast, "inductor", marks=pytest.mark.inductor),
    ],
)
@pytest.mark.parametrize(("door", "skip_guards"), [("runner", False), ("runner", True), ("drop-in", False)])
def test_the_autocast_dtype_changes_while_autocast_is_off(middle, compiler, door, skip_guards):
    options = {"runner_options": {"skip_guards": skip_guards}, "compiler": compiler}
    pair, before = Twins(Between(middle=middle), door, "FULL", **options), torch.get_autocast_dtype("cpu")
    if compiler == "inductor":  # it rounds elsewhere than eager, but only float16 overflows
        pair.change(lambda model: model.first.bias.fill_(1e5))
        pair.check = lambda what, found, wanted: (
            what != "the result" or assert_close(found.isfinite(), wanted.isfinite())
        )
    try:
        for dtype in (torch.bfloat16, torch.float16):
            torch.set_autocast_dtype("cpu", dtype)
            assert pair.steps(3, 3)[-1] == "FULL"
    finally:
        torch.set_autocast_dtype("cpu", before)


def raise_error(kind, *_):
    raise kind("from the handler")


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, KeyError])
def test_a_signal_handler_s_error_gets_out_of_the_checks(kind):
    armed = []

    class Metadata:
        def __eq__(self, other):
            if armed and armed.pop():
                signal.raise_signal(signal.SIGUSR1)
            return True

        scales = (2.0,)

    class Fresh(Tagged):
        def __tensor_flatten__(self):
            return ["inside"], Metadata()

    weight, x = Fresh(torch.randn(8), Metadata()), rows(3)
    runner = Runner(lambda x: x * weight, Config(compiler="eager"), {"x": PerToken(torch.float32, 8)})
    for _ in range(2):
        runner.run(Batch(3, 3, True), x=x)
    before = signal.signal(signal.SIGUSR1, functools.partial(raise_error, kind))
    try:
        armed.append(True)
        with pytest.raises(kind, match="from the handler"):
            runner.run(Batch(3, 3, True), x=x)
    finally:
        signal.signal(signal.SIGUSR1, before)
    with counting() as steps:
        assert_close(runner.run(Batch(3, 3, True), x=x), x * weight)
    assert steps == {"FULL": 1}
