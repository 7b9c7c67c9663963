"""Our side of the ways in which vLLM 0.36 calls a backend that its config names. vLLM itself is not run here.

The stand-in keeps these facts from its source. It passes none of its own options. Attention is a custom op that writes
its output, and finds the cache and the batch in a global. Mode 1 is `model.compile(fullgraph=True)`. Mode 2 compiles
the forward with `dynamic=False`, marks the token axis dynamic and drops every guard, so that the first trace must serve
all batches. By default it does that ahead of time, and a later process loads the saved function.
"""

import functools
import importlib
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor

import cgbackend
from tests.helpers import counting

CONTEXT = SimpleNamespace()


@torch.library.custom_op("engine_stand_in::attend", mutates_args=["output"])
def attend(values: Tensor, output: Tensor, layer_name: str) -> None:
    cache = CONTEXT.caches[layer_name]
    cache[CONTEXT.slots] = values
    output.copy_(cache[: CONTEXT.length].mean(0) + values)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = torch.nn.Embedding(64, 16), torch.nn.Embedding(64, 16)
        self.layers = torch.nn.ModuleDict({name: torch.nn.Linear(16, 16) for name in ("first", "second")})

    def forward(self, input_ids, positions):
        hidden = self.embed(input_ids) + self.places(positions)
        for name, layer in self.layers.items():
            values = layer(hidden)
            output = torch.empty_like(values)
            attend(values, output, name)
            hidden = hidden + output.tanh()
        return hidden


def serve(forward, device):
    """A large first batch, as vLLM's profiling run is, and then prompts and decode steps."""
    CONTEXT.caches = {name: torch.zeros(64, 16, device=device) for name in ("first", "second")}
    CONTEXT.length, outputs = 0, []
    for count in (16, 5, 7, 1, 1, 1, 13, 2, 2):
        CONTEXT.slots = positions = torch.arange(CONTEXT.length, CONTEXT.length + count, device=device)
        CONTEXT.length += count
        with torch.inference_mode():
            outputs.append(forward(positions * 7 % 64, positions))
    return outputs, CONTEXT.caches


def mode_1(model, backend, folder):
    model.compile(fullgraph=True, backend=backend)
    return model


def mode_2(model, backend, folder, ahead_of_time=False):
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    ready = []

    def prepare(*args):
        for tensor in args:
            torch._dynamo.mark_dynamic(tensor, 0)
        with torch._dynamo.config.patch(enable_aot_compile=ahead_of_time):
            fast = torch.compile(model.forward, fullgraph=True, dynamic=False, backend=backend, options=options)
            if not ahead_of_time:
                return fast
            fast.aot_compile((args, {})).save_compiled_function(str(folder / "model"))
        with (folder / "model").open("rb") as file:
            return functools.partial(torch.compiler.load_compiled_function(file), model)

    def forward(*args):
        if not ready:
            ready.append(prepare(*args))
        return ready[0](*args)

    return forward


WAYS = {"mode 1": mode_1, "mode 2": mode_2, "mode 2, saved": functools.partial(mode_2, ahead_of_time=True)}


@pytest.mark.inductor
@pytest.mark.parametrize(
    ("way", "backend"), [*((way, "cgbackend") for way in WAYS), ("mode 2", "cgbackend.backend.backend")]
)
def test_every_batch_is_right_and_piecewise(way, backend, device, tmp_path):
    model = Model().to(device)
    expected = serve(model, device)
    if backend not in torch.compiler.list_backends():
        module, name = backend.rsplit(".", 1)
        backend = getattr(importlib.import_module(module), name)
    fast = WAYS[way](model, backend, tmp_path)
    for _ in range(2):  # in mode 1 the first batch's trace is replaced, as Dynamo finds that the length varies
        torch.testing.assert_close(serve(fast, device), expected)
    with counting() as steps:
        torch.testing.assert_close(serve(fast, device), expected)
    assert steps == {"PIECEWISE": 9}
    assert way == "mode 1" or cgbackend.stats().traces == 1
