"""A Python float that changes between calls is an input of the graph."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner
from cgbackend.scope.reasons import Reason
from tests.dropin.test_subclasses import weight
from tests.helpers import compiled, counting, tiny_model
from tests.models.compare import generate_unwatched, prompts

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


ARITHMETIC = {
    "max": lambda x, a, b, n: x / max(a, 1e-5),
    "min of several": lambda x, a, b, n: x * min(a, b, 2),
    "abs and a power": lambda x, a, b, n: x + abs(a) ** 0.5 - 2**b,
    "the math module": lambda x, a, b, n: x * (math.sqrt(abs(a)) + math.tanh(b)),
    "floor division and modulo": lambda x, a, b, n: x * (b // 0.3) + b % -0.3,
    "rounding": lambda x, a, b, n: x * round(b, 1) + round(b),
    "an int beside integers": lambda x, a, b, n: x.int() * int(b) - math.floor(b),
    "an int as a threshold": lambda x, a, b, n: x.long() < math.ceil(b),
    "a comparison": lambda x, a, b, n: x * (a > b),
    "with an int that changes": lambda x, a, b, n: x * (a * n + b / n),
    "one that cancels, but for infinity": lambda x, a, b, n: x + (a - a),
    "made a tensor by the model": lambda x, a, b, n: x / torch.tensor(max(b, 0.1)),
    "returned": lambda x, a, b, n: (x / max(a, 1e-5), max(a, 1e-5), a * b, int(b), a > 1),
}
FIRST_PAIRS = [(0.7, 1.1), (1.3, 0.2), (0.9, 0.4), (2.1, 3.3)]
PAIRS = [(0.0, 2.5), (-1.7, 3.5), (1e-7, -0.6), (1e300, 0.0), (math.inf, -4.5), (-math.inf, 1.0), (0.35, 0.35)]


def assert_same(found, wanted):
    assert_close(found, wanted, equal_nan=True)
    if isinstance(wanted, tuple):
        assert [repr(each) for each in found[1:]] == [repr(each) for each in wanted[1:]]


@pytest.mark.parametrize("case", ARITHMETIC)
def test_any_arithmetic_among_numbers_is_done_before_the_replay(case, device):
    fn, x = ARITHMETIC[case], torch.tensor(ROW, device=device)
    fast = compiled(fn, cudagraph_mode="FULL", verify=True)
    for n, pair in enumerate(FIRST_PAIRS, 2):
        assert_same(fast(x, *pair, n), fn(x, *pair, n))
    before = cgbackend.stats()
    with counting() as steps:
        for n, pair in enumerate(PAIRS, 6):
            assert_same(fast(x, *pair, n), fn(x, *pair, n))
    after = cgbackend.stats()
    assert (steps, after.traces, after.captures) == ({"FULL": len(PAIRS)}, before.traces, before.captures)


def test_a_returned_float_that_never_changes(device):
    fast = compiled(lambda x, a, b: (x * a, b * 2), dynamic=True, cudagraph_mode="FULL")
    x = torch.tensor(ROW, device=device)
    with counting() as steps:
        for value in VALUES:
            assert_same(fast(x, value, 0.25), (x * value, 0.5))
    assert steps == {"NONE": 2, "FULL": 5}


def test_nan_gives_python_s_values(device):
    """`max` keeps its first argument, where torch's gives NaN. One NaN arises in the call, and one is given."""

    def fn(x, value):
        return x * max(0.5, value - value) + min(2.0, value)

    fast, x = compiled(fn, cudagraph_mode="FULL"), torch.tensor(ROW, device=device)
    with counting() as steps:
        for value in (*VALUES, math.inf, math.nan, math.nan):
            assert_close(fast(x, value), fn(x, value))
    assert steps["FULL"] == 6


class Sampler(torch.nn.Module):
    """With state that is written in place, as a decoder has, so that the default mode is FULL."""

    temperature = 1.0

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(1, 1, 8))

    def forward(self, x):
        self.total += x
        return (self.head(self.total) / max(self.temperature, 1e-5)).softmax(-1)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_a_decode_step_with_a_clamped_temperature(compiler, device):
    model, x = Sampler().to(device), torch.randn(1, 1, 8, device=device)
    plain, fast = copy.deepcopy(model), compiled(model, compiler=compiler)
    with counting() as steps:
        for value in (*VALUES, 0.0):
            model.temperature = plain.temperature = value
            assert_close((fast(x), model.total), (plain(x), plain.total))
    assert (steps, cgbackend.stats().traces) == ({"NONE": 3, "FULL": 5}, 3)


ERRORS = {
    "a division": (lambda value: 1 / value, 0.0, ZeroDivisionError),
    "a remainder": (lambda value: 5 % value, 0.0, ZeroDivisionError),
    "a root": (lambda value: math.sqrt(value + 2), -3.0, ValueError),
    "an int": (lambda value: int(value), math.inf, OverflowError),
}


@pytest.mark.parametrize("case", ERRORS)
def test_python_s_error_is_raised_and_the_next_call_replays(case, device):
    arithmetic, bad, error = ERRORS[case]
    total = torch.zeros(3, device=device)
    fast = compiled(lambda total, value: total.add_(arithmetic(value)), cudagraph_mode="FULL")
    for value in VALUES:
        fast(total, value)
    with counting() as steps:
        with pytest.raises(error):
            fast(total, bad)
        fast(total, 1.5)
    assert (steps, cgbackend.stats().traces) == ({"FULL": 1}, 3)
    assert_close(total, torch.full_like(total, sum(map(arithmetic, (*VALUES, 1.5)))))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="an older Dynamo cannot trace a division by zero")
def test_a_division_by_zero_that_the_model_catches():
    def fn(x, value):
        try:
            return x * (1 / value)
        except ZeroDivisionError:
            return x + 5

    fast, x = compiled(fn, cudagraph_mode="FULL"), torch.ones(3)
    with counting() as steps:
        for value in (*VALUES, 0.0):
            assert_close(fast(x, value), fn(x, value))
    assert steps["FULL"] >= 4


def test_a_float_times_a_length_has_the_real_length_in_a_padded_step(device):
    linear = torch.nn.Linear(8, 8, device=device)

    def fn(x, value):
        return linear(linear(x) * (value / math.sqrt(x.shape[0])))

    fast = compiled(fn, dynamic=True, cudagraph_capture_sizes=[16])
    with counting() as steps:
        for length, value in enumerate(VALUES, 9):
            x = torch.randn(length, 8, device=device)
            assert_close(fast(x, value), fn(x, value))
    assert (steps, cgbackend.stats().traces) == ({"NONE": 2, "PIECEWISE": 5}, 2)


@pytest.mark.inductor
def test_a_graph_that_runs_whole_follows_the_value():
    def fn(x, value):
        return x.as_strided((2,), (2,)) / max(value, 1e-5)

    fast, x = compiled(fn, compiler="inductor"), torch.randn(4)
    for value in VALUES:
        assert_close(fast(x, value), fn(x, value))
    assert cgbackend.stats().reasons == {Reason.RAW_STORAGE: len(VALUES)}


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


class Clamped(torch.nn.Linear):
    strength = 1.0

    def forward(self, x):
        return super().forward(x) / max(self.strength, 0.5)


@pytest.mark.parametrize("skip_guards", [False, True])
def test_a_runner_captures_ahead_for_every_value(skip_guards, device):
    model, x = Clamped(8, 8, device=device), torch.randn(3, 8, device=device)
    config = Config(compiler="eager", max_cudagraph_capture_size=4)
    runner = Runner(model, config, {"x": PerToken(torch.float32, 8)}, skip_guards=skip_guards)
    for model.strength in VALUES[:3]:
        runner.capture(progress=False)
    with counting() as steps:
        for model.strength in VALUES[3:]:
            for batch in (Batch(3, 3, True), Batch(3, 1)):
                assert_close(runner.run(batch, x=x), model(x))
    assert steps == {"FULL": 4, "PIECEWISE": 4}


def test_a_runner_does_not_multiply_a_float_by_a_padded_length(device):
    """The length comes in only once the float is an input, so the first traces have found the model safe to pad."""

    class ByLength(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * (self.strength * (x.shape[0] if self.by_length else 1))

    model, x = ByLength(8, 8, device=device), torch.randn(3, 8, device=device)
    runner = Runner(model, Config(compiler="eager"), {"x": PerToken(torch.float32, 8)})
    with counting() as steps:
        for turn, model.strength in enumerate(VALUES):
            model.by_length = turn >= 3
            assert_close(runner.run(Batch(3, 3, True), x=x), model(x))
    assert steps["FULL"] == 3 and cgbackend.stats().reasons[Reason.EXACT_SIZES]


def test_beside_a_tensor_subclass(device):
    scaled = weight(device)
    follow_the_values(lambda x, value: (x @ scaled) / max(value, 0.5), torch.randn(1, 8, device=device))


def test_a_saved_trace_does_its_arithmetic(device, tmp_path):
    x, traces = torch.randn(3, 8, device=device), []
    for values in (VALUES, (4.5, -3.0, 0.6)):
        model = Clamped(8, 8, device=device)
        runner = Runner(model, Config(compiler="eager", cache_dir=tmp_path), {"x": PerToken(torch.float32, 8)})
        with counting() as steps:
            for model.strength in values:
                assert_close(runner.run(Batch(3, 3, True), x=x), model(x))
        traces.append(cgbackend.stats().traces)
    assert (steps, traces[1]) == ({"NONE": 1, "FULL": 2}, traces[0])


def test_an_enabled_model_with_a_float_in_each_layer(device):
    def steer(module, args, out):
        return out * min(module.strength, 1.5)

    plain = tiny_model(layers=3, device=device)
    for layer in plain.model.layers:
        layer.mlp.register_forward_hook(steer)
        layer.mlp.strength = 1.0
    model = cgbackend.enable(copy.deepcopy(plain), compiler="eager")
    for turn, value in enumerate(VALUES):
        for each in (model, plain):
            for depth, layer in enumerate(each.model.layers):
                layer.mlp.strength = value + depth / 4
        before = cgbackend.stats()
        if turn == 3:
            cgbackend.warm_up(model, max_batch_size=1, max_length=16)
        steps = generate_unwatched(model, plain, prompts(5, device=device))[1]
        if turn > 3:
            assert steps == {"PIECEWISE": 1, "FULL": 5}
            assert (cgbackend.stats().traces, cgbackend.stats().captures) == (before.traces, before.captures)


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
