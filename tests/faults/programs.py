"""Small generated models, and scripts of steps that drive them.

Each value of a program is [tokens, 8] in float64. In a template, `{a}` and `{b}` are any earlier values and `{w}` is
one that may be written.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

from cgbackend import Batch, PerToken, split_op
from tests.faults.twins import WIDTH, Net, Twins, attend

SLOTS = 12
INPUTS = {"x": PerToken(torch.float64, WIDTH), "ids": PerToken(), "slots": PerToken(filler=-1)}

ROW_WISE = [
    "self.first({a})",
    "{a} @ self.second.weight.t()",
    "{a} + {b}",
    "{a} * {b}.tanh()",
    "F.silu({a}) * self.scale",
    "F.layer_norm({a}, (8,))",
    "{a}.softmax(-1) - {b}.mean(-1, keepdim=True)",
    "torch.cat([{a}[:, 4:], -{b}[:, :4]], -1)",
    "{a}.t().cumsum(0).t() / 4",
    "{a}.sort(-1).values",
    "self.table(ids) + {a}",
    "self.table(({a}[:, 0] * 0).long() + ids)",
    "torch.where(ids[:, None] > 2, {a}, {b})",
    "self.second(torch.stack([{a}, {b}]).flatten(0, 1)).unflatten(0, (2, -1)).sum(0)",
    "{a}.new_zeros({a}.shape)",
    "{a}.contiguous()",
    "{a}.t().contiguous().t()",
    "{a} + self.total",
    "{a} + self.cache[ids]",
]
VIEWS = [
    "{w}.t().t()",
    "{w}[None][0]",
    "{w}.detach()",
    "{w}.unflatten(1, (2, 4)).flatten(1)",
    "torch.cat([{a}, {b}], 1)[:, 2:10]",
    "torch.cat([{a}, {b}], 1)[:, ::2]",
    "torch.stack([{a}, {b}], 1).unbind(1)[1]",
    "{a}[:, :1].expand(-1, 8)",
    "self.total.expand_as({a})",
]
WRITES = [
    "{w}.mul_(0.5)",
    "{w}.add_({b}.tanh())",
    "{w}[:, :4] = {b}[:, 4:] * 2",
    "{w}.chunk(2, 1)[1].neg_()",
    "{w}.t()[3].zero_()",
    "self.total.add_(0.125)",
]
SPLITS = ["self.memory({a}, {b}, slots)", "halve_into({a}.tanh(), {w})"]
MIXING = [
    "{a} - {b}.mean(0)",
    "{a}.softmax(0)",
    "{a}.cumsum(0) / 4",
    "{a}.flip(0)",
    "{a} + {b}[-1]",
    "{a} / {a}.shape[0]",
    "{a} + torch.arange({a}.shape[0], device={a}.device).flip(0)[:, None]",
    "({a} @ {b}.t()).softmax(-1) @ {a}",
    "{a}.contiguous().view(8, -1).t()",
    "torch.cat([{a}, {b}]).view(-1, 2, 8)[:, 1]",
    "{a} + self.table.weight[-{a}.shape[0] :]",
    "{a} + torch.rand({a}.shape, device={a}.device)",
    "self.cache[: {a}.shape[0]]",
]
MIXING_WRITES = [
    "{w}[-1].neg_()",
    "{w}.sub_({b}.amax(0))",
    "self.cache[slots] = {a} * 1",
    "self.cache.index_add_(0, ids, {a}.tanh())",
    "self.total.mul_(0.5).add_({a}.mean(0))",
]
ATTENTION = [
    "attend({a}, {b}, {a})",
    "F.scaled_dot_product_attention({a}[None], {b}[None], {b}[None])[0]",
    "F.scaled_dot_product_attention({a}, {b}, {a})",
    "F.scaled_dot_product_attention({a}[None], self.cache[None], self.cache[None])[0]",
]
SAFE_TO_PAD = [ROW_WISE, ROW_WISE, VIEWS, WRITES, SPLITS]
EVERYTHING = [ROW_WISE, ROW_WISE, VIEWS, VIEWS, WRITES, WRITES, SPLITS, MIXING, MIXING, MIXING_WRITES, ATTENTION]
STATEMENTS = {*WRITES, *MIXING_WRITES, SPLITS[1]}


@split_op(filler_safe=True, mutates=())
class Memory(nn.Module):
    """Attention over a cache of its own. Slot -1 is a spare row, which is wiped."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(SLOTS + 1, WIDTH))

    def forward(self, q, k, slots):
        self.cache[slots] = k
        self.cache[-1].zero_()
        return (q @ self.cache.t()).softmax(-1) @ self.cache


@split_op(filler_safe=True, mutates="out", like=lambda x, out: None)
def halve_into(x, out):
    out.copy_(x / 2)


def _new_data(model):
    model.first.weight.data = torch.randn_like(model.first.weight) / 3


CHANGES = {
    "copy_": lambda model: model.first.weight.copy_(torch.randn_like(model.first.weight) / 3),
    "data": _new_data,
    "parameter": lambda model: setattr(model.second, "weight", nn.Parameter(torch.randn_like(model.second.weight) / 3)),
    "buffer": lambda model: setattr(model, "scale", torch.rand_like(model.scale)),
    "cache": lambda model: setattr(model, "cache", torch.randn_like(model.cache)),
    "hidden cache": lambda model: setattr(model.memory, "cache", model.memory.cache / 2),
    "wipe": lambda model: model.cache.zero_(),
}


@dataclass(frozen=True)
class Step:
    num_tokens: int
    keep: bool
    change: str | None


@dataclass(frozen=True)
class Program:
    door: str
    mode: str
    lines: tuple[str, ...]
    script: tuple[Step, ...]
    old_storage_lives: bool

    @property
    def source(self):
        text = "def forward(self, x, ids, slots):\n" + "".join(f"    {line}\n" for line in self.lines)
        # Whether `contiguous()` copies changes at one token, and a Runner has one graph for all sizes.
        copying = ".clone(memory_format=torch.contiguous_format)"
        return text.replace(".contiguous()", copying) if self.door == "runner" else text

    def __repr__(self):
        steps = " ".join(f"{step.change}; {step.num_tokens}".removeprefix("None; ") for step in self.script)
        return f"{self.door} in {self.mode}, steps {steps}\n{self.source}"


def programs(doors=("drop-in", "runner")):
    # Drawn choice by choice, nearly half of Hypothesis's examples would repeat an earlier model.
    return st.randoms(use_true_random=True).map(lambda random: _program(random, doors))


def _program(random, doors):
    pick = random.choice
    door = pick(doors)
    groups = pick([SAFE_TO_PAD, EVERYTHING]) if door == "runner" else EVERYTHING
    values, writable, lines = ["v0", "x"], ["v0", "x"], ["v0 = self.first(x)"]
    for _ in range(random.randint(3, 8)):
        template = pick(pick(groups))
        # The newest value is likelier, so that most of a program matters to its result.
        line = template.format(a=pick([values[-1]] * 3 + values), b=pick(values), w=pick(writable[-1:] + writable))
        if template not in STATEMENTS:
            values.append(f"v{len(values) - 1}")
            writable += values[-1:] if "expand" not in template else []
            line = f"{values[-1]} = {line}"
        lines.append(line)
    lines.append(f"return self.second({' + '.join(values)}), {pick(values)}, {pick(values)}[:, 1:]")

    # Each count of 1 costs the drop-in another trace, and 9 is above the largest size.
    counts = random.sample([*range(2, 9)] * 4 + [1, 1, 9], random.randint(2, 3))
    order = (counts * 7)[:14]
    random.shuffle(order)
    changes = {random.randint(4, 11): pick(list(CHANGES)) for _ in range(2)}
    script = tuple(Step(count, i % 3 == 0, changes.get(i)) for i, count in enumerate(order))
    return Program(door, pick(["PIECEWISE", "FULL"]), tuple(lines), script, pick([False, True]))


def run(program, device="cpu", **options):
    """Returns the mode of each step. Raises Mismatch where one differs from eager."""
    scope = {"torch": torch, "F": F, "attend": attend, "halve_into": halve_into, "__name__": __name__}
    exec(program.source, scope)
    torch.manual_seed(0)
    state = {"scale": torch.rand(WIDTH), "total": torch.randn(WIDTH), "cache": torch.randn(SLOTS, WIDTH)}
    model = type("Generated", (Net,), {"forward": scope["forward"]})
    model = model(table=nn.Embedding(SLOTS, WIDTH), memory=Memory(), **state).double()
    twins = Twins(model, program.door, program.mode, device, INPUTS, **options)
    modes, retired = [], []
    for step in program.script:
        if step.change:
            if program.old_storage_lives:
                retired += [tensor.untyped_storage() for tensor in model.state_dict().values()]
            twins.change(CHANGES[step.change])
        count = step.num_tokens
        x, ids = torch.randn(count, WIDTH, dtype=torch.float64), torch.randint(SLOTS, (count,))
        modes.append(twins.step(Batch(count, 1), step.keep, x=x, ids=ids, slots=torch.randperm(SLOTS)[:count]))
    return modes
