"""Our Triton kernels run only where they were timed faster than the library's."""

import io

import pytest
import torch

import cgbackend
from cgbackend import background
from cgbackend.graphs import timing
from cgbackend.kernels import contests, decode, linears
from tests.first_calls.test_background import compiler, wait_for  # noqa: F401
from tests.models.compare import generate_unwatched, prompts, twins
from tests.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("timed_kernels")


class Clock:
    """Ours is timed first."""

    def __init__(self, ours, library=1.0):
        self.times, self.calls = (ours, library), 0

    def __call__(self, replay):
        replay()
        self.calls += 1
        return self.times[1 - self.calls % 2]


@pytest.fixture
def launched(monkeypatch):
    """The ops whose Triton form a model has launched."""
    seen = set()
    for module in (decode, linears):
        monkeypatch.setattr(module, "launched", lambda op, *rest, real=module.launched: seen.add(op) or real(op, *rest))
    return seen


def decode_full(models, batch=1):
    assert generate_unwatched(*models, prompts(5, batch, device="cuda"))[1]["FULL"] >= 4


def report():
    cgbackend.explain(file := io.StringIO())
    return file.getvalue()


@pytest.mark.parametrize(("ours", "wins"), [(0.5, True), (0.99, False), (2.0, False)])
def test_the_faster_one_runs(ours, wins, launched, monkeypatch):
    monkeypatch.setattr(timing, "CLOCK", Clock(ours))
    decode_full(twins("cuda", compiler="inductor"))
    assert launched == ({"linears", "mask_extent", "decode_attention"} if wins else set())
    choice = "ours" if wins else "the library's"
    assert f"linears in float32 (rows 1, width 64, outputs (64, 32, 32)): {choice}, at {1000 * ours:.1f} us" in report()
    assert f"slots 256, heads 4, kv_heads 2, head_size 16, value_size 16): {choice}, at" in report()


def test_a_class_of_shapes_is_timed_once_and_saved(launched, monkeypatch, tmp_path):
    monkeypatch.setenv("CGBACKEND_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "CLOCK", clock := Clock(0.5))
    models, calls = twins("cuda"), []
    for batch in (2, 3, 4, 1):
        decode_full(models, batch)
        calls.append(clock.calls)
    assert calls == [2, 2, 2, 4]

    cgbackend.reset()
    launched.clear()
    decode_full(models)
    assert clock.calls == 4 and "decode_attention" in launched

    cgbackend.reset()
    monkeypatch.setattr(timing, "describe_device", lambda device: "another card")
    decode_full(models)
    assert clock.calls == 6


def test_a_kernel_with_other_results_never_wins(launched, monkeypatch):
    def wrong(contest):
        rivals = decode.rivals(contest)
        return rivals._replace(ours=lambda: [out.roll(1, 1) for out in rivals.ours()])

    monkeypatch.setattr(timing, "CLOCK", Clock(0.5))
    monkeypatch.setitem(timing._RIVALS, "decode_attention", wrong)
    decode_full(twins("cuda"))
    assert not launched and "its results are not the library's" in report()


def test_inductors_benchmark_times_both():
    state = torch.cuda.get_rng_state()
    outcome = timing.hold(
        linears.contest(torch.device("cuda:0"), torch.float16, (1, 64), [(32, 64)] * 2), timing.CLOCK, None
    )
    assert outcome.ours > 0 and outcome.library > 0 and not outcome.fault
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_the_caller_does_not_wait(as_installed, compiler, launched, monkeypatch):  # noqa: F811
    monkeypatch.setattr(timing, "CLOCK", clock := Clock(0.5))
    models = twins("cuda")
    decode_full(models)
    assert not launched and "the library's, until both are timed" in report()
    wait_for(compiler)
    _, steps = generate_unwatched(*models, prompts(5, device="cuda"))
    assert steps["FULL"] == 5 and "decode_attention" in launched
    assert clock.calls == 0 and list(as_installed.glob("timings/*/*.entry"))


def test_strict_times_nothing_in_service(launched, monkeypatch):
    monkeypatch.setattr(timing, "CLOCK", clock := Clock(0.5))
    model, plain = twins("cuda")
    cgbackend.enable(model, compiler="eager", strict=True)
    with cgbackend.warming_up():
        model.generate(**prompts(5, 2, device="cuda"), max_new_tokens=4, return_dict_in_generate=True)
    decode_full((model, plain), batch=5)
    assert clock.calls == 2


def choose_on_a_rank(rank, world_size):
    """Each rank's own timing would give it another winner."""
    background.must_wait = lambda: True
    timing.hold = lambda *args: timing.Outcome(ours=2.0 if rank else 0.5, library=1.0)
    contest = linears.contest(torch.device("cpu"), torch.float32, (1, 64), [(32, 64)] * 2)
    timing.settle(contest, None)
    torch.distributed.barrier()
    return contest in contests.WON


def test_ranks_choose_alike():
    assert len(set(run_ranks(choose_on_a_rank, 2, timeout=300, check=True))) == 1
