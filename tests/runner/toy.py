"""A model that traces in a moment, and a Runner beside an eager copy of it."""

import contextlib
import copy
import inspect
import sys

import torch
from torch import nn

from cgbackend import Batch, Config, PerRequest, PerToken, RequestOffsets, Runner, paged_attention, write_kv
from tests.helpers import counting

WIDTH = 16
INPUTS = {
    "ids": PerToken(),
    "slots": PerToken(filler=-1),
    "table": PerRequest(width=4),
    "offsets": RequestOffsets(torch.int64),
    "lens": PerRequest(),
    "picked": PerRequest(),
}


def config(**options):
    return Config(**{"compiler": "eager", "cudagraph_capture_sizes": [4, 8], "max_num_seqs": 4} | options)


def attend(qkv, cache, slots, table, offsets, lens):
    q, k, v = qkv.view(-1, 3, 2, WIDTH // 2).unbind(1)
    write_kv(k, v, cache[0], cache[1], slots)
    return paged_attention(q, cache[0], cache[1], table, offsets, lens).flatten(1)


def attend_like(qkv, *args):
    return qkv.new_empty(qkv.shape[0], WIDTH)


def new_cache():
    """Full of data from the start, so that a stray write shows wherever it lands."""
    return torch.randn(2, 16, 4, 2, WIDTH // 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("k", new_cache()[0])
        self.register_buffer("v", new_cache()[0])

    def forward(self, qkv, slots, table, offsets, lens):
        return attend(qkv, (self.k, self.v), slots, table, offsets, lens)


class Toy(nn.Module):
    def __init__(self, *attention):
        super().__init__()
        self.embed, self.head, self.scale = nn.Embedding(32, WIDTH), nn.Linear(WIDTH, 32), 1
        self.attention = nn.ModuleList(attention or [Attention()])
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def hidden(self, ids, *metadata):
        x = self.embed(ids)
        for attention in self.attention:
            x = (x + attention(self.qkv(x), *metadata)).tanh() * self.scale
        return x

    def forward(self, ids, slots, table, offsets, lens, picked):
        return self.head(self.hidden(ids, slots, table, offsets, lens)[picked])


def step(*query_lens, context=0, **fields):
    """A Batch and its tensors. Request r owns blocks 4r to 4r + 3, and has `context` tokens already."""
    counts = torch.tensor(query_lens)
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), counts.cumsum(0)])
    tensors = {
        "ids": torch.randint(32, (sum(query_lens),)),
        "slots": torch.cat([16 * request + context + torch.arange(n) for request, n in enumerate(query_lens)]),
        "table": torch.arange(4 * len(query_lens)).view(-1, 4),
        "offsets": offsets,
        "lens": counts + context,
        "picked": offsets[1:] - 1,
    }
    return Batch(sum(query_lens), len(query_lens), **fields), tensors


def decode(num_reqs, query_len=1, **fields):
    return step(*[query_len] * num_reqs, context=5, uniform_decode=True, **fields)


class Pair:
    def __init__(self, model, device="cpu", inputs=INPUTS, *, capture=True, options=None, **runner_options):
        self.device, self.model = device, model.to(device)
        self.eager = copy.deepcopy(model)
        self.runner = Runner(model, config(**options or {}), inputs, **runner_options)
        self.report = self.runner.capture(progress=False) if capture else None

    def check(self, batch, tensors):
        """Run both, compare their results and state, and return the mode that ran."""
        with counting() as modes:
            self.result = self.runner.run(batch, **tensors)
        self.expected = self.eager(**{name: tensor.to(self.device) for name, tensor in tensors.items()})
        torch.testing.assert_close(self.result, self.expected)
        self.assert_same_state()
        (mode,) = modes.elements()
        return mode

    def assert_same_state(self):
        torch.testing.assert_close(self.model.state_dict(), self.eager.state_dict())


@contextlib.contextmanager
def calls_of(function):
    """Yields a list that gets an item for each call. A split op that counted its own calls would not be FULL."""
    calls, before, code = [], sys.getprofile(), inspect.unwrap(function).__code__

    def on_event(frame, event, detail):
        if event == "call" and frame.f_code is code:
            calls.append(None)

    sys.setprofile(on_event)
    try:
        yield calls
    finally:
        sys.setprofile(before)
