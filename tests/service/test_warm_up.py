"""After `warm_up`, no request within its bounds traces, compiles or captures."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer, StoppingCriteriaList

import cgbackend
from cgbackend.integrations.transformers import enable, warm_up
from tests.helpers import counting, save_tiny_model, tiny_model
from tests.models.compare import generate_unwatched, prompts

pytestmark = pytest.mark.usefixtures("shared_traces")


def preparations():
    now = cgbackend.stats()
    return now.traces, now.compiles, now.captures


def enabled_twins(device="cpu", family="llama", changes=None, **options):
    model, plain = (tiny_model(family, 1, device=device, **changes or {}) for _ in range(2))
    return enable(model, **{"compiler": "eager", "strict": True} | options), plain


def serve(model, plain, requests, **settings):
    """Each request is a batch size, a length, a padding and a number of new tokens. All its steps must replay."""
    before = preparations()
    for batch, length, padding, new in requests:
        inputs = prompts(length, batch, min(padding, length - 1), plain.device)
        _, steps = generate_unwatched(model, plain, inputs, max_new_tokens=new, output_logits=True, **settings)
        assert steps == +type(steps)(PIECEWISE=1, FULL=new - 1), (batch, length, padding, new)
        tokens = model.generate(**inputs, max_new_tokens=new, **settings)  # greedy search then chooses in its graph
        assert tokens.shape[1] == length + new
        assert preparations() == before, (batch, length, padding, new)


def test_every_batch_length_and_padding(device):
    model, plain = enabled_twins(device)
    report = warm_up(model, max_batch_size=3, max_length=12)
    assert report.graphs == cgbackend.stats().captures > 0
    assert not any(cgbackend.stats().steps.values())
    lengths = range(1, 10) if device.type == "cpu" else (1, 2, 9)
    serve(model, plain, itertools.product((1, 2, 3), lengths, (0, 1), [3]))
    serve(model, plain, [(3, 11, 10, 1), (1, 1, 0, 11)])
    assert not cgbackend.stats().reasons.keys() - {"warm-up"}


@pytest.mark.inductor
def test_through_inductor_in_bfloat16():
    model, plain = enabled_twins(compiler="inductor")
    model.bfloat16(), plain.bfloat16()
    warm_up(model, max_batch_size=2, max_length=40)
    before = preparations()
    for batch, length, padding in itertools.product((1, 2), (1, 2, 3, 8, 17, 33, 37), (0, 1)):
        inputs = prompts(length, batch, min(padding, length - 1))
        with counting() as steps:
            found = model.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
        assert steps == {"PIECEWISE": 1, "FULL": 2}
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1)
        expected = plain(found.sequences[:, :-1], mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
        assert (torch.stack(found.logits, 1) - expected[:, -3:]).norm() < 0.05 * expected[:, -3:].norm()
    assert preparations() == before


def test_every_size_of_cache_and_prompts_beyond_the_largest_capture_size():
    model, plain = enabled_twins(max_cudagraph_capture_size=16)
    warm_up(model, max_batch_size=2, max_length=600)
    before = preparations()
    for batch, length, new in [(1, 250, 20), (2, 590, 10), (2, 17, 3), (1, 500, 3), (2, 254, 2)]:
        _, steps = generate_unwatched(model, plain, prompts(length, batch, 2), max_new_tokens=new, tolerance=1e-3)
        assert steps == {"NONE": 1, "FULL": new - 1}
    assert preparations() == before


def test_each_kind_of_search_stays_covered():
    model, plain = enabled_twins()
    kinds = [{"do_sample": True, "top_k": 5}, {"num_beams": 2}, {"repetition_penalty": 1.3}]
    for settings in kinds:
        warm_up(model, max_batch_size=2, max_length=12, **settings)
    for settings in kinds:
        serve(model, plain, itertools.product((1, 2), (1, 2, 7), (0, 1), [3]), **settings)


def test_the_default_warm_up_covers_sampling():
    model, plain = enabled_twins()
    warm_up(model, max_batch_size=2, max_length=12, do_sample=False, temperature=0.0)
    serve(model, plain, itertools.product((1, 2), (1, 7), (0, 1), [3]), do_sample=True, top_p=0.9)


@pytest.mark.inductor
def test_after_a_sampled_example_a_choice_outside_the_graph_needs_only_a_capture():
    model, plain = enabled_twins(compiler="inductor")
    inputs = prompts(5)
    with cgbackend.warming_up():
        model.generate(**inputs, max_new_tokens=4, do_sample=True)
    before = preparations()
    _, steps = generate_unwatched(model, plain, inputs, do_sample=True, output_scores=True)
    assert steps == {"PIECEWISE": 1, "NONE": 1, "FULL": 4} and preparations()[:2] == before[:2]


def test_a_sliding_window():
    model, plain = enabled_twins(family="mistral", changes={"sliding_window": 8})
    warm_up(model, max_batch_size=2, max_length=100)
    serve(model, plain, [*itertools.product((1, 2), (1, 2, 7, 8, 9, 30), (0, 1), [4]), (2, 5, 1, 90)])


def test_user_code_and_prompts_that_are_slices():
    model, plain = enabled_twins()
    warm_up(model, max_batch_size=2, max_length=12)
    before, ids = preparations(), prompts(20, 2)["input_ids"]
    never = StoppingCriteriaList([lambda ids, scores: torch.zeros(len(ids), dtype=torch.bool)])
    for part, more in itertools.product(
        (ids[:1, :5], ids[:, 3:4], ids[:, ::4], ids[1:, -1:], ids.T[:1].T[:1]), ({}, {"stopping_criteria": never})
    ):
        assert torch.equal(*(each.generate(part, max_new_tokens=3, **more) for each in (model, plain)))
    assert preparations() == before
    assert cgbackend.stats().steps == {"FULL": 20, "PIECEWISE": 10, "NONE": 0}


@pytest.mark.parametrize(
    ("family", "changes"),
    [("mixtral", {"num_local_experts": 4}), ("lfm2", {"layer_types": ["conv", "full_attention"]})],
)
def test_a_one_token_prompt_is_no_decode_step(family, changes):
    model, plain = tiny_model(family, **changes), tiny_model(family, **changes)
    warm_up(enable(model, compiler="eager", strict=True), max_batch_size=1, max_length=8)
    serve(model, plain, [(1, 1, 0, 3), (1, 1, 0, 3), (1, 4, 0, 3)])


def test_settings_that_only_end_a_call_need_no_warm_up_of_their_own(tmp_path):
    model, plain = enabled_twins()
    warm_up(model, max_batch_size=1, max_length=12)
    before, inputs = preparations(), prompts(4)
    third = plain.generate(**inputs, max_new_tokens=3)[0, -1].item()
    stops = [{"eos_token_id": eos} for eos in (third, [1, third], [1, 2, third])]
    tokenizer = AutoTokenizer.from_pretrained(save_tiny_model(tmp_path))
    tokenizer.add_tokens("abcdef")  # transformers' stop strings need this word
    stops.append({"stop_strings": [f"[w{third}]"], "tokenizer": tokenizer})
    for settings in stops:
        found = model.generate(**inputs, max_new_tokens=8, **settings)
        assert torch.equal(found, plain.generate(**inputs, max_new_tokens=8, **settings))
        assert found.shape[1] < 12
    assert preparations() == before
    assert cgbackend.stats().steps["NONE"] == 0


def test_threads_each_have_their_graphs():
    model, plain = enabled_twins()
    warm_up(model, max_batch_size=1, max_length=12, threads=3)
    before, barrier = preparations(), threading.Barrier(3, timeout=60)

    def in_step(ids, scores):
        barrier.wait()
        return scores

    inputs = [prompts(length) for length in (1, 4, 7)]
    with ThreadPoolExecutor(3) as pool:
        found = list(
            pool.map(lambda each: model.generate(**each, max_new_tokens=4, logits_processor=[in_step]), inputs)
        )
    assert all(
        torch.equal(tokens, plain.generate(**each, max_new_tokens=4))
        for tokens, each in zip(found, inputs, strict=True)
    )
    assert preparations() == before
    assert cgbackend.stats().steps == {"FULL": 9, "PIECEWISE": 3, "NONE": 0}


def test_a_larger_request_leaves_the_warm_graphs_alone():
    model, plain = enabled_twins(strict=False)
    warm_up(model, max_batch_size=2, max_length=12)
    generate_unwatched(model, plain, prompts(300, 5))
    serve(model, plain, [(2, 5, 1, 3), (1, 1, 0, 3)])


def test_warming_up_again_after_release():
    model, plain = enabled_twins()
    warm_up(model, max_batch_size=1, max_length=8)
    cgbackend.release()
    warm_up(model, max_batch_size=1, max_length=8)
    serve(model, plain, [(1, 5, 1, 3), (1, 1, 0, 3)])


def test_it_fills_cache_dir(tmp_path):
    warm_up(enabled_twins(cache_dir=tmp_path)[0], max_batch_size=2, max_length=12)
    cgbackend.reset()
    model, plain = enabled_twins(cache_dir=tmp_path)
    warm_up(model, max_batch_size=2, max_length=12)
    assert cgbackend.stats().traces == 0
    serve(model, plain, [(2, 5, 1, 3), (1, 1, 0, 3)])


def test_fewer_sizes_are_captured_where_all_would_pass_max_graphs():
    model, plain = enabled_twins(max_graphs=60)
    warm_up(model, max_batch_size=2, max_length=200)
    assert cgbackend.stats().live_graphs <= 60
    serve(model, plain, itertools.product((1, 2), (1, 9, 77, 190), (0, 1), [2]))


def test_bounds_that_do_not_fit_are_an_error():
    model, _ = enabled_twins(max_graphs=4)
    with pytest.raises(ValueError, match="do not all fit"):
        warm_up(model, max_batch_size=2, max_length=12)


def test_it_draws_no_random_number():
    model, _ = enabled_twins()
    state = torch.get_rng_state()
    warm_up(model, max_batch_size=1, max_length=4, do_sample=True)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_batch_size": 0}, "max_batch_size"),
        ({"max_length": 1}, "max_length"),
        ({"max_length": 10**6}, "only 2048 positions"),
        ({"threads": "many"}, "threads"),
        ({"prompt_lookup_num_tokens": 3}, "warming_up"),
        ({"attention_mask": torch.ones(1, 3)}, "attention_mask is an input"),
        ({"temprature": 0.5}, "temprature"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        warm_up(enabled_twins()[0], **{"max_batch_size": 1, "max_length": 8} | arguments)
    assert cgbackend.stats().traces == 0


def test_a_model_that_is_not_enabled():
    with pytest.raises(ValueError, match=r"call enable\(model\) first"):
        warm_up(tiny_model(), max_batch_size=1, max_length=8)


def test_bounds_that_are_given_to_enable():
    with pytest.raises(ValueError, match="max_batch_size is an argument of warm_up"):
        enable(tiny_model(), max_batch_size=4)
