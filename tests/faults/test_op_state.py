"""However a split op reaches a Python value, a change to it reaches the next step."""

import builtins
import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import importlib
import itertools
import operator
import os
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import cgbackend
from cgbackend import Batch, PerToken, Runner, split_op
from cgbackend.graphs.watch import reads
from tests.faults.twins import Between, Twins, rows
from tests.helpers import compiled, counting

UNFOLLOWED = "a split op keeps state that a FULL graph cannot follow"

# Each case is the text of a script: how it starts, what its op reads, and how that value becomes `n`.
OBJECT = "class Meta: pass\nmeta = Meta()\n"
SCALED = OBJECT + "meta.scale = 1\n"
SET = "meta.scale = n"
FOLLOWED = {
    "getattr": (SCALED, "getattr(meta, 'scale', 1.0)", SET),
    "an attribute that appears": (OBJECT, "getattr(meta, 'scale', 1.0)", SET),
    "one that appears on a namespace": ("meta = types.SimpleNamespace()", "getattr(meta, 'scale', 1.0)", SET),
    "one that appears on a module": ("meta = torch.nn.Identity()", "getattr(meta, 'scale', 1.0)", SET),
    "one that appears on a tensor": ("meta = torch.ones(1)", "getattr(meta, 'scale', 1.0)", SET),
    "one that appears on a function": ("def meta(): pass", "getattr(meta, 'scale', 1.0)", SET),
    "len": (OBJECT + "meta.tokens = [0]", "len(meta.tokens)", "meta.tokens.append(0)"),
    "dict.get": ("meta = {}", "meta.get('scale', 1)", "meta['scale'] = n"),
    "a property": (SCALED + "Meta.twice = property(lambda self: self.scale * 2)", "meta.twice", SET),
    "a class attribute": (OBJECT + "Meta.scale = 1", "meta.scale", "Meta.scale = n"),
    "a base's attribute": (OBJECT + "Meta.scale = 1\nclass Sub(Meta): pass", "Sub.scale", "Meta.scale = n"),
    "a method": (OBJECT + "Meta.get = lambda self: 1", "meta.get()", "Meta.get = lambda self, n=n: n"),
    "vars": (SCALED, "sum(vars(meta).values())", SET),
    "a copy": (SCALED, "copy.copy(meta).scale", SET),
    "attrgetter": (SCALED + "get = operator.attrgetter('scale')", "get(meta)", SET),
    "a global": ("scale = 1", "scale", "scale = n"),
    "eval": ("scale = 1", "eval('scale')", "scale = n"),
    "a default": ("def get(box=[1]): return box[0]", "get()", "get.__defaults__[0][0] = n"),
    "a keyword default": ("def get(*, scale=1): return scale", "get()", "get.__kwdefaults__['scale'] = n"),
    "a closure": ("get = (lambda scale: lambda: scale)(1)", "get()", "get.__closure__[0].cell_contents = n"),
    "a decorated helper": ("scale = 1\nget = torch.no_grad()(lambda: scale)", "get()", "scale = n"),
    "an import": ("def get():\n from settings import scale\n return scale", "get()", "settings.scale = n"),
    "a module's new name": ("", "getattr(settings, 'other', 1)", "settings.other = n"),
    "os.environ": ("", "int(os.environ.get('OP_SCALE', 1))", "os.environ['OP_SCALE'] = str(n)"),
    "os.getenv": ("", "int(os.getenv('OP_SCALE', 1))", "os.environ['OP_SCALE'] = str(n)"),
    "a set": ("meta = {1}", "max(meta)", "meta.clear(); meta.add(n)"),
    "a dict's keys": (SCALED + "table = {meta: 0}", "next(iter(table)).scale", SET),
    "a Counter": ("meta = collections.Counter()", "meta['a'] + 1", "meta['a'] = n"),
    "a thread-local": ("meta = threading.local()", "getattr(meta, 'scale', 1)", SET),
    "an Event": ("meta = threading.Event()", "1 + meta.is_set()", "meta.clear() if n % 2 else meta.set()"),
    "a ContextVar": ("meta = contextvars.ContextVar('meta')", "meta.get(1)", "meta.set(n)"),
    "a weakref": (SCALED + "ref = weakref.ref(meta)", "ref().scale", SET),
    "slots": ("class Meta: __slots__ = ('scale',)\nmeta = Meta()", "getattr(meta, 'scale', 1)", SET),
    "a dataclass": (
        "meta = dataclasses.make_dataclass('Meta', ['scale'], frozen=True)(1)",
        "dataclasses.asdict(meta)['scale']",
        "meta = dataclasses.replace(meta, scale=n)",
    ),
    "a namedtuple": ("meta = collections.namedtuple('Meta', 'scale')(1)", "meta.scale", "meta = type(meta)(n)"),
    "a partial": (SCALED + "get = functools.partial(getattr, meta, 'scale')", "get()", SET),
    "a bound builtin": ("meta = {'a': 1}\nget = meta.get", "get('a')", "meta['a'] = n"),
    "a deep chain": (SCALED + "top = meta\nfor _ in range(20): top = [top]", "top" + "[0]" * 20 + ".scale", SET),
    "a shape": ("meta = torch.ones(1)", "meta.shape[0]", "meta = torch.ones(n)"),
    "a pybind11 function": ("scale = 1\nask = torch._C._is_tracing", "scale + ask()", "scale = n"),
    "identity": ("a, b = object(), object()\nmeta = a", "1 + (meta is b)", "meta = a if n % 2 else b"),
    "a sign of zero": ("meta = 0.0", "__import__('math').copysign(2, meta)", "meta = -meta"),
    "__import__": ("", "__import__('settings').scale", "settings.scale = n"),
}
UNSEEN = {
    "globals()": ("scale = 1", "globals()['scale']", "scale = n"),
    "a global that appears": ("def get():\n try: return scale\n except NameError: return 1", "get()", "scale = n"),
    "import_module": ("", "importlib.import_module('settings').scale", "settings.scale = n"),
    "sys.modules": ("", "sys.modules['settings'].scale", "settings.scale = n"),
    "an array": ("meta = np.ones(1)", "float(meta[0])", "meta[0] = n"),
    "a bytearray": ("meta = bytearray(b'1')", "meta[0]", "meta[0] = n"),
    "a cached object": (SCALED + "get = functools.cache(lambda: meta)\nget()", "get().scale", SET),
    "a proxy": (SCALED + "ref = weakref.proxy(meta)", "ref.scale", SET),
}
CHANGED_BY_THE_OP = {
    "an iterator": ("meta = itertools.count(1)", "next(meta)"),
    "a generator": ("meta = (i for i in range(1, 99))", "next(meta)"),
    "a caught refusal": ("it = itertools.count(1)\ndef get():\n try: return next(it)\n except: return 0", "get()"),
    "random": ("meta = random.Random(0)", "meta.random()"),
    "numpy.random": ("meta = np.random.default_rng(0)", "meta.random()"),
    "a set": ("meta = set()", "meta.add(len(meta)) or len(meta)"),
    "a global": ("n = 0\ndef get():\n global n\n n += 1\n return n", "get()"),
    "a count that matters late": ("n = 0\ndef get():\n global n\n n += 1\n return 1 + (n > 4)", "get()"),
    "a count by setattr": (SCALED, "setattr(meta, 'scale', getattr(meta, 'scale') + 1) or getattr(meta, 'scale')"),
    "a ContextVar": ("meta = contextvars.ContextVar('meta')", "meta.set(meta.get(0) + 1) and meta.get()"),
}
MODULES = (collections, contextvars, copy, dataclasses, functools, importlib, itertools, operator, os, random, sys)
MODULES += (threading, types, weakref, torch)
_NUMBERS = itertools.count()


@pytest.fixture
def script(monkeypatch):
    """Runs a script, and returns its globals. Its op is `op`."""
    settings = types.ModuleType("settings")
    settings.scale = 1
    monkeypatch.setitem(sys.modules, "settings", settings)
    monkeypatch.setenv("OP_SCALE", "1")

    def run(start, read):
        names = {module.__name__: module for module in MODULES} | {"np": np, "settings": settings}
        names["__name__"] = "__main__"
        exec(f"{start}\ndef op(h: torch.Tensor) -> torch.Tensor: return h * ({read})", names)
        return names

    return run


def as_module(op):
    class Layer(nn.Module):
        def forward(self, h):
            return op(h)

    return split_op(Layer(), filler_safe=True)


def as_custom_op(op):
    custom = torch.library.custom_op(f"op_state::custom_{next(_NUMBERS)}", op, mutates_args=())
    custom.register_fake(torch.empty_like)
    return split_op(custom, filler_safe=True)


def as_kernel(op):
    name = f"kernel_{next(_NUMBERS)}"
    torch.library.define(f"op_state::{name}", "(Tensor h) -> Tensor")
    torch.library.impl(f"op_state::{name}", "default", lambda h: op(h))
    torch.library.register_fake(f"op_state::{name}", torch.empty_like)
    return split_op(getattr(torch.ops.op_state, name), filler_safe=True)


FORMS = {"function": functools.partial(split_op, filler_safe=True), "module": as_module, "custom op": as_custom_op}


def stepper(declared, door, device):
    """A function that takes an eager op, runs one step beside it, and returns the mode."""

    def model(x):
        return declared(x + 1) + 1

    options = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4], "compiler": "eager"}
    call = compiled(model, **options)
    if door == "runner":
        runner = Runner(model, options, {"x": PerToken(torch.float32, 8)}, device=device)
        call = lambda x: runner.run(Batch(3, 1), x=x)  # noqa: E731

    def step(eager):
        x = rows(3).to(device)
        with counting() as steps:
            torch.testing.assert_close(call(x), eager(x + 1) + 1)
        return "+".join(steps)

    return step


def in_turn(cases):
    """Each case once, with the forms and the doors taking turns."""
    ways = itertools.cycle(itertools.product(FORMS, ["drop-in", "runner"]))
    return pytest.mark.parametrize(("case", "form", "door"), [(case, *next(ways)) for case in cases])


def modes_around_changes(names, change, step):
    modes = [step(names["op"]) for _ in range(3)]
    for names["n"] in (2, 3):
        exec(change, names)
        modes += [step(names["op"]) for _ in range(2)]
    return modes


@in_turn(FOLLOWED)
def test_a_changed_value_means_a_new_capture(case, form, door, script, device):
    start, read, change = FOLLOWED[case]
    names = script(start, read)
    modes = modes_around_changes(names, change, stepper(FORMS[form](names["op"]), door, device))
    assert modes == ["NONE", "FULL", "FULL", "NONE", "FULL", "NONE", "FULL"], cgbackend.explain()


def test_a_kernel_that_only_the_dispatcher_holds(door, script, device):
    names = script(SCALED, "meta.scale")
    modes = modes_around_changes(names, SET, stepper(as_kernel(names["op"]), door, device))
    assert modes == ["NONE", "FULL", "FULL", "NONE", "FULL", "NONE", "FULL"]


@in_turn(UNSEEN)
def test_a_value_that_cannot_be_seen_rules_out_full(case, form, door, script, device):
    start, read, change = UNSEEN[case]
    names = script(start, read)
    modes = modes_around_changes(names, change, stepper(FORMS[form](names["op"]), door, device))
    assert "FULL" not in modes and modes[-1] == "PIECEWISE"
    assert cgbackend.stats().reasons[UNFOLLOWED]


@in_turn(CHANGED_BY_THE_OP)
def test_a_value_that_the_op_changes_moves_once_a_step(case, form, door, script, device):
    ours, theirs = (script(*CHANGED_BY_THE_OP[case]) for _ in range(2))
    step = stepper(FORMS[form](ours["op"]), door, device)
    assert [step(theirs["op"]) for _ in range(6)] == ["NONE"] * 2 + ["PIECEWISE"] * 4
    assert cgbackend.stats().reasons[UNFOLLOWED]


def test_an_object_on_a_branch_not_taken_is_not_asked_for_anything(door, script, device):
    unready = "class Unready:\n    __slots__ = ()\n    def __getattr__(self, name): raise RuntimeError(name)\n"
    names = script(unready + "unready, scale = Unready(), 2", "(scale or unready.scale)")
    step = stepper(as_module(names["op"]), door, device)
    assert [step(names["op"]) for _ in range(3)] == ["NONE", "FULL", "FULL"]


def test_a_value_first_changes_after_100_steps(door, script, device):
    names = script(OBJECT, "getattr(meta, 'scale', 1)")
    step = stepper(as_module(names["op"]), door, device)
    assert [step(names["op"]) for _ in range(101)].count("FULL") == 100
    names["meta"].scale = 2
    assert [step(names["op"]) for _ in range(2)] == ["NONE", "FULL"]


@pytest.mark.parametrize("form", FORMS)
def test_values_that_the_op_does_not_read_may_change(form, door, script, device):
    names = script(SCALED + "meta.stream = iter([])", "meta.scale")
    step, modes = stepper(FORMS[form](names["op"]), door, device), []
    for names["n"] in range(5):
        exec("meta = Meta(); meta.scale, meta.step = 1, n; globals()[f'result_{n}'] = np.ones(n)", names)
        modes.append(step(names["op"]))
    assert modes == ["NONE"] + ["FULL"] * 4


EFFECTS = {
    "a count": (SCALED, "meta.scale += 1", "meta.scale - 1"),
    "a list": ("log = []", "log.append((1, 'a'))", "len(log)"),
    "a Counter": ("meta = collections.Counter()", "meta['calls'] += 1", "meta['calls']"),
    "a function's attribute": ("def meta(): pass\nmeta.calls = 0.0", "meta.calls += 0.5", "meta.calls * 2"),
    "print": ("", "print('called')", "printed().count('called')"),
    "a logger": ("import logging\nlog = logging.getLogger('engine')", "log.warning('called')", "len(logged)"),
}


@in_turn(EFFECTS)
def test_a_count_or_a_log_moves_once_a_step(case, form, door, script, device, capsys, caplog):
    start, effect, count = EFFECTS[case]
    names = script(f"{start}\ndef effect():\n {effect}\n return 2", "effect()")
    step = stepper(FORMS[form](names["op"]), door, device)
    modes = [step(lambda h: h * 2) for _ in range(5)]
    logged = [record for record in caplog.records if record.name == "engine"]
    assert eval(count, names | {"printed": lambda: capsys.readouterr().out, "logged": logged}) == 5
    assert modes == ["NONE"] * 2 + ["PIECEWISE"] * 3
    assert cgbackend.stats().reasons[UNFOLLOWED]


def test_an_op_is_full_until_its_logger_is_turned_on(door, script, device, caplog):
    names = script("import logging\nlog = logging.getLogger('engine')", "log.debug('called') or 2")
    step = stepper(as_module(names["op"]), door, device)
    assert [step(lambda h: h * 2) for _ in range(3)] == ["NONE", "FULL", "FULL"]
    with caplog.at_level("DEBUG", "engine"):
        assert [step(lambda h: h * 2) for _ in range(4)][-1] == "PIECEWISE"
    assert caplog.messages.count("called") == 4


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError, ValueError])
def test_an_error_from_a_signal_handler_is_not_taken_for_a_change(error, script, device):
    """A profile function stands in for the handler, so that it strikes while the op's values are being compared."""
    names = script(SCALED, "meta.scale")
    step = stepper(as_module(names["op"]), "runner", device)
    assert [step(names["op"]) for _ in range(2)] == ["NONE", "FULL"]

    def handler(frame, event, detail):
        if frame.f_code is reads.attribute.__code__:
            raise error("from the handler")  # which also removes it

    sys.setprofile(handler)
    try:
        with pytest.raises(error, match="from the handler"):
            step(names["op"])
    finally:
        sys.setprofile(None)
    assert step(names["op"]) == "FULL"


def test_a_capture_leaves_no_hook_behind(script, device):
    names = script(SCALED, "meta.scale * settings.scale")
    step = stepper(as_module(names["op"]), "runner", device)
    step(names["op"])

    def hooks():
        keys = [(type(name), name) for name in names]
        return keys, set(vars(names["Meta"])), type(names["settings"]), builtins.__import__, sys.gettrace()

    before = hooks()
    assert step(names["op"]) == "FULL"
    assert hooks() == before


def test_another_thread_is_not_watched(script, device):
    """It takes from an iterator in the op's own globals, while the op is being captured."""
    start = "asked, answered = threading.Lock(), threading.Lock()\nstream = itertools.count()"
    names = script(start, "asked.release() or answered.acquire(timeout=60) * 2")
    names["asked"].acquire()
    names["answered"].acquire()
    exec("def work():\n for _ in 1, 2: asked.acquire(timeout=60); next(stream); answered.release()", names)
    thread = threading.Thread(target=names["work"])
    thread.start()
    step = stepper(as_module(names["op"]), "runner", device)
    assert [step(lambda h: h * 2) for _ in range(3)] == ["NONE", "FULL", "FULL"]
    thread.join()
    assert next(names["stream"]) == 2


def test_an_op_calls_a_compiled_helper(door, device):
    helper = torch.compile(lambda h: h.tanh() * 2, backend="eager")
    op = split_op(lambda h: helper(h), filler_safe=True)
    pair = Twins(Between(middle=lambda self, h: op(h)), door, "FULL", device)
    assert pair.steps(3, 3) == ["NONE", "FULL"], cgbackend.explain()
    gc.collect()
    assert pair.steps(3, 3) == ["FULL", "FULL"]


def test_a_cpu_tensor_is_read_on_the_host(door, script, device):
    names = script("meta = torch.ones(())", "float(meta)")
    modes = modes_around_changes(names, "meta.fill_(n)", stepper(as_module(names["op"]), door, device))
    assert modes[-1] == "PIECEWISE"


WRITES = {
    "an attribute": (SCALED, "getattr(meta, 'scale')", "meta.scale = 2", "meta.other = 2"),
    "a thread-local": (
        "meta = threading.local()\nmeta.scale = meta.other = 1",
        "meta.scale",
        "meta.scale = 2",
        "meta.other = 2",
    ),
    "a global": ("scale = other = 1", "scale", "global scale; scale = 2", "global other; other = 2"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", WRITES)
def test_only_a_deferred_write_that_the_op_reads_is_refused(case, form, script):
    start, read, write, harmless = WRITES[case]
    names = script(start, read)
    names["declared"] = FORMS[form](names["op"])
    exec(f"def bad(x):\n {write}\n return declared(x + 1)\ndef good(x):\n {harmless}\n return declared(x + 1)", names)
    assert compiled(names["good"])(torch.zeros(2)).tolist() == [1, 1]
    with pytest.raises(ValueError, match="which a split op reads"):
        compiled(names["bad"])(torch.zeros(2))


def run_once(model, door):
    if door == "runner":
        return Runner(model, {"compiler": "eager"}, {"x": PerToken(torch.float32)}).run(Batch(2, 1), x=torch.zeros(2))
    return compiled(model)(torch.zeros(2))


# How the script starts, what its op reads once `late` is set, what the model writes, and a write that is harmless.
LATE_READS = {
    "an attribute": (SCALED, "meta.scale", "meta.scale = 2", "meta.other = 2"),
    "a new attribute": (OBJECT, "getattr(meta, 'scale', 1)", "meta.scale = 2", "meta.other = 2"),
    "a global": ("scale = other = 1", "scale", "global scale; scale = 2", "global other; other = 2"),
    "a helper's": (SCALED + "def get(): return meta.scale", "get()", "meta.scale = 2", "meta.other = 2"),
    "a property": (SCALED + "Meta.get = property(lambda m: m.scale)", "meta.get", "meta.scale = 2", "meta.other = 2"),
    "a dict": ("meta, other = {'a': 1}, {}", "meta['a']", "meta['a'] = 2", "other['a'] = 2"),
    "a list": ("meta, other = [1], []", "meta[-1]", "meta.append(2)", "other.append(2)"),
    "a module's": ("", "settings.scale", "settings.scale = 2", "settings.other = 2"),
    "a computed name": (SCALED + "other = Meta()", "getattr(meta, 'sc' + late)", "meta.scale = 2", "other.scale = 2"),
}


@in_turn(LATE_READS)
def test_a_deferred_write_is_refused_on_a_branch_that_is_taken_later(case, form, door, script):
    start, read, write, harmless = LATE_READS[case]
    names = script(f"{start}\nlate = ''", f"{read} if late else 1")
    names["declared"] = FORMS[form](names["op"])
    exec(f"def bad(x):\n {write}\n return declared(x + 1)\ndef good(x):\n {harmless}\n return declared(x + 1)", names)
    assert run_once(names["good"], door).tolist() == [1, 1]
    with pytest.raises(ValueError, match="which a split op reads"):
        run_once(names["bad"], door)


# How the script starts, what its op changes, how the model reads that, and how it reads something else.
CHANGED_FOR_THE_MODEL = {
    "an attribute": (SCALED + "meta.other = 1", "meta.scale += 1", "meta.scale", "meta.other"),
    "a module's": ("meta = torch.nn.Identity()\nmeta.n = meta.other = 1", "meta.n += 1", "meta.n", "meta.other"),
    "a namespace's": ("meta = types.SimpleNamespace(n=1, other=1)", "meta.n += 1", "meta.n", "meta.other"),
    "a tensor": (OBJECT + "meta.last, meta.other = torch.ones(1), 1", "meta.last = h", "meta.last", "meta.other"),
    "a global": ("n = other = 1", "global n; n += 1", "n", "other"),
    "a dict": ("meta = {'n': 1, 'other': 1}", "meta['n'] += 1", "meta['n']", "meta['other']"),
    "a list": ("log, other = [], [0]", "log.append(0)", "len(log)", "len(other)"),
}


@in_turn(CHANGED_FOR_THE_MODEL)
def test_the_model_may_not_read_what_its_op_changes(case, form, door, script):
    start, change, read, harmless = CHANGED_FOR_THE_MODEL[case]
    names = script(f"{start}\ndef change(h):\n {change}\n return 1", "change(h)")
    names["declared"] = FORMS[form](names["op"])
    del names["__name__"]  # or torch 2.11 names these globals as those of the real `__main__`
    exec(f"def bad(x): return declared(x + 1) * {read}\ndef good(x): return declared(x + 1) * {harmless}", names)
    with pytest.raises(ValueError, match="which a split op changes"):
        run_once(names["bad"], door)
    assert run_once(names["good"], door).tolist() == [1, 1]


def test_a_deferred_write_is_refused_behind_a_host_read(script):
    names = script(SCALED, "h.sum().item() * meta.scale")
    names["declared"] = split_op(names["op"], support="NEVER")
    exec("def model(x):\n meta.scale = 2\n return declared(x + 1)", names)
    with pytest.raises(ValueError, match="which a split op reads"):
        compiled(names["model"])(torch.zeros(2))


def test_a_deferred_write_is_refused_in_a_graph_that_cannot_be_cut():
    state = {"scale": 1.0}

    @cgbackend.split_op
    def scaled(x):
        return x * state["scale"]

    def model(x):
        state["scale"] = 2.0
        return scaled(x) + torch.vmap(torch.sum)(x)[:, None]

    with pytest.raises(ValueError, match="only after the op has run"):
        compiled(model)(torch.ones(3, 4))
