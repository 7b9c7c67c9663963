"""An index or a divisor that eager code refuses is an error in compiled CPU code too, and the next call works."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import cgbackend
from tests.faults.twins import check
from tests.helpers import compiled, counting, prepare_at_once, tiny_model  # noqa: F401

ROWS, WIDTH = 64, 2048  # enough work for Inductor to use both threads


def in_a_process_of_its_own(function):
    """The fault ends the process. Threads are set there, since `set_num_threads` cannot be undone in full."""
    script = f"import torch, {__name__} as tests; torch.set_num_threads(2); torch.set_grad_enabled(False)\n"
    script += "tests.prepare_at_once(tests.pytest.MonkeyPatch())\n"
    command = [sys.executable, "-c", f"{script}tests.{function.__name__}()"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]


# Each case is an op, and the values of its integer operand that eager code refuses.
CASES = {
    "embedding": (lambda x, i: F.embedding(i, x).sin(), [ROWS, -1]),
    "index": (lambda x, i: x[i].sum(), [ROWS, -ROWS - 1]),
    "index_select": (lambda x, i: x.index_select(0, i).softmax(1), [ROWS, -1]),
    "gather": (lambda x, i: x.gather(0, i[:, None].expand_as(x)), [ROWS, -1]),
    "scatter": (lambda x, i: x.scatter(0, i[:, None].expand_as(x), x * 2), [ROWS, -1]),
    "index_copy": (lambda x, i: x.index_copy(0, i, x * 2), [ROWS, -1]),
    "index_add": (lambda x, i: x.index_add(0, i, x), [ROWS, -1]),
    "index_fill": (lambda x, i: x.index_fill(0, i[-4:] - ROWS, 2.0), [2 * ROWS, -1]),
    "floor division": (lambda x, i: (x * 99).long() // (i[:, None] + 1), [-1]),
    "trunc division": (lambda x, i: torch.div((x * 99).long(), i[:, None] + 1, rounding_mode="trunc"), [-1]),
    "remainder": (lambda x, i: (x * 99).long() % (i[:, None] + 1), [-1]),
    "fmod": (lambda x, i: (x * 99).long().fmod(i[:, None] + 1), [-1]),
    "an assertion": (lambda x, i: torch._assert_async(i[-1] >= 0, "below {zero") or x + 1, [-1]),
}


def every_op(x, *indices):
    return [op(x, index) for (op, _), index in zip(CASES.values(), indices, strict=True)]


def refuse_each_bad_value():
    x, good = torch.rand(ROWS, WIDTH), [torch.arange(ROWS) for _ in CASES]
    for mode in ("NONE", "FULL"):
        fast = compiled(every_op, dynamic=False, compiler="inductor", cudagraph_mode=mode)
        fast(x, *good)
        for position, (name, (op, bad_values)) in enumerate(CASES.items()):
            for value in bad_values:
                bad = [index.clone() for index in good]
                bad[position][-1] = value
                with pytest.raises((IndexError, RuntimeError)) as eager:
                    op(x, bad[position])
                with pytest.raises(eager.type):
                    fast(x, *bad)
                    pytest.fail(f"{name} accepted {value}")
                with counting() as steps:
                    check(f"after {name}", fast(x, *good), every_op(x, *good))
                assert steps == {mode: 1}, cgbackend.stats().reasons
    assert not {"a piece failed to compile and runs eagerly"} & set(cgbackend.stats().reasons)


def refuse_before_state_is_written():
    def write(state, table, index):
        state.index_copy_(0, index, table[index + 1].sin())
        return state * 2

    fast = compiled(write, dynamic=False, compiler="inductor", cudagraph_mode="FULL")
    state, table, good = torch.zeros(ROWS, WIDTH), torch.rand(ROWS + 1, WIDTH), torch.arange(ROWS)
    for _ in range(2):
        fast(state, table, good)
    state.zero_()
    with pytest.raises(IndexError):
        fast(state, table, torch.full((ROWS,), -1))
    assert not state.any()
    with counting() as steps:
        check("the next call", fast(state, table, good), write(state.clone(), table, good))
    assert steps == {"FULL": 1}


def refuse_in_a_graph_that_is_not_cut():
    fast = compiled(lambda x, i: F.embedding(i, x).sin(), dynamic=False, compiler="inductor")
    x, good = torch.rand(ROWS, WIDTH, requires_grad=True), torch.arange(ROWS)
    with torch.enable_grad():
        for bad in (good + 1, good - 1):
            with pytest.raises(IndexError):
                fast(x, bad)
        fast(x, good).sum().backward()
    check("the gradient", x.grad, x.cos())


def refuse_in_plain_functions():
    refuse_each_bad_value()
    refuse_before_state_is_written()
    refuse_in_a_graph_that_is_not_cut()


def refuse_token_ids():
    from cgbackend.integrations.transformers import enable

    model, eager = enable(tiny_model(layers=1)), tiny_model(layers=1)
    prompt, options = torch.arange(2, 42)[None], {"max_new_tokens": 4, "do_sample": False}
    wanted = eager.generate(prompt, **options)
    for bad in (256, 256, -1):  # the first is uncaptured, and the others are replayed
        with pytest.raises(IndexError):
            model.generate(prompt.index_fill(1, torch.tensor([30]), bad), **options)
        assert torch.equal(model.generate(prompt, **options), wanted)

    def choose_a_token_that_does_not_exist(ids, scores):
        return F.pad(scores, (0, 1), value=1e9)

    with pytest.raises(IndexError):
        model.generate(prompt, logits_processor=[choose_a_token_that_does_not_exist], **options)
    with counting() as steps:
        assert torch.equal(model.generate(prompt, **options), wanted)
    assert steps == {"PIECEWISE": 1, "FULL": 3}


@pytest.mark.inductor
def test_bad_indices_and_divisors_raise_eagers_errors_on_two_threads():
    in_a_process_of_its_own(refuse_in_plain_functions)


@pytest.mark.inductor
def test_a_token_id_outside_the_vocabulary_is_an_index_error_on_two_threads():
    in_a_process_of_its_own(refuse_token_ids)
