"""`enable` and `disable`."""

import copy
import gc
import inspect
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, CompileConfig, DynamicCache, StaticCache

import cgbackend
from cgbackend import _torch
from cgbackend.integrations.transformers import disable, enable
from cgbackend.integrations.transformers.static_cache import exchange, memory
from tests.helpers import counting, tiny_model
from tests.models.compare import CACHE_NAME, cache_of, generate_both, generate_unwatched, prompts, state, twins
from tests.models.families import FAMILIES, WINDOW
from tests.models.untraced import static_steps, watch_caches

pytestmark = pytest.mark.usefixtures("shared_traces")


def test_fifty_varied_calls_stay_under_the_recompile_limit(device):
    model, plain = twins(device)
    rng = random.Random(0)
    calls = [prompts(1, batch, device=device) for batch in (1, 3)]
    while len(calls) < 50:
        length, batch = rng.randrange(2, rng.choice([40, 400])), rng.choice([1, 1, 2, 3, 4, 5, 8])
        calls.append(prompts(length, batch, rng.randrange(length) if batch > 1 and rng.random() < 0.7 else 0, device))
    given_up, limit = _torch.frames_given_up(), torch._dynamo.config.recompile_limit

    for inputs in calls:
        assert "uncompiled" not in generate_both(model, plain, inputs, max_new_tokens=4).modes
    first = cgbackend.stats()
    assert _torch.frames_given_up() == given_up
    assert first.traces <= 7
    assert torch._dynamo.config.recompile_limit == limit

    with counting() as steps:
        for inputs in calls:
            generate_both(model, plain, inputs, max_new_tokens=4)
    again = cgbackend.stats()
    assert (again.traces, again.compiles) == (first.traces, first.compiles)
    assert steps["FULL"] > 0.9 * 50 * 3


def test_later_calls_replay_the_first_call_s_graph(device, monkeypatch):
    monkeypatch.setattr(exchange, "MIN_CAPACITY", 16)
    monkeypatch.setattr(exchange, "LOOK_AHEAD", 8)
    model, plain = twins(device, layers=2)

    def run(length, **settings):
        return generate_both(model, plain, prompts(length, batch=2, padding=1, device=device), **settings)

    assert run(5).modes == ["NONE", "NONE", "FULL", "FULL", "FULL", "FULL"]
    assert run(7).modes == ["PIECEWISE", *["FULL"] * 5]
    before = cgbackend.stats()
    assert run(6, do_sample=True, temperature=2.0).modes == ["PIECEWISE", *["FULL"] * 5]
    assert generate_both(model, plain, prompts(6, padding=1, device=device), num_beams=2).decode == {"FULL": 5}
    assert cgbackend.stats().captures == before.captures

    # The cache grows twice, to 32 and to 64, and each size warms up once.
    assert run(6, max_new_tokens=40).decode == {"FULL": 37, "NONE": 2}
    assert cgbackend.stats().traces == before.traces == 2

    with counting() as steps:
        model(**prompts(5, device=device))
    assert not steps


def test_transformers_does_not_compile_on_top(device):
    model, plain = twins(device)

    def refuse(gm, inputs, **kwargs):
        raise AssertionError("transformers compiled the model")

    config = CompileConfig(backend=refuse)
    config._compile_all_devices = True
    inputs, given = prompts(5, device=device), {CACHE_NAME: StaticCache(model.config, 16)}
    with counting() as steps:
        actual = model.generate(**inputs, **given, max_new_tokens=6, compile_config=config)
    assert torch.equal(actual, plain.generate(**inputs, max_new_tokens=6))
    assert steps == {"NONE": 2, "FULL": 4}


def test_a_prompt_with_an_image_runs_uncompiled_and_its_decode_is_full(device):
    text = tiny_model(layers=1).config.to_dict()
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 8, "model_type": "clip_vision_model"}
    config = AutoConfig.for_model("llava", text_config=text, vision_config=vision, image_token_index=1)
    plain = AutoModelForImageTextToText.from_config(config).to(device).eval()
    model = enable(copy.deepcopy(plain), compiler="eager")
    for _ in range(2):
        inputs = prompts(8, device=device) | {"pixel_values": torch.randn(1, 3, 16, 16, device=device)}
        inputs["input_ids"][:, 2:6] = 1
        steps = generate_both(model, plain, inputs)
    assert steps.modes == ["uncompiled", *["FULL"] * 5]


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].kind != "flex attention"])
def test_exchanging_caches_keeps_each_family_s_results(name, device, untraced):
    plain = FAMILIES[name].build(device)
    model = enable(copy.deepcopy(plain))
    generate_both(model, plain, prompts(5, batch=2, padding=2, device=device), max_new_tokens=WINDOW)
    generate_unwatched(model, plain, prompts(5, device=device), max_new_tokens=WINDOW, output_logits=True)


def test_the_cache_ends_with_the_table_of_positions(untraced):
    model, plain = twins(family="gpt2", max_position_embeddings=12)
    caches = watch_caches(model)
    generate_both(model, plain, prompts(4), max_new_tokens=9)
    assert static_steps(caches) == [False, *[True] * 8]


@pytest.mark.parametrize(
    "settings",
    [
        {"cache_implementation": "dynamic"},
        {"use_cache": False},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_requests_that_keep_the_ordinary_cache(settings, untraced):
    model, plain = twins(attn_implementation="eager")
    caches = watch_caches(model)
    generate_both(model, plain, prompts(5), **settings)
    assert not any(static_steps(caches))


def test_guidance_keeps_its_own_cache_apart(untraced):
    model, plain = twins()
    generate_both(model, plain, prompts(5), guidance_scale=2.0)


def test_a_returned_cache_is_the_caller_s_and_can_be_continued(untraced):
    model, plain = twins()
    inputs = prompts(5)
    first = model.generate(**inputs, max_new_tokens=4, return_dict_in_generate=True)
    cache = cache_of(first)
    assert type(cache) is DynamicCache
    kept = copy.deepcopy(state(cache))
    model.generate(**prompts(7), max_new_tokens=4)
    torch.testing.assert_close(state(cache), kept, atol=0, rtol=0)

    caches = watch_caches(model)
    name = next(name for name, value in first.items() if value is cache)
    continued = model.generate(first.sequences, max_new_tokens=4, **{name: cache})
    assert all(static_steps(caches))
    assert type(cache) is DynamicCache
    assert cache.get_seq_length() == 12
    assert torch.equal(continued, plain.generate(**inputs, max_new_tokens=8))


def test_a_call_full_of_nan_leaves_nothing_for_the_next(untraced):
    model, plain = twins()
    model.generate(inputs_embeds=torch.full((1, 20, 64), torch.nan), max_new_tokens=3)
    generate_both(model, plain, prompts(4))


def test_a_failed_call_and_a_change_of_type_or_mode_leave_it_working(untraced):
    model, plain = twins()

    def interrupt(ids, scores):
        if ids.shape[1] > 6:
            raise KeyboardInterrupt
        return scores

    with torch.inference_mode(), pytest.raises(KeyboardInterrupt):
        model.generate(**prompts(5), max_new_tokens=6, logits_processor=[interrupt])
    generate_both(model, plain, prompts(4))
    generate_both(model.double(), plain.double(), prompts(4))


def test_threads_never_share_a_cache(device):
    model, plain = twins(device)
    generate_both(model, plain, prompts(5, device=device))
    in_step = threading.Barrier(2, timeout=60)

    def wait(ids, scores):
        in_step.wait()
        return scores

    def run(inputs):
        return model.generate(**inputs, max_new_tokens=8, logits_processor=[wait])

    calls = [prompts(length, device=device) for length in (4, 7)]
    with counting() as steps, ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run, calls))
    for inputs, result in zip(calls, results, strict=True):
        assert torch.equal(result, plain.generate(**inputs, max_new_tokens=8))
    assert steps["FULL"] == 13  # the second cache warms up once


def test_another_thread_s_compilation_changes_nothing(device):
    model, plain = twins(device, "mistral", sliding_window=16)
    inputs = prompts(5, device=device)
    generate_both(model, plain, inputs, max_new_tokens=24)
    compiling, finish = threading.Event(), threading.Event()

    def slow_backend(gm, example_inputs):
        compiling.set()
        assert finish.wait(60)
        return gm

    other = threading.Thread(target=torch.compile(lambda x: x + 1, backend=slow_backend), args=(torch.ones(1),))

    def compile_during_four_steps(ids, scores):
        if ids.shape[1] == 8:
            other.start()
            assert compiling.wait(60)
        if ids.shape[1] == 12:
            finish.set()
            other.join()
        return scores

    settings = {"max_new_tokens": 24, "return_dict_in_generate": True}
    with counting() as steps:
        actual = model.generate(**inputs, **settings, logits_processor=[compile_during_four_steps])
    expected = plain.generate(**inputs, **settings)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(state(cache_of(actual)), state(cache_of(expected)), atol=1e-4, rtol=1e-4)
    assert steps["FULL"] == 23


def test_three_cold_requests_in_three_threads(device):
    model, plain = twins(device, "mistral", sliding_window=16)
    calls = [prompts(length, device=device) for length in (4, 7, 20)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda inputs: model.generate(**inputs, max_new_tokens=24), calls))
    for inputs, result in zip(calls, results, strict=True):
        assert torch.equal(result, plain.generate(**inputs, max_new_tokens=24))


def test_kept_memory_is_bounded_and_disable_frees_it(untraced, monkeypatch):
    model, _ = twins()
    monkeypatch.setitem(memory.ALWAYS_AMPLE, "cpu", 2**18)
    caches = watch_caches(model)

    def storage_after(batch):
        model.generate(**prompts(4, batch), max_new_tokens=3)
        storage = weakref.ref(caches[-1].layers[0].keys.untyped_storage())
        caches.clear()
        return storage

    small, larger = storage_after(1), storage_after(2)
    assert small() is None
    assert storage_after(1)() is larger() is not None
    assert storage_after(64)() is None  # it is large
    last = storage_after(1)
    disable(model)
    gc.collect()
    assert last() is None


def test_disable_restores_the_model():
    model = tiny_model(layers=1)
    before, signature = dict(vars(model)), inspect.signature(model.forward)
    enable(enable(model, cgbackend.Config(compiler="eager")), cudagraph_mode="PIECEWISE")
    assert inspect.signature(model.forward) == signature
    disable(model)
    disable(model)
    assert vars(model).keys() == before.keys()
    model.generate(**prompts(5), max_new_tokens=3)
    assert cgbackend.stats().traces == 0


def test_options_reach_the_backend():
    model, plain = twins()
    enable(model, cgbackend.Config(compiler="eager", cudagraph_mode="NONE"), cudagraph_mode="PIECEWISE")
    assert generate_both(model, plain, prompts(5)).decode == {"NONE": 1, "PIECEWISE": 4}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_a_plain_model_with_its_own_weights(duplicate):
    model, _ = twins()
    other, expected = duplicate(model), tiny_model(layers=1, seed=1)
    other.load_state_dict(expected.state_dict())
    assert set(generate_both(other, expected, prompts(5)).modes) == {"uncompiled"}


def test_bad_input_is_refused_before_anything_changes():
    model = tiny_model(layers=1)
    with pytest.raises(ValueError, match="did you mean cudagraph_mode"):
        enable(model, cudagraph_mod="FULL")
    with pytest.raises(TypeError, match="Config"):
        enable(model, ["compiler", "eager"])
    with pytest.raises(TypeError, match="pass the model inside it"):
        enable(torch.compile(model, backend="cgbackend"))
    assert "generate" not in vars(model)
