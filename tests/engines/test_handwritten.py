"""A small engine in the style of those that capture graphs by hand, with a Runner in place of its capture code.

It has a global context, an attention module of its own that reads it, and a filler value for each field. It uses
none of our kernels.
"""

import copy
import itertools
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import cgbackend
from cgbackend import Batch, Config, PerRequest, PerToken, RequestOffsets, Runner
from tests.helpers import compiled, counting
from tests.runner.toy import calls_of

VOCABULARY, WIDTH, BLOCK_SIZE, MAX_BLOCKS, MAX_SEQS = 64, 16, 4, 8, 6
CONTEXT = None


class Fields:
    def __init__(self, **fields):
        for name, value in fields.items():
            setattr(self, name, value)


def set_context(**fields):
    global CONTEXT
    CONTEXT = Fields(**fields)


def get_context():
    return CONTEXT


class Attention(nn.Module):
    """Decode reads its lengths on the device. Prefill loops over them on the host, so no graph can hold it."""

    def __init__(self):
        super().__init__()
        self.cache = None

    def forward(self, q, kv):
        context = get_context()
        self.cache[context.slots] = kv  # a slot of -1 is the spare row at the end
        offsets = torch.arange(BLOCK_SIZE, device=q.device)
        k, v = self.cache[(context.tables[..., None] * BLOCK_SIZE + offsets).flatten(1)].unbind(2)
        if context.plan.batch.uniform_decode:
            seen = torch.arange(k.shape[1], device=q.device) < context.lengths[:, None]
            return scaled_dot_product_attention(q[:, None], k, v, seen[:, None])[:, 0]
        out = torch.zeros_like(q)
        spans = zip(itertools.pairwise(context.starts.tolist()), context.lengths.tolist(), strict=True)
        for i, ((start, end), length) in enumerate(spans):
            if end > start:
                seen = q.new_ones(end - start, length, dtype=torch.bool).tril(length - end + start)
                out[start:end] = scaled_dot_product_attention(q[start:end], k[i, :length], v[i, :length], seen)
        return out


class Model(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.embed, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(MAX_BLOCKS * BLOCK_SIZE, WIDTH)
        self.projections = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(layers))
        self.attentions = nn.ModuleList(Attention() for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids, positions):
        x = self.embed(input_ids) + self.place(positions)
        for projection, attention in zip(self.projections, self.attentions, strict=True):
            qkv = projection(x).view(-1, 3, WIDTH)
            x = x + attention(qkv[:, 0], qkv[:, 1:]).tanh()
        return self.head(x)


class Engine:
    """A step is either all prefill or all decode."""

    def __init__(self, model, device):
        self.model, self.device = copy.deepcopy(model).to(device), device
        self.allocate_cache()

    def allocate_cache(self):
        self.cache = torch.zeros(2, MAX_SEQS * MAX_BLOCKS * BLOCK_SIZE + 1, 2, WIDTH, device=self.device)
        for attention, cache in zip(self.model.attentions, self.cache, strict=True):
            attention.cache = cache

    def run_model(self, batch, input_ids, positions, **fields):
        set_context(plan=Fields(batch=batch), **fields)
        return self.model(input_ids, positions)

    def step(self, texts, decode):
        """`texts` maps a sequence's number to its tokens. Returns each one's last logits."""
        spans = {seq: range(len(text) - 1 if decode else 0, len(text)) for seq, text in texts.items()}
        width = -(-max(map(len, texts.values())) // BLOCK_SIZE)  # the tables are only as wide as the step needs
        tables = {seq: [block * MAX_SEQS + seq for block in range(width)] for seq in texts}
        places = [(seq, p) for seq, span in spans.items() for p in span]
        fields = {
            "input_ids": [texts[seq][p] for seq, p in places],
            "positions": [p for _, p in places],
            "slots": [tables[seq][p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for seq, p in places],
            "lengths": [len(text) for text in texts.values()],
            "tables": list(tables.values()),
            "starts": [0, *itertools.accumulate(map(len, spans.values()))],
        }
        tensors = {name: torch.tensor(value, device=self.device) for name, value in fields.items()}
        return self.run_model(Batch(len(places), len(texts), decode), **tensors)[tensors["starts"][1:] - 1]

    def generate(self, prompts):
        """Two prompts are admitted on every third step, and sequence n ends after 4 + n tokens."""
        waiting, running, logits = {seq: list(prompt) for seq, prompt in enumerate(prompts)}, {}, []
        for now in itertools.count():
            admitted = {seq: waiting.pop(seq) for seq in list(waiting)[: 0 if now % 3 else 2]}
            running |= admitted
            if not running:
                return logits
            texts = admitted or running
            logits.append(self.step(texts, decode=not admitted))
            for text, token in zip(texts.values(), logits[-1].argmax(1).tolist(), strict=True):
                text.append(token)
            running = {seq: text for seq, text in running.items() if len(text) < len(prompts[seq]) + 4 + seq}


INPUTS = {
    "input_ids": PerToken(),
    "positions": PerToken(),
    "slots": PerToken(filler=-1),
    "lengths": PerRequest(filler=0),
    "tables": PerRequest(width=MAX_BLOCKS, filler=0),
    "starts": RequestOffsets(torch.int64),
}
PROMPTS = [[1], [2], [3, 4, 5], [6, 7, 8, 9, 10, 11], list(range(12, 27)), [27, 28, 29]]


def adopt(engine, monkeypatch, **options):
    """All that changes in the engine."""
    monkeypatch.setattr(sys.modules[__name__], "get_context", cgbackend.forward_context)
    for attention in engine.model.attentions:
        cgbackend.split_op(attention, support="UNIFORM_SINGLE_TOKEN_DECODE", filler_safe=True)
    config = Config(**{"max_cudagraph_capture_size": 16, "max_num_seqs": MAX_SEQS, "compiler": "eager"} | options)
    runner = Runner(engine.model, config, INPUTS)
    runner.capture(progress=False)
    engine.run_model = runner.run


def assert_same(found, wanted, engine, plain):
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert_close(engine.cache[:, :-1], plain.cache[:, :-1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, {"FULL": 12, "PIECEWISE": 2, "NONE": 1}),  # the last prefill has 18 tokens
        ({"cudagraph_mode": "FULL_DECODE_ONLY"}, {"FULL": 12, "NONE": 3}),
        pytest.param(
            {"compiler": "inductor"},
            {"FULL": 12, "PIECEWISE": 2, "NONE": 1},
            marks=[pytest.mark.inductor, pytest.mark.slow],
        ),
    ],
    ids=["default", "decode only", "inductor"],
)
def test_the_runner_replaces_capture_code(device, monkeypatch, options, steps):
    model = Model()
    plain, engine = Engine(model, device), Engine(model, device)
    wanted = plain.generate(PROMPTS)
    adopt(engine, monkeypatch, **options)
    before = cgbackend.stats()
    with counting() as counted, calls_of(Attention.forward) as calls:
        found = engine.generate(PROMPTS)
    assert_same(found, wanted, engine, plain)
    assert counted == steps
    assert len(calls) == (len(found) - steps["FULL"]) * len(model.attentions)
    assert (cgbackend.stats().captures, cgbackend.stats().traces) == (before.captures, before.traces)


def test_a_cache_that_is_allocated_after_capture_gets_the_writes(device, monkeypatch):
    model = Model()
    plain, engine = Engine(model, device), Engine(model, device)
    wanted = plain.generate(PROMPTS)
    adopt(engine, monkeypatch)
    old = engine.cache
    engine.allocate_cache()
    with counting() as counted:
        found = engine.generate(PROMPTS)
    assert_same(found, wanted, engine, plain)
    assert counted["FULL"] > counted["NONE"] > 1
    assert not old[:, :-1].any()


SETTINGS = {"scale": 1}
STEP = Fields(scale=1)


@pytest.mark.parametrize(
    ("write", "read", "name"),
    [
        (lambda: set_context(scale=2), lambda: get_context().scale, "CONTEXT"),
        (lambda: setattr(STEP, "scale", 2), lambda: STEP.scale, "STEP"),
        (lambda: SETTINGS.update(scale=2), lambda: SETTINGS["scale"], "SETTINGS"),
    ],
    ids=["global", "attribute", "dict"],
)
@pytest.mark.parametrize("drop_in", [False, True])
def test_a_context_that_is_set_inside_the_model_is_refused(write, read, name, drop_in):
    """Dynamo makes such a write after the graph has run, so attention would read the step before."""
    set_context(scale=1)
    attention = cgbackend.split_op(lambda x: x * read(), filler_safe=True)

    def model(x):
        write()
        return attention(x + 1)

    runner = Runner(model, Config(compiler="eager"), {"x": PerToken()})
    with pytest.raises(ValueError, match=f"{name}.*which a split op reads"):
        compiled(model)(torch.arange(2)) if drop_in else runner.run(Batch(2, 1), x=torch.arange(2))
