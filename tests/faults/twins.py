"""A model on the backend beside an eager copy. Every step compares outputs, inputs, state and the random state."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner
from cgbackend.ops.context import CURRENT, ForwardContext
from tests.helpers import compiled, counting

WIDTH = 8
SIZES = (4, 8)
ROWS = PerToken(torch.float32, WIDTH)
TOLERANCES = {torch.float64: 1e-6, torch.bfloat16: 3e-2, torch.float16: 1e-2}


class Mismatch(AssertionError):
    pass


class Net(nn.Module):
    """Two linear layers and whatever else is given. Subclasses supply `forward`."""

    def __init__(self, **members):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        for name, member in members.items():
            if isinstance(member, torch.Tensor):
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, x):
        return self.second(self.first(x).tanh())


class Between(Net):
    """`middle(self, hidden)` between the two layers."""

    def forward(self, x):
        return self.second(self.middle(self, self.first(x)))


def attend(q, k=None, v=None):
    """Causal attention over flat tokens."""
    k, v = (q, q) if k is None else (k, v)
    return nn.functional.scaled_dot_product_attention(q[None, None], k[None, None], v[None, None], is_causal=True)[0, 0]


def rows(count):
    return torch.randn(count, WIDTH)


def state_of(model):
    """Every tensor on the model's modules, registered or not."""
    return {
        f"{prefix}.{name}": value
        for prefix, module in model.named_modules()
        for name, value in (vars(module) | module._parameters | module._buffers).items()
        if isinstance(value, torch.Tensor)
    }


def check(what, found, wanted):
    for a, b in zip(tree_leaves(found), tree_leaves(wanted), strict=True):
        if not isinstance(b, torch.Tensor):
            same = a == b
        else:
            tolerance = TOLERANCES.get(b.dtype, 1e-4)
            same = (a.shape, a.dtype) == (b.shape, b.dtype) and (
                torch.equal(a, b) or (b.is_floating_point() and torch.allclose(a, b, tolerance, tolerance, True))
            )
        if not same:
            raise Mismatch(f"{what}: got\n{a}\nwhere eager has\n{b}")


def _random_state(device):
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


class Twins:
    """`door` is "drop-in" or "runner". Inputs are named as in a Runner, and have their tokens or requests on axis 0."""

    check = staticmethod(check)

    def __init__(self, model, door, mode=None, device="cpu", inputs=None, runner_options=None, **options):
        self.door, self.mode, self.device = door, mode, torch.device(device)
        self.model = model.to(device).eval()
        self.eager = copy.deepcopy(self.model)
        self.inputs = inputs or {"x": ROWS}
        self.kept = []
        options = {"cudagraph_mode": mode, "cudagraph_capture_sizes": SIZES, "compiler": "eager"} | options
        if door == "runner":
            self.runner = Runner(self.model, Config(**options), self.inputs, device=device, **runner_options or {})
        else:
            self.compiled = compiled(self.model, **options)

    def change(self, change):
        """Apply `change(model)` to both, with the same random numbers."""
        seed = int(torch.randint(1 << 30, ()))
        for model in (self.model, self.eager):
            self._seed(seed)
            change(model)

    def _seed(self, seed):
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def call(self, batch, tensors):
        if self.door == "runner":
            return self.runner.run(batch or Batch(len(next(iter(tensors.values()))), 1), **tensors)
        for name in self.inputs.keys() & tensors.keys():
            torch._dynamo.maybe_mark_dynamic(tensors[name], 0)
        return self.compiled(**tensors)

    def _call_eager(self, tensors):
        code = self.eager.forward.__code__
        CURRENT.context = ForwardContext()
        vars(CURRENT.context).update(tensors, plan=None)
        try:
            return self.eager(**{name: tensors.get(name) for name in code.co_varnames[1 : code.co_argcount]})
        finally:
            CURRENT.context = None

    def step(self, batch=None, keep=True, **tensors):
        """Returns the mode that ran, or several joined by "+" if the model has several graphs."""
        ours, theirs = (tree_map_only(torch.Tensor, lambda t: t.to(self.device, copy=True), tensors) for _ in "12")
        seed = int(torch.randint(1 << 30, ()))
        self._seed(seed)
        wanted, random_state = self._call_eager(theirs), _random_state(self.device)
        self._seed(seed)
        with counting() as steps:
            self.result = self.call(batch, ours)
        self.check("the random state", _random_state(self.device), random_state)
        self.check("the result", self.result, wanted)
        self.check("the inputs", ours, theirs)
        self.check_state()
        self.check("a result kept from before", [found for found, _ in self.kept], [wanted for _, wanted in self.kept])
        if keep:
            self.kept = [*self.kept[-3:], (self.result, wanted)]
        return "+".join(sorted(steps))

    def check_state(self):
        found = state_of(self.model)
        for name, wanted in state_of(self.eager).items():
            self.check(name, found[name], wanted)

    def steps(self, *counts):
        """One step on fresh rows for each count."""
        return [self.step(x=rows(count)) for count in counts]

    def warm(self, count=3):
        """Up to the first replay, in the mode that was asked for."""
        assert self.steps(count, count) == ["NONE", self.mode], cgbackend.stats().reasons
        return self
