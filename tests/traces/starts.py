"""What the tests of `cache_dir` run in other processes. Each start returns what it traced, compiled and replayed.

A start makes a new model, whose table of traces is empty, and undoes its changes. So one process can make many.
"""

import contextlib
import copy
import importlib
import json
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner, forward_context, split_op
from cgbackend.integrations.transformers import enable
from tests.helpers import prepare_at_once, tiny_model
from tests.ranks import CONTEXT


def in_new_processes(*calls):
    """Each call is a function and its arguments. They run at once, in processes that have traced nothing."""
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, CONTEXT)) for _ in calls]
        futures = [pool.submit(*call) for pool, call in zip(pools, calls, strict=True)]
        return [future.result(timeout=600) for future in futures]


def in_new_process(*call):
    return in_new_processes(call)[0]


def report(caught=()):
    stats = cgbackend.stats()
    ours = [str(warning.message) for warning in caught if "cgbackend" in str(warning.message)]
    return {"traces": stats.traces, "compiles": stats.compiles, "full": stats.steps["FULL"], "warnings": ours}


def flipped(x):
    return x.flip(-1)


def without_gate(self, x):
    return self.down_proj(self.up_proj(x))


CHANGES = {
    "nothing": lambda model, patch: None,
    "weights": lambda model, patch: model.load_state_dict(tiny_model(layers=1, seed=1).state_dict()),
    "setting": lambda model, patch: setattr(model.model.norm, "variance_epsilon", 30.0),
    "dtype": lambda model, patch: model.double(),
    "hook": lambda model, patch: model.lm_head.register_forward_hook(lambda module, args, out: -out),
    "function": lambda model, patch: patch.setattr(modeling_llama, "rotate_half", flipped),
    "method": lambda model, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", without_gate),
    "torch function": lambda model, patch: patch.setattr(torch, "rsqrt", torch.reciprocal),
    "transformers' version": lambda model, patch: patch.setattr(transformers, "__version__", "5.99.0"),
    "torch's version": lambda model, patch: patch.setattr(torch, "__version__", type(torch.__version__)("2.99.0")),
}


@torch.no_grad()
def generate(folder, change="nothing", options=None, device="cpu", length=5, family="llama"):
    cgbackend.reset()
    plain = tiny_model(family, layers=1, device=device)
    with pytest.MonkeyPatch.context() as patch:
        prepare_at_once(patch)
        CHANGES[change](plain, patch)
        model = enable(copy.deepcopy(plain), cache_dir=folder, **{"compiler": "eager"} | (options or {}))
        return compare(model, plain, torch.arange(3, 3 + length, device=device)[None])


def compare(model, plain, prompt):
    settings = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found, wanted = model.generate(prompt, **settings), plain.generate(prompt, **settings)
    assert torch.equal(found.sequences, wanted.sequences)
    torch.testing.assert_close(found.logits, wanted.logits, atol=1e-4, rtol=1e-4)
    return report(caught)


class Remember(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = torch.zeros(9, 4)

    def forward(self, x):
        self.cache[forward_context().slots] = x
        return x * 2


def halve(x):
    return x / 2


@torch.no_grad()
def serve(folder, earlier_ops=0, support="ALWAYS"):
    """A Runner with split ops of both kinds, whose keys depend on what the process declared before."""
    cgbackend.reset()
    unrelated = [split_op(halve) for _ in range(earlier_ops)]
    split_op(Remember, filler_safe=True, support=support)
    declared = split_op(halve, filler_safe=True)
    first, second, linear = Remember(), Remember(), nn.Linear(4, 4)
    inputs = {"x": PerToken(torch.float32, 4), "slots": PerToken(filler=-1)}
    config = Config(cudagraph_capture_sizes=[2, 4], compiler="eager", cache_dir=folder)
    runner = Runner(lambda x: second(declared(linear(first(x))) + 1), config, inputs)
    runner.capture(progress=False)
    x, slots = torch.randn(3, 4), torch.tensor([4, 0, 2])
    found = runner.run(Batch(3, 3, True), x=x, slots=slots)
    middle = linear(x * 2) / 2 + 1
    torch.testing.assert_close((found, first.cache[slots], second.cache[slots]), (middle * 2, x, middle))
    return report() | {"declared": len(unrelated)}


@torch.no_grad()
def run_source(folder, path):
    """A model whose source is in `path`."""
    cgbackend.reset()
    sys.modules.pop("user_model", None)
    sys.path.insert(0, path)
    sys.dont_write_bytecode = True
    model, x = importlib.import_module("user_model").Model(), torch.randn(3, 4)
    config = Config(cudagraph_capture_sizes=[4], compiler="eager", cache_dir=folder)
    runner = Runner(model, config, {"x": PerToken(torch.float32, 4)})
    for _ in range(2):
        torch.testing.assert_close(runner.run(Batch(3, 3, True), x=x), model(x))
    return report()


if __name__ == "__main__":
    print(json.dumps(generate(sys.argv[1], sys.argv[2], {"compiler": "inductor"}, sys.argv[3], int(sys.argv[4]))))
