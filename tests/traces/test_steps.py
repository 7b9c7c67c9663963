"""What a step goes through once its trace exists, also while other threads trace and compile."""

import contextlib
import copy
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import cgbackend
from cgbackend.engines import cpu
from cgbackend.integrations.transformers import enable
from tests.helpers import counting, tiny_model
from tests.models.compare import cache_of, prompts, state

DYNAMO = Path(torch._dynamo.__file__).parent


@contextlib.contextmanager
def python_calls():
    """Yields a list that gets the code of each Python function that is called, but for a CPU graph's launches."""
    calls = []

    def watch(frame, event, _):
        if event == "call" and all(f.f_code is not cpu._replay.__code__ for f, _ in traceback.walk_stack(frame.f_back)):
            calls.append(frame.f_code)

    sys.setprofile(watch)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def in_folder(calls, folder):
    return [code for code in calls if code.co_filename.startswith(str(folder))]


def test_a_warm_generate_never_enters_dynamo(device):
    plain = tiny_model(layers=1, device=device)
    model, inputs = enable(copy.deepcopy(plain), compiler="eager"), prompts(5, device=device)
    model.generate(**inputs, max_new_tokens=40)
    with counting() as steps, python_calls() as calls:
        found = model.generate(**inputs, max_new_tokens=40)
    assert torch.equal(found, plain.generate(**inputs, max_new_tokens=40))
    assert steps == {"PIECEWISE": 1, "FULL": 39}
    assert not [
        code.co_name for code in in_folder(calls, DYNAMO) if code.co_name in ("compile_wrapper", "compile_frame")
    ]


@pytest.mark.parametrize(("settings", "wanted"), [({}, range(1, 4)), ({"logits_processor": [lambda i, s: s]}, [40])])
def test_the_model_is_checked_at_each_step_only_if_user_code_runs_between_them(settings, wanted, monkeypatch):
    from cgbackend.traces.table import Checks

    model, inputs = enable(tiny_model(layers=1), compiler="eager"), prompts(5)
    model.generate(**inputs, max_new_tokens=40, **settings)
    match, checked = Checks.match, []

    def watched(checks, names):
        checked.append(any("variance_epsilon" in text for text in checks.script.values))
        return match(checks, names)

    monkeypatch.setattr(Checks, "match", watched)
    model.generate(**inputs, max_new_tokens=40, **settings)
    assert sum(checked) in wanted


def dynamo_settings():
    return torch._dynamo.config.get_config_copy(), torch.fx.experimental._config.get_config_copy()


def breaks_the_graph(module, args):
    torch._dynamo.graph_break()


@pytest.mark.parametrize("whole", [True, False], ids=["one graph", "graph breaks"])
def test_a_thread_that_ends_first_leaves_the_other_and_dynamo_s_settings_alone(whole, device):
    plain = tiny_model(layers=1, device=device)
    model, before = enable(copy.deepcopy(plain), compiler="eager"), dynamo_settings()
    both_inside, first_done = threading.Barrier(2, timeout=60), threading.Event()

    @cgbackend.split_op(support="NEVER")
    def meet(x):
        """Holds two threads inside one step each. Then the one that came in first leaves first."""
        if type(x) is not torch.Tensor:  # a fake one, while tracing
            pass
        elif threading.current_thread().name.endswith("_0") and not first_done.is_set():
            entered.set()
            both_inside.wait()
            first_done.set()
        elif not first_done.is_set():
            both_inside.wait()
            futures[0].result(60)
        return x.clone()

    model.model.norm.register_forward_hook(lambda module, args, out: meet(out))
    if not whole:
        model.lm_head.register_forward_pre_hook(breaks_the_graph)
    calls, entered = [prompts(length, device=device) for length in (4, 17)], threading.Event()
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(model.generate, **calls[0], max_new_tokens=1)]
        assert entered.wait(60)
        futures.append(pool.submit(model.generate, **calls[1], max_new_tokens=4))
    assert torch.equal(futures[0].result(), plain.generate(**calls[0], max_new_tokens=1))
    assert torch.equal(futures[1].result(), plain.generate(**calls[1], max_new_tokens=4))
    assert cgbackend.stats().steps["PIECEWISE"] > 0
    assert dynamo_settings() == before


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_threads_generate_cold_and_warm_while_another_compiles(compiler):
    plain = tiny_model("mistral", layers=1, sliding_window=16)
    model, before = enable(copy.deepcopy(plain), compiler=compiler), dynamo_settings()
    calls = [prompts(length) for length in (4, 7, 11)]
    settings = {"max_new_tokens": 24, "return_dict_in_generate": True}
    wanted = [plain.generate(**inputs, **settings) for inputs in calls]
    done = threading.Event()

    def compile_others():
        for number in range(2, 50):
            scope = {}
            exec(f"def other_{number}(x): return x.sin() * {number}", scope)
            other = torch.compile(scope[f"other_{number}"], backend="aot_eager")
            with torch._dynamo.convert_frame.compile_lock:  # torch 2.11 refuses to enter while any thread runs FX
                other(torch.ones(2))
            if done.wait(0.05):
                break

    with ThreadPoolExecutor(4) as pool:
        compiling = pool.submit(compile_others)
        for _ in ("cold", "warm"):
            with counting() as steps:
                found = list(pool.map(lambda inputs: model.generate(**inputs, **settings), calls))
            for ours, theirs in zip(found, wanted, strict=True):
                assert torch.equal(ours.sequences, theirs.sequences)
                torch.testing.assert_close(state(cache_of(ours)), state(cache_of(theirs)), atol=1e-4, rtol=1e-4)
        done.set()
        compiling.result()
    assert steps["FULL"] > 0.8 * steps.total()
    assert dynamo_settings() == before
