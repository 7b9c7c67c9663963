"""The ways into transformers that need no adapter."""

import pytest
import torch
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig

import cgbackend
from cgbackend.engines import engine_for
from cgbackend.scope.reasons import Reason
from tests.helpers import counting, tiny_model
from tests.models.compare import generate_both, prompts

EAGER = {"compiler": "eager"}


def twins(device, layers=1, seed=0):
    model, plain = (tiny_model(layers=layers, seed=seed, device=device) for _ in range(2))
    model.compile(backend="cgbackend", options=EAGER)
    return model, plain


class Collector:
    def __init__(self):
        self.tokens, self.ended = [], False

    def put(self, tokens):
        self.tokens.append(tokens)  # kept as given, so that a later replay that overwrote them would show

    def end(self):
        self.ended = True


@pytest.mark.parametrize(("cache", "mode"), [(None, "PIECEWISE"), ("static", "FULL")])
def test_model_compile_with_sampling_beams_streaming_and_left_padding(cache, mode, device):
    """One test, since the four share their traces."""
    model, plain = twins(device)
    settings = {"cache_implementation": cache, "disable_compile": True, "max_new_tokens": 8}
    inputs = prompts(6, batch=2, padding=2, device=device)

    padded = generate_both(model, plain, inputs, **settings)
    assert set(padded.modes[3:]) == {mode}

    sampled = generate_both(model, plain, inputs, do_sample=True, top_k=20, temperature=2.0, **settings)
    assert sampled.prefill == "PIECEWISE"
    assert set(sampled.modes[2:]) == {mode}

    streamer = Collector()
    with counting() as steps:
        model.generate(**inputs, **settings, streamer=streamer)
    assert streamer.ended
    assert torch.equal(torch.column_stack(streamer.tokens), plain.generate(**inputs, **settings).cpu())
    assert steps[mode] >= 6

    # Beam search makes new cache tensors at every step, so no FULL graph could be used twice.
    one = {name: value[:1] for name, value in inputs.items()}
    beams = generate_both(model, plain, one, num_beams=2, **settings | {"max_new_tokens": 16})
    assert set(beams.modes[-4:]) == {"PIECEWISE"}


@pytest.mark.parametrize(
    "choice",
    [
        pytest.param({"mode": None, "options": EAGER}, id="options"),
        pytest.param({}, id="reduce-overhead", marks=[pytest.mark.inductor, pytest.mark.slow]),
    ],
)
def test_compile_config_replays_decode(choice, device):
    model, plain = (tiny_model(layers=1, device=device) for _ in range(2))
    config = CompileConfig(backend="cgbackend", **choice)
    config._compile_all_devices = device.type == "cpu"
    steps = generate_both(model, plain, prompts(5, device=device), cache_implementation="static", compile_config=config)
    assert steps.modes == ["uncompiled", "NONE", "FULL", "FULL", "FULL", "FULL"]


def test_compile_config_is_ignored_on_the_cpu_by_default():
    model = tiny_model(layers=1)
    model.generate(
        **prompts(5), max_new_tokens=3, cache_implementation="static", compile_config=CompileConfig(backend="cgbackend")
    )
    assert cgbackend.stats().traces == 0


def test_generate_on_a_compiled_wrapper_runs_the_plain_model():
    torch.compile(tiny_model(layers=1), backend="cgbackend").generate(**prompts(5), max_new_tokens=3)
    assert cgbackend.stats().traces == 0


def test_batched_experts_get_full_decode(device):
    model, plain = (tiny_model("mixtral", layers=1, device=device) for _ in range(2))
    model.set_experts_implementation("batched_mm")
    model.compile(backend="cgbackend", options=EAGER)
    steps = generate_both(model, plain, prompts(5, device=device), cache_implementation="static", disable_compile=True)
    assert steps.decode == {"NONE": 1, "FULL": 4}


def test_assisted_generation_with_varying_verification_lengths(device):
    model, plain = twins(device)
    draft = tiny_model(layers=1, device=device)
    for weight in draft.parameters():  # close enough to the target that some of its tokens are accepted
        weight += 0.02 * torch.randn_like(weight)
    draft.generation_config.update(num_assistant_tokens_schedule="heuristic_transient", num_assistant_tokens=4)
    draft.generation_config.assistant_confidence_threshold = 0
    inputs, lengths = prompts(6, device=device), []
    plain.register_forward_hook(lambda module, args, outputs: lengths.append(outputs.logits.shape[1]))
    settings = {"max_new_tokens": 40, "assistant_model": draft}

    generate_both(model, plain, inputs, **settings)
    assert len(set(lengths)) > 2
    model.generate(**inputs, **settings)
    with counting() as steps:
        generate_both(model, plain, inputs, **settings)
    assert set(steps) == {"PIECEWISE"}


def batch_tokens(model, requests, **settings):
    config = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16, use_cuda_graph=False, **settings)
    generation = GenerationConfig(max_new_tokens=10, do_sample=False, eos_token_id=-1, pad_token_id=0)
    results = model.generate_batch(requests, generation_config=generation, continuous_batching_config=config)
    assert len(results) == len(requests)
    assert not any(result.error for result in results.values())
    return [result.generated_tokens for result in results.values()]


def test_generate_batch(device):
    model, plain = twins(device, layers=2)
    requests = [torch.randint(2, 256, (length,)).tolist() for length in (5, 13, 3, 9)]
    expected = batch_tokens(plain, requests)
    assert batch_tokens(model, requests) == expected
    with counting() as steps:
        assert batch_tokens(model, requests) == expected
    assert steps["PIECEWISE"] > 4 * steps["NONE"]


def test_a_model_passes_through_another_capture(device):
    """As in `generate_batch` with its own graphs: one real call, then a capture that must take in all the work."""
    model, plain = twins(device)
    ids = prompts(5, device=device)["input_ids"]
    mask = torch.ones(1, 1, 5, 5, dtype=torch.bool, device=device).tril()

    def step():
        return model(ids, attention_mask=mask, use_cache=False).logits

    with counting() as steps:
        step(), step()
    assert steps == {"NONE": 1, "PIECEWISE": 1}
    outer = type(engine_for(device))(engine_for(device).device)
    captured = outer.capture(step)
    assert cgbackend.stats().reasons[Reason.NESTED] == 1
    ids.copy_(prompts(5)["input_ids"])
    captured.replay()
    torch.testing.assert_close(captured.result, plain(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.hub
@pytest.mark.slow
def test_smolvlm_compiled_at_its_text_model():
    from PIL import Image, ImageDraw
    from transformers import AutoModelForImageTextToText, AutoProcessor

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    model, plain = (AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32) for _ in range(2))
    model.model.text_model.compile(backend="cgbackend", options=EAGER)
    question = [{"type": "image"}, {"type": "text", "text": "Describe the shape and its color."}]
    text = processor.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)

    runs = []
    for shape, color in (("ellipse", "red"), ("rectangle", "blue")):
        image = Image.new("RGB", (256, 256), "white")
        getattr(ImageDraw.Draw(image), shape)((48, 48, 208, 208), fill=color)
        inputs = processor(text=text, images=[image], return_tensors="pt")
        runs.append(generate_both(model, plain, inputs, tolerance=2e-3, cache_implementation="static"))
    assert runs[1].prefill == "PIECEWISE"  # captured for the second image, from a warm-up on the first
    assert [set(run.modes[2:]) for run in runs] == [{"FULL"}, {"FULL"}]
