"""A model that changes after it was traced gives eager's result for the model as it is now."""

import collections
import copy
import dataclasses
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

import cgbackend
from cgbackend import Batch, Config, PerRequest, PerToken, Runner, forward_context
from cgbackend.integrations.transformers import enable
from cgbackend.runner.frontend import RunnerFrontend
from tests.faults.twins import Between, Net, Twins, rows
from tests.helpers import counting, tiny_model
from tests.models.compare import prompts

pytestmark = pytest.mark.usefixtures("shared_traces")

TOKENS = 6


class Pair:
    """An enabled model and its plain twin. No user code runs between the steps of their calls."""

    def __init__(self, device="cpu", **options):
        self.plain = tiny_model(layers=1, device=device)
        self.model = enable(copy.deepcopy(self.plain), **{"compiler": "eager"} | options)
        self.inputs = prompts(5, device=device)

    def each(self, change):
        return [change(model) for model in (self.model, self.plain)]

    def generate(self, tokens=TOKENS, settings=lambda model: {}):
        """The steps by mode."""
        fixed = {"max_new_tokens": tokens, "return_dict_in_generate": True, "output_logits": True}
        with counting() as steps:
            found, wanted = self.each(lambda model: model.generate(**self.inputs, **fixed, **settings(model)))
        assert torch.equal(found.sequences, wanted.sequences)
        assert_close(found.logits, wanted.logits, atol=1e-4, rtol=1e-4)
        return steps

    def warm(self):
        self.generate()
        assert self.generate() == {"PIECEWISE": 1, "FULL": TOKENS - 1}, cgbackend.stats().reasons
        return self


def layer(model):
    return model.model.layers[0]


def steer(strength):
    vector = torch.linspace(-strength, strength, 64)
    return lambda module, args, out: out + vector.to(out.device)


def scale_input(module, args, kwargs, factor):
    return (args[0] * factor,), kwargs


HOOKS = {
    "forward": lambda model: layer(model).register_forward_hook(steer(9.0)),
    "pre": lambda model: layer(model).mlp.register_forward_pre_hook(lambda module, args: (args[0] * 3,)),
    "keywords": lambda model: model.lm_head.register_forward_pre_hook(
        functools.partial(scale_input, factor=-1.0), with_kwargs=True
    ),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_a_later_hook_is_obeyed_in_full_graphs_and_gone_when_removed(hook):
    pair = Pair().warm()
    handles = pair.each(HOOKS[hook])
    pair.warm()
    traces = cgbackend.stats().traces
    for handle in handles:
        handle.remove()
    assert pair.generate() == {"PIECEWISE": 1, "FULL": TOKENS - 1}
    pair.each(HOOKS[hook])  # as libraries do for each call
    pair.warm()
    assert cgbackend.stats().traces == traces


def test_a_second_hook_and_the_order_of_hooks_count():
    pair = Pair()
    pair.each(HOOKS["forward"])
    pair.warm()

    def double(module, args, out):
        return out * -2

    for prepend in (False, True):
        handles = pair.each(lambda model, prepend=prepend: layer(model).register_forward_hook(double, prepend=prepend))
        pair.warm()
        for handle in handles:
            handle.remove()


def test_a_global_hook_is_obeyed():
    pair = Pair().warm()
    with nn.modules.module.register_module_forward_hook(lambda m, args, out: -out if type(m) is nn.Linear else None):
        pair.generate()
    pair.warm()


@pytest.mark.parametrize("door", ["drop-in", "runner"])
def test_a_later_hook_is_obeyed_on_the_other_routes(door):
    pair = Twins(Net(), door, "FULL").warm()
    pair.change(lambda model: model.first.register_forward_hook(lambda module, args, out: out + 1))
    pair.warm()


def test_peft_chooses_an_adapter_for_each_row():
    from peft import LoraConfig, get_peft_model

    def adapted(model):
        torch.manual_seed(1)
        settings = LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
        wrapped = get_peft_model(model, settings, "a")
        wrapped.add_adapter("b", settings)
        return wrapped.eval()

    pair = Pair()
    pair.model, pair.plain = pair.each(adapted)
    pair.inputs = prompts(5, batch=2)
    pair.warm()
    for names in (["a", "b"], ["b", "__base__"], ["a", "b"]):
        assert pair.generate(settings=lambda model, names=names: {"adapter_names": names})["FULL"] >= TOKENS - 2


def collect_by_append(store):
    return lambda module, args, out: store.append(out.detach())


def collect_by_extend(store):
    return lambda module, args, out: store.extend([args[0], out[:, -1].float()])


def collect_in_a_default(store):
    return lambda module, args, out, store=store: store.append(out)


def collect_by_key(store):
    return lambda module, args, out: store["mlp"].append(out.clone())


@pytest.mark.parametrize(
    ("collect", "make"),
    [
        (collect_by_append, list),
        (collect_by_append, collections.deque),
        (collect_by_extend, list),
        (collect_in_a_default, list),
        (collect_by_key, lambda: {"mlp": []}),
    ],
)
def test_a_hook_that_appends_is_traced_once(collect, make):
    pair, stores = Pair(), (make(), make())
    for model, store in zip((pair.model, pair.plain), stores, strict=True):
        layer(model).mlp.register_forward_hook(collect(store))
    pair.warm()
    assert cgbackend.stats().traces == 2
    found, wanted = (list(store["mlp"] if isinstance(store, dict) else store) for store in stores)
    assert len(found) >= 2 * TOKENS
    assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_hook_that_reads_what_it_appends_is_right_and_not_traced_for_ever():
    pair, stores = Pair(), ([], [])
    for model, store in zip((pair.model, pair.plain), stores, strict=True):
        layer(model).register_forward_hook(lambda m, args, out, s=store: s.append(0) or out + len(s))
    pair.generate(tokens=12)
    assert cgbackend.stats().traces <= 5
    assert any("changes a Python value" in reason for reason in cgbackend.stats().reasons), cgbackend.stats()
    assert len(stores[0]) == len(stores[1]) == 12


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradient_checkpointing_does_not_stop_replay(device):
    pair = Pair(device)
    pair.each(lambda model: model.gradient_checkpointing_enable())
    pair.each(lambda model: model.eval())
    pair.warm()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradient_checkpointing_does_not_stop_replay_under_model_compile():
    pair = Pair()
    pair.model = copy.deepcopy(pair.plain)
    pair.model.compile(backend="cgbackend", options={"compiler": "eager"})
    pair.each(lambda model: (model.gradient_checkpointing_enable(), model.eval()))
    assert pair.generate(tokens=8)["PIECEWISE"] >= 4


def test_a_processor_that_changes_the_model_in_mid_call_is_obeyed():
    def settings(model):
        def change(ids, scores):
            if ids.shape[1] == 8:
                model.model.norm.variance_epsilon = 50.0
            return scores

        return {"logits_processor": [change]}

    assert Pair().warm().generate(tokens=10, settings=settings)["FULL"] >= 3


def replace_function(monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))


def replace_method(monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)))


def add_call(monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "__call__", lambda self, x: -self.forward(x))


def break_the_graph(module, args):
    torch._dynamo.graph_break()


def test_a_graph_break_lasts_as_long_as_its_hook_and_hides_no_replaced_method(monkeypatch):
    pair = Pair()
    handles = pair.each(lambda model: model.model.norm.register_forward_pre_hook(break_the_graph))
    assert pair.generate().total() > TOKENS
    replace_method(monkeypatch)
    assert pair.generate().total() > TOKENS
    for handle in handles:
        handle.remove()
    pair.warm()


def test_a_class_attribute_that_comes_to_hide_its_base_s():
    class Base(Net):
        SCALE = 2.0

        def forward(self, x):
            return self.first(x) * self.SCALE

    class Derived(Base):
        pass

    pair = Twins(Derived(), "runner", "FULL").warm()
    Derived.SCALE = 5.0
    assert pair.steps(3, 3)[-1] != "NONE"


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_a_tensor_method_that_is_replaced(compiler, monkeypatch):
    pair = Twins(Net(), "runner", "FULL", compiler=compiler).warm()
    monkeypatch.setattr(torch.Tensor, "tanh", lambda tensor: tensor.sin())
    assert pair.steps(3, 3)[-1] == "PIECEWISE"


@pytest.mark.parametrize("replace", [replace_function, replace_method, add_call])
def test_code_that_is_replaced_between_calls_is_obeyed(replace):
    pair = Pair().warm()
    with pytest.MonkeyPatch.context() as monkeypatch:
        replace(monkeypatch)
        pair.warm()
    assert pair.generate() == {"PIECEWISE": 1, "FULL": TOKENS - 1}


def transpose(model):
    weight = next(weight for weight in model.parameters() if weight.ndim == 2 and weight.shape[0] == weight.shape[1])
    weight.data = weight.data.t()


@pytest.mark.parametrize("door", ["drop-in", "runner"])
def test_a_weight_that_changes_in_place_under_the_same_parameter(door, device):
    pair = Twins(Net(), door, "FULL", device).warm()
    assert pair.steps(3, 3, 3) == ["FULL"] * 3
    pair.change(transpose)
    assert pair.steps(3, 3)[-1] == "FULL"


@pytest.mark.parametrize("route", ["enable", "compile"])
@pytest.mark.parametrize("change", [transpose, lambda model: model.to(torch.float64)], ids=["transpose", "float64"])
def test_a_transformer_s_weights_that_change_in_place(change, route, device):
    pair = Pair(device)
    if route == "compile":
        pair.model = copy.deepcopy(pair.plain)
        pair.model.compile(backend="cgbackend", options={"compiler": "eager"})
    pair.generate(tokens=8)
    pair.each(change)
    steps = pair.generate(tokens=8)
    assert steps["FULL" if route == "enable" else "PIECEWISE"] >= 4


# ---- The Runner

SMALL = Config(cudagraph_capture_sizes=[4, 8], compiler="eager")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 8), nn.Linear(8, 16, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids).tanh())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.head, "weight", nn.Parameter(torch.randn(16, 8))),
        lambda model: setattr(model.embed, "weight", nn.Parameter(torch.randn(16, 8))),
        lambda model: setattr(model.head, "bias", nn.Parameter(torch.randn(16))),
    ],
    ids=["head", "embedding", "a new bias"],
)
def test_skip_guards_notices_a_weight_that_was_tied_or_absent(change):
    model, ids = Tied(), torch.tensor([1, 2, 3])
    runner = Runner(model, SMALL, {"ids": PerToken()}, skip_guards=True)
    for _ in range(2):
        with counting() as steps:
            for _ in range(4):
                assert_close(runner.run(Batch(3, 3, True), ids=ids), model(ids))
        assert steps == {"NONE": 1, "FULL": 3}
        change(model)


@dataclasses.dataclass
class Box:
    given: object
    computed: object


class Holder:
    def __init__(self, given):
        self.given = given


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: Box(x, x * 2), lambda box: (box.given, box.computed)),
        (lambda x: Box(Holder(x), x * 2), lambda box: (box.given.given, box.computed)),
        (lambda x: Box(forward_context().counts, x * 2), lambda box: box.given),
        (lambda x: (x * 2, x.shape), tuple),
        (lambda x: (x * 2, len(x), x.size(0) + 1), tuple),
        (lambda x: (x * 2, forward_context().counts.shape[0]), tuple),
    ],
    ids=["dataclass", "object", "context", "shape", "length", "requests"],
)
@pytest.mark.parametrize("skip_guards", [False, True])
def test_the_caller_gets_real_rows_and_sizes_in_memory_of_its_own(wrap, unwrap, skip_guards, device):
    inputs = {"x": PerToken(torch.float32, 8), "counts": PerRequest()}
    runner = Runner(wrap, SMALL, inputs, device=device, skip_guards=skip_guards)
    plain = Runner(wrap, dataclasses.replace(SMALL, cudagraph_mode="NONE"), inputs, device=device)
    kept = []
    for _ in range(4):
        step = {"x": rows(3).to(device), "counts": torch.randint(9, (3,), device=device)}
        wanted = copy.deepcopy(unwrap(plain.run(Batch(3, 3, True), **step)))
        with counting() as steps:
            kept.append((unwrap(runner.run(Batch(3, 3, True), **step)), wanted))
    assert steps == {"FULL": 1}
    for found, wanted in kept:
        assert_close(found, wanted)


def test_a_squeeze_that_first_appears_in_a_step_of_one_row():
    class Model(Net):
        squeezes = False

        def forward(self, x):
            return self.first(x) * (x.squeeze(0).ndim if self.squeezes else 5)

    pair = Twins(Model(), "runner", "FULL", cudagraph_capture_sizes=[1, 4]).warm(1)
    pair.change(lambda model: setattr(model, "squeezes", True))
    assert pair.steps(1, 1, 3, 3) == ["NONE", "FULL", "NONE", "FULL"]


def test_a_step_past_the_limit_of_traces_runs_uncaptured(monkeypatch):
    monkeypatch.setattr(RunnerFrontend, "limit", 3)
    check_variants_past_the_limit(3)


@pytest.mark.slow
def test_the_limit_is_256_traces():
    check_variants_past_the_limit(256)


def check_variants_past_the_limit(limit):
    def model(x):
        x.add_(1)
        return Box(x, x * len(forward_context().plan.batch.variant))

    runner = Runner(model, SMALL, {"x": PerToken(torch.float32, 8)})

    def run(length):
        x = rows(3)
        wanted = x + 1
        with counting() as steps:
            box = runner.run(Batch(3, 3, True, variant="v" * length), x=x)
        assert_close((box.given, box.computed, x), (wanted, wanted * length, wanted))
        return set(steps)

    for length in range(1, limit + 3):
        run(length)
    assert run(limit + 2) == {"NONE"}
    assert cgbackend.stats().traces == limit
    assert any("used up its traces" in reason for reason in cgbackend.stats().reasons)
    assert run(1) == {"FULL"}


def test_a_first_step_with_the_compiler_off_does_not_hide_what_attention_supports():
    pair = Twins(Between(middle=lambda self, h: never_full(h)), "runner")
    with torch.compiler.set_stance("force_eager"):
        assert pair.step(Batch(3, 3, True), x=rows(3)) == "NONE"
    assert [pair.step(Batch(3, 3, True), x=rows(3)) for _ in range(3)] == ["NONE", "PIECEWISE", "PIECEWISE"]


@cgbackend.split_op(support="NEVER", filler_safe=True)
def never_full(h):
    return h + 1


def test_a_model_that_draws_python_random_numbers_runs_uncompiled():
    import random

    runner = Runner(lambda x: x * random.uniform(0, 1), SMALL, {"x": PerToken(torch.float32, 8)})
    x = rows(3)
    random.seed(0)
    found = [runner.run(Batch(3, 1), x=x) for _ in range(3)]
    random.seed(0)
    assert_close(found, [x * random.uniform(0, 1) for _ in range(3)])
    assert cgbackend.stats().steps["NONE"] == 3


def test_a_deleted_runner_frees_its_buffers_and_its_model(device):
    seen = []

    @cgbackend.split_op(filler_safe=True)
    def look(x):
        seen.append(weakref.ref(forward_context().x.untyped_storage()))
        return x + 1

    class Model(Net):
        def forward(self, x):
            return self.second(look(self.first(x)))

    model = Model().to(device)
    runner = Runner(model, SMALL, {"x": PerToken(torch.float32, 8)})
    with counting() as steps:
        for _ in range(3):
            runner.run(Batch(3, 1), x=rows(3))
    assert steps["PIECEWISE"] == 2
    seen.append(weakref.ref(model))
    del runner, model
    gc.collect()
    assert not any(reference() is not None for reference in seen)
    assert cgbackend.stats().live_graphs == 0
