"""A Python float that changes between calls is an input of the graph."""

import pytest
import torch
from torch.testing import assert_close

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner
from cgbackend.scope.reasons import Reason
from tests.helpers import compiled, counting

VALUES = (0.7, 1.3, 0.9, 2.1, 0.35, -1.7, 1.0)


def in_place(x, value):
    y = x.clone()
    y *= value
    return y.sub_(value)


USES = {
    "a temperature": lambda x, value: (x / value).softmax(-1),
    "on the left": lambda x, value: value - torch.mul(x, value),
    "arithmetic first": lambda x, value: x * (1 / (value * value + 1)) + -value,
    "a threshold": lambda x, value: x * (x > value),
    "with integers": lambda x, value: x.long() * value,
    "with one element": lambda x, value: x + x.max() * value,
    "in place": in_place,
}


def follow_the_values(fn, x, **options):
    fast = compiled(fn, cudagraph_mode="FULL", **options)
    for value in VALUES[:4]:  # the first two values are constants, and the third warms the graph up
        assert_close(fast(x, value), fn(x, value))
    before = cgbackend.stats()
    with counting() as steps:
        for value in VALUES[4:]:
            assert_close(fast(x, value), fn(x, value))
    after = cgbackend.stats()
    assert (steps, after.traces, after.captures) == ({"FULL": 3}, before.traces, before.captures)


ROW = [[0.35, -3.1, 2.4, 0.9, 7.0]]


@pytest.mark.parametrize("use", USES)
def test_one_full_graph_serves_every_value(use, device):
    follow_the_values(USES[use], torch.tensor(ROW, device=device))


@pytest.mark.parametrize("use", USES)
def test_in_bfloat16_the_float_is_rounded_where_eager_rounds_it(use):
    """On the CPU alone. A GPU does not round it for a sum, but the simulated one, whose ops are the CPU's, does."""
    follow_the_values(USES[use], torch.tensor(ROW, dtype=torch.bfloat16))


@pytest.mark.inductor
def test_the_compiler_does_not_round_the_float(device):
    fast = compiled(lambda x, value: x * value, compiler="inductor", cudagraph_mode="FULL")
    x = torch.randn(4, 64, device=device).bfloat16()
    with counting() as steps:
        for value in VALUES:
            assert torch.equal(fast(x, value), x * value)
    assert steps["FULL"] == 4


def test_a_division_by_zero_still_raises():
    fast, x = compiled(lambda x, value: x * (1 / value)), torch.ones(3)
    for value in VALUES:
        fast(x, value)
    assert cgbackend.stats().steps["PIECEWISE"]
    with pytest.raises(Exception, match=r"division by zero|ZeroDivision"):
        fast(x, 0.0)


def test_a_branch_on_the_value_is_followed():
    def fn(x, value):
        return x * value if value > 0 else x - value

    fast, x = compiled(fn, cudagraph_mode="FULL"), torch.randn(3)
    with counting() as steps:
        for value in (*VALUES, -0.5):
            assert_close(fast(x, value), fn(x, value))
    assert steps["FULL"] == 4


def test_any_other_use_is_read_on_the_host():
    def fn(x, value):
        return x.sin().cos().exp().clamp(max=value) * value

    fast, x = compiled(fn, cudagraph_mode="FULL"), torch.randn(2, 3)
    for value in VALUES:
        assert_close(fast(x, value), fn(x, value))
    assert cgbackend.stats().reasons[Reason.HOST_READ]


def test_a_runner_s_model_with_a_changing_attribute(device):
    class Scaled(torch.nn.Linear):
        strength = 1.0

        def forward(self, x):
            return super().forward(x) * self.strength

    model, x = Scaled(8, 8, device=device), torch.randn(3, 8, device=device)
    runner = Runner(model, Config(compiler="eager"), {"x": PerToken(torch.float32, 8)})
    with counting() as steps:
        for model.strength in VALUES:
            assert_close(runner.run(Batch(3, 3, True), x=x), model(x))
    assert steps == {"NONE": 3, "FULL": 4}


def number_in_place(x, value):
    value *= x
    return value


ON_THE_LEFT = {
    "a literal base": (lambda x, value: (-1) ** x + value, VALUES),
    "a float base": (lambda x, value: value**x, (-1.0, -2.0, -3.0, -1.5)),
    "an int base": (lambda x, value: value**x, (-1, -2, -3, 1, -1)),
    "an int exponent": (lambda x, value: x * (-1) ** value, (2, 3, 4, 5)),
    "a float in place": (number_in_place, VALUES),
    "an int in place": (number_in_place, (2, 3, 1, 0)),
}


@pytest.mark.parametrize("case", ON_THE_LEFT)
def test_a_number_on_the_left_of_an_operator(case):
    fn, values = ON_THE_LEFT[case]
    fast, x = compiled(fn), torch.arange(4.0)
    for value in values:
        assert_close(fast(x, value), fn(x, value))
    full = compiled(fn, cudagraph_mode="FULL")  # an int that varies keeps its ops out of PIECEWISE graphs
    for value in values:
        with counting() as steps:
            for _ in range(3):
                assert_close(full(x, value), fn(x, value))
        assert steps["FULL"], value
