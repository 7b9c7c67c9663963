"""FULL decode through `enable` beyond one fresh prompt on a plain decoder, and the reason where there is none."""

import copy
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    DynamicCache,
)

import cgbackend
from cgbackend.integrations.transformers import enable
from cgbackend.integrations.transformers.static_cache import exchange
from cgbackend.scope.reasons import Reason
from tests.helpers import counting, tiny_model
from tests.models.compare import CACHE_NAME, cache_of, generate_both, generate_unwatched, prompts, state, twins
from tests.models.families import FAMILIES
from tests.models.untraced import watch_caches, without_traces

pytestmark = pytest.mark.usefixtures("shared_traces")


def built_twins(auto_class, config, device="cpu"):
    plain = auto_class.from_config(config).to(device).eval()
    return enable(copy.deepcopy(plain), compiler="eager"), plain


def followed_by(sequences, new_tokens):
    ids = torch.cat([sequences, prompts(new_tokens, len(sequences), device=sequences.device)["input_ids"]], dim=1)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def prefix_caches(plain, inputs):
    cache = DynamicCache(config=plain.config)
    plain(**inputs, **{CACHE_NAME: cache})
    return cache, copy.deepcopy(cache)


def assert_same_state(cache, expected):
    assert type(cache) is type(expected)
    torch.testing.assert_close(state(cache), state(expected), atol=1e-4, rtol=1e-4)


# Caches that the caller passes


def test_every_turn_of_a_chat_decodes_full(device):
    model, plain = twins(device)
    caches, inputs = (DynamicCache(), DynamicCache()), prompts(5, device=device)
    for turn in range(4):
        result, steps = generate_unwatched(model, plain, inputs, caches=caches, output_logits=True)
        assert cache_of(result) is caches[0]
        assert steps["FULL"] == (5 if turn else 4)
        inputs = followed_by(result.sequences, 3)


def test_copies_of_a_prefix_cache_decode_full(device):
    model, plain = twins(device)
    prefix = prompts(9, device=device)
    shared, expected = prefix_caches(plain, prefix)
    for request in range(3):
        caches = copy.deepcopy(shared), copy.deepcopy(shared)
        _, steps = generate_unwatched(model, plain, followed_by(prefix["input_ids"], 3), caches=caches)
        assert steps["FULL"] == (5 if request else 4)
    assert_same_state(shared, expected)


class _Copies(TorchDispatchMode):
    """Counts copies of keys or values that are at least this long."""

    def __init__(self, length):
        super().__init__()
        self.length, self.count = length, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten.clone) and result.ndim == 4:
            self.count += result.shape[1] == 2 and result.shape[2] >= self.length
        return result


@pytest.mark.usefixtures("untraced")
def test_a_turn_copies_the_history_once():
    model, _ = twins()
    cache, inputs, counts = DynamicCache(), prompts(50), []
    for _ in range(3):
        with _Copies(50) as copies:
            inputs = followed_by(model.generate(**inputs, max_new_tokens=3, **{CACHE_NAME: cache}), 3)
        counts.append(copies.count)
    assert counts == [4, 4, 4]  # keys and values, in and out


EDITS = {
    "in place": lambda cache: cache.layers[0].keys.mul_(-1),
    "through data": lambda cache: cache.layers[0].values.data.zero_(),
    "through numpy": lambda cache: cache.layers[0].values.numpy().fill(1),
    "rebound": lambda cache: setattr(cache.layers[0], "keys", cache.layers[0].keys.flip(2)),
    "cropped": lambda cache: cache.crop(-2),
}


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("edit", [*EDITS, "another chat"])
def test_a_change_between_turns_is_seen(edit):
    model, plain = twins()
    caches = DynamicCache(), DynamicCache()
    result, _ = generate_unwatched(model, plain, prompts(5), caches=caches)
    if edit in EDITS:
        for cache in caches:
            EDITS[edit](cache)
    else:
        generate_unwatched(model, plain, prompts(5))
    generate_unwatched(model, plain, followed_by(result.sequences, 3), caches=caches, output_logits=True)


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("place", ["processor", "forward"])
def test_after_an_error_the_caller_s_cache_holds_what_eager_left(error, place):
    model, plain = twins(family="mistral", sliding_window=6)
    inputs, caches = prompts(5), []
    for twin in (model, plain):
        calls = iter(range(3))

        def fail(*args, calls=calls):
            if next(calls, None) is None:
                raise error
            return args[1]

        if place == "forward":
            twin.model.embed_tokens.register_forward_pre_hook(fail)
        caches.append(DynamicCache(config=twin.config))
        processors = [fail] if place == "processor" else []
        with pytest.raises(error):
            twin.generate(**inputs, max_new_tokens=8, logits_processor=processors, **{CACHE_NAME: caches[-1]})
    assert_same_state(*caches)


def test_a_processor_may_read_copy_and_change_the_cache():
    model, plain = twins()
    inputs = prompts(5)

    def run(twin):
        cache, seen = DynamicCache(), []

        def meddle(ids, scores):
            if ids.shape[1] == 7:
                seen.append(copy.deepcopy(cache))
            if ids.shape[1] == 8:
                seen.append(pickle.loads(pickle.dumps(cache)))
            if ids.shape[1] == 9:
                cache.layers[0].values.mul_(-1)
            assert cache.get_seq_length() == ids.shape[1]
            return scores

        return twin.generate(**inputs, max_new_tokens=8, logits_processor=[meddle], **{CACHE_NAME: cache}), [
            *seen,
            cache,
        ]

    with counting() as steps:
        (tokens, caches), (expected_tokens, expected_caches) = run(model), run(plain)
    assert torch.equal(tokens, expected_tokens)
    for pair in zip(caches, expected_caches, strict=True):
        assert_same_state(*pair)
    assert steps["FULL"] == 6


@pytest.mark.usefixtures("untraced")
def test_keys_are_not_copied_back_to_a_cache_that_nobody_holds():
    model, _ = twins()
    with _Copies(50) as copies:
        model.generate(**prompts(50), max_new_tokens=3)
    assert copies.count == 2


# Sliding windows

_MIXED = {"layers": 2, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(("family", "changes"), [("mistral", {}), ("gemma3_text", _MIXED)])
def test_a_sliding_window_decodes_full_in_the_window_s_memory(family, changes, device, monkeypatch):
    monkeypatch.setattr(exchange, "LONGEST_STEP", 4)
    model, plain = twins(device, family, sliding_window=8, **changes)
    for length, warm_ups in ((6, 1), (20, 0)):  # one reaches the window, and one starts past it
        inputs = prompts(length, batch=2, padding=length - 2, device=device)
        assert generate_both(model, plain, inputs, max_new_tokens=20).decode["FULL"] == 19 - warm_ups
        assert generate_unwatched(model, plain, inputs, max_new_tokens=20, output_logits=True)[1]["FULL"] == 19
    caches = watch_caches(model)
    with without_traces():
        generate_both(model, plain, inputs, max_new_tokens=20, num_beams=2)
    assert {cache.layers[0].keys.shape[2] for cache in caches[1:]} == {8 + 4}


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"sliding_window": 8}),  # its mask has no window, but its cache does
        ("llama4_text", FAMILIES["llama4_text"].changes | {"layers": 2, "attention_chunk_size": 8}),
    ],
    ids=["cache only", "chunks"],
)
def test_other_windows_keep_eager_s_results(family, changes, monkeypatch):
    monkeypatch.setattr(exchange, "LONGEST_STEP", 4)
    model, plain = twins(family=family, **changes)
    for length in (5, 19):
        generate_both(model, plain, prompts(length, batch=2, padding=2), max_new_tokens=20)
    assert not cgbackend.stats().reasons


# Encoder-decoders and images

_T5 = {"vocab_size": 256, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4}
_T5 |= {"decoder_start_token_id": 0, "eos_token_id": None}


def test_t5_decodes_full(device):
    model, plain = built_twins(AutoModelForSeq2SeqLM, AutoConfig.for_model("t5", **_T5), device)
    generate_both(model, plain, prompts(7, batch=2, padding=2, device=device))
    inputs = prompts(7, batch=2, padding=3, device=device)
    assert generate_both(model, plain, inputs).decode == {"FULL": 5}
    assert generate_unwatched(model, plain, inputs, output_logits=True)[1]["FULL"] == 5
    traces = cgbackend.stats().traces
    assert generate_both(model, plain, prompts(9, 2, 3, device), num_beams=2).decode["FULL"] >= 3
    assert cgbackend.stats().traces == traces


def test_whisper_decodes_full(device):
    sizes = FAMILIES["bart"].changes | {"encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 8}
    sizes |= {"max_source_positions": 10, "decoder_start_token_id": 1, "bos_token_id": 1, "eos_token_id": 255}
    config = AutoConfig.for_model("whisper", **sizes, begin_suppress_tokens=None)
    model, plain = built_twins(AutoModelForSpeechSeq2Seq, config, device)
    for _ in range(2):
        steps = generate_both(model, plain, {"input_features": torch.randn(2, 8, 20, device=device)}, min_new_tokens=6)
    assert steps.decode == {"FULL": 5}


def test_smolvlm_with_an_image_decodes_full(device):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 4}
    text = tiny_model(layers=1).config.to_dict()
    config = AutoConfig.for_model("smolvlm", text_config=text, vision_config=vision, image_token_id=1, pad_token_id=0)
    model, plain = built_twins(AutoModelForImageTextToText, config, device)
    for _ in range(2):
        inputs = prompts(8, device=device) | {"pixel_values": torch.randn(1, 1, 3, 16, 16, device=device)}
        inputs["input_ids"][:, 2:6] = 1
        steps = generate_both(model, plain, inputs)
    assert steps.modes == ["uncompiled", *["FULL"] * 5]


# Drafts and chunks


@pytest.mark.parametrize("changes", [{}, {"family": "mistral", "sliding_window": 8}], ids=["plain", "window"])
def test_prompt_lookup_verifies_full(changes, device):
    model, plain = twins(device, **changes)
    ids = torch.arange(2, 256, device=device)[None]  # every token has a continuation to look up
    for _ in range(3):
        _, steps = generate_unwatched(
            model, plain, {"input_ids": ids}, max_new_tokens=12, prompt_lookup_num_tokens=3, output_logits=True
        )
    assert steps.total() > 4
    assert steps["FULL"] == steps.total() - 1


def test_assisted_generation_is_full_for_target_and_draft(device, monkeypatch):
    model, plain = twins(device)
    draft, plain_draft = twins(device)
    for twin in (draft, plain_draft):
        twin.lm_head.weight[::3] = 0  # so that some of its tokens are rejected
        twin.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    inputs = prompts(5, device=device)
    settings = {"max_new_tokens": 16, "return_dict_in_generate": True, "output_logits": True}
    expected = plain.generate(**inputs, **settings, assistant_model=plain_draft)
    entries, enter = [], exchange.Exchange.enter
    monkeypatch.setattr(exchange.Exchange, "enter", lambda *args: entries.append(enter(*args)))
    for _ in range(3):
        with counting() as steps:
            actual = model.generate(**inputs, **settings, assistant_model=draft)
        assert torch.equal(actual.sequences, expected.sequences)
        torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)
        assert_same_state(cache_of(actual), cache_of(expected))
    assert steps.total() > 16
    assert steps == {"PIECEWISE": 2, "FULL": steps.total() - 2}  # but for the two prompts
    assert len(entries) == 3 * 2  # neither cache moves between rounds


def test_a_prompt_in_chunks_decodes_full(device):
    model, plain = twins(device)
    for _ in range(2):
        _, steps = generate_unwatched(model, plain, prompts(9, 2, 2, device), prefill_chunk_size=4, output_logits=True)
    assert steps["FULL"] == 1 + 5  # the last chunk is a single token


# Kinds of layer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_experts_as_they_load_decode_full(dtype, device):
    model, plain = (twin.to(dtype) for twin in twins(device, "mixtral", **FAMILIES["mixtral"].changes))
    tolerance = 1e-4 if dtype is torch.float32 else 0.1
    steps = generate_both(model, plain, prompts(5, 2, 2, device), tolerance=tolerance, tie=tolerance)
    assert steps.decode == {"NONE": 1, "FULL": 4}
    assert model.config._experts_implementation == plain.config._experts_implementation


def test_flex_attention_decodes_full():
    model, plain = (
        enable(tiny_model(layers=1, attn_implementation="flex_attention"), compiler="eager"),
        tiny_model(layers=1),
    )
    assert generate_both(model, plain, prompts(5, 2, 2)).decode == {"NONE": 1, "FULL": 4}
    assert model.config._attn_implementation == "flex_attention"


def test_recurrent_states_keep_their_graph_between_calls_and_under_beams():
    model, plain = twins(family="lfm2", layers=2, **FAMILIES["lfm2"].changes)
    generate_both(model, plain, prompts(5, 2, 2))
    assert generate_both(model, plain, prompts(5), num_beams=2).decode["FULL"] >= 4
    assert generate_both(model, plain, prompts(5, 2, 2)).decode == {"FULL": 5}


# What stays on the ordinary cache


@pytest.mark.usefixtures("untraced")
def test_a_model_that_is_wrong_on_a_static_cache_is_found_out():
    """GPT-Neo's local attention counts back from the cache's last slot."""
    changes = {"attention_types": [[["local"], 1]], "window_size": 8, "num_layers": 1}
    model, plain = twins(family="gpt_neo", **changes)
    generate_both(model, plain, prompts(5), max_new_tokens=12, do_sample=True)
    generate_unwatched(model, plain, prompts(5), max_new_tokens=12, output_logits=True)
    assert cgbackend.stats().reasons == {Reason.STATIC_CACHE_DIFFERS: 22}


def test_a_trial_is_not_shown_to_hooks():
    model, plain = twins()
    model._can_compile_fullgraph = False
    seen = []
    model.model.norm.register_forward_hook(lambda module, args, output: seen.append(output))
    assert "FULL" not in generate_both(model, plain, prompts(5)).modes
    assert len(seen) == 6
    assert cgbackend.stats().reasons[Reason.STATIC_CACHE_UNTRIED] == 5


class _OwnCache(DynamicCache):
    pass


_RETURNS_WEIGHTS = "the step returns a tensor as long as the cache, such as attention's weights"


@pytest.mark.parametrize(
    ("settings", "reason", "detail"),
    [
        ({"cache_implementation": "dynamic"}, Reason.CACHE_CHOSEN, "dynamic"),
        ({"output_attentions": True}, Reason.CACHE_SHAPE_SEEN, _RETURNS_WEIGHTS),
        ({CACHE_NAME: _OwnCache()}, Reason.CACHE_KIND, "_OwnCache"),
    ],
)
def test_explain_says_why_the_cache_stays(settings, reason, detail, capsys):
    model, _ = twins(attn_implementation="eager")
    model.generate(**prompts(5), max_new_tokens=4, **copy.deepcopy(settings))
    assert cgbackend.stats().reasons[reason] == 3
    cgbackend.explain()
    assert f"{reason}\n  Where: {detail}\n  Fix: {reason.fix}" in capsys.readouterr().out


@pytest.mark.parametrize("in_place", [False, True])
def test_a_trial_leaves_state_outside_the_cache_as_it_was(in_place, device):
    class Remembering(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(64, device=device))

        def forward(self, x):
            self.total = self.total.add_(x[0, -1]) if in_place else self.total + x[0, -1]
            return x + self.total

    model, plain = (tiny_model(layers=1, device=device) for _ in range(2))
    for each in (model, plain):
        each.model.norm, each._can_compile_fullgraph = Remembering(), False
    enable(model, compiler="eager")
    assert "FULL" not in generate_both(model, plain, prompts(5, device=device)).modes
    torch.testing.assert_close(model.model.norm.total, plain.model.norm.total)
    assert cgbackend.stats().reasons[Reason.STATIC_CACHE_UNTRIED] == 5


def test_a_call_without_a_cache_says_why_it_is_not_full():
    model, plain = twins()
    inputs = prompts(9)
    assert torch.equal(*(each.generate(**inputs, max_new_tokens=4, use_cache=False) for each in (model, plain)))
    assert cgbackend.stats().reasons[Reason.LONG_STEP] == 3
    assert cgbackend.stats().steps == {"FULL": 0, "PIECEWISE": 3, "NONE": 1}
