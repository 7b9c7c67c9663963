"""On the CPU, a compiled decode step is one native call on every route."""

import pytest
import torch
from torch.testing import assert_close

from cgbackend import Config, write_kv
from cgbackend.engines.cpu import CPUEngine
from cgbackend.graphs.full import Full
from cgbackend.graphs.store import Entry, live_entries
from cgbackend.integrations.paged import PagedModel
from cgbackend.kernels.cpu import native
from examples.continuous_batching import Engine
from examples.paging import Request
from tests.helpers import compiled, counting, tiny_model
from tests.models.compare import generate_both, generate_unwatched, prompts, twins

pytestmark = pytest.mark.inductor


def launches_of_full_graphs():
    return [entry.graphs.graph.args[0] for entry in live_entries() if isinstance(entry.graphs, Full)]


def kernels_in(launches):
    """The names of our own kernels among the launches, in order."""
    ours = ("linears", "decode_attention", "paged_attention")
    names = {native.address(getattr(native.load(), name)): name for name in ours}
    found, words = [], list(launches.words)
    while words:
        found.append(names.get(words[0]))
        del words[: 3 + words[2]]
    return list(filter(None, found))


def through_enable():
    _, steps = generate_unwatched(*twins(compiler="inductor"), prompts(5))
    assert steps["FULL"] == 4


def through_a_trace_for_one_row():
    models = twins(compiler="inductor")
    for model in models:
        model.model.embed_tokens.register_forward_hook(lambda module, args, out: out if len(out) == 1 else -out)
    _, steps = generate_unwatched(*models, prompts(5))
    assert steps["FULL"] == 4


def through_model_compile():
    model, plain = tiny_model(layers=1), tiny_model(layers=1)
    model.compile(backend="cgbackend")
    steps = generate_both(model, plain, prompts(5), cache_implementation="static", disable_compile=True)
    assert steps.modes[2:] == ["FULL"] * 4


def through_a_runner():
    model, prompt = tiny_model(layers=1), [7]
    engine = Engine(PagedModel(model, 2), Config(cudagraph_capture_sizes=[1, 2], cudagraph_mode="FULL_DECODE_ONLY"), 16)
    with counting() as steps:
        (found,) = engine.generate([Request(prompt, 6)])
    assert found == model.generate(torch.tensor([prompt]), max_new_tokens=6)[0, 1:].tolist()
    assert steps["FULL"] == 4


@pytest.mark.parametrize(
    ("route", "attention"),
    [
        (through_enable, "decode_attention"),
        (through_a_trace_for_one_row, "decode_attention"),
        (through_model_compile, "decode_attention"),
        (through_a_runner, "paged_attention"),
    ],
)
def test_every_route_replays_the_same_kernels_in_one_call(route, attention, monkeypatch):
    graphs = []
    monkeypatch.setattr(Entry, "forget_waste", lambda entry: graphs.extend(launches_of_full_graphs()))
    route()
    ((launches,),) = graphs
    # q, k and v; attention; its output; gate and up; down; the head
    assert kernels_in(launches) == ["linears", attention, "linears", "linears", "linears", "linears"]


def test_only_large_work_ends_a_team_of_threads(monkeypatch):
    """Both functions write one slot of a large cache, and one reads all of it."""
    flags, call = [], native.call
    monkeypatch.setattr(
        native, "call", lambda f, words, starts_threads: flags.append(starts_threads) or call(f, words, starts_threads)
    )
    monkeypatch.setattr(CPUEngine, "poison", False)

    def step(x, weight, cache, slot):
        cache.index_copy_(0, slot, x.sin())
        return torch.nn.functional.linear(x.cos(), weight).tanh() * cache.amax(0)

    def write(x, weight, cache, slot):
        cache.index_copy_(0, slot, x.sin())
        return torch.nn.functional.linear(x.cos(), weight).tanh()

    args = torch.randn(1, 64), torch.randn(64, 64), torch.zeros(4096, 64), torch.tensor([3])
    for function, is_large in ((write, False), (step, True)):
        flags.clear()
        fast = compiled(function, compiler="inductor", cudagraph_mode="FULL")
        with counting() as steps:
            for _ in range(3):
                assert_close(fast(*args), function(*args))
        assert steps["FULL"] == 2 and flags and any(flags) == is_large


def lookup(table, weight, bias, index):
    rows = table[index].sin()
    return torch.addmm(bias, rows, weight, beta=0.5, alpha=3) @ weight, torch.bmm(rows[None], weight[None])


@pytest.mark.parametrize("has_library", [True, False])
def test_products_and_errors(has_library, monkeypatch):
    if not has_library:
        monkeypatch.setattr(native, "load", lambda: None)
    fast = compiled(lookup, compiler="inductor", cudagraph_mode="FULL")
    args, good = (torch.randn(9, 48), torch.randn(48, 48) / 12, torch.randn(48)), torch.arange(20) % 9
    with counting() as steps:
        for _ in range(3):
            assert_close(fast(*args, good), lookup(*args, good))
        with pytest.raises(IndexError, match="index out of bounds"):
            fast(*args, good + 1)
        assert_close(fast(*args, good.flip(0)), lookup(*args, good.flip(0)))
    assert steps == {"NONE": 1, "FULL": 3}
    (launches,) = launches_of_full_graphs()
    assert [type(launch) is native.Launches for launch in launches] == (
        [True] if has_library else [False] * len(launches)
    )


def test_a_replayed_copy_within_the_cache_reads_before_it_writes(device):
    def shift(k_cache, v_cache, slots):
        write_kv(k_cache[0, :3], v_cache[0, :3], k_cache, v_cache, slots)

    caches, slots = [torch.empty(1, 4, 1, 16, device=device) for _ in range(2)], torch.arange(1, 4, device=device)
    fast = compiled(shift, cudagraph_mode="FULL")
    with counting() as steps:
        for _ in range(3):
            expected = [cache.normal_()[:, [0, 0, 1, 2]] for cache in caches]
            fast(*caches, slots)
            torch.testing.assert_close(caches, expected)
    assert steps == {"NONE": 1, "FULL": 2}
