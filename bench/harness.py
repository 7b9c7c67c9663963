"""Contenders take turns in one process, and each is checked against eager before it is timed."""

import itertools
import statistics
import time
import types
from collections.abc import Callable
from dataclasses import dataclass

import torch

from bench.report import measured
from tests.precision import LIMIT, assert_as_accurate

CUDA = torch.cuda.is_available()
_NUMBERS = itertools.count()

COMPILERS = {
    "inductor": {"backend": "inductor"},
    "reduce-overhead": {"backend": "inductor", "mode": "reduce-overhead"},
    "cgbackend, no rewrites": {"backend": "cgbackend", "options": {"rewrites": False}},
    "cgbackend": {"backend": "cgbackend"},
}


def compile_as(name, function, dynamic=None):
    """A private copy of `function`, so that no contender pays for another's guards or recompile count."""
    if name == "eager":
        return function
    code = function.__code__.replace(co_name=f"contender_{next(_NUMBERS)}")
    copy = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    fast = torch.compile(copy, dynamic=dynamic, **COMPILERS[name])
    if name == "reduce-overhead":
        return lambda *args: (torch.compiler.cudagraph_mark_step_begin(), fast(*args))[1]
    return fast


def by_hand(step):
    """`step`, captured the way an engine would. The CPU has no such thing, and calls it."""
    if not CUDA:
        return step
    for _ in range(3):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return lambda: (graph.replay(), result)[1]


@dataclass
class Contender:
    step: Callable[[], object]
    rewind: Callable[[], object] = lambda: None
    """Puts the state back. Not timed."""


def seconds(call):
    if CUDA:
        torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def check(name, found, eager, exact=None):
    """float32 must be within 0.1% of eager's spread. Half precision needs `exact`, the result in float64."""
    if eager.dtype is torch.float32:
        error = (found - eager).square().mean().sqrt() / eager.std()
        assert error < 1e-3, f"{name} differs from eager by {error:.3f} of the spread"
    else:
        assert exact is not None, f"{name} is in {eager.dtype}, so it needs a float64 result to be checked against"
        assert_as_accurate(name, found, eager, exact)


def check_choices(name, chosen, eager, exact, among=1):
    """Each token in `chosen` must be one of the best `among` by the `exact` logits, up to eager's own rounding.

    Rounding can flip a near tie, after which two right answers differ for good. So the logits are those that the
    reference models give for the contender's own tokens. Either of two logits may be off, which doubles the margin.
    """
    margin = 2 * LIMIT * (eager.to(exact.dtype) - exact).abs().max() + 1e-4 * exact.std()
    ranks = torch.as_tensor(among, device=chosen.device).expand_as(chosen)[..., None]
    shortfall = exact.topk(int(ranks.max())).values.gather(-1, ranks - 1) - exact.gather(-1, chosen[..., None])
    assert shortfall.max() <= margin, f"{name} chose a token whose logit is {shortfall.max():.3g} too low"


def results_of(contender, calls):
    """What that many calls from the start return, stacked. None unless they are tensors."""
    contender.rewind()
    results = []
    for _ in range(calls):
        result = contender.step()
        if isinstance(result, torch.Tensor):
            results.append(result.clone())  # the next call may reuse its memory
    return torch.stack(results) if results else None


def take_turns(contenders, rounds, calls=1, warm_ups=4, exact=None):
    """Median seconds a call. Results are checked against the first contender's and `exact`, the same in float64."""
    eager, exact = None, exact and results_of(exact, calls)
    for name, contender in contenders.items():
        found = None
        for _ in range(warm_ups):
            found = results_of(contender, calls)
        if found is not None:
            eager = found if eager is None else eager
            check(name, found, eager, exact)
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            contender.rewind()
            samples[name] += [seconds(contender.step) for _ in range(calls)]
    return {name: statistics.median(times) for name, times in samples.items()}


def record(benchmark, title, medians, ratios, step=None):
    """`ratios` maps a label to a value, or to (value, target). pytest-benchmark's own row times `step`, if given."""
    benchmark.pedantic(step or (lambda: None), rounds=3)
    pairs = {f"{title}: {label}": value if isinstance(value, tuple) else (value, "") for label, value in ratios.items()}
    print("", *(measured(label, *pair) for label, pair in pairs.items()), sep="\n")  # for the GPU check
    benchmark.extra_info["title"] = title
    benchmark.extra_info["milliseconds"] = {name: median * 1e3 for name, median in medians.items()}
    benchmark.extra_info["ratios"] = {label: value for label, (value, _) in pairs.items()}
    benchmark.extra_info["targets"] = {label: target for label, (_, target) in pairs.items()}
