"""Contenders take turns in one process, and each is checked against eager before it is timed."""

import itertools
import statistics
import time
import types
from collections.abc import Callable
from dataclasses import dataclass

import torch

CUDA = torch.cuda.is_available()
_NUMBERS = itertools.count()

COMPILERS = {
    "inductor": {"backend": "inductor"},
    "inductor, frozen and tuned": {"backend": "inductor", "options": {"freezing": True, "max_autotune": True}},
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
    if "frozen" in name:  # Dynamo reads this setting too, before the backend's options apply
        return torch._inductor.config.patch(freezing=True)(fast)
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


def check(name, found, wanted):
    """Half precision drifts over thirty layers, so the measure is the error's share of the logits' spread."""
    tolerance = 1e-3 if wanted.dtype is torch.float32 else 0.15
    error = (found.float() - wanted.float()).square().mean().sqrt() / wanted.float().std()
    assert error < tolerance, f"{name} differs from eager by {error:.3f} of the spread"


def take_turns(contenders, rounds, calls=1, warm_ups=4):
    """Median seconds a call. Those that return a tensor are checked against the first contender."""
    wanted = None
    for name, contender in contenders.items():
        for _ in range(warm_ups):
            contender.rewind()
            for _ in range(calls):
                found = contender.step()
        if isinstance(found, torch.Tensor):
            wanted = found.clone() if wanted is None else wanted
            check(name, found, wanted)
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
    benchmark.extra_info["title"] = title
    benchmark.extra_info["milliseconds"] = {name: median * 1e3 for name, median in medians.items()}
    benchmark.extra_info["ratios"] = {label: value for label, (value, _) in pairs.items()}
    benchmark.extra_info["targets"] = {label: target for label, (_, target) in pairs.items()}
