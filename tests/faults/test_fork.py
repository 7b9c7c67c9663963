"""A child of `os.fork()` generates, whatever the parent's other threads were doing."""

import gc
import multiprocessing
import threading
from unittest import mock

import pytest
import torch

from cgbackend.graphs.full import Full
from tests.helpers import counting
from tests.models.compare import prompts, twins

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def assert_a_child_generates(model, inputs, expected):
    def child():
        for _ in range(2):
            with counting() as steps:
                assert torch.equal(model.generate(**inputs, max_new_tokens=4), expected)
        assert steps["FULL"] == 3
        assert gc.isenabled()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    code = process.exitcode
    process.kill()
    assert code == 0


@pytest.mark.parametrize(
    "place",
    [(Full, "replay"), (Full, "__init__"), (torch._dynamo.output_graph.OutputGraph, "compile_subgraph")],
    ids=["replaying", "capturing", "tracing"],
)
def test_while_another_thread_is(place):
    (model, plain), inputs = twins(), prompts(5)
    expected = plain.generate(**inputs, max_new_tokens=4)
    original, arrived, go_on, results = getattr(*place), threading.Event(), threading.Event(), []

    def waiting(*args, **kwargs):
        if not arrived.is_set():
            arrived.set()
            go_on.wait(1 if place[1] == "compile_subgraph" else 120)  # a fork waits for a trace
        return original(*args, **kwargs)

    thread = threading.Thread(target=lambda: results.append(model.generate(**inputs, max_new_tokens=4)))
    with mock.patch.object(*place, waiting):
        thread.start()
        try:
            assert arrived.wait(120)
            assert_a_child_generates(model, inputs, expected)
        finally:
            go_on.set()
            thread.join()
    assert torch.equal(results[0], expected)


def test_after_this_thread_has_run_kernels_on_two_threads():
    (model, plain), inputs, threads = twins(), prompts(40, 8), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = plain.generate(**inputs, max_new_tokens=4)
        model.generate(**inputs, max_new_tokens=4)
        assert_a_child_generates(model, inputs, expected)
        assert torch.equal(model.generate(**inputs, max_new_tokens=4), expected)
    finally:
        torch.set_num_threads(threads)
