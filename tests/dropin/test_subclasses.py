"""A tensor subclass is replaced by the tensors inside it, through torch's flattening protocol."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner
from cgbackend.scope.reasons import Reason
from tests.helpers import compiled, counting


class Scaled(torch.Tensor):
    """Stands for `values * scale + offset`. Any op but `detach` gives a plain tensor."""

    @staticmethod
    def __new__(cls, values, scale, offset=0):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=scale.dtype, device=values.device)

    def __init__(self, values, scale, offset=0):
        self.inside, self.scale, self.offset = values, scale, offset

    def __tensor_flatten__(self):
        return ["inside", "scale"], self.offset

    @staticmethod
    def __tensor_unflatten__(inner, offset, size, stride):
        return Scaled(inner["inside"], inner["scale"], offset)

    def __repr__(self):
        return "Scaled"

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Scaled(args[0].inside, args[0].scale, args[0].offset)
        if op is torch.ops.aten.div_.Tensor:
            args[0].scale, args[0].offset = args[0].scale / args[1], args[0].offset / args[1]
            return args[0]
        if op is torch.ops.aten.t.default:
            return Scaled(args[0].inside.t(), args[0].scale, args[0].offset)
        args, kwargs = tree_map_only(Scaled, lambda t: t.inside * t.scale + t.offset, (args, kwargs or {}))
        return op(*args, **kwargs)


def weight(device, nested=False):
    values, scale = torch.randint(-9, 9, (8, 8), dtype=torch.int8, device=device), torch.rand(1, device=device)
    return torch.nn.Parameter(Scaled(Scaled(values, scale + 1) if nested else values, scale), requires_grad=False)


def through_compile(model):
    return compiled(model, cudagraph_mode="FULL")


def through_a_runner(model):
    runner = Runner(model, Config(compiler="eager"), {"input": PerToken(torch.float32, 8)})
    return lambda x: runner.run(Batch(len(x), len(x), True), input=x)


CHANGES = {
    "an inner tensor is written": lambda model: model.weight.scale.mul_(2),
    "an inner tensor is replaced": lambda model: setattr(model.weight, "scale", model.weight.scale + 1),
    "its Python values change": lambda model: setattr(model.weight, "offset", 3),
    "the weight is replaced": lambda model: setattr(model, "weight", weight(model.bias.device, nested=True)),
}


@pytest.mark.parametrize("route", [through_compile, through_a_runner])
def test_a_weight_replays_full_and_its_changes_are_followed(route, device):
    model, x = torch.nn.Linear(8, 8, device=device), torch.randn(3, 8, device=device)
    model.weight = weight(device)
    fast = route(model)
    for name, change in {"nothing": lambda model: None, **CHANGES}.items():
        change(model)
        with counting() as steps:
            for _ in range(3):
                assert_close(fast(x), model(x), msg=name)
        assert steps["FULL"] >= 2, name


def test_an_argument_of_varying_length():
    def fn(x):
        return (x * 2).view(x.shape[0] * 2, -1).sin().cos()

    fast = compiled(fn, dynamic=True, cudagraph_mode="FULL")
    with counting() as steps:
        for rows in (5, 5, 7, 7, 5):
            x = Scaled(torch.randn(rows, 4), torch.rand(1))
            assert_close(fast(x), fn(x))
    assert steps == {"NONE": 2, "FULL": 3}
    assert cgbackend.stats().traces == 1


def test_a_graph_that_returns_one_runs_whole_and_says_so():
    x = Scaled(torch.randn(3, 4), torch.rand(1))
    assert_close(compiled(lambda x: x.t())(x) + 0, x.t() + 0)
    assert cgbackend.stats().reasons == {Reason.SUBCLASS: 1}


def test_an_op_that_rebinds_an_inner_tensor_runs_uncompiled():
    def fn(weight):
        before = weight + 0
        return before + 2 * weight.div_(2)

    fast, values = compiled(fn, compiler="inductor"), torch.randn(3, 4)
    ours, theirs = (Scaled(values, torch.ones(1), 0.0) for _ in range(2))
    for _ in range(3):
        assert_close((fast(ours), ours.scale), (fn(theirs), theirs.scale))
    assert cgbackend.stats().reasons == {Reason.SUBCLASS_CHANGES: 3}
