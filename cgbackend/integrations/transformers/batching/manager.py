"""transformers' manager and batch processor, with our step in place of theirs."""

import copy
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.continuous_api import (
    ContinuousBatchingManager,
    ContinuousBatchProcessor,
)
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs
from transformers.generation.continuous_batching.requests import TMP_TOKEN_ID
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING, FIFOScheduler
from transformers.generation.continuous_batching.utils import stream_context

from cgbackend import scope
from cgbackend.integrations.paged.attention import PAGED
from cgbackend.integrations.transformers import choosing
from cgbackend.integrations.transformers.batching import drawing
from cgbackend.integrations.transformers.batching.keeping import KEPT_MANAGER, Steppers
from cgbackend.integrations.transformers.batching.stepper import Span, Stepper
from cgbackend.kernels import sampling

_FULL_ATTENTION = "full_attention"


class Manager(ContinuousBatchingManager):
    steppers: Steppers
    batch_processor: Any

    @classmethod
    def take_over(cls, manager: Any, steppers: Steppers) -> Any:
        """For a new manager, which transformers has made with the result of `settings_for`."""
        if manager._original_attn_impl is not None:  # it has replaced eager attention, which generate() may still need
            manager.model.set_attn_implementation(manager._original_attn_impl)
        manager.__class__, manager.steppers, manager._original_attn_impl = cls, steppers, None
        return manager

    def switch_to_cb_friendly_attn(self, *args: Any, **kwargs: Any) -> None:
        """The step brings its own attention."""

    def warmup(self) -> None:
        """`generate_batch` asks for this by default, so only `warming_up()` makes it wait for every graph."""
        super().warmup()
        self.warmed_up = scope.is_warming_up()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """Without transformers' full collection and its wait for the idle loop, which can outlast a whole call."""
        status = self.background_thread_status
        if self._generation_thread is None or status.is_pause_requested(local=True):
            super().stop(block, timeout, keep_for_next_session, hard_stop)  # it warns or raises
            return
        status.request_stop(
            status.HARD_STOP if hard_stop else status.FLUSH_AND_STOP, self.distributed_helper.global_rank
        )
        self._wake_up_loop.set()
        if block:
            self.join(time.perf_counter(), timeout)
        if keep_for_next_session:
            setattr(self.model, KEPT_MANAGER, self)
        else:
            self.batch_processor = None
            torch.cuda.empty_cache()

    def _get_batch_processor(self) -> Any:
        if self.batch_processor is not None:
            return super()._get_batch_processor()
        settings, model = self.continuous_batching_config, self.model
        stepper, config = self.steppers.take(settings.page_size), _config_for_cache(model)
        cache = _cache_for(stepper, config, settings)
        stepper.attach(cache, settings.max_requests_per_batch)
        scheduler = SCHEDULER_MAPPING.get(settings.scheduler_type, FIFOScheduler)
        return Processor(
            stepper,
            self.steppers,
            cache=cache,
            config=config,
            generation_config=self.generation_config,
            continuous_batching_config=settings,
            logit_processor=self.logit_processor,
            input_queue=self.input_queue,
            cancel_queue=self.cancel_queue,
            output_router=self.output_router,
            background_thread_status=self.background_thread_status,
            model_device=model.device,
            model_dtype=model.dtype,
            scheduler=scheduler(cache, settings.safety_margin, settings.max_requests_per_batch),
            distributed_helper=self.distributed_helper,
        )


def _config_for_cache(model: Any) -> Any:
    """Every layer keeps all its keys, since our kernels apply a window themselves and cannot read a ring."""
    config = copy.copy(model.config.get_text_config())
    vars(config).update(layer_types=[_FULL_ATTENTION] * config.num_hidden_layers, kv_lora_rank=None)
    config._attn_implementation_internal = PAGED  # for which transformers builds no mask
    return config


def _cache_for(stepper: Stepper, config: Any, settings: Any) -> Any:
    """The one that the stepper has kept, if it is what these settings would give."""
    kept = stepper.cache
    wanted = settings.num_blocks, settings.max_batch_tokens, settings.allow_block_sharing
    if kept is not None and (kept.num_sectors, kept.max_batch_tokens, kept.allow_block_sharing) == wanted:
        kept.reset()  # the weights may have changed, so no prefix is shared with an earlier manager
        return kept
    del kept
    stepper.detach()
    keys = torch.Size((1, stepper.heads, 1, stepper.head_size)), stepper.dtype, stepper.model.device
    layers = dict.fromkeys(range(config.num_hidden_layers), (keys, keys))
    with torch.inference_mode(False):  # a later manager may run outside it
        return _Cache(config, settings, stepper.model.device, layers, stepper.dtype)


class _Cache(PagedAttentionCache):
    def can_hold_request(self, num_tokens: int) -> bool:
        """A new request is asked about with its prompt and one token more, and fails alone if this raises."""
        if num_tokens == 1:  # its first token would come from another request's logits
            raise ValueError("the prompt is empty; give it at least one token, such as the model's bos token")
        return super().can_hold_request(num_tokens)


class _Inputs(ContinuousBatchingIOs):
    """It notes what each request brings to the step, and leaves transformers' tensors of inputs unused."""

    spans: list[Span]

    def prepare_batch_tensors(self, requests_in_batch: list[Any], logits_processors: Any, **sizes: Any) -> None:
        blocks = self.cache.cache_allocators[_FULL_ATTENTION].block_table
        self.requests_in_batch, self.num_request_in_batch, self.spans = requests_in_batch, len(requests_in_batch), []
        for request in requests_in_batch:
            state = request.state
            if request.query_length:  # else it only waits to be forked
                span = Span(
                    state.tokens_to_process, state.position_offset, blocks[state.request_id], request.has_new_token
                )
                self.spans.append(span)
            state.position_offset += request.query_length
            if request.has_new_token:
                state.tokens_to_process = [TMP_TOKEN_ID]
        self.arguments = self._bulk_input_tensor[self.static_inputs :]
        logits_processors.prepare_tensor_args(requests_in_batch, self.arguments)


class Processor(ContinuousBatchProcessor):
    def __init__(self, stepper: Stepper, lender: Steppers, **arguments: Any) -> None:
        self.stepper, self.lender = stepper, lender
        lender.at_work.add(stepper)
        super().__init__(**arguments)
        self.inputs_and_outputs.__class__ = _Inputs
        self.choose: Callable[[Sequence[Any], Tensor], list[int]] | None = None
        """In place of the manager's sampling: the tokens for these requests' states, from their logits."""
        self.by_op = self._settings_for_our_op()

    def __del__(self) -> None:
        """A stopped manager drops its processor, but the thread has it until its last step."""
        if not sys.is_finalizing():
            self.lender.put(self.stepper)
            super().__del__()

    def _settings_for_our_op(self) -> sampling.Settings | None:
        """It is faster than transformers' processors on the CPU, and a seed gives the same tokens."""
        processors = self.logit_processor.logits_processor
        reads_history = not all(getattr(each, "supports_continuous_batching", False) for each in processors)
        if self.model_device.type != "cpu" or not self.do_sample or self.return_logprobs or reads_history:
            return None
        return choosing.settings_of(processors, True, torch.empty(1, 0, device="cpu"))

    def warmup(self, model: Any) -> None:
        if scope.is_warming_up():
            self.stepper.capture()

    @torch.no_grad()
    def _generation_step(self, model: Any) -> None:
        inputs = self.inputs_and_outputs
        if inputs.compute_stream is not None:
            inputs.compute_stream.wait_stream(torch.cuda.current_stream(self.model_device))
        if inputs.spans:
            with stream_context(inputs.compute_stream):
                self._choose_tokens(self.stepper.run(inputs.spans))
        inputs.retrieve_device_outputs()

    def _choose_tokens(self, logits: Tensor) -> None:
        inputs, processors = self.inputs_and_outputs, self.logit_processor
        if self.choose is not None:
            states = [request.state for request in inputs.requests_in_batch if request.has_new_token]
            inputs.output_ids[0, : len(states)] = torch.tensor(self.choose(states, logits[: len(states)]))
            return
        rows = inputs.num_request_in_batch
        if rows > len(logits):  # transformers draws for every request, so a seed's tokens depend on their number
            logits = torch.cat([logits, logits[:1].expand(rows - len(logits), -1)])
        if self.by_op is not None:
            sampling.draw_noise(noise := drawing.empty_noise(logits))
            inputs.output_ids[0, :rows] = drawing.draw(logits, self.by_op, noise)
            return
        scores = logits.float()
        if processors.do_processing:
            last = [span.tokens[-1] for span in inputs.spans if span.is_last]
            ids = torch.tensor(last + [0] * (rows - len(last)), dtype=torch.int32, device=scores.device)
            scores = processors(ids, scores, inputs.arguments[:, :rows])
        self.model_runner._sample(scores[None], inputs.output_ids)
