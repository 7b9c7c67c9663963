"""What one model does, and what is done to it, leaves another alone."""

import io

import pytest
import torch

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner, StrictError
from tests.helpers import compiled, counting, tiny_model
from tests.models.compare import generate_unwatched, prompts, twins

pytestmark = pytest.mark.usefixtures("shared_traces")

NO_ROOM = "a strict model's graphs leave no room within this one's limits"


def linear_runner(**options):
    config = Config(compiler="eager", cudagraph_capture_sizes=[2, 4], progress=False, **options)
    return Runner(torch.nn.Linear(4, 4), config, {"input": PerToken(torch.float32, 4)})


def step(runner, tokens=2):
    return runner.run(Batch(tokens, tokens, True), input=torch.randn(tokens, 4))


@pytest.mark.parametrize("limit", [{"max_graphs": 2}, {"max_graph_bytes": 12_000}], ids=lambda limit: next(iter(limit)))
def test_one_model_s_limit_never_evicts_what_a_strict_one_has_warmed_up(limit):
    strict = linear_runner(strict=True)
    strict.capture()
    before, linear, x = cgbackend.stats(strict), torch.nn.Linear(4, 4), torch.randn(2, 4)
    other = compiled(linear, **limit)
    for _ in range(3):
        torch.testing.assert_close(other(x), linear(x))
    assert cgbackend.stats(linear).steps == {"FULL": 0, "PIECEWISE": 0, "NONE": 3}
    assert cgbackend.stats(linear).reasons[NO_ROOM] >= 2
    with counting() as steps:
        step(strict)
    after = cgbackend.stats(strict)
    assert (steps, after.captures, after.evictions) == ({"FULL": 1}, before.captures, 0)


def test_equal_options_under_torch_compile_do_not_make_two_models_one():
    first, second, x = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.randn(2, 4)
    warm, late = (compiled(model, strict=True, max_graphs=1) for model in (first, second))
    with cgbackend.warming_up():
        warm(x)
        with pytest.raises(StrictError, match=NO_ROOM):
            late(x)
    with counting() as steps:
        torch.testing.assert_close(warm(x), first(x))
    assert (steps, cgbackend.stats(first).evictions) == ({"PIECEWISE": 1}, 0)


def test_preparing_says_so_if_a_strict_model_leaves_no_room():
    strict = linear_runner(strict=True)
    strict.capture()
    taken = cgbackend.stats().live_graphs
    with pytest.raises(StrictError, match=NO_ROOM):
        linear_runner(strict=True, max_graphs=taken).capture()
    with pytest.raises(ValueError, match="do not all fit"):
        linear_runner(strict=True, max_graphs=taken + 1).capture()
    model = cgbackend.enable(tiny_model(layers=1), compiler="eager", max_graphs=taken)
    with pytest.raises(ValueError, match=NO_ROOM):
        cgbackend.warm_up(model, max_batch_size=1, max_length=2)


def test_a_limit_still_evicts_the_graphs_of_a_model_that_is_not_strict():
    relaxed, other = linear_runner(), linear_runner(max_graphs=2)
    relaxed.capture()
    for _ in range(2):
        step(other)
    assert cgbackend.stats(other).steps["FULL"] == 1
    assert cgbackend.stats(relaxed).evictions > 0


def test_building_another_kind_of_model_costs_a_strict_one_nothing():
    model, inputs = cgbackend.enable(tiny_model(layers=1), compiler="eager", strict=True), prompts(4)
    with cgbackend.warming_up():
        expected = model.generate(**inputs, max_new_tokens=3)
    type("AnotherKind", (type(model.model),), {})(model.config)
    with counting() as steps:
        assert torch.equal(model.generate(**inputs, max_new_tokens=3), expected)
    assert steps == {"PIECEWISE": 1, "FULL": 2}


def first_break(module, args):
    torch._dynamo.graph_break()


def second_break(module, args):
    torch._dynamo.graph_break()


def test_a_strict_error_names_its_own_model_s_line():
    first, second = (cgbackend.enable(tiny_model(layers=1), compiler="eager", strict=True) for _ in range(2))
    first.model.norm.register_forward_pre_hook(first_break)
    second.model.norm.register_forward_pre_hook(second_break)

    def error(model):
        with cgbackend.warming_up(), pytest.raises(StrictError) as raised:
            model.generate(**prompts(4), max_new_tokens=2)
        return str(raised.value)

    for model, hook in ((second, second_break), (first, first_break), (second, second_break)):
        assert f"Where: tests/service/test_two_models.py:{hook.__code__.co_firstlineno + 1}:" in error(model)


class Reads(torch.nn.Linear):
    def forward(self, input):
        return super().forward(input) * self.bias.sum().item()


class AlsoReads(torch.nn.Linear):
    def forward(self, input):
        return super().forward(input) + self.bias.sum().item()


def test_a_strict_runner_s_error_names_its_own_line():
    inputs, runners = {"input": PerToken(torch.float32, 4)}, []
    for kind, strict in ((Reads, True), (AlsoReads, False)):
        runners.append(Runner(kind(4, 4), Config(compiler="eager", strict=strict), inputs))
    for runner in (*runners, runners[0]):
        try:
            with torch._dynamo.config.patch(capture_scalar_outputs=True), cgbackend.warming_up():
                step(runner)
        except StrictError as error:
            message = str(error)
    assert f"test_two_models.py:{Reads.forward.__code__.co_firstlineno + 1}" in message


class Branches(torch.nn.Linear):
    mine = "as traced"

    def forward(self, input):
        return super().forward(input) * (len(self.mine) if self.is_first else 2)


def test_under_torch_compile_a_strict_error_names_its_own_model_s_change():
    models, x = [Branches(4, 4), Branches(4, 4)], torch.randn(2, 4)
    models[0].is_first, models[1].is_first = True, False
    first, second = (compiled(model, strict=True) for model in models)
    with cgbackend.warming_up():
        first(x), second(x)
    models[0].mine = "changed"
    with pytest.raises(StrictError, match=r"Cause: [^#]*mine"):
        first(x)


@pytest.mark.parametrize("free", [cgbackend.release, cgbackend.reset])
def test_models_that_share_their_first_layer_stay_apart(free):
    shared, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    target, draft = (torch.nn.Sequential(shared, torch.nn.Linear(4, 4)) for _ in range(2))
    calls = [compiled(model) for model in (target, draft)]
    for call in (*calls, *calls):
        call(x)
    free(target)
    assert [cgbackend.stats(model).live_graphs for model in (target, draft)] == [0, 1]
    with counting() as steps:
        torch.testing.assert_close(calls[1](x), draft(x))
    assert steps == {"PIECEWISE": 1}
    assert cgbackend.stats(draft).steps == {"FULL": 0, "PIECEWISE": 2, "NONE": 1}


def explained(of):
    cgbackend.explain(of, file := io.StringIO())
    return file.getvalue()


def test_reports_are_about_the_one_that_is_given(tmp_path):
    (model, _), runner = twins(), linear_runner()
    model.generate(**prompts(7), max_new_tokens=4, cache_implementation="dynamic")
    for _ in range(4):
        step(runner, 3)
    assert "Steps: 3 FULL, 0 PIECEWISE, 1 NONE" in explained(runner)
    assert explained(torch.nn.Linear(4, 4)).startswith("No step of this model has run")
    assert "growing cache" in explained(model) and "growing cache" not in explained(runner)
    assert "Runner" not in explained(model).partition("Traces:")[2] and "a Runner's model" in explained(None)
    assert [cgbackend.suggest_sizes(3, of) for of in (model, runner, None)] == [[7], [3], [3, 7]]
    for of, panels in ((model, [False, True]), (runner, [True, False]), (None, [True, True])):
        cgbackend.draw(tmp_path / "picture.svg", of)
        assert [name in (tmp_path / "picture.svg").read_text() for name in ("Runner", "forward")] == panels


@pytest.mark.parametrize("free", [cgbackend.release, cgbackend.reset])
def test_freeing_one_leaves_the_other(free):
    (model, plain), (other, other_plain), runner = twins(), twins(), linear_runner()
    inputs = prompts(5)
    for _ in range(2):
        generate_unwatched(model, plain, inputs)
        generate_unwatched(other, other_plain, inputs)
        step(runner)
    before = [cgbackend.stats(each) for each in (model, other, runner)]
    free(model)
    assert cgbackend.stats(model).live_graphs == 0
    assert cgbackend.stats(model).captures == (before[0].captures if free is cgbackend.release else 0)
    assert [cgbackend.stats(each) for each in (other, runner)] == before[1:]
    assert generate_unwatched(other, other_plain, inputs)[1] == {"PIECEWISE": 1, "FULL": 5}
    assert cgbackend.stats(other).captures == before[1].captures
    assert generate_unwatched(model, plain, inputs)[1] == {"NONE": 2, "FULL": 4}
    for each in (model, other, runner):
        free(each)
    assert cgbackend.stats().graph_bytes == 0


def test_the_process_goes_on_counting_a_model_that_is_gone():
    for _ in range(3):
        step(linear_runner())
    assert cgbackend.stats().steps["NONE"] == 3


@pytest.mark.parametrize(
    ("function", "mistake"), [(cgbackend.explain, 3), (cgbackend.release, "model"), (cgbackend.reset, "model")]
)
def test_anything_else_is_an_error(function, mistake):
    with pytest.raises(TypeError, match="a model or a Runner"):
        function(mistake)
