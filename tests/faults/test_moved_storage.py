"""Weights and caches that move are noticed, and those that change in place cost no capture."""

import copy
import gc
import weakref

import torch
from torch import nn

import cgbackend
from tests.faults.twins import WIDTH, Between, Net, Twins, check, rows
from tests.helpers import compiled, counting, tiny_model


def new_data(model):
    model.first.weight.data = torch.randn_like(model.first.weight)


def assign(model):
    model.load_state_dict({name: torch.randn_like(t) for name, t in model.state_dict().items()}, assign=True)


def swap(model):
    model.first.weight, model.second.weight = model.second.weight, model.first.weight


def transpose(model):
    model.first.weight.data = model.first.weight.data.t()


def round_trip(model):
    model.to(torch.bfloat16).to(torch.float32)


def regrow(model):
    storage = model.first.weight.untyped_storage()
    storage.resize_(storage.nbytes() * 64)
    model.first.weight.normal_()


def rebind_buffer(model):
    model.scale = torch.randn_like(model.scale)


def scaled():
    return Between(middle=lambda self, h: h * self.scale, scale=torch.randn(WIDTH))


def test_each_way_of_moving_weights(twins):
    pair, old = twins(scaled()).warm(), []
    for move in (new_data, assign, swap, round_trip, regrow, rebind_buffer, transpose):
        old += [tensor.untyped_storage() for tensor in pair.model.state_dict().values()]
        pair.change(move)
        assert pair.steps(3, 3)[1] == pair.mode, move.__name__


def test_a_copy_into_weights_needs_no_capture(twins):
    pair = twins(scaled()).warm()
    captures = cgbackend.stats().captures
    pair.change(lambda model: [tensor.copy_(torch.randn_like(tensor)) for tensor in model.state_dict().values()])
    assert pair.steps(3) == [pair.mode]
    assert cgbackend.stats().captures == captures


def test_another_dtype(twins):
    class Model(Net):
        def forward(self, x):
            return self.second(self.first(x.to(self.first.weight.dtype)))

    pair = twins(Model()).warm()
    pair.change(lambda model: model.to(torch.float64))
    pair.warm()


def test_skip_guards_still_notices_moved_weights(device):
    pair = Twins(scaled(), "runner", "FULL", device, runner_options={"skip_guards": True}).warm()
    for move in (new_data, assign, swap, rebind_buffer, transpose):
        pair.steps(3)
        pair.change(move)
        assert pair.steps(3, 3)[1] == "FULL", move.__name__


def test_generate_with_one_cache_another_and_the_first_again(device):
    from transformers import StaticCache

    model = tiny_model(layers=1, device=device)
    eager = copy.deepcopy(model)
    model.compile(backend="cgbackend", options={"compiler": "eager"})
    a, b = ([StaticCache(config=model.config, max_cache_len=16) for _ in "12"] for _ in "ab")
    for cache in (*a, *b):
        cache.early_initialization(1, 2, 16, torch.float32, device)
    options = {"max_new_tokens": 5, "do_sample": False, "disable_compile": True}
    for (ours, theirs), full in ((a, 3), (b, 3), (a, 4)):
        ours.reset(), theirs.reset()
        ids = torch.randint(1, 256, (1, 5), device=device)
        with counting() as steps:
            tokens = model.generate(ids, past_key_values=ours, **options)
        check("the tokens", tokens, eager.generate(ids, past_key_values=theirs, **options))
        for found, wanted in zip(ours.layers, theirs.layers, strict=True):
            check("the cache", (found.keys, found.values), (wanted.keys, wanted.values))
        assert steps["FULL"] == full


def test_one_function_serves_two_sets_of_weights(mode, device):
    function = compiled(lambda model, x: model(x), cudagraph_mode=mode)
    models = [scaled().to(device) for _ in range(2)]
    with counting() as steps:
        for model in models * 3:
            x = rows(3).to(device)
            check("the result", function(model, x), model(x))
    assert steps == {"NONE": 2, mode: 4}


def test_blocks_compiled_one_by_one_keep_their_own_weights(mode, device):
    model = nn.Sequential(Net(), Net(), Net()).to(device)
    eager = copy.deepcopy(model)
    for block in model:
        block.compile(backend="cgbackend", options={"compiler": "eager", "cudagraph_mode": mode})
    with counting() as steps:
        for _ in range(3):
            x = rows(3).to(device)
            check("the result", model(x), eager(x))
    assert steps == {"NONE": 3, mode: 6}


def test_a_graph_neither_keeps_a_cache_alive_nor_outlives_it(device):
    def step(cache, x):
        return cache.add_(x.sin()) * 2

    function, x = compiled(step, cudagraph_mode="FULL"), rows(3).to(device)
    for _ in range(3):  # the allocator is likely to hand out the same address again
        cache = rows(3).to(device)
        expected = cache.clone()
        with counting() as steps:
            for _ in range(3):
                check("the result", (function(cache, x), cache), (step(expected, x), expected))
        assert steps == {"NONE": 1, "FULL": 2}
        storage = weakref.ref(cache.untyped_storage())
        del cache
        if storage() is not None:
            gc.collect()
        assert storage() is None and cgbackend.stats().live_graphs == 0
