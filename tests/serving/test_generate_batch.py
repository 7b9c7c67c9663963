"""transformers' continuous batching on an enabled model, against the same model without us."""

import copy
import gc
import logging
import queue
import random
import threading
import weakref

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import cgbackend
from cgbackend import releases
from cgbackend.integrations.transformers.static_cache import stand_ins
from cgbackend.scope.reasons import Reason
from tests.helpers import counting, details, loaded_twins, tiny_model
from tests.models.test_as_loaded import hub  # noqa: F401

SIZES = {"compiler": "eager", "cudagraph_capture_sizes": [1, 4, 16, 64]}
NEW = 6
is_supported = releases.is_at_least("transformers", releases.OLDEST_FOR_BATCHING)
supported = pytest.mark.skipif(not is_supported, reason="this release of transformers keeps its own step")


def prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, 256) for _ in range(length)] for length in lengths]


PROMPTS = prompts(5, 1, 17, 9)


def twins(device, family="llama", options=(), **changes):
    model, plain = (tiny_model(family, device=device, **changes) for _ in range(2))
    return cgbackend.enable(model, SIZES, **dict(options)), plain


def search(new=NEW, **settings):
    return GenerationConfig(max_new_tokens=new, eos_token_id=256, pad_token_id=0, **settings)


def small(**settings):
    """Without `num_blocks`, transformers takes most of the machine's memory."""
    page = "page_size" if is_supported else "block_size"
    return ContinuousBatchingConfig(**{page: 8, "num_blocks": 32, "max_batch_tokens": 64} | settings)


def one_by_one(plain, inputs, new=NEW):
    return [
        plain.generate(torch.tensor([ids], device=plain.device), search(new))[0, len(ids) :].tolist() for ids in inputs
    ]


def batched(model, inputs, settings=None, new=NEW, **kwargs):
    results = model.generate_batch(inputs, search(new), settings, **kwargs)
    assert [result.error for result in results.values()] == [None] * len(inputs)
    return [result.generated_tokens for result in results.values()]


def in_step(model, inputs, generation, settings, look=lambda manager: None):
    """All requests wait before the thread starts, so the scheduler makes the same batches every time."""
    manager = model.init_continuous_batching(generation, settings)
    manager.add_requests(inputs)
    manager.start()
    try:
        count = len(inputs) * (generation.num_return_sequences or 1)
        results = [manager.get_result(timeout=300) for _ in range(count)]
        seen = look(manager)
    finally:
        manager.stop(hard_stop=True)
    assert [result.error for result in results] == [None] * count
    return sorted(results, key=lambda result: result.request_id), seen


def make_cycle(value):
    value.itself = value


def tokens(results):
    return [result.generated_tokens for result in results]


@supported
@pytest.mark.usefixtures("shared_traces")
class TestSteps:
    def test_prompts_are_piecewise_and_decode_is_full_on_transformers_own_cache(self, device):
        model, plain = twins(device)

        def keys_and_values(manager):
            """Without the first two blocks, where transformers' padding writes."""
            cache = manager.batch_processor.cache
            return cache.cache_tensor[2 * cache.bytes_per_sector :].view(torch.float32).clone()

        expected, eager_cache = in_step(plain, PROMPTS, search(), small(), keys_and_values)
        _, cache = in_step(model, PROMPTS, search(), small(), keys_and_values)
        torch.testing.assert_close(cache, eager_cache, atol=1e-4, rtol=1e-4)
        with counting() as steps:
            found, cache = in_step(model, PROMPTS, search(), small(), keys_and_values)
        assert steps == {"PIECEWISE": 1, "FULL": NEW - 1}
        assert tokens(found) == tokens(expected) == one_by_one(plain, PROMPTS)
        torch.testing.assert_close(cache, eager_cache, atol=1e-4, rtol=1e-4)
        assert cgbackend.stats(model).steps == cgbackend.stats().steps

    def test_default_calls_of_any_size_share_a_trace_and_a_small_cache(self, device):
        model, plain = twins(device)
        assert batched(model, PROMPTS) == one_by_one(plain, PROMPTS)
        traces = cgbackend.stats().traces
        for inputs in (prompts(3), prompts(40, 300, 2, 2, 7, 1, 1), prompts(1), prompts(2, 2, 2)):
            with counting() as steps:
                assert batched(model, inputs) == one_by_one(plain, inputs)
            assert steps["FULL"] >= NEW - 3
        assert cgbackend.stats().traces == traces
        cache = model.generate_batch.enabled.steppers.spare[0].cache.cache_tensor
        assert cache.nbytes < 2**22
        cache = weakref.ref(cache)
        cgbackend.release(model)
        gc.collect()
        assert cache() is None and cgbackend.stats().live_graphs == 0
        assert batched(model, PROMPTS) == one_by_one(plain, PROMPTS)

    def test_a_large_cache_is_freed_with_its_manager(self, device, monkeypatch):
        monkeypatch.setattr("cgbackend.integrations.transformers.static_cache.memory.ALWAYS_AMPLE", {})
        model, _ = twins(device)
        look = lambda manager: weakref.ref(manager.batch_processor.cache.cache_tensor.untyped_storage())  # noqa: E731
        gc.disable()
        try:
            memories = [in_step(model, PROMPTS, search(), small(num_blocks=256), look)[1] for _ in range(2)]
        finally:
            gc.enable()
        assert [memory() for memory in memories] == [None, None]
        assert cgbackend.stats().steps["FULL"]

    @pytest.mark.parametrize(
        "settings",
        [
            {"max_batch_tokens": 4},
            {"num_blocks": 5, "safety_margin": 0.0},
            {"num_blocks": 5, "safety_margin": 0.0, "cpu_offload_space": 0.001},
            {"max_requests_per_batch": 2, "scheduler_type": "prefill_first"},
            {"use_cuda_graph": True, "use_async_batching": True, "default_compile_level": 1},
        ],
        ids=["chunks", "starts again", "offloads", "few at a time", "their graphs"],
    )
    def test_the_scheduler_s_other_ways(self, device, settings):
        if "cpu_offload_space" in settings and device.type != "cuda":
            pytest.skip("transformers offloads only a GPU's cache")
        model, plain = twins(device)
        found, _ = in_step(model, PROMPTS, search(12), small(**settings))
        assert tokens(found) == one_by_one(plain, PROMPTS, 12)
        assert cgbackend.stats().steps["FULL"] and set(cgbackend.stats().reasons) == {Reason.WARM_UP}

    def test_a_shared_prefix_is_not_computed_again_and_does_not_outlive_its_weights(self, device):
        model, plain = twins(device)
        (prefix,), (first, second) = prompts(40), prompts(2, 3, seed=1)
        with model.continuous_batching_context_manager(search(), continuous_batching_config=small()) as manager:
            for ids in (prefix + first, prefix + second):
                manager.add_request(ids)
                assert [manager.get_result(timeout=300).generated_tokens] == one_by_one(plain, [ids])
        assert 3 in cgbackend.suggest_sizes(9) and 43 not in cgbackend.suggest_sizes(9)
        for each in (model, plain):
            each.model.layers[0].self_attn.v_proj.weight.mul_(-1)
        assert batched(model, [prefix + second], small()) == one_by_one(plain, [prefix + second])
        assert cgbackend.stats().steps["FULL"]

    @pytest.mark.parametrize(
        ("generation", "settings"),
        [
            ({"top_k": 20, "temperature": 0.7, "top_p": 0.9}, {}),
            ({"top_k": 20, "temperature": 0.7}, {"per_request_processors": True, "return_logprobs": True}),
            ({"num_return_sequences": 3}, {}),
        ],
        ids=["our op", "their processors", "forks"],
    )
    def test_a_seed_gives_transformers_tokens(self, device, generation, settings):
        model, plain = twins(device)
        arguments = search(do_sample=True, **generation), small(seed=3, **settings)
        (found, _), (expected, _) = (in_step(each, PROMPTS, *arguments) for each in (model, plain))
        assert tokens(found) == tokens(expected) != one_by_one(plain, PROMPTS)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
        assert cgbackend.stats().steps["FULL"]

    def test_a_cancelled_and_an_oversized_request_leave_the_others_alone(self, device):
        model, plain = twins(device)
        with model.continuous_batching_context_manager(search(), continuous_batching_config=small()) as manager:
            manager.add_request(PROMPTS[2], "cancelled", max_new_tokens=200, streaming=True)
            assert manager.get_result(timeout=300).request_id == "cancelled"
            manager.add_request(prompts(300)[0], "oversized")
            manager.add_request(PROMPTS[0], "good")
            manager.cancel_request("cancelled")
            last = {}
            while "good" not in last:
                result = manager.get_result(timeout=300)
                last[result.request_id] = result
        assert "the KV cache holds at most" in last["oversized"].error
        assert [last["good"].generated_tokens] == one_by_one(plain, PROMPTS[:1])
        assert cgbackend.stats().steps["FULL"]

    def test_a_kept_manager_takes_longer_requests_and_generate_works_beside_it(self, device):
        model, plain = twins(device, attn_implementation="eager")
        settings = small(num_blocks=64)
        for inputs in (PROMPTS[:1], prompts(200, 4)):
            assert batched(model, inputs, settings, persistent_manager=True) == one_by_one(plain, inputs)
        assert cgbackend.stats().steps["FULL"]
        with model.continuous_batching_context_manager(persistent_manager=True):
            assert one_by_one(model, PROMPTS[:1]) == one_by_one(plain, PROMPTS[:1])
        cgbackend.disable(model)
        with counting() as steps:
            assert batched(model, PROMPTS, small()) == one_by_one(plain, PROMPTS)
        assert not steps

    def test_a_prompt_of_whole_shared_blocks_an_empty_one_and_a_caller_s_autocast(self, device):
        model, plain = twins(device)
        inputs = prompts(16) * 3 + PROMPTS
        with torch.autocast(device.type, torch.bfloat16):
            found = batched(model, inputs, small(max_batch_tokens=16))
        assert found == one_by_one(plain, inputs)
        assert cgbackend.stats().steps["FULL"]
        for is_kept in (True, False):
            empty, *others = model.generate_batch(
                [[], *PROMPTS], search(), small(), persistent_manager=is_kept
            ).values()
            assert "the prompt is empty" in empty.error and tokens(others) == one_by_one(plain, PROMPTS)

    def test_a_model_with_a_kept_manager_can_be_freed(self):
        model, _ = twins("cpu")
        batched(model, PROMPTS, small(), persistent_manager=True)
        assert cgbackend.stats().steps["FULL"]
        weights = weakref.ref(model.lm_head.weight)
        del model
        gc.collect()
        assert weights() is None

    @pytest.mark.parametrize("end", ["an error", "a cycle"])
    def test_a_manager_that_the_garbage_collector_ends_harms_no_later_one(self, end, monkeypatch):
        monkeypatch.setattr(logging.getLogger("ContinuousBatchingLogger"), "disabled", True)  # pytest keeps its errors
        model, plain = twins("cpu")
        batched(model, PROMPTS, small())
        if end == "an error":
            (failed,) = model.generate_batch([[4, 9999]], search(), small()).values()
            assert "index out of range" in failed.error
        else:
            in_step(model, PROMPTS, search(), small(), lambda manager: make_cycle(manager.batch_processor))
        gc.collect()
        traces = cgbackend.stats().traces
        for inputs in (PROMPTS, prompts(30, 2), prompts(2)):
            with counting() as steps:
                assert batched(model, inputs, small()) == one_by_one(plain, inputs)
            assert steps["FULL"]
        assert cgbackend.stats().traces == traces
        cgbackend.release(model)
        assert cgbackend.stats().live_graphs == 0

    def test_two_threads_have_a_cache_each(self, device):
        model, plain = twins(device)
        inputs, found = [prompts(5, 9, seed=seed) for seed in range(2)], {}
        work = lambda index: found.update({index: batched(model, inputs[index], small(), new=12)})  # noqa: E731
        threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(600)
        assert found == {index: one_by_one(plain, each, 12) for index, each in enumerate(inputs)}
        assert cgbackend.stats().steps["FULL"]

    def test_a_pause_may_move_the_cache(self, device):
        if device.type != "cuda":
            pytest.skip("transformers moves only a GPU's cache")
        model, plain = twins(device)
        with model.continuous_batching_context_manager(search(16), continuous_batching_config=small()) as manager:
            manager.add_request(PROMPTS[2], streaming=True)
            for _ in range(3):
                result = manager.get_result(timeout=300)
            memory = manager.batch_processor.cache.cache_tensor
            address = memory.data_ptr()
            with manager.pause(release_memory=True):
                in_its_place = [torch.full_like(memory, 255) for _ in range(4)]
            while not result.is_finished():
                result = manager.get_result(timeout=300)
            assert memory.data_ptr() != address and all(bool((each == 255).all()) for each in in_its_place)
        assert [result.generated_tokens] == one_by_one(plain, PROMPTS[2:3], 16)
        assert cgbackend.stats().steps["FULL"]


@supported
class TestModels:
    @pytest.mark.parametrize(
        ("family", "changes"),
        [
            ("mistral", {"sliding_window": 6}),
            ("gemma3_text", {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}),
            ("gpt2", {}),
            ("mixtral", {"num_local_experts": 4}),
        ],
    )
    def test_families(self, device, family, changes):
        model, plain = twins(device, family, **changes)
        assert batched(model, PROMPTS) == one_by_one(plain, PROMPTS)
        assert cgbackend.stats().steps["FULL"] >= NEW - 3

    def test_the_hub_s_kernels_give_way(self, hub, device, tmp_path):  # noqa: F811
        model, plain = loaded_twins(tmp_path, hub)
        assert batched(model, PROMPTS) == one_by_one(plain, PROMPTS)
        assert cgbackend.stats().steps["FULL"] >= NEW - 3

    def test_a_request_past_the_model_s_positions_widens_the_block_table(self):
        model, plain = twins("cpu", max_position_embeddings=16)
        settings = small(page_size=4, num_blocks=64)
        assert batched(model, prompts(125), settings) == one_by_one(plain, prompts(125))
        assert cgbackend.stats().steps["FULL"]

    def test_a_later_hook_and_an_adapter_s_switch_are_followed(self):
        from peft import LoraConfig, get_peft_model

        plain = get_peft_model(tiny_model(), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
        model = cgbackend.enable(copy.deepcopy(plain), SIZES)
        answers = []

        def compare():
            with counting() as steps:
                answers.append(batched(model, PROMPTS))
            assert answers[-1] == one_by_one(plain.get_base_model(), PROMPTS) and steps["FULL"]

        compare()
        with model.disable_adapter(), plain.disable_adapter():
            compare()
        for each in (model, plain):
            each.get_base_model().model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * -2)
        compare()
        assert answers[0] != answers[1] != answers[2] != answers[0]

    def test_a_backbone_that_is_put_in_after_enable_attends_to_the_cache(self):
        model, plain = twins("cpu")
        batched(model, PROMPTS)
        for each in (model, plain):
            other = tiny_model(seed=1)
            each.model, each.config = other.model, other.config
        with counting() as steps:
            assert batched(model, PROMPTS) == one_by_one(plain, PROMPTS)
        assert steps["FULL"]

    def test_a_model_that_holds_a_lock_and_a_manager_can_be_checked_again(self):
        model, plain = twins("cpu")
        model.model.lock = threading.Lock()
        model.model.by_name = {"queue": [(queue.Queue(), model.model.norm)]}
        model.model.by_name["itself"] = model.model.by_name
        for is_kept in (True, False):
            batched(model, PROMPTS, small(), persistent_manager=is_kept)
        with counting() as steps:
            found = batched(model.half(), PROMPTS, small())
        assert found == one_by_one(plain.half(), PROMPTS) and steps["FULL"]

    def test_a_manager_s_own_settings_are_checked_again_for_another_model(self):
        first, plain = twins("cpu")
        _, settings = in_step(first, PROMPTS, search(), small(), lambda manager: manager.continuous_batching_config)
        with counting() as steps:
            assert batched(first, PROMPTS, settings) == one_by_one(plain, PROMPTS)
        assert steps["FULL"]
        model, plain = twins("cpu", "gemma2", attn_logit_softcapping=5.0, layer_types=["full_attention"] * 2)
        assert batched(model, PROMPTS, settings) == batched(plain, PROMPTS, small())
        now = cgbackend.stats(model)
        assert now.reasons == {Reason.NOT_BATCHED: now.steps["NONE"]} and now.steps["NONE"] >= NEW

    def test_experts_decode_full_although_a_prompt_is_too_large_to_gather_them(self, device, monkeypatch):
        monkeypatch.setitem(stand_ins.MOST_GATHERED, device.type, 5 * 2 * 64 * 64 * 4)  # five tokens
        sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        model, plain = twins(device, "qwen3_moe", **sizes)
        assert batched(model, PROMPTS[1:]) == one_by_one(plain, PROMPTS[1:])
        assert cgbackend.stats().steps["FULL"] >= NEW - 3 and cgbackend.stats().traces == 2

    def test_a_saved_trace_is_found_whatever_else_the_model_has_done(self, tmp_path):
        first, plain = twins("cpu", options={"cache_dir": tmp_path})
        batched(first, PROMPTS)
        second, _ = twins("cpu", options={"cache_dir": tmp_path})
        one_by_one(second, PROMPTS[:1])
        traces = cgbackend.stats(second).traces
        with counting() as steps:
            assert batched(second, PROMPTS) == one_by_one(plain, PROMPTS)
        assert cgbackend.stats(second).traces == traces and steps["FULL"]

    def test_a_graph_break_runs_uncompiled_and_is_counted(self):
        model, plain = twins("cpu")
        model.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        assert batched(model, PROMPTS) == one_by_one(plain, PROMPTS)
        now = cgbackend.stats(model)
        assert now.reasons == {Reason.BATCH_UNTRACED: now.steps["NONE"]} and now.steps["NONE"] >= NEW

    def test_an_untraced_step_leaves_another_thread_its_attention(self):
        model, plain = twins("cpu")
        padded, found = {"input_ids": torch.tensor([[0, 0, 5, 6]]), "attention_mask": torch.tensor([[0, 0, 1, 1]])}, []

        def call_beside():
            found.append(model(**padded).logits)

        @torch.compiler.disable
        def in_the_middle_of_a_step(module, args, kwargs):
            if model.config._attn_implementation != "sdpa":
                thread = threading.Thread(target=call_beside)
                thread.start()
                thread.join(300)

        model.model.layers[1].register_forward_pre_hook(in_the_middle_of_a_step, with_kwargs=True)
        assert batched(model, PROMPTS, new=2) == one_by_one(plain, PROMPTS, 2)
        torch.testing.assert_close(found[-1], plain(**padded).logits)
        assert type(model.config._attn_implementation) is str

    @pytest.mark.parametrize("also", ["compile", "backbone", "backbone alone"])
    def test_beside_the_other_ways_in(self, also):
        model, plain = twins("cpu")
        if also == "compile":
            model.compile(backend="cgbackend", options={"compiler": "eager"})
        else:
            cgbackend.enable(model.model, SIZES)
        if also == "backbone alone":
            cgbackend.disable(model)
        assert batched(model, PROMPTS, small()) == one_by_one(plain, PROMPTS)
        assert cgbackend.stats().steps["FULL"] >= NEW - 3 if also != "backbone alone" else not cgbackend.stats().traces

    def test_a_wrapper_around_forward_runs_in_each_step(self):
        model, plain = twins("cpu")
        for each in (model, plain):

            def negated(*args, inner=each.forward, **kwargs):
                output = inner(*args, **kwargs)
                output.logits = -output.logits
                return output

            each.forward = negated
        with counting() as steps:
            found = batched(model, PROMPTS, small())
        assert found == batched(plain, PROMPTS, small()) != one_by_one(tiny_model(), PROMPTS) and steps["FULL"]

    def test_after_a_warm_up_a_strict_model_captures_nothing(self, device):
        model, plain = twins(device, options={"strict": True})
        manager, inputs = model.init_continuous_batching(search(), small(max_batch_tokens=None)), prompts(5, 1, 70)
        with cgbackend.warming_up():
            manager.warmup()
        before = cgbackend.stats()
        manager.add_requests(inputs)
        manager.start()
        results = sorted((manager.get_result(timeout=300) for _ in inputs), key=lambda result: result.request_id)
        manager.stop()
        assert tokens(results) == one_by_one(plain, inputs)
        after = cgbackend.stats()
        assert after.steps == {"FULL": NEW - 1, "PIECEWISE": 2, "NONE": 0}
        assert (after.traces, after.captures) == (before.traces, before.captures)

    @pytest.mark.inductor
    def test_with_no_option_and_no_wait_for_the_compiler(self, as_installed):
        model, plain = cgbackend.enable(tiny_model()), tiny_model()
        assert batched(model, PROMPTS) == one_by_one(plain, PROMPTS)
        assert cgbackend.stats().steps["FULL"] >= NEW - 3 and cgbackend.stats().captures < 4


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma2", {"attn_logit_softcapping": 5.0, "layer_types": ["full_attention"] * 2}, "softcap"),
        ("mistral", {"sliding_window": 8}, "sliding layers"),
    ],
)
def test_what_we_cannot_serve_runs_as_without_us(family, changes, cause):
    model, plain = twins("cpu", family, **changes)
    inputs = prompts(60, 3)
    assert batched(model, inputs, small(num_blocks=4 if family == "mistral" else 32)) == batched(plain, inputs, small())
    now = cgbackend.stats(model)
    assert now.reasons == {Reason.NOT_BATCHED: now.steps["NONE"]} and now.steps["NONE"] >= NEW
    assert (cause if is_supported else releases.OLDEST_FOR_BATCHING) in details()[Reason.NOT_BATCHED]
    cgbackend.enable(model, strict=True)
    with pytest.raises(cgbackend.StrictError, match=Reason.NOT_BATCHED):
        batched(model, inputs, small(num_blocks=4))
