import copy
import functools
import gc
import inspect
import sys
import weakref

import pytest
import torch
from torch import Tensor, nn

import cgbackend
from cgbackend import AttentionSupport, CUDAGraphMode, forward_context, split_op
from cgbackend.ops import registry
from cgbackend.scope.reasons import Reason
from tests.faults.twins import Net, Twins
from tests.runner.toy import Attention, Pair, Toy, attend, attend_like, calls_of, decode, new_cache, step


@pytest.fixture(autouse=True)
def forget_declarations():
    before = dict(registry.OPS)
    yield
    registry.OPS.clear()
    registry.OPS.update(before)


class Opaque(Attention):
    def forward(self, qkv, slots, table, offsets, lens):
        return super().forward(qkv, slots, table, offsets, lens)


def opaque(qkv, cache, slots, table, offsets, lens):
    return attend(qkv, cache, slots, table, offsets, lens)


@torch.library.custom_op("runner_tests::attend", mutates_args=["cache"])
def custom_op(qkv: Tensor, cache: Tensor, slots: Tensor, table: Tensor, offsets: Tensor, lens: Tensor) -> Tensor:
    return opaque(qkv, cache, slots, table, offsets, lens)


custom_op.register_fake(attend_like)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = lambda *args: function(*args)  # so that a deep copy shares it
        self.register_buffer("cache", new_cache())

    def forward(self, qkv, *metadata):
        return self.function(qkv, self.cache, *metadata)


def declare(target, **options):
    return split_op(target, **{"filler_safe": True, "like": attend_like} | options)


def deep_copies():
    first = declare(Opaque())
    second = copy.deepcopy(first)
    second.k.normal_()
    return first, second


def of_class():
    cls = declare(type("Declared", (Opaque,), {}))
    return cls(), cls()


KINDS = {
    "function": lambda: [Calling(declare(opaque, mutates="cache")) for _ in range(2)],
    "instance": lambda: [declare(Opaque()) for _ in range(2)],
    "class": of_class,
    "deep copy": deep_copies,
    "custom op": lambda: [Calling(split_op(custom_op, filler_safe=True)) for _ in range(2)],
}


def python_calls(pair, batch, tensors):
    """The mode that ran, and how often the Runner ran a split op's Python. The eager copy runs it once a layer."""
    with calls_of(attend) as calls:
        mode = pair.check(batch, tensors)
    return mode, len(calls) - len(pair.model.attention)


@pytest.mark.parametrize("kind", KINDS)
def test_piecewise_calls_a_split_op_and_full_replays_it(device, kind):
    pair = Pair(Toy(*KINDS[kind]()), device)
    assert pair.report.skipped is None
    pair.assert_same_state()
    steps = [step(3, 2, 1), decode(3), decode(2), step(2, context=6)]
    assert [python_calls(pair, *each) for each in steps] == [
        ("PIECEWISE", 2),
        ("FULL", 0),
        ("FULL", 0),
        ("PIECEWISE", 2),
    ]


def test_declaring_an_instance_leaves_its_class_alone():
    forward, module = Opaque.forward, declare(Opaque())
    assert Opaque.forward is forward
    assert isinstance(module, Opaque)


def test_a_split_op_reads_the_forward_context_and_may_rebind_its_cache(device):
    @split_op(filler_safe=True, like=attend_like)
    class FromContext(Attention):
        def forward(self, qkv):
            context = forward_context()
            return super().forward(qkv, context.slots, context.table, context.offsets, context.lens)

    class Model(Toy):
        def forward(self, ids, picked):
            return self.head(self.hidden(ids)[picked])

    pair = Pair(Model(FromContext()), device)
    pair.eager = Toy().to(device)
    pair.eager.load_state_dict(pair.model.state_dict())
    assert [pair.check(*each) for each in (step(2, 3), decode(3), decode(1))] == ["PIECEWISE", "FULL", "FULL"]
    pair.model.attention[0].v = pair.model.attention[0].v + 1
    pair.eager.attention[0].v += 1
    assert [pair.check(*decode(3)) for _ in range(2)][-1] == "FULL"


# support -> (the mode that FULL becomes, then the modes of a mixed batch, a verification and a decode)
SUPPORT = {
    "ALWAYS": ("FULL", ["FULL", "FULL", "FULL"]),
    "UNIFORM_BATCH": ("FULL_AND_PIECEWISE", ["PIECEWISE", "FULL", "FULL"]),
    "UNIFORM_SINGLE_TOKEN_DECODE": ("FULL_AND_PIECEWISE", ["PIECEWISE", "PIECEWISE", "FULL"]),
    "NEVER": ("PIECEWISE", ["PIECEWISE", "PIECEWISE", "PIECEWISE"]),
}


@pytest.mark.parametrize("support", SUPPORT)
def test_the_weakest_attention_decides(device, support, recwarn):
    model = Toy(declare(Opaque()), declare(Opaque(), support=AttentionSupport[support]))
    pair = Pair(model, device, options={"cudagraph_mode": "FULL", "num_speculative_tokens": 1})
    mode, modes = SUPPORT[support]
    assert pair.runner.dispatcher.mode is CUDAGraphMode[mode]
    assert [pair.check(*each) for each in (step(1, 4), decode(3, 2), decode(3))] == modes
    assert sum(f"its support is {support}" in str(warning.message) for warning in recwarn) == (mode != "FULL")


def test_an_op_that_is_not_filler_safe_never_sees_filler(device):
    pair = Pair(Toy(declare(Opaque(), filler_safe=False)), device)
    assert "not declared filler_safe" in pair.report.skipped
    assert [pair.check(*decode(n)) for n in (3, 3, 2)] == ["NONE", "FULL", "NONE"]
    assert cgbackend.stats().reasons[Reason.EXACT_SIZES] == 3


def test_an_undeclared_op_rules_out_full(device):
    pair = Pair(Toy(Calling(custom_op)), device)
    assert [python_calls(pair, *decode(3)) for _ in range(3)] == [("NONE", 1), ("PIECEWISE", 1), ("PIECEWISE", 1)]


def test_a_wrong_like_is_named():
    wrong = split_op(lambda x: x.float(), filler_safe=True, support="never")
    runner = cgbackend.Runner(lambda ids: wrong(ids + 1) * 2, {"compiler": "eager"}, {"ids": cgbackend.PerToken()})
    with pytest.raises(ValueError, match="correct its `like`"):
        runner.run(cgbackend.Batch(2, 1), ids=torch.arange(2))


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        (opaque, {"support": "sometimes"}, ValueError, "unknown support 'sometimes'; choose from"),
        (opaque, {"mutates": "kv"}, ValueError, "mutates names 'kv', but opaque takes qkv, cache"),
        (custom_op, {"like": attend_like}, ValueError, "is a custom op"),
        ("runner_tests::absent", {}, ValueError, "no such op"),
        (dict, {}, TypeError, "a function, a module, a module class or a custom op"),
    ],
)
def test_a_bad_declaration_is_named(target, options, error, message):
    with pytest.raises(error, match=message):
        split_op(target, **options)


class Owner(Net):
    def __init__(self, declare):
        super().__init__()
        self.op = declare(self)

    def scale(self, h, factor=2):
        return h * factor

    def like(self, h):
        return torch.empty_like(h)

    def forward(self, x):
        return self.second(self.op(self.first(x)))


def subclass_of(model):
    class Inner(nn.Module):
        def forward(self, h):
            return model.scale(h)

    return split_op(Inner)()


OWNED = {
    "method": lambda model: split_op(model.scale),
    "closure": lambda model: split_op(lambda h: model.scale(h)),
    "partial": lambda model: split_op(functools.partial(model.scale, factor=3)),
    "like": lambda model: split_op(lambda h: h * 2, like=model.like),
    "module": lambda model: split_op(nn.Tanh()),
    "module with like": lambda model: split_op(nn.Tanh(), like=model.like),
    "class": subclass_of,
}


@pytest.mark.parametrize("door", ["never called", "drop-in", "runner"])
@pytest.mark.parametrize("kind", OWNED)
def test_a_declaration_dies_with_its_model(kind, door, device):
    model = Owner(OWNED[kind])
    if door != "never called":
        Twins(model, door, "FULL", device).warm()
    references = [weakref.ref(model), weakref.ref(model.op)]
    del model
    if sys.version_info[:2] == (3, 12) and sys.version_info.micro < 4:  # `inspect` keeps the last classes that it saw
        inspect._shadowed_dict_from_mro_tuple.cache_clear()
    for _ in range(3):  # Dynamo lets go of a graph only once a collection has found its guards dead
        gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_key_is_found_again_from_what_was_declared():
    first, second = deep_copies()
    function = declare(opaque, mutates="cache")
    keys = [cgbackend.ops.split.split_op_key(declared) for declared in (first, second, function, opaque, Opaque())]
    assert len(set(keys[:3])) == 3 and keys[3:] == [None, None]
    assert registry.SPLIT_OPS[keys[1]].target().__self__ is second
    one, other, plain = map(cgbackend.ops.split.describe_split_op, keys[:3])
    assert one == other | {"module_id": id(first)} and one["name"] == f"{__name__}.Opaque"
    assert (plain["name"], plain["mutates"], plain["module_id"]) == (f"{__name__}.opaque", ("cache",), None)
