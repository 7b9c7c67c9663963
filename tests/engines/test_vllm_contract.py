"""Our side of the way in which vLLM calls a backend that its config names. vLLM itself is not run.

The stand-in keeps these facts from its source. It compiles the whole forward with `fullgraph=True, dynamic=False`,
marks the token axis dynamic, and passes none of its own options. It may drop every guard, so that the first trace must
serve all batches. Attention is a custom op that writes its output, and finds the cache and the batch in a global.
"""

import pkgutil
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
        ids = positions * 7 % 64
        if not outputs:
            for tensor in (ids, positions):
                torch._dynamo.mark_dynamic(tensor, 0)
        with torch.inference_mode():
            outputs.append(forward(ids, positions))
    return outputs, CONTEXT.caches


@pytest.mark.inductor
@pytest.mark.parametrize(("backend", "drops_guards"), [("cgbackend", True), ("cgbackend.backend:backend", False)])
def test_every_batch_is_right_and_piecewise(backend, drops_guards, device):
    model = Model().to(device)
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)} if drops_guards else {}
    found = backend if backend in torch.compiler.list_backends() else pkgutil.resolve_name(backend)
    fast = torch.compile(model.forward, fullgraph=True, dynamic=False, backend=found, options=options)
    expected = serve(model, device)
    torch.testing.assert_close(serve(fast, device), expected)
    with counting() as steps:
        torch.testing.assert_close(serve(fast, device), expected)
    assert steps == {"PIECEWISE": 9}
    assert not drops_guards or cgbackend.stats().traces == 1
