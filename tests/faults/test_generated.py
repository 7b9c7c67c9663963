"""Generated programs against eager. For a long run:

CGBACKEND_PROGRAMS=5000 CGBACKEND_SEED=1 pytest -s tests/faults/test_generated.py -k equal_eager
CGBACKEND_INDUCTOR_PROGRAMS=0:500 pytest tests/faults/test_generated.py -k through_inductor
"""

import dataclasses
import os
from collections import Counter

import pytest
import torch
from hypothesis import Phase, given, seed, settings

import cgbackend
from cgbackend.graphs import executor, store, variants
from cgbackend.passes import padding
from cgbackend.runner import filler
from cgbackend.runner.staging import Staging
from cgbackend.scope.reasons import Reason
from tests.faults.programs import program_for_inductor, programs, run
from tests.faults.twins import Mismatch

PROGRAMS = int(os.environ.get("CGBACKEND_PROGRAMS", 50))
SEED = int(os.environ.get("CGBACKEND_SEED", 0))
COMPILER = os.environ.get("CGBACKEND_COMPILER", "eager")
INDUCTOR_PROGRAMS = range(*map(int, os.environ.get("CGBACKEND_INDUCTOR_PROGRAMS", "0:4").split(":")))
FOUND_FAULTS = (320,)
"""320: a written view with gaps between its rows left a piece without them."""


def for_programs(count, strategy, visit, number=0):
    # Programs are short enough to read, and shrinking one would trace hundreds more.
    @seed(number)
    @settings(max_examples=count, phases=[Phase.generate])
    @given(strategy)
    def search(program):
        visit(program)

    search()


def test_generated_programs_equal_eager(device):
    modes, seen, sources = Counter(), set(), set()

    def visit(program):
        if program in seen or len(seen) == PROGRAMS:
            return
        modes.update(run(program, device, compiler=COMPILER))
        seen.add(program)
        sources.add(program.lines)
        if len(seen) % 50 == 0:
            torch.compiler.reset()

    for_programs(PROGRAMS + PROGRAMS // 4, programs(), visit, SEED)  # Hypothesis may draw a program twice
    share = (modes["FULL"] + modes["PIECEWISE"]) / modes.total()
    print(
        f"\n{len(seen)} programs of {len(sources)} models, {modes.total()} steps, {share:.1%} replayed: {dict(modes)}"
    )
    assert len(seen) == PROGRAMS
    assert share >= 0.5


@pytest.mark.inductor
@pytest.mark.parametrize("number", dict.fromkeys((*INDUCTOR_PROGRAMS, *FOUND_FAULTS)))
def test_a_generated_program_through_inductor(number, device):
    program = program_for_inductor(number)
    print(program)
    try:
        modes = run(program, device, compiler="inductor")
    except torch._dynamo.exc.Unsupported as error:
        if "non-contiguous `out=`" not in str(error):
            raise
        pytest.skip("Dynamo cannot trace this program, so a Runner refuses it")
    assert cgbackend.stats().compiles
    # A FULL drop-in graph holds each written input by its address, and every step has a new `x`.
    if (program.door, program.mode) != ("drop-in", "FULL") and Reason.NOTHING not in cgbackend.stats().reasons:
        assert {"PIECEWISE", "FULL"} & set(modes), cgbackend.stats().reasons


@pytest.mark.inductor
def test_a_copy_that_inductor_drops_is_caught(monkeypatch):
    from cgbackend._torch.last_pass import LastPass

    monkeypatch.setattr(LastPass, "__call__", lambda self, graph: None)
    monkeypatch.setattr(LastPass, "uuid", lambda self: "does nothing")  # or the caches would mix the two up
    monkeypatch.setattr("cgbackend.program.compile.fresh_groups", lambda owners: ())
    with pytest.raises(Mismatch):
        for number in range(20):
            run(program_for_inductor(number), compiler="inductor")


def without_address_check(monkeypatch):
    for module in (store, executor):
        monkeypatch.setattr(module, "data_ptr", lambda tensor: 0)


def without_filler_reset(monkeypatch):
    stage = Staging.stage

    def stage_real_rows(self, views, tensors, num_tokens, row_indices=()):
        left = {name: views[name][num_tokens:].clone() for name in tensors}
        stage(self, views, tensors, num_tokens, row_indices)
        for name, rows in left.items():
            views[name][num_tokens:] = rows

    monkeypatch.setattr(Staging, "stage", stage_real_rows)


def without_padding_proof(monkeypatch):
    for module in (variants, filler):
        monkeypatch.setattr(module, "prove", lambda *args: dataclasses.replace(padding.prove(*args), unsafe={}))


def without_output_copy(monkeypatch):
    original = executor.Executor.run

    def run_in_pool(self, args, sizes, step, *more):
        return original(self, args, sizes, dataclasses.replace(step, copy_outputs=False), *more)

    monkeypatch.setattr(executor.Executor, "run", run_in_pool)


@pytest.mark.parametrize(
    ("remove", "door"),
    [
        (without_address_check, "drop-in"),
        (without_address_check, "runner"),
        (without_filler_reset, "runner"),
        (without_padding_proof, "drop-in"),
        (without_padding_proof, "runner"),
        (without_output_copy, "drop-in"),
        (without_output_copy, "runner"),
    ],
)
def test_removing_a_safeguard_is_caught(remove, door):
    caught = []

    def visit(program):
        program = dataclasses.replace(program, old_storage_lives=True)  # a stale graph must not read freed memory
        if caught:
            return
        with pytest.MonkeyPatch.context() as monkeypatch:
            remove(monkeypatch)
            try:
                run(program)
            except Mismatch:
                caught.append(program)
            except (IndexError, RuntimeError):  # loud, so not the fault that is looked for
                pass

    for_programs(60, programs([door]), visit)
    assert caught
    run(caught[0])  # with the safeguard back, the same program is right
