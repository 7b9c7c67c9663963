"""Calls of generate() that are not the plain one, and decode FULL all the same."""

import copy
import inspect
import random

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import DynamicCache, GenerationConfig, LlamaForCausalLM

import cgbackend
from cgbackend import disable, enable
from cgbackend.integrations.transformers.static_cache import exchange
from cgbackend.scope.reasons import Reason
from tests.helpers import counting, tiny_model
from tests.models.compare import CACHE_NAME, cache_of, generate_both, generate_unwatched, prompts, state, twins
from tests.models.test_own_loop import CLOSE, Sequence

pytestmark = pytest.mark.filterwarnings("ignore:.*past_key_values")

EAGER = {"compiler": "eager"}


class Talker(LlamaForCausalLM):
    """In each step a smaller model generates four codes, which are added to the input."""

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, inputs_embeds=None, **kwargs):
        embeds = self.model.embed_tokens(input_ids)
        start = embeds[:, -1:].repeat(1, 2, 1)
        codes = self.inner.generate(inputs_embeds=start, max_new_tokens=4, return_dict_in_generate=True).sequences
        embeds = embeds + self.model.embed_tokens(codes).sum(1, keepdim=True)
        return super().forward(inputs_embeds=embeds, attention_mask=attention_mask, position_ids=position_ids, **kwargs)


def talkers(device):
    plain = tiny_model(layers=1, device=device)
    plain.__class__, plain.inner = Talker, tiny_model(layers=1, seed=1, device=device)
    model = copy.deepcopy(plain)
    enable(model.inner, **EAGER)
    return model, plain


def test_a_step_calls_another_enabled_model_s_generate(device, as_installed):
    model, plain = talkers(device)
    enable(model, **EAGER)
    for _ in range(2):
        generate_unwatched(model, plain, prompts(5, 2, 1, device), output_logits=True)
    traces = cgbackend.stats().traces
    for length, batch in ((9, 2), (4, 3), (7, 3)):
        before = cgbackend.stats(model.inner).steps["FULL"]
        generate_unwatched(model, plain, prompts(length, batch, 1, device), output_logits=True)
    assert cgbackend.stats(model.inner).steps["FULL"] - before == 6 * 3
    assert cgbackend.stats().traces == traces


def test_such_a_model_s_own_steps_are_full_if_its_backbone_is_enabled_instead(device):
    model, plain = talkers(device)
    enable(model.model, **EAGER)
    for _ in range(2):
        with counting() as steps:
            actual, expected = (twin.generate(**prompts_for(device), max_new_tokens=6) for twin in (model, plain))
        assert torch.equal(actual, expected)
    assert steps == {"PIECEWISE": 1 + 6, "FULL": 5 + 6 * 3}


def prompts_for(device):
    return {"input_ids": torch.arange(3, 8, device=device)[None]}


def test_a_compiled_function_calls_generate(device):
    model, plain = twins(device)
    call = torch.compile(lambda inputs: model.generate(**inputs, max_new_tokens=6) + 0, backend="eager")
    with counting() as steps:
        assert torch.equal(call(prompts_for(device)), plain.generate(**prompts_for(device), max_new_tokens=6))
    assert steps == {"NONE": 2, "FULL": 4}


def counts_positions_on_the_host(device):
    """Older releases of transformers add the cache's length to a range on the CPU, which no CUDA graph can hold."""
    forward = transformers.models.musicgen.modeling_musicgen.MusicgenSinusoidalPositionalEmbedding.forward
    return device.type == "cuda" and "torch.arange(seq_len) +" in inspect.getsource(forward)


def musicgens(device, kind="Musicgen", **changes):
    text = transformers.T5Config(vocab_size=256, d_model=32, d_ff=32, d_kv=8, num_layers=1, num_heads=2)
    audio = {"hidden_size": 16, "compress": 1, "num_filters": 2, "codebook_size": 64, "num_lstm_layers": 1}
    audio |= {"upsampling_ratios": [2, 2], "sampling_rate": 400, "target_bandwidths": [2.5]}
    sizes = {"vocab_size": 64, "hidden_size": 32, "ffn_dim": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"pad_token_id": 64, "bos_token_id": 64, "decoder_start_token_id": 64}
    decoder = getattr(transformers, f"{kind}DecoderConfig")(**sizes, **tokens, **changes, initializer_factor=0.2)
    parts = {"text_encoder": text, "audio_encoder": transformers.EncodecConfig(**audio), "decoder": decoder}
    config = getattr(transformers, f"{kind}Config")(**{name: part.to_dict() for name, part in parts.items()})
    plain = getattr(transformers, f"{kind}ForConditionalGeneration")(config).to(device).eval()
    plain.generation_config.update(**tokens)
    for layers in (plain.audio_encoder.encoder.layers, plain.audio_encoder.decoder.layers):
        for index in [index for index, layer in enumerate(layers) if hasattr(layer, "lstm")]:
            layers[index] = torch.nn.Identity()  # the simulator has no LSTM, and the codec runs outside the steps
    return enable(copy.deepcopy(plain), **EAGER), plain


def compose(model, plain, inputs, **settings):
    """Also asserts that Python's generator, from which layer drop draws in each step, ends where eager's does."""
    settings = {"do_sample": True, "guidance_scale": 3, "max_new_tokens": 10} | settings
    results = []
    with counting() as steps:
        for twin in (model, plain):
            torch.manual_seed(0)
            random.seed(0)
            result = twin.generate(**inputs, **settings, return_dict_in_generate=True, output_logits=True)
            results.append((result.sequences, result.logits, state(cache_of(result)), random.random()))
    assert_close(*results, **CLOSE)
    return steps


@pytest.mark.parametrize("kind", ["Musicgen", "MusicgenMelody"])
@pytest.mark.parametrize("lengths", [(5, 8, 1), (exchange.MIN_CAPACITY, 2, 16)], ids=["short", "as long as the cache"])
def test_musicgen_with_guidance(kind, lengths, device):
    model, plain = musicgens(device, kind)
    if counts_positions_on_the_host(device):
        steps = compose(model, plain, prompts(lengths[0], 1, 0, device))
        assert steps["PIECEWISE"] and not steps["FULL"]
        return
    for length, batch in zip(lengths, (1, 2, 1), strict=True):
        inputs = prompts(length, batch, batch - 1, device)
        assert compose(model, plain, inputs)["FULL"] >= 8
        assert compose(model, plain, inputs)["FULL"] == 9
    assert set(cgbackend.stats().reasons) <= {Reason.WARM_UP, Reason.OVERSIZE}


def test_musicgen_continues_audio(device):
    if counts_positions_on_the_host(device):
        pytest.skip("this release's MusicGen stays PIECEWISE on CUDA")
    model, plain = musicgens(device)
    inputs = prompts(5, device=device) | {"input_values": torch.randn(1, 1, 40, device=device)}
    assert compose(model, plain, inputs)["FULL"] == 8


def test_a_processor_s_own_prompts_do_not_take_the_static_cache(device):
    model, plain = twins(device)

    def guide(twin):
        return lambda ids, scores: scores + twin(input_ids=ids[:, -2:], use_cache=True).logits[:, -1]

    with counting() as steps:
        actual, expected = (
            twin.generate(**prompts_for(device), max_new_tokens=6, logits_processor=[guide(twin)])
            for twin in (model, plain)
        )
    assert torch.equal(actual, expected)
    assert steps["FULL"] == 4


class Switches(torch.nn.Module):
    """It branches on the cache's length, as a table of positions that may have to grow does."""

    def __init__(self, backbone, test):
        super().__init__()
        self.backbone, self.test = backbone, test

    def forward(self, **inputs):
        is_met = self.test(inputs[CACHE_NAME].get_seq_length())
        outputs = self.backbone(**inputs)
        if is_met:
            outputs.last_hidden_state = -outputs.last_hidden_state
        return outputs


@pytest.mark.parametrize(
    ("test", "full_steps"),
    [(lambda n: n + 1 > 16, 10), (lambda n: 15 - n > 0, 0), (lambda n: n == 0, 18), (lambda n: n == 9, 0)],
    ids=["beyond the capacity", "in the last slot", "empty", "midway"],
)
def test_a_branch_on_the_length_is_followed_only_if_the_capacity_settles_it(test, full_steps, device, monkeypatch):
    monkeypatch.setattr(exchange, "MIN_CAPACITY", 16)
    monkeypatch.setattr(exchange, "LOOK_AHEAD", 8)
    model, plain = twins(device)
    for twin in (model, plain):
        twin.model = Switches(twin.model, test)
    _, steps = generate_unwatched(model, plain, prompts(5, device=device), max_new_tokens=21, output_logits=True)
    assert steps["FULL"] == full_steps


@pytest.mark.parametrize("place", ["call", "generation_config", "model"])
def test_asking_for_a_static_cache_changes_nothing(place, device, shared_traces):
    model, plain = twins(device)
    settings = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    asking = settings | {"cache_implementation": "static"}
    if place == "generation_config":
        asking = {"generation_config": GenerationConfig(**asking)}
    if place == "model":
        model.generation_config.cache_implementation, asking = "static", settings
    for length in (5, 6, 7):
        inputs, before = prompts(length, 2, 1, device), cgbackend.stats()
        with counting() as steps:
            actual = model.generate(**inputs, **asking)
        expected = plain.generate(**inputs, **settings)
        assert_close(actual.logits, expected.logits, **CLOSE)
        assert type(cache_of(actual)) is DynamicCache
        assert_close(state(cache_of(actual)), state(cache_of(expected)), **CLOSE)
    assert (steps, cgbackend.stats().captures) == ({"PIECEWISE": 1, "FULL": 5}, before.captures)
    assert asking.get("generation_config", model.generation_config).cache_implementation == (
        None if place == "call" else "static"
    )


def compile_module(model):
    model.compile(backend="cgbackend", options=EAGER)


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="cgbackend", options=EAGER)


def compile_backbone(model):
    compile_module(model.model)


def enable_eagerly(model):
    enable(model, **EAGER)


@pytest.mark.parametrize("compile", [compile_module, compile_forward, compile_backbone])
@pytest.mark.parametrize("order", [1, -1], ids=["enable first", "compile first"])
def test_enable_and_compile_in_either_order(compile, order, device):
    model, plain = (tiny_model(layers=1, device=device) for _ in range(2))
    for change in (enable_eagerly, compile)[::order]:
        change(model)
    generate_unwatched(model, plain, prompts(5, device=device))
    assert generate_unwatched(model, plain, prompts(6, device=device))[1] == {"PIECEWISE": 1, "FULL": 5}
    generate_both(model, plain, prompts(6, device=device))
    assert generate_both(model, plain, prompts(6, device=device)).decode == {"FULL": 5}


@pytest.mark.parametrize("order", [1, -1], ids=["enable first", "compile first"])
def test_compile_serves_the_calls_that_enable_leaves_alone(order, device):
    model, plain = (tiny_model(layers=1, device=device).model for _ in range(2))
    graphs = []

    def compile(model):
        model.compile(backend=lambda gm, inputs: graphs.append(gm) or gm)

    for change in (enable_eagerly, compile)[::order]:
        change(model)
    sequence = Sequence(model, plain)
    assert (sequence.decode(3), len(graphs)) == ({"NONE": 1, "FULL": 2}, 0)
    with torch.enable_grad():
        assert model(**prompts(5, device=device), use_cache=False).last_hidden_state.requires_grad
    assert len(graphs) == 1
    disable(model)
    assert sequence.decode(1) == {"uncompiled": 1}
    assert len(graphs) > 1
    sequence.check()
