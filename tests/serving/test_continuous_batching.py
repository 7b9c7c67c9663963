import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cgbackend
from cgbackend import Config
from cgbackend.integrations.paged import PagedModel
from examples import continuous_batching
from examples.continuous_batching import Engine
from examples.paging import Request
from tests.helpers import SMOL, tiny_model
from tests.serving.workload import LENGTHS, Uncaptured, assert_same_caches, generated, modes, random_requests, record

# cudagraph_mode -> (a decode's mode, any other step's)
MODES = {
    "NONE": ("NONE", "NONE"),
    "PIECEWISE": ("PIECEWISE", "PIECEWISE"),
    "FULL": ("FULL", "FULL"),
    "FULL_DECODE_ONLY": ("FULL", "NONE"),
    "FULL_AND_PIECEWISE": ("FULL", "PIECEWISE"),
}
TEXT = (
    "The lighthouse keeper climbed the stairs every evening, counted the ships that passed the northern rocks, and "
    "wrote their names in a book. One winter a storm carried away the roof, and the people of the village came to "
    "help him. They brought timber, rope and bread, and worked for nine days until the lamp was burning again."
)


def tiny_engine(model, max_step_tokens=None, skip_guards=False, **options):
    """Its cache is too small for every request at once, so blocks are reused and requests wait."""
    config = Config(**{"compiler": "eager", "max_cudagraph_capture_size": 16, "max_num_seqs": 6} | options)
    return Engine(PagedModel(model, 24, 4), config, 52, max_step_tokens, skip_guards=skip_guards)


def uncaptured_run(model, requests, max_step_tokens=None):
    engine = tiny_engine(model, max_step_tokens)
    engine.runner = Uncaptured(engine.model)
    engine.generate(requests)
    return engine.model


def serve_captured(engine, requests):
    """Returns the steps, having checked that none of them traced, compiled or captured."""
    engine.runner.capture(progress=False)
    before, steps = cgbackend.stats(), record(engine.runner)
    engine.generate(requests)
    after = cgbackend.stats()
    assert (after.traces, after.compiles, after.captures) == (before.traces, before.compiles, before.captures)
    return steps


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_gives_the_tokens_of_generate_and_the_uncaptured_cache(device, mode):
    model, requests = tiny_model(device=device), random_requests()
    engine = tiny_engine(model, cudagraph_mode=mode)
    steps = serve_captured(engine, requests)

    assert [request.output for request in requests] == [generated(model, request) for request in requests]
    assert_same_caches(engine.model, uncaptured_run(model, random_requests()))
    assert (modes(steps, decode=True), modes(steps, decode=False)) == tuple({name} for name in MODES[mode])
    assert any(step.batch.num_reqs > 2 and not step.batch.uniform_decode for step in steps)
    assert any(step.batch.num_reqs == 3 and step.batch.uniform_decode for step in steps)  # padded to 4


def test_lazy_capture_with_skipped_guards_and_oversize_steps(device):
    model, requests = tiny_model(device=device), random_requests()
    engine = tiny_engine(model, max_step_tokens=24, skip_guards=True)
    steps = record(engine.runner)

    assert engine.generate(requests) == [generated(model, request) for request in requests]
    assert_same_caches(engine.model, uncaptured_run(model, random_requests(), 24))
    assert {step.mode for step in steps if step.batch.num_tokens > 16} == {"NONE"}
    assert (modes(steps, decode=True), modes(steps, decode=False)) == ({"NONE", "FULL"}, {"NONE", "PIECEWISE"})


@pytest.mark.slow
@pytest.mark.inductor
def test_generated_code_is_all_compiled_by_capture(device):
    model, requests = tiny_model(device=device), random_requests()
    engine = tiny_engine(model, compiler="inductor")
    steps = serve_captured(engine, requests)

    assert [request.output for request in requests] == [generated(model, request) for request in requests]
    assert_same_caches(engine.model, uncaptured_run(model, random_requests()), 1e-3)
    assert (modes(steps, decode=True), modes(steps, decode=False)) == ({"FULL"}, {"PIECEWISE"})


@pytest.mark.hub
def test_sixteen_smollm2_requests_equal_generate_and_need_nothing_after_capture(device):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).to(device)
    text = AutoTokenizer.from_pretrained(SMOL).encode(TEXT)
    requests = [
        Request(text[index : index + length], 4 + index % 5, arrival=index + index // 4 * 3)
        for index, length in enumerate(LENGTHS)
    ]
    assert len({len(request.prompt) for request in requests}) == 16
    config = Config(compiler="eager", cudagraph_capture_sizes=[2, 8, 32], max_num_seqs=8)
    steps = serve_captured(Engine(PagedModel(model, 24), config, 48), requests)

    assert [request.output for request in requests] == [generated(model, request) for request in requests]
    assert (modes(steps, decode=True), modes(steps, decode=False)) == ({"FULL"}, {"PIECEWISE"})


def test_all_default_sizes_need_little_more_pool_than_the_largest(device, record_property):
    def pool_bytes(**options):
        cgbackend.reset()
        paged = PagedModel(tiny_model(device=device), 8)
        runner = cgbackend.Runner(paged, Config(compiler="eager", **options), paged.inputs(2))
        report = runner.capture(progress=False)
        assert report.graphs > len(runner.config.sizes) * 3
        return report.pool_bytes

    largest, every = pool_bytes(cudagraph_capture_sizes=[512]), pool_bytes()
    record_property("pool_ratio", every / largest)
    assert 0 < every <= 1.5 * largest


def test_a_stop_token_ends_a_request_and_frees_its_blocks():
    model, request = tiny_model(), Request([5, 6, 7], 8)
    request.stop_tokens = [generated(model, request)[2]]
    engine = tiny_engine(model)
    engine.runner = Uncaptured(engine.model)
    assert engine.generate([request]) == [generated(model, request)]
    assert len(request.output) <= 3
    assert sorted(engine.pages.free) == list(range(24))


def test_a_request_that_cannot_be_served_is_refused():
    engine = tiny_engine(tiny_model())
    with pytest.raises(ValueError, match="53 positions, but max_len is 52"):
        engine.add(Request([1] * 50, 3))
    with pytest.raises(ValueError, match="multimodal"):
        engine.add(Request([1], 3, multimodal={0: torch.zeros(64)}))
    with pytest.raises(ValueError, match="needs 25 blocks, but the cache has 24"):
        Engine(engine.model, Config(), 100)


@pytest.mark.slow
@pytest.mark.hub
def test_the_command(capsys):
    continuous_batching.main(["--compiler", "eager", "--max-new-tokens", "4", "One, two, three,"])
    assert "four" in capsys.readouterr().out
    assert cgbackend.stats().steps == {"FULL": 3, "PIECEWISE": 1, "NONE": 0}
