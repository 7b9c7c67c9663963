"""Whole calls of other kinds on real weights: a chat, speech, an image, and a draft model."""

import copy

import pytest
import torch
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    AutoTokenizer,
    DynamicCache,
    StaticCache,
)

from bench import peers
from bench.calls import CAPACITY
from bench.harness import CUDA, Contender, check_choices, record, take_turns
from bench.workloads import smol, tokens
from cgbackend.integrations.transformers import enable
from cgbackend.integrations.transformers.comparison import reduce_overhead, twin
from tests.helpers import counting
from tests.models.compare import CACHE_NAME

pytestmark = [pytest.mark.slow, pytest.mark.skipif(CUDA, reason="a benchmark of the CPU")]
NEW_TOKENS = {"min_new_tokens": 48, "max_new_tokens": 48, "do_sample": False}


def compare(benchmark, title, calls, check=None):
    """`calls` has eager's, Inductor's and ours. Unless there is a `check`, each must give eager's very tokens."""
    results = {name: [call(), call()][-1] for name, call in calls.items()}
    for name, found in results.items():
        if check is None:
            assert torch.equal(found, results["eager"]), name
        else:
            check(name, found)
    with counting() as steps:
        contenders = {name: Contender(lambda call=call: len(call())) for name, call in calls.items()}
        medians = take_turns(contenders, rounds=3, warm_ups=0)
    assert steps["FULL"] > 0.9 * steps.total() and not steps["NONE"], steps
    ratios = {
        f"cgbackend over {name}": (medians[name] / medians["cgbackend"], ">= 1") for name in ("eager", "inductor")
    }
    record(benchmark, title, medians, ratios)


def test_a_chat_of_four_turns(benchmark):
    """Each turn adds 8 tokens and gets 16, and passes the last turn's cache back."""
    model = smol()
    questions, exact = tokens(model, 4, 1, 8), copy.deepcopy(model).float()
    static = StaticCache(config=model.config, max_cache_len=CAPACITY)

    def chat(model, make_cache=lambda: DynamicCache(config=model.config), **options):
        def call():
            ids, settings = questions[0, :, :0], peers.settings(16, {}) | options | {CACHE_NAME: make_cache()}
            for question in questions:
                ids = torch.cat([ids, question], 1)
                ids = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
            return ids

        return call

    def check(name, ids):
        answers = torch.arange(ids.shape[1]).view(4, -1)[:, 8:].flatten()
        logits = [each(ids, logits_to_keep=answers - 1).logits for each in (model, exact)]
        check_choices(name, ids[:, answers], *logits)

    calls = {
        "eager": chat(model),
        "inductor": chat(twin(model), lambda: static.reset() or static, compile_config=reduce_overhead()),
        "cgbackend": chat(enable(twin(model))),
    }
    compare(benchmark, "SmolLM2, a chat of four turns", calls, check)


def on_a_static_cache(model, inputs):
    static = {"cache_implementation": "static", "compile_config": reduce_overhead()}
    compiled, enabled = twin(model), enable(twin(model))
    return {
        "eager": lambda: model.generate(**inputs, **NEW_TOKENS),
        "inductor": lambda: compiled.generate(**inputs, **NEW_TOKENS, **static),
        "cgbackend": lambda: enabled.generate(**inputs, **NEW_TOKENS),
    }


def test_whisper(benchmark):
    """The sound is a rising tone. The time does not depend on what is said."""
    name = "openai/whisper-tiny"
    model = AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    sound = (torch.linspace(0, 5, 80_000) ** 2 * 600).sin().numpy()
    features = AutoProcessor.from_pretrained(name)(sound, sampling_rate=16_000, return_tensors="pt")
    compare(benchmark, "Whisper tiny", on_a_static_cache(model, {**features, "language": "en"}))


def test_smolvlm_with_an_image(benchmark):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.radial_gradient("L").convert("RGB")], return_tensors="pt")
    compare(benchmark, "SmolVLM with an image", on_a_static_cache(model, inputs))


def test_assisted_generation(benchmark):
    """transformers allows no static cache here, so Inductor compiles both models for any length."""
    names = "openai-community/gpt2", "distilbert/distilgpt2"
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names]
    models[1].generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
    inputs = AutoTokenizer.from_pretrained(names[0])("The history of the bicycle began when", return_tensors="pt")

    def compiled(model):
        model.compile(dynamic=True)
        return model

    def call(prepare):
        target, draft = (prepare(twin(model)) for model in models)
        return lambda: target.generate(**inputs, assistant_model=draft, max_new_tokens=48, pad_token_id=0)

    calls = {"eager": call(lambda model: model), "inductor": call(compiled), "cgbackend": call(enable)}
    compare(benchmark, "GPT-2, drafted by distilgpt2", calls)
