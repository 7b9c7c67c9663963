"""Hooks and subclasses run inside a step. They get eager's values, and cost FULL only if they look at the cache."""

import copy

import pytest
import torch
from transformers import (
    DynamicCache,
    GenerationMixin,
    GPT2Model,
    GPT2PreTrainedModel,
    LlamaForCausalLM,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

import cgbackend
from cgbackend.integrations.transformers import enable
from tests.helpers import counting, tiny_model
from tests.models.compare import CACHE_NAME, generate_both, generate_unwatched, prompts, state, twins

pytestmark = pytest.mark.usefixtures("shared_traces")

SEEN = "the step's inputs or outputs have the cache's length"
UNTRIED = "the model does not say that a static cache suits it, and could not be tried on one"
DIFFERS = "the model gives other results on a static cache"
UNTRACED = "the step is not one graph on a static cache, so what it would do with that cache is not known"


def assert_mode(steps, reason):
    """Of five decode steps."""
    if reason is None:
        assert steps["FULL"] == 4
    else:
        assert not steps["FULL"]
        assert cgbackend.stats().reasons[reason] == 5


# Subclasses


class Speech(GPT2PreTrainedModel, GenerationMixin):
    """It inherits `_can_compile_fullgraph`. `change` gives what is added to a decode step's embedding."""

    def __init__(self, config, change):
        super().__init__(config)
        self.body, self.head, self.change = GPT2Model(config), torch.nn.Linear(64, 256), change
        self.table = torch.nn.Parameter(torch.randn(300, 64))

    def get_input_embeddings(self):
        return self.body.wte

    def forward(self, input_ids, attention_mask=None, position_ids=None, **kwargs):
        embeddings = self.body.wte(input_ids)
        if input_ids.shape[1] == 1:
            embeddings = embeddings + self.change(self.table, attention_mask, kwargs[CACHE_NAME])
        given = {"attention_mask": attention_mask, "position_ids": position_ids, CACHE_NAME: kwargs[CACHE_NAME]}
        outputs = self.body(inputs_embeds=embeddings, use_cache=True, **given)
        return CausalLMOutputWithPast(logits=self.head(outputs[0]), **{CACHE_NAME: outputs[CACHE_NAME]})


CHANGES = {
    "the mask's length": (lambda table, mask, cache: table[mask.shape[1]], SEEN),
    "a branch that no trial would take": (lambda table, mask, cache: table[0 if mask.shape[1] > 8 else 1], SEEN),
    "the mask's sum": (lambda table, mask, cache: table[mask.sum(1) % 2][:, None], SEEN),
    "the last keys": (lambda table, mask, cache: cache.layers[0].keys[:, :, -1].flatten(1)[:, None], SEEN),
    "the length as a number": (lambda table, mask, cache: table[0 if cache.get_seq_length() > 6 else 1], UNTRACED),
    "the length in arithmetic": (lambda table, mask, cache: table[0] * cache.get_seq_length(), None),
    "the cache's type": (lambda table, mask, cache: table[int(isinstance(cache, DynamicCache))], DIFFERS),
    "a constant": (lambda table, mask, cache: table[0], None),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_subclass_is_not_covered_by_its_base_s_promise(name):
    change, reason = CHANGES[name]
    plain = Speech(tiny_model("gpt2", 1).config, change).eval()
    model = enable(copy.deepcopy(plain), compiler="eager")
    assert_mode(generate_unwatched(model, plain, prompts(5, 2, 2), output_logits=True)[1], reason)


class Maskless(LlamaForCausalLM):
    """A single query needs no mask on a cache that grows."""

    def forward(self, input_ids, position_ids=None, **kwargs):
        if input_ids.shape[1] > 1:
            return super().forward(input_ids, position_ids=position_ids, **kwargs)
        body, cache = self.model, {CACHE_NAME: kwargs[CACHE_NAME]}
        hidden = body.embed_tokens(input_ids)
        hidden = body.layers[0](hidden, position_embeddings=body.rotary_emb(hidden, position_ids), **cache)
        return CausalLMOutputWithPast(logits=self.lm_head(body.norm(hidden)), **cache)


class Twice(LlamaForCausalLM):
    def forward(self, input_ids, position_ids=None, **kwargs):
        if input_ids.shape[1] == 1:
            super().forward(input_ids, position_ids=position_ids, **kwargs)
        return super().forward(input_ids, position_ids=position_ids, **kwargs)


class Sharper(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        outputs = super().forward(*args, **kwargs)
        outputs.logits = outputs.logits * 2
        return outputs


@pytest.mark.parametrize(("kind", "reason"), [(Maskless, SEEN), (Twice, UNTRACED), (Sharper, None)])
def test_a_subclass_that_only_passes_the_cache_on(kind, reason):
    plain = kind(tiny_model(layers=1).config).eval()
    model = enable(copy.deepcopy(plain), compiler="eager")
    inputs = {"input_ids": prompts(5)["input_ids"]}
    assert_mode(generate_unwatched(model, plain, inputs, output_logits=True)[1], reason)


# Attention of the user's own


def own_attention(change_values=lambda values: values, change_scores=lambda scores: scores):
    def attend(module, query, key, value, attention_mask, scaling, **kwargs):
        batch, heads, length, size = key.shape
        key, value = (t[:, :, None].expand(batch, heads, 2, length, size).flatten(1, 2) for t in (key, value))
        scores = query @ key.transpose(2, 3) * scaling
        if attention_mask is not None:
            scores = scores + attention_mask[:, :, :, : key.shape[-2]]
        weights = change_scores(scores).softmax(-1, dtype=torch.float32).to(query.dtype)
        return (weights @ change_values(value)).transpose(1, 2).contiguous(), weights

    return attend


OFF = torch.zeros(())
ATTENTIONS = {
    "plain": (own_attention(), None),
    "a bias by position": (own_attention(change_scores=lambda s: s + 0.1 * torch.arange(s.shape[-1])), None),
    "centred values": (own_attention(lambda values: values - values.mean(2, keepdim=True)), SEEN),
    "a term that is off for now": (own_attention(lambda values: values + OFF * values[:, :, -1:]), SEEN),
    "a cap after the mask": (own_attention(change_scores=torch.tanh), SEEN),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_own_attention_is_judged_by_its_ops_where_no_trial_is_possible(name, monkeypatch):
    attend, reason = ATTENTIONS[name]
    monkeypatch.setattr("transformers.models.llama.modeling_llama.eager_attention_forward", attend)
    (model, plain), kept = twins(attn_implementation="eager"), []
    model.model.norm.register_forward_hook(lambda module, args, output: kept.append(output))
    assert_mode(generate_unwatched(model, plain, prompts(5, 2, 2), output_logits=True)[1], reason)
    assert len(kept) == 6


def test_own_attention_that_keeps_a_view_of_the_keys(monkeypatch):
    def attend(module, query, key, *args, **kwargs):
        kept.append(key[:, :, -1])
        return own_attention()(module, query, key, *args, **kwargs)

    monkeypatch.setattr("transformers.models.llama.modeling_llama.eager_attention_forward", attend)
    kept = []
    assert_mode(generate_unwatched(*twins(attn_implementation="eager"), prompts(5))[1], SEEN)
    torch.testing.assert_close(kept[6:], kept[:6])


# Hooks


def attention(model):
    return model.model.layers[0].self_attn


def keep_weights(model, kept):
    attention(model).register_forward_hook(lambda module, args, output: kept.append(output[1][:, :, -1]))


def keep_weights_in_an_attribute(model, kept):
    attention(model).register_forward_hook(lambda module, args, output: setattr(module, "last", output[1:]))
    kept.append(vars(attention(model)))


def keep_ids(model, kept):
    model.model.embed_tokens.register_forward_pre_hook(lambda module, args: kept.append(args[0]))


def _before_attention(function):
    def register(model, kept):
        attention(model).register_forward_pre_hook(lambda _, args, kwargs: function(kwargs, kept), with_kwargs=True)

    return register


def _shorten(kwargs, kept):
    layer = kwargs[CACHE_NAME].layers[0]
    if layer.is_initialized:
        layer.keys, layer.values, kwargs["attention_mask"] = layer.keys[:, :, -3:], layer.values[:, :, -3:], None


def _read_keys(kwargs, kept):
    layer = kwargs[CACHE_NAME].layers[0]
    if layer.is_initialized:
        kept.append(layer.keys[:, :, -1])


def _move_mask(kwargs):
    kwargs["attention_mask"] = kwargs["attention_mask"].to("cpu")


def leave_out_a_head(model, kept):
    heads = torch.tensor([1.0, 0, 1, 1])[:, None, None]
    attention(model).register_forward_hook(lambda module, args, output: (output[0], output[1] * heads))


def steer(model, kept):
    attention(model).register_forward_hook(lambda module, args, output: (output[0] + 1, *output[1:]))
    model.model.layers[0].register_forward_hook(lambda module, args, output: kept.append(output) or output * 2)


def print_weights(model, kept):
    attention(model).register_forward_hook(lambda module, args, output: print() or kept.append(output[1]))


HOOKS = {
    "weights": (keep_weights, SEEN),
    "weights in an attribute": (keep_weights_in_an_attribute, SEEN),
    "weights after a graph break": (print_weights, UNTRACED),
    "ids": (keep_ids, None),
    "positions": (_before_attention(lambda kwargs, kept: kept.append(kwargs["position_ids"])), None),
    "keys": (_before_attention(_read_keys), SEEN),
    "shorter keys": (_before_attention(_shorten), SEEN),
    "length": (_before_attention(lambda kwargs, kept: kept.append(kwargs[CACHE_NAME].get_seq_length())), UNTRIED),
    "mask in a tuple": (_before_attention(lambda kwargs, kept: kept.append((0, kwargs["attention_mask"]))), SEEN),
    "no mask": (_before_attention(lambda kwargs, kept: kwargs.update(attention_mask=None)), SEEN),
    "mask moved": (_before_attention(lambda kwargs, kept: kept.append(0) or _move_mask(kwargs)), None),
    "a head left out": (leave_out_a_head, None),
    "steering": (steer, None),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_gets_eager_s_values(name):
    register, reason = HOOKS[name]
    (model, plain), kept = twins(attn_implementation="eager"), ([], [])
    register(model, kept[0])
    register(plain, kept[1])
    assert_mode(generate_unwatched(model, plain, prompts(5))[1], reason)
    actual, expected = ([each["last"] if isinstance(each, dict) else each for each in values] for values in kept)
    assert list(map(type, actual)) == list(map(type, expected))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("through", ["cache", "layer"])
def test_a_hook_that_holds_the_caller_s_cache(through):
    (model, plain), kept, caches = twins(), ([], []), []
    for twin, values in zip((model, plain), kept, strict=True):
        cache = DynamicCache(config=twin.config)
        layer = cache.layers[0]

        def hook(module, args, cache=cache, layer=layer, values=values):
            values.append((cache.layers[0] if through == "cache" else layer).keys.sum(2))

        twin.model.norm.register_forward_pre_hook(hook)
        caches.append(cache)
    for inputs in (prompts(5), {"input_ids": prompts(13)["input_ids"]}):
        assert not generate_unwatched(model, plain, inputs, caches=caches)[1]["FULL"]
    torch.testing.assert_close(*kept, atol=1e-4, rtol=1e-4)


def test_a_layer_that_was_taken_before_the_call_has_its_keys():
    def run(twin):
        cache, seen = DynamicCache(config=twin.config), []
        layer = cache.layers[0]

        def meddle(ids, scores):
            seen.append([layer.keys.clone(), layer.get_seq_length(), copy.copy(layer).values][ids.shape[1] % 3])
            if ids.shape[1] == 8:
                layer.values = -layer.values
            return scores

        return twin.generate(**inputs, max_new_tokens=6, logits_processor=[meddle], **{CACHE_NAME: cache}), seen, cache

    inputs = prompts(5)
    with counting() as steps:
        actual, expected = map(run, twins())
    torch.testing.assert_close((*actual[:2], state(actual[2])), (*expected[:2], state(expected[2])))
    assert steps["FULL"] == 4


def test_a_layer_that_is_replaced_in_a_list_that_was_taken_before_the_call():
    def run(twin):
        cache, other = (DynamicCache(config=twin.config) for _ in range(2))
        layers = cache.layers
        other.update(*torch.ones(2, 1, 2, 7, 16), 0)

        def meddle(ids, scores):
            if ids.shape[1] == 7:
                layers[0] = other.layers[0]
            return scores

        return twin.generate(**inputs, max_new_tokens=6, logits_processor=[meddle], **{CACHE_NAME: cache}), state(cache)

    inputs = prompts(5)
    with counting() as steps:
        torch.testing.assert_close(*map(run, twins()))
    assert steps["FULL"] == 4


def test_a_hook_that_comes_and_goes_costs_full_only_while_it_is_there():
    model, plain = twins(attn_implementation="eager")
    assert generate_both(model, plain, prompts(5)).decode["FULL"] == 4
    kept = []
    with attention(model).register_forward_hook(lambda module, args, output: kept.append(output[1])):
        assert "FULL" not in generate_both(model, plain, prompts(5)).modes
    assert [weights.shape[-1] for weights in kept] == [5, 6, 7, 8, 9, 10]
    assert generate_both(model, plain, prompts(5)).decode["FULL"] == 5


def test_hooks_get_eager_s_values_with_the_compiler_off():
    (model, plain), kept = twins(attn_implementation="eager"), ([], [])
    keep_weights(model, kept[0])
    keep_weights(plain, kept[1])
    with torch.compiler.set_stance("force_eager"):
        generate_both(model, plain, prompts(5))
    torch.testing.assert_close(*kept)


@pytest.mark.parametrize("value", [1, "yes"])
def test_any_true_value_asks_for_attention_s_weights(value):
    model, plain = twins(attn_implementation="eager")
    settings = prompts(5) | {"max_new_tokens": 6, "return_dict_in_generate": True, "output_attentions": value}
    with counting() as steps:
        actual = model.generate(**settings)
    torch.testing.assert_close(actual.attentions, plain.generate(**settings).attentions)
    assert_mode(steps, SEEN)
