"""A decode loop that the caller has written, around an enabled backbone or language model."""

import copy
import gc
import io
import pickle
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache, ViTConfig, ViTModel

import cgbackend
from cgbackend import disable, enable
from cgbackend.integrations.transformers.static_cache import exchange, layers, memory
from cgbackend.scope.reasons import Reason
from tests.helpers import counting, tiny_model
from tests.models.compare import CACHE_NAME, cache_of, generate_both, generate_unwatched, prompts, state, twins

pytestmark = [pytest.mark.usefixtures("shared_traces"), pytest.mark.filterwarnings("ignore:.*past_key_values")]

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def backbones(device="cpu", family="llama", options=None, **changes):
    model, plain = (tiny_model(family, **{"layers": 1} | changes, device=device).base_model for _ in range(2))
    return enable(model, compiler="eager", **options or {}), plain


class Sequence:
    """One request, on a model and on its plain twin. Each call compares their outputs, and returns its mode."""

    def __init__(self, model, plain, length=5, batch=1, gives_cache=True, **first):
        self.models, self.batch = (model, plain), batch
        self.caches = [DynamicCache() if gives_cache else None for _ in range(2)]
        self.outputs = []
        self.prompt = self.call(length, **first)

    def call(self, tokens=1, **inputs):
        plain = self.models[1]
        if "input_ids" not in inputs:
            embeds = torch.randn(self.batch, tokens, 64, device=plain.device, dtype=plain.dtype)
            inputs = {"inputs_embeds": embeds} | inputs
        with counting() as steps:
            pair = [
                model(**inputs, past_key_values=cache, use_cache=True)
                for model, cache in zip(self.models, self.caches, strict=True)
            ]
        assert self.caches[0] in (None, cache_of(pair[0]))
        assert list(pair[0]) == list(pair[1])
        self.caches = list(map(cache_of, pair))
        self.outputs.append([{name: value for name, value in each.items() if name != CACHE_NAME} for each in pair])
        assert_close(*self.outputs[-1], **CLOSE)
        assert self.caches[0].get_seq_length() == self.caches[1].get_seq_length()
        return next((mode for mode in ("NONE", "PIECEWISE", "FULL") if steps[mode]), "uncompiled")

    def decode(self, steps, **inputs):
        return Counter(self.call(**inputs) for _ in range(steps))

    def check(self):
        """The cache, and that no later step has overwritten an output."""
        assert_close(*map(state, self.caches), **CLOSE)
        assert type(self.caches[0]) is type(self.caches[1])
        for pair in self.outputs:
            assert_close(*pair, **CLOSE)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"layers": 3}), ("qwen2", {}), ("gpt2", {}), ("mistral", {"sliding_window": 4})],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_backbone_decodes_full_and_later_requests_replay(family, changes, device):
    model, plain = backbones(device, family, **changes)
    first = Sequence(model, plain, gives_cache=False)
    assert first.decode(6) == {"NONE": 1, "FULL": 5}
    first.check()
    before = cgbackend.stats(model)
    for length in (6, 7, 8):
        later = Sequence(model, plain, length, gives_cache=False)
        assert (later.prompt, later.decode(4)) == ("PIECEWISE", {"FULL": 4})
    later.check()
    assert cgbackend.stats(model).traces == before.traces == 2


def test_a_model_that_makes_no_promise_gets_a_trial(device):
    model, plain = backbones(device)
    model._can_compile_fullgraph = False
    sequence = Sequence(model, plain)
    assert sequence.decode(4) == {"NONE": 1, "FULL": 3}
    sequence.check()


@pytest.mark.parametrize("extra", ["position_ids", "cache_position", "output_hidden_states"])
def test_a_padded_batch_with_other_inputs(extra, device):
    model, plain = backbones(device)

    def inputs(mask, tokens):
        more = {
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens:],
            "cache_position": torch.arange(mask.shape[1], device=device)[-tokens:],
            "output_hidden_states": True,
        }
        return {"attention_mask": mask, extra: more[extra]}

    for length, batch in ((5, 3), (7, 2), (6, 3)):
        traces, mask = cgbackend.stats().traces, prompts(length, batch, 2, device)["attention_mask"]
        sequence, modes = Sequence(model, plain, length, batch, **inputs(mask, length)), []
        for _ in range(4):
            mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
            modes.append(sequence.call(**inputs(mask, 1)))
        assert modes[1:] == ["FULL"] * 3
        sequence.check()
    assert cgbackend.stats().traces == traces


def test_one_row_of_positions_serves_any_batch(device):
    model, plain = backbones(device)
    for batch in (1, 3):
        sequence = Sequence(model, plain, batch=batch)
        modes = [sequence.call(position_ids=torch.tensor([[9 + step]], device=device)) for step in range(3)]
        assert modes == ["NONE", "FULL", "FULL"]


def test_positional_ids_tuples_and_slices_of_a_growing_tensor(device):
    model, plain = backbones(device)
    caches, ids = (DynamicCache(), DynamicCache()), prompts(5, 2, device=device)["input_ids"]
    new = ids
    with counting() as steps:
        for _ in range(6):
            actual, expected = (
                twin(new, past_key_values=cache, return_dict=False)
                for twin, cache in zip((model, plain), caches, strict=True)
            )
            assert_close(actual[0], expected[0], **CLOSE)
            assert actual[1] is caches[0]
            ids = torch.cat([ids, expected[0][:, -1:].argmax(-1)], 1)
            new = ids[:, -1:]
    assert (steps, cgbackend.stats().traces) == ({"NONE": 2, "FULL": 4}, 2)


def swap_rows(cache):
    cache.reorder_cache(torch.tensor([1, 0]))


def halve_keys(cache):
    cache.layers[0].keys.mul_(0.5)


def rebuilt(cache):
    return type(cache)([(keys, values) for keys, values, *_ in cache])


@pytest.mark.parametrize(
    "action",
    [
        lambda cache: cache.crop(-2),
        swap_rows,
        halve_keys,
        copy.deepcopy,
        rebuilt,
        lambda c: pickle.loads(pickle.dumps(c)),
    ],
    ids=["crop", "reorder", "write", "deepcopy", "rebuild", "pickle"],
)
def test_what_the_caller_does_to_the_cache_between_steps(action, device):
    sequence = Sequence(*backbones(device), batch=2)
    sequence.decode(2)
    for _ in range(3):
        sequence.caches = [action(cache) or cache for cache in sequence.caches]
        assert sequence.decode(2) == {"FULL": 2}
    sequence.check()


def test_a_layer_that_was_taken_earlier_is_right_after_every_step(device):
    sequence = Sequence(*backbones(device))
    taken, modes = [cache.layers[0] for cache in sequence.caches], Counter()
    for _ in range(4):
        modes += sequence.decode(1)
        assert_close(taken[0].keys, taken[1].keys, **CLOSE)
    assert modes == {"NONE": 1, "FULL": 3}
    sequence.decode(1)
    sequence.caches = sequence.outputs = None
    Sequence(*sequence.models).decode(1)
    assert_close(taken[0].values, taken[1].values, **CLOSE)


def test_caches_that_take_turns_keep_their_own_memory(device, monkeypatch):
    model, plain = backbones(device)
    sequences = [Sequence(model, plain, length) for length in (5, 3, 7)]
    for sequence in sequences * 4:
        sequence.call()
    with monkeypatch.context() as patch:
        patch.delattr(exchange.Exchange, "enter")
        assert {sequence.call() for sequence in sequences * 3} == {"FULL"}
    for sequence in sequences:
        sequence.check()


def test_caches_that_are_kept_take_no_more_memory_or_graphs(device):
    model, plain = backbones(device)
    kept = []
    for _ in range(6):
        captures = cgbackend.stats().captures
        kept.append(Sequence(model, plain))
        modes = kept[-1].decode(3)
    assert (modes, cgbackend.stats().captures) == ({"FULL": 3}, captures)
    assert [type(each.caches[0]) for each in kept[:-1]] == [DynamicCache] * 5
    assert kept[0].decode(3)["FULL"] >= 2
    for sequence in kept:
        sequence.check()


def test_growth_and_a_later_turn(device, monkeypatch):
    monkeypatch.setattr(exchange, "MIN_CAPACITY", 16)
    sequence = Sequence(*backbones(device))
    assert sequence.decode(30) == {"NONE": 3, "FULL": 27}  # 16, 32 and 64 slots
    assert [sequence.call(3) for _ in range(2)] == ["NONE", "PIECEWISE"]
    assert sequence.decode(3) == {"FULL": 3}
    sequence.check()


def test_steps_that_verify_drafts(device):
    sequence = Sequence(*backbones(device, options={"num_speculative_tokens": 2}))
    modes = []
    for _ in range(3):
        modes.append(sequence.call(3))
        for cache in sequence.caches:
            cache.crop(-1)
    assert modes == ["NONE", "FULL", "FULL"]
    sequence.check()


def static_memory(cache):
    return weakref.ref(cache._exchange.static.layers[0].keys.untyped_storage())


def test_a_large_static_cache_is_freed_with_the_caller_s(device, monkeypatch):
    monkeypatch.setitem(memory.ALWAYS_AMPLE, device.type, 0)
    monkeypatch.setattr(memory, "SHARE_OF_WEIGHTS", 0)
    model, plain = backbones(device)
    sequence = Sequence(model, plain)
    assert sequence.decode(3) == {"NONE": 1, "FULL": 2}
    storage = static_memory(sequence.caches[0])
    del sequence
    gc.collect()
    assert storage() is None


def test_a_large_cache_that_is_looked_at_after_every_step(device, monkeypatch):
    monkeypatch.setitem(memory.ALWAYS_AMPLE, device.type, 0)
    monkeypatch.setattr(memory, "SHARE_OF_WEIGHTS", 0)
    model, plain = backbones(device)

    def modes(sequence, looks, steps_between=1):
        found = Counter()
        for _ in range(looks):
            found += sequence.decode(steps_between)
            sequence.check()
        return found

    assert modes(Sequence(model, plain), 3, steps_between=3) == {"NONE": 3, "FULL": 6}
    watched = Sequence(model, plain)
    modes(watched, 10)
    assert modes(watched, 6) == {"PIECEWISE": 6} and type(watched.caches[0]) is DynamicCache
    assert cgbackend.stats(model).reasons[Reason.LARGE_CACHE_LEAVES] >= 6
    assert watched.decode(4) == {"NONE": 1, "FULL": 3}  # once the looks have stopped
    watched.check()
    with cgbackend.warming_up():
        modes(Sequence(model, plain), 2)
    assert modes(Sequence(model, plain), 6) == {"FULL": 6}


@pytest.mark.parametrize("free", [cgbackend.release, disable])
def test_freeing_in_the_middle_of_a_loop(free, device):
    model, plain = backbones(device)
    sequence = Sequence(model, plain)
    sequence.decode(3)
    storage = static_memory(sequence.caches[0])
    free(model)
    gc.collect()
    assert storage() is None
    assert sequence.decode(3) == ({"uncompiled": 3} if free is disable else {"NONE": 1, "FULL": 2})
    sequence.check()
    disable(model)
    assert vars(model).keys() == vars(plain).keys()


def test_a_cache_outlives_its_model():
    sequence = Sequence(*backbones())
    assert sequence.decode(2)["FULL"]
    model, sequence.models = weakref.ref(sequence.models[0]), None
    torch.compiler.reset()
    gc.collect()
    assert model() is None
    sequence.check()


def test_changes_to_the_model_between_steps(device):
    model, plain = backbones(device)
    sequence = Sequence(model, plain)
    sequence.decode(2)
    for twin in (model, plain):
        twin.norm.weight.mul_(2)
    assert sequence.decode(1) == {"FULL": 1}
    hooks = [twin.norm.register_forward_hook(lambda module, args, output: output + 1) for twin in (model, plain)]
    assert sequence.decode(3) == {"NONE": 1, "FULL": 2}
    for hook in hooks:
        hook.remove()
    assert sequence.decode(1) == {"FULL": 1}
    model.double(), plain.double()
    assert sequence.decode(4)["FULL"] == 2
    sequence.check()


def test_full_returns_after_steps_that_could_not_have_it(device):
    sequence = Sequence(*backbones(device, attn_implementation="eager"))
    sequence.decode(2)
    assert "FULL" not in sequence.decode(3, output_attentions=True)
    assert Reason.CACHE_SHAPE_SEEN in cgbackend.stats().reasons
    sequence.decode(3)
    assert sequence.decode(2) == {"FULL": 2}
    sequence.check()


def test_a_wrong_call_spoils_nothing(device):
    model, plain = backbones(device)
    sequence = Sequence(model, plain)
    sequence.decode(2)
    with pytest.raises(RuntimeError):
        model(inputs_embeds=torch.randn(1, 1, 63, device=device), past_key_values=sequence.caches[0], use_cache=True)
    assert sequence.decode(2) == {"FULL": 2}
    sequence.check()


def test_inference_mode_and_frozen_weights_with_gradients_on(device):
    model, plain = (twin.requires_grad_(False) for twin in backbones(device))
    with torch.inference_mode():
        sequence = Sequence(model, plain)
        assert sequence.decode(3) == {"NONE": 1, "FULL": 2}
    with torch.enable_grad():
        for cache in sequence.caches:
            cache.crop(-1)
        assert sequence.decode(3) == {"NONE": 1, "FULL": 2}
    sequence.check()


@pytest.mark.parametrize("needs", ["weights", "input", "cache", "hook"])
def test_a_call_that_needs_gradients_is_not_compiled(needs, device):
    gradients = []
    for twin in backbones(device, attn_implementation="eager"):  # the simulator has no backward for SDPA
        torch.manual_seed(0)
        cache, embeds, leaf = DynamicCache(), torch.randn(1, 6, 64, device=device), torch.ones((), device=device)
        for piece in embeds.requires_grad_(False)[:, :5].split([3, 1, 1], 1):
            twin.requires_grad_(False)(inputs_embeds=piece, past_key_values=cache)
        with torch.enable_grad(), counting() as steps:
            leaf = (twin.norm.weight if needs == "weights" else leaf).requires_grad_()
            if needs == "cache":
                cache.layers[0].values = cache.layers[0].values * leaf
            if needs == "hook":
                twin.norm.register_forward_hook(lambda module, args, output, leaf=leaf: output * leaf)
            last = embeds[:, 5:] * (leaf if needs == "input" else 1)
            twin(inputs_embeds=last, past_key_values=cache).last_hidden_state.exp().sum().backward()
        assert set(steps) <= {"NONE"}
        gradients.append(leaf.grad)
    assert gradients[0].abs().sum() > 0
    assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert cgbackend.stats().reasons[Reason.GRADIENTS] == 1


def test_threads(device):
    model, plain = backbones(device)
    Sequence(model, plain).decode(2)
    in_step = threading.Barrier(3, timeout=60)

    @torch.no_grad()
    def run(length):
        sequence = Sequence(model, plain, length)
        for _ in range(12):
            in_step.wait()
            sequence.call()
        return sequence

    with counting() as steps, ThreadPoolExecutor(3) as pool:
        sequences = list(pool.map(run, (5, 6, 7)))
    assert steps["FULL"] >= 3 * 12 - 2  # two more static caches warm up
    for sequence in sequences:
        sequence.check()


def test_a_strict_backbone_is_warmed_up_by_example(device):
    model, plain = backbones(device, options={"strict": True})
    with pytest.raises(ValueError, match="warming_up"):
        cgbackend.warm_up(model, max_batch_size=1, max_length=8)
    with pytest.raises(cgbackend.StrictError):
        Sequence(model, plain)
    with cgbackend.warming_up():
        Sequence(model, plain).decode(2)
    sequence = Sequence(model, plain, 6)
    assert (sequence.prompt, sequence.decode(3)) == ("PIECEWISE", {"FULL": 3})
    cgbackend.explain(model, file := io.StringIO())
    assert "3 FULL, 1 PIECEWISE" in file.getvalue()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_backbone_is_a_plain_one(duplicate):
    model, plain = backbones()
    Sequence(model, plain).decode(2)
    other = duplicate(model)
    model.norm.weight.mul_(2)
    assert Sequence(other, plain).decode(2) == {"uncompiled": 2}


def test_what_cannot_decode_is_refused():
    with pytest.raises(TypeError, match="takes a transformers model; got Linear"):
        enable(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="ViTModel can neither generate nor take a cache"):
        enable(ViTModel(ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)))


def test_a_language_model_s_direct_decode_steps_are_full_and_its_other_calls_plain(device):
    model, plain = twins(device)
    sequence = Sequence(model, plain, gives_cache=False)
    assert (sequence.prompt, sequence.decode(4)) == ("uncompiled", {"NONE": 1, "FULL": 3})
    assert sequence.call(3) == "uncompiled"
    assert sequence.decode(2) == {"FULL": 2}
    _, steps = generate_unwatched(model, plain, prompts(12 + 4, device=device), caches=sequence.caches)
    assert steps["FULL"] == 4
    assert sequence.decode(2) == {"FULL": 2}
    sequence.check()


def test_a_strict_language_model_s_direct_calls_never_raise():
    model, plain = twins()
    assert Sequence(enable(model, compiler="eager", strict=True), plain).decode(2) == {"uncompiled": 2}


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"guidance_scale": 2.0}], ids=["greedy", "beams", "guided"])
def test_generate_on_a_model_whose_backbone_alone_is_enabled(settings, device):
    model, plain = (tiny_model(layers=1, device=device) for _ in range(2))
    enable(model.model, compiler="eager")
    inputs = prompts(5, device=device)
    settings = settings | {"max_new_tokens": 8, "return_dict_in_generate": True}
    model.generate(**inputs, **settings)
    with counting() as steps:
        actual, expected = (twin.generate(**inputs, **settings) for twin in (model, plain))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(state(cache_of(actual)), state(cache_of(expected)), **CLOSE)
    assert steps["FULL"] >= 7 * (1 + ("guidance_scale" in settings)) - 1


@pytest.mark.parametrize("is_promised", [True, False])
def test_a_language_model_and_its_backbone_are_both_enabled(is_promised, device):
    model, plain = twins(device)
    model._can_compile_fullgraph = is_promised
    enable(model.model, compiler="eager")
    inputs = prompts(5, device=device)
    assert generate_unwatched(model, plain, inputs)[1] == {"NONE": 2, "FULL": 4}
    assert generate_both(model, plain, inputs).decode["FULL"] >= 4
    assert not any(cgbackend.stats(model.model).steps.values())
    for pair in ((model.model, plain.model), (model, plain)):
        sequence = Sequence(*pair)
        assert sequence.decode(3) == {"NONE": 1, "FULL": 2}
        sequence.check()


def test_one_thread_reads_a_cache_while_another_takes_its_memory(monkeypatch):
    model, plain = backbones()
    old = Sequence(model, plain)
    old.decode(3)
    new, leave, is_giving_back = Sequence(model, plain), layers.Keys.leave, threading.Event()

    def slowly(*args):
        is_giving_back.set()
        time.sleep(0.2)
        leave(*args)

    def read():
        assert is_giving_back.wait(60)
        old.check()

    monkeypatch.setattr(layers.Keys, "leave", slowly)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        assert new.decode(2) == {"FULL": 2}
        reading.result()
