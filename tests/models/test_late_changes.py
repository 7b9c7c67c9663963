"""What changes after `enable`, and inputs of unusual kinds."""

import numpy as np
import pytest
import torch
from transformers import DynamicCache, DynamicLayer, EosTokenCriteria, LlamaForCausalLM, LogitsProcessor

import cgbackend
from cgbackend.integrations.transformers import disable
from tests.helpers import counting
from tests.models.compare import CACHE_NAME, cache_of, generate_both, generate_unwatched, prompts, twins
from tests.models.test_calls import followed_by
from tests.models.untraced import static_steps, watch_caches

pytestmark = pytest.mark.usefixtures("shared_traces")


def test_a_forward_that_is_replaced_on_the_class_runs(monkeypatch):
    model, plain = twins()
    inputs, forward = prompts(5, 2, 2), LlamaForCausalLM.forward
    before, _ = generate_unwatched(model, plain, inputs)

    def flipped(self, input_ids, attention_mask=None, position_ids=None, **kwargs):
        outputs = forward(self, input_ids, attention_mask=attention_mask, position_ids=position_ids, **kwargs)
        outputs.logits = -outputs.logits
        return outputs

    with monkeypatch.context() as patch:
        patch.setattr(LlamaForCausalLM, "forward", flipped)
        torch.testing.assert_close(model(**inputs).logits, plain(**inputs).logits)
        after, steps = generate_unwatched(model, plain, inputs)
        assert not torch.equal(after.sequences, before.sequences)
        assert steps["FULL"] == 4
    assert generate_unwatched(model, plain, inputs)[1]["FULL"] == 5


def test_a_generate_that_is_replaced_on_the_class_runs(monkeypatch, untraced):
    model, _ = twins()
    monkeypatch.setattr(LlamaForCausalLM, "generate", lambda self, text: text.upper(), raising=False)
    assert model.generate("a") == "A"


@pytest.mark.parametrize("name", ["forward", "__call__"])
def test_a_wrapper_from_torch_runs_in_every_step(name, monkeypatch):
    model, plain = twins()
    autocast = torch.autocast("cpu", torch.bfloat16)
    for owner in (model, plain) if name == "forward" else (LlamaForCausalLM,):
        monkeypatch.setattr(owner, name, autocast(getattr(owner, name)), raising=False)
    seen = []
    model.lm_head.register_forward_hook(lambda module, args, output: seen.append(output))
    _, steps = generate_unwatched(model, plain, prompts(5), tolerance=0.05, output_logits=True)
    assert {logits.dtype for logits in seen} == {torch.bfloat16}
    assert steps["FULL"] == 4


def test_a_patched_cache_class_is_obeyed(monkeypatch):
    (model, plain), update = twins(), DynamicLayer.update
    monkeypatch.setattr(DynamicLayer, "update", lambda layer, k, v, **more: update(layer, k.round(), v, **more))
    assert not generate_unwatched(model, plain, prompts(5), output_logits=True)[1]["FULL"]
    assert cgbackend.stats().reasons["this kind of cache has no static form"] == 5


def test_a_patched_criterion_is_obeyed(monkeypatch, untraced):
    monkeypatch.setattr(EosTokenCriteria, "__call__", lambda self, ids, scores: torch.tensor([ids.shape[1] >= 8]))
    assert generate_unwatched(*twins(), prompts(5), eos_token_id=1)[0].sequences.shape[1] == 8


def test_disable_reaches_a_hook_that_a_wrapper_holds():
    model, plain = twins()
    model.generate = torch.no_grad()(model.generate)
    model.forward = torch.no_grad()(model.forward)
    disable(model)
    assert not generate_unwatched(model, plain, prompts(5))[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_masks_of_other_types(dtype):
    model, plain = twins()
    inputs = prompts(6, 2, 1)
    inputs["attention_mask"] = (inputs["attention_mask"] * torch.tensor([1, 0.5, 1, 0.25, 1, 1])).to(dtype)
    assert generate_unwatched(model, plain, inputs, output_logits=True)[1]["FULL"] == 4
    assert generate_both(model, plain, inputs).decode == {"FULL": 5}


@pytest.mark.parametrize(
    ("changes", "is_full"),
    [
        ({"attention_dropout": 0.5}, False),
        ({"attention_dropout": 0.5, "attn_implementation": "eager"}, False),
        ({"family": "gpt2", "attn_pdrop": 0.0, "resid_pdrop": 0.5}, True),
    ],
    ids=["sdpa", "eager", "elsewhere"],
)
def test_dropout_draws_eager_s_numbers(changes, is_full):
    model, plain = (twin.train() for twin in twins(**changes))
    _, steps = generate_unwatched(model, plain, prompts(5, 2, 2), output_logits=True)
    assert steps["FULL"] == 4 * is_full


@pytest.mark.parametrize("new_tokens", [0, 3])
def test_a_chat_goes_on_in_another_type(new_tokens):
    model, plain = (twin.bfloat16() for twin in twins())
    caches = DynamicCache(), DynamicCache()
    first, _ = generate_unwatched(model, plain, prompts(5), caches=caches, tolerance=0.05)
    for ours, theirs in zip(caches[0].layers, caches[1].layers, strict=True):
        theirs.keys, theirs.values = ours.keys.clone(), ours.values.clone()  # with the same rounding
    inputs = followed_by(first.sequences, new_tokens)
    _, steps = generate_unwatched(model.float(), plain.float(), inputs, caches=caches, output_logits=True)
    assert steps["FULL"] == 4


@pytest.mark.parametrize("is_given", [False, True])
def test_a_returned_cache_is_an_ordinary_one(is_given, untraced):
    model, given = twins()[0], {CACHE_NAME: DynamicCache()} if is_given else {}
    caches = watch_caches(model)
    layer = cache_of(model.generate(**prompts(5), **given, max_new_tokens=3, return_dict_in_generate=True)).layers[0]
    assert static_steps(caches) == [False, True, True]
    assert layer.keys.resize_(1, 2, 100, 16).fill_(1).sum() == 3200
    assert layer.values.untyped_storage().resizable()
    assert not {"_exchange"} & vars(layer).keys()


@pytest.mark.parametrize(
    "limit",
    [{"max_new_tokens": np.int64(5)}, {"max_length": np.int32(10)}, {"max_new_tokens": torch.tensor(5)}],
    ids=["numpy", "max_length", "tensor"],
)
def test_a_limit_may_be_any_kind_of_number(limit):
    model, plain = twins()
    inputs = prompts(5)
    with counting() as steps:
        assert torch.equal(model.generate(**inputs, **limit), plain.generate(**inputs, max_new_tokens=5))
    assert steps["FULL"] == 3


class Saliency(LogitsProcessor):
    def __init__(self, model):
        self.model, self.gradients = model, []

    def __call__(self, ids, scores):
        with torch.enable_grad():
            embeddings = self.model.get_input_embeddings()(ids[:, -1:]).detach().requires_grad_()
            self.model(inputs_embeds=embeddings).logits[0, -1, 3].backward()
        self.gradients.append(embeddings.grad)
        return scores


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_processor_takes_a_gradient_through_the_model(compiler):
    model, plain = twins(compiler=compiler)
    inputs, processors = prompts(5), (Saliency(model), Saliency(plain))
    for twin, processor in zip((model, plain), processors, strict=True):
        twin.generate(**inputs, max_new_tokens=4, logits_processor=[processor])
    torch.testing.assert_close(processors[0].gradients, processors[1].gradients)
    torch.testing.assert_close(model.lm_head.weight.grad, plain.lm_head.weight.grad)
    assert cgbackend.stats().steps["FULL"] == 2
