import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cgbackend
from cgbackend import Config
from cgbackend.integrations.paged import PagedModel
from examples import speculative
from examples.eagle import EagleDraft
from examples.paging import Request
from examples.speculative import SpeculativeEngine
from tests.helpers import SMOL_INSTRUCT, tiny_model
from tests.serving.workload import Uncaptured, assert_same_caches, generated, modes, random_requests, record

K = 3


def make_engine(model, small=None, k=K, sizes=(2, 4, 16), max_len=64):
    """With an EAGLE-style draft, unless `small` is given."""
    config = Config(compiler="eager", cudagraph_capture_sizes=sizes, max_num_seqs=4, num_speculative_tokens=k)
    target = PagedModel(model, 48, 4, logits_per_request=1 + k, hidden_states=small is None)
    draft = EagleDraft(model, 48, 4) if small is None else PagedModel(small, 48, 4)
    return SpeculativeEngine(target, draft, config, max_len)


def uncaptured(engine):
    engine.runner, engine.draft_runner = Uncaptured(engine.model), Uncaptured(engine.draft)
    return engine


def perturbed(model):
    """A draft that is often right, and often wrong."""
    small = copy.deepcopy(model)
    for weight in small.parameters():
        weight += 0.01 * torch.randn_like(weight)
    return small


def check_every_decode_is_full(engine, requests):
    engine.runner.capture(progress=False)
    engine.draft_runner.capture(progress=False)
    before, target, draft = cgbackend.stats(), record(engine.runner), record(engine.draft_runner)
    engine.generate(requests)
    after = cgbackend.stats()

    assert (after.traces, after.compiles, after.captures) == (before.traces, before.compiles, before.captures)
    for steps, query_lens in ((target, {1 + K}), (draft, {1, 1 + K})):
        assert (modes(steps, decode=True), modes(steps, decode=False)) == ({"FULL"}, {"PIECEWISE"})
        assert {batch.num_tokens // batch.num_reqs for batch, _ in steps if batch.uniform_decode} == query_lens


@pytest.mark.parametrize("draft", ["separate", "eagle"])
def test_speculation_gives_the_targets_tokens_on_full_graphs(device, draft):
    model, requests = tiny_model(device=device), random_requests(10)
    small = perturbed(model) if draft == "separate" else None
    engine, reference = make_engine(model, small), uncaptured(make_engine(model, small))
    check_every_decode_is_full(engine, requests)

    assert [request.output for request in requests] == [generated(model, request) for request in requests]
    # Verification would hide a wrong draft, so the draft is compared too.
    reference.generate(random_requests(10))
    assert_same_caches(engine.model, reference.model)
    assert_same_caches(engine.draft, reference.draft)
    assert engine.accepted == reference.accepted
    assert draft == "eagle" or 0 < engine.accepted < engine.drafted


@pytest.mark.parametrize("k", [1, 3])
def test_a_draft_equal_to_the_target_is_always_accepted(k):
    model = tiny_model()
    requests = [Request(request.prompt, 1 + 2 * (1 + k), request.arrival) for request in random_requests(6)]
    engine = uncaptured(make_engine(model, model, k))
    assert engine.generate(requests) == [generated(model, request) for request in requests]
    assert engine.accepted == engine.drafted == 2 * k * len(requests)


def test_eagle_guesses_follow_from_the_targets_hidden_states():
    model, request = tiny_model(), Request(list(range(10, 30)), 12)
    engine = uncaptured(make_engine(model))
    dense = copy.deepcopy(engine.draft.model)
    dense.set_attn_implementation("sdpa")
    engine.add(request)
    while len(request.output) < 4:
        engine.step()

    tokens = list(request.tokens)
    hidden = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states[-1]
    for _ in range(K):
        fused = engine.draft.fuse(torch.cat([model.get_input_embeddings()(torch.tensor([tokens[1:]])), hidden], -1))
        output = dense(inputs_embeds=fused, output_hidden_states=True)
        tokens.append(int(output.logits[0, -1].argmax()))
        hidden = torch.cat([hidden, output.hidden_states[-1][:, -1:]], 1)
    assert engine.guesses[request] == tokens[-K:]


def test_target_and_draft_share_one_pool(device):
    model = tiny_model(device=device)
    engine = make_engine(model, tiny_model(layers=1, device=device), sizes=[64])
    target, both = engine.runner.capture(progress=False), engine.draft_runner.capture(progress=False)
    cgbackend.reset()
    alone = engine.draft_runner.capture(progress=False)
    assert both.graphs == alone.graphs > 0
    assert both.pool_bytes < target.pool_bytes + alone.pool_bytes


def test_models_that_do_not_fit_together_are_refused():
    model, config = tiny_model(), Config(num_speculative_tokens=2)
    target, draft = PagedModel(model, 8, logits_per_request=3), PagedModel(model, 8)
    for arguments, message in [
        ((draft, draft, config, 16), "logits_per_request"),
        ((target, EagleDraft(model, 8), config, 16), "hidden_states=True"),
        ((target, PagedModel(model, 4), config, 16), "same num_blocks"),
        ((target, draft, config, 16, 2), "cannot hold"),
    ]:
        with pytest.raises(ValueError, match=message):
            SpeculativeEngine(*arguments)


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_360m_drafted_by_135m(device, record_property):
    names = "HuggingFaceTB/SmolLM2-360M-Instruct", SMOL_INSTRUCT
    model, small = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device) for name in names)
    tokenizer = AutoTokenizer.from_pretrained(names[0])
    prompts = ["The first five prime numbers are", "def add(a, b):", "Paris is the capital of France, and Rome is"]
    requests = [Request(tokenizer.encode(prompt), 16, arrival) for arrival, prompt in enumerate(prompts)]
    engine = make_engine(model, small, sizes=(4, 12))
    check_every_decode_is_full(engine, requests)

    assert [request.output for request in requests] == [generated(model, request) for request in requests]
    record_property("accepted", f"{engine.accepted} of {engine.drafted}")
    assert engine.drafted / 4 < engine.accepted < engine.drafted


@pytest.mark.slow
@pytest.mark.hub
def test_the_command(capsys):
    options = ["--target", SMOL_INSTRUCT, "--draft", "eagle", "-k", "1", "--compiler", "eager"]
    speculative.main([*options, "--max-new-tokens", "4", "One, two, three,"])
    assert "four" in capsys.readouterr().out
    assert cgbackend.stats().steps["NONE"] == 0
