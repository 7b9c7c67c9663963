"""Equal layers are traced twice in all. A layer that differs, or that its code can tell apart, gives eager's values."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner
from cgbackend._torch.blocks import Blocks, interception
from cgbackend.integrations.paged import PagedModel
from cgbackend.integrations.transformers.enabling import enabled_for
from cgbackend.scope.reasons import Reason
from tests.helpers import counting, tiny_model
from tests.models.compare import generate_both, generate_unwatched, prompts, twins
from tests.models.families import FAMILIES as KNOWN

DEPTH, ODD_ONE = 6, 4


@pytest.fixture
def traced_blocks(monkeypatch):
    """A list that gets each layer that Dynamo traces."""
    found, record = [], Blocks._record

    def noting(self, call, module, *rest):
        found.append(module.value)
        return record(self, call, module, *rest)

    monkeypatch.setattr(Blocks, "_record", noting)
    return found


class Layer(nn.Module):
    def __init__(self, index, extra):
        super().__init__()
        self.linear, self.act, self.extra = nn.Linear(4, 4), nn.Tanh(), extra
        self.index, self.scale, self.shifts = index, 1.0, [0.0]

    def forward(self, x, shared):
        return self.extra(self, x + self.act(self.linear(x)) * self.scale + self.shifts[0], shared)


class Stack(nn.Module):
    def __init__(self, extra=lambda layer, x, shared: x, between=lambda index, shared: None):
        super().__init__()
        self.layers, self.between = nn.ModuleList(Layer(index, extra) for index in range(DEPTH)), between
        odd, states = self.layers[ODD_ONE], [Shared(memory=torch.randn(4)) for _ in range(DEPTH)]
        self.shared = Shared(odd=odd, states=states, by_layer={odd: 3.0}, listed=[odd])
        self.shared.second_bias, self.shared.odd_bias = self.layers[1].linear.bias, odd.linear.bias
        self.shared.factors = [1.0, 1.0, 1.0, 1.0, 2.0, 1.0]

    def forward(self, x):
        self.shared.count, self.shared.seen = 0, []
        for index, layer in enumerate(self.layers):
            self.between(index, self.shared)
            x = layer(x, self.shared)
        return x + len(self.shared.seen)


class Shared:
    def __init__(self, **fields):
        vars(self).update(fields)


def check(model, plain=None, runner=None, **options):
    runner = runner or Runner(model, Config(compiler="eager", **options), {"x": PerToken(torch.float32, 4)})
    with counting() as steps:
        for x in torch.randn(3, 2, 4):
            assert_close(runner.run(Batch(2, 2, True), x=x), (plain or model)(x))
    assert steps["FULL"] >= 2
    return runner


def counts(layer, x, shared):
    shared.count += 1
    return x * shared.count


def appends(layer, x, shared):
    shared.seen.append(1)
    return x


def writes_its_state(layer, x, shared):
    state = shared.states[layer.index]
    state.last = x.mean(-1, keepdim=True) * state.memory
    return x + state.last


def reads_two_states(layer, x, shared):
    return x + shared.states[layer.index].memory * shared.states[1].memory


def sets_and_restores(layer, x, shared):
    shared.count = 1
    x = x * (shared.count + 1)
    shared.count = 0
    return x


EXTRAS = {
    "nothing": (lambda layer, x, shared: x, 2),
    "its own state by its number": (lambda layer, x, shared: x + shared.states[layer.index].memory, 2),
    "a write to that state": (writes_its_state, 2),
    "a flag that is set back": (sets_and_restores, 2),
    "a write in place": (lambda layer, x, shared: x.mul_(0.5), 2),
    "a test of its number": (lambda layer, x, shared: -x if layer.index == ODD_ONE else x, 3),
    "a bound on its number": (lambda layer, x, shared: -x if 3 < layer.index else x, 4),  # noqa: SIM300
    "a constant by its number": (lambda layer, x, shared: x * shared.factors[layer.index], 3),
    "arithmetic on its number": (lambda layer, x, shared: x / (layer.index + 1), DEPTH),
    "its number in an op": (lambda layer, x, shared: x + layer.index, DEPTH),
    "its number in a tuple": (lambda layer, x, shared: x + sum((1, layer.index)), DEPTH),
    "its number in a text": (lambda layer, x, shared: -x if f"{layer.index}" == "4" else x, DEPTH),
    "its number by getattr": (lambda layer, x, shared: x + getattr(layer, "index", 0), DEPTH),
    "its number from its dict": (lambda layer, x, shared: x + layer.__dict__["index"], DEPTH),
    "its own results by its number": (lambda layer, x, shared: (x, x + 1, x + 2, x + 3, -x, x)[layer.index], DEPTH),
    "its identity": (lambda layer, x, shared: -x if layer is shared.odd else x, DEPTH - 1),
    "itself in a list": (lambda layer, x, shared: -x if layer in shared.listed else x, DEPTH - 1),
    "itself as a key": (lambda layer, x, shared: x * shared.by_layer.get(layer, 1.0), DEPTH - 1),
    "its weight's identity": (lambda layer, x, shared: -x if layer.linear.bias is shared.odd_bias else x, DEPTH),
    "the second layer's weight": (lambda layer, x, shared: x + shared.second_bias, 3),
    "a later layer's weight": (lambda layer, x, shared: x + shared.odd_bias, 3),
    "the second layer's state": (reads_two_states, 3),
    "a count": (counts, DEPTH),
    "a list that grows": (appends, DEPTH),
}  # fmt: skip
"""With the blocks that are traced. A layer that was first reached by another path than its list is no block."""


@pytest.mark.parametrize("extra", EXTRAS)
def test_what_a_layer_s_code_uses(extra, traced_blocks):
    check(Stack(EXTRAS[extra][0]))
    assert len(set(traced_blocks)) == EXTRAS[extra][1]


def test_a_copy_s_writes_are_made():
    model = Stack(writes_its_state)
    plain = copy.deepcopy(model)
    check(model, plain)
    assert_close(*([state.last for state in each.shared.states] for each in (model, plain)))


def sets_a_flag(index, shared):
    if index == ODD_ONE:
        shared.count = 5


def fills_a_list(index, shared):
    if index == ODD_ONE:
        shared.seen.append(1)


@pytest.mark.parametrize("between", [sets_a_flag, fills_a_list])
def test_a_change_between_layers(between):
    check(Stack(lambda layer, x, shared: x + shared.count + len(shared.seen), between))


WRITES = {
    "an item of a list": lambda layer: layer.shifts.__setitem__(0, 5.0),
    "an item of a dict": lambda layer: layer.options.__setitem__("gain", 5.0),
    "its own dict": lambda layer: layer.__dict__.__setitem__("scale", 5.0),
    "a buffer": lambda layer: setattr(layer, "gain", torch.full((), 5.0)),
    "a submodule": lambda layer: setattr(layer, "act", layer.spare),
}


@pytest.mark.parametrize("index", [1, ODD_ONE])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_layer_before_the_loop(write, index):
    class Steered(Stack):
        def forward(self, x):
            change(self.layers[index])
            return super().forward(x)

    model, change = Steered(lambda layer, x, shared: x + layer.options["gain"] + layer.gain), WRITES[write]
    for layer in model.layers:
        layer.options, layer.spare = {"gain": 0.0}, nn.Sigmoid()
        layer.register_buffer("gain", torch.zeros(()))
    plain, x = copy.deepcopy(model), torch.randn(2, 4)
    runner = Runner(model, Config(compiler="eager"), {"x": PerToken(torch.float32, 4)})
    assert_close(runner.run(Batch(2, 2, True), x=x), plain(x))
    assert cgbackend.stats().traces and set(cgbackend.stats().reasons) <= {Reason.WARM_UP}
    check(model, plain, runner)


@pytest.mark.parametrize("pick", [lambda own: own[0], lambda own: own], ids=["a tensor", "a tuple"])
def test_a_layer_that_returns_its_own_tensor_unused(pick, traced_blocks):
    class Summing(Stack):
        def forward(self, x):
            for layer in self.layers:
                x, own = layer(x, None)
                x = x + (own[0] if isinstance(own, tuple) else own)
            return x

    model = Summing(lambda layer, x, shared: (x, pick(layer.own)))
    for layer in model.layers:
        layer.own = (torch.randn(4),)
    check(model)
    assert len(set(traced_blocks)) == 2


@pytest.mark.skipif(torch.__version__ < "2.14", reason="an older Dynamo does not trace a write to a class")
def test_a_class_attribute_that_the_loop_writes():
    class Scaled(nn.Module):
        factor = 1.0

        def forward(self, x, shared):
            return x + self.factor

    model = Stack(between=lambda index, shared: setattr(Scaled, "factor", float(index)))
    model.layers = nn.ModuleList(Scaled() for _ in range(DEPTH))
    check(model)


def test_a_layer_under_autocast():
    class Mixed(Stack):
        def forward(self, x):
            for index, layer in enumerate(self.layers):
                with torch.autocast("cpu", torch.bfloat16, enabled=index == ODD_ONE):
                    x = layer(x, None)
            return x

    check(Mixed(lambda layer, x, shared: x + (layer.linear(x).dtype == torch.bfloat16)))


class Doubled(Layer):
    def forward(self, x, shared):
        return 2 * super().forward(x, shared)


DIFFERENCES = {
    "an attribute": lambda layer: setattr(layer, "scale", 2.0),
    "an item": lambda layer: layer.shifts.__setitem__(0, 1.0),
    "an activation": lambda layer: setattr(layer, "act", nn.Sigmoid()),
    "no bias": lambda layer: setattr(layer.linear, "bias", None),
    "a hook": lambda layer: layer.linear.register_forward_hook(lambda module, args, out: -out),
    "a hook before": lambda layer: layer.register_forward_pre_hook(lambda module, args: (-args[0], args[1])),
    "a forward of its own": lambda layer: setattr(layer.act, "forward", torch.cos),
    "a class of its own": lambda layer: setattr(layer, "__class__", Doubled),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_layer_that_differs_is_traced_too(difference, traced_blocks):
    model = Stack()
    DIFFERENCES[difference](model.layers[ODD_ONE])
    check(model)
    assert set(traced_blocks) == {model.layers[index] for index in (0, 1, ODD_ONE)}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_later_change_to_a_copy_is_seen(difference, tmp_path):
    """By the table, and on loading."""
    model = Stack()
    runner = check(model, cache_dir=tmp_path)
    DIFFERENCES[difference](model.layers[ODD_ONE])
    check(model, cache_dir=tmp_path)
    check(model, runner=runner)


def test_a_later_change_to_a_copy_s_number_is_seen():
    model = Stack(EXTRAS["its own state by its number"][0])
    runner = check(model)
    model.layers[ODD_ONE].index = 0
    check(model, runner=runner)


def test_the_number_of_a_module_that_a_layer_looks_up():
    model = Stack(lambda layer, x, shared: x * shared.states[layer.index].index)
    model.shared.states = [Layer(index, None) for index in range(DEPTH)]
    check(model)


@pytest.mark.parametrize("is_read", [False, True])
def test_a_dict_that_differs_counts_only_if_it_is_read(is_read, traced_blocks):
    model = Stack(lambda layer, x, shared: x * len(layer.options["name"]) if is_read else x)
    for index, layer in enumerate(model.layers):
        layer.options = {"name": "a" * (index + 1)}
    check(model)
    assert len(set(traced_blocks)) == (DEPTH if is_read else 2)


def test_one_layer_that_is_used_many_times(traced_blocks):
    model = Stack()
    model.layers = nn.ModuleList([model.layers[0]] * DEPTH)
    check(model)
    assert len(traced_blocks) == 2 * cgbackend.stats().traces


def test_the_trace_is_the_one_that_dynamo_would_have_made(monkeypatch):
    def traces():
        model, plain = twins(layers=4)
        assert generate_unwatched(model, plain, prompts(5))[1]["FULL"] >= 4
        return [traced.record for traced in enabled_for(model).traced.table.traces]

    copied = traces()
    monkeypatch.setattr(interception, "can_be_copied", lambda *args: False)
    for ours, theirs in zip(copied, traces(), strict=True):
        assert [node.target for node in ours.graph.nodes] == [node.target for node in theirs.graph.nodes]
        assert set(ours.model.tensors) == set(theirs.model.tensors)
        for name in ("values", "objects"):  # Dynamo numbers its globals anew in each trace
            ours_read, theirs_read = (
                {text for text in getattr(each.model, name) if "G[" not in text} for each in (ours, theirs)
            )
            assert ours_read >= theirs_read


FAMILIES = {
    "llama": ({}, 2 + 2),
    "gpt2": ({}, 2 + 2),
    "qwen3_moe": ({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, 2 + 2),
    "gemma3_text": ({"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 3}, 4 + 4),
    "qwen3_5_text": (
        KNOWN["qwen3_5_text"].changes | {"layer_types": ["linear_attention"] * 5 + ["full_attention"]},
        6 + 3,
    ),
}
"""With the blocks traced for a prompt and for decode. In a prompt, a recurrent layer fills its cache's dicts."""


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_layers(family, traced_blocks, device):
    changes, distinct = FAMILIES[family]
    model, plain = twins(device, family, layers=DEPTH, **changes)
    inputs = prompts(6, batch=2, padding=2, device=device)
    generate_unwatched(model, plain, inputs, tolerance=1e-3)
    steps = generate_both(model, plain, inputs, tolerance=1e-3)
    assert steps.decode["FULL"] >= 4
    assert len(traced_blocks) == distinct


def test_lora_layers(traced_blocks):
    peft = pytest.importorskip("peft")
    plain = peft.get_peft_model(tiny_model(layers=4), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    model = cgbackend.enable(copy.deepcopy(plain.eval()), compiler="eager")
    assert generate_unwatched(model, plain, prompts(6), output_logits=True)[1]["FULL"] == 4
    assert len(set(traced_blocks)) == 2


def test_hooks_on_equal_layers_are_held_to_the_static_cache_s_rules():
    def sums_the_mask(module, args, kwargs, out):
        mask = kwargs["attention_mask"]
        return out + (0 if mask is None else mask.float().mean())

    model, plain = twins(layers=4)
    for each in (model, plain):
        for layer in each.model.layers:
            layer.register_forward_hook(sums_the_mask, with_kwargs=True)
    assert "FULL" not in generate_both(model, plain, prompts(6, batch=2, padding=2)).modes
    assert Reason.CACHE_SHAPE_SEEN in cgbackend.stats().reasons


def test_a_paged_model_s_layers(traced_blocks):
    paged = PagedModel(tiny_model(layers=DEPTH), num_blocks=4)
    Runner(paged, Config(compiler="eager", cudagraph_capture_sizes=[2]), paged.inputs(max_blocks=2)).capture(
        progress=False
    )
    assert len(set(traced_blocks)) == 2
