"""A decode loop for greedy and sampled calls in which no user code runs between steps.

It returns what transformers' own loop would. Its inputs stay in place from step to step, a greedy step chooses its
token inside its graph, and on CUDA the host runs ahead of the device. What it does not know goes to transformers' loop.
"""

import collections
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationMixin,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
)
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from cgbackend import _torch
from cgbackend.integrations.transformers import user_code
from cgbackend.integrations.transformers.steps import Rows, accept

if TYPE_CHECKING:
    from cgbackend.integrations.transformers.hooks import Call

RUN_AHEAD = 8
"""The host waits when more steps than this are unconfirmed, and that one wait confirms this many."""
EOS_SLOTS = 8
"""Calls with up to this many eos tokens share a graph."""
_REPLACED = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_sample")
_NOT_PASSED_TO_A_CUSTOM_LOOP = ("assistant_model", "tokenizer", "synced_gpus")


def suits(model: Any, generate: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether generate() would run its greedy or sampling loop with these arguments, unchanged by the model."""
    methods = {name: getattr(model, name) for name in _REPLACED} | {"generate": generate}
    if any(getattr(method, "__func__", None) is not getattr(GenerationMixin, name) for name, method in methods.items()):
        return False
    if any(kwargs.get(name) for name in _NOT_PASSED_TO_A_CUSTOM_LOOP):
        return False
    options = dict(kwargs)
    given = options.pop("generation_config", args[1] if len(args) > 1 else None)
    settings, _ = model._prepare_generation_config(given, **options)
    records_layers = settings.output_attentions or settings.output_hidden_states
    return settings.get_generation_mode() in ("greedy_search", "sample") and not records_layers


def decode(
    call: "Call",
    has_own_positions: bool,
    model: Any,
    /,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """generate()'s `custom_generate`."""
    call.prefilled.append(model._prefill(input_ids, generation_config, model_kwargs))
    steps = generation_config.max_length - input_ids.shape[1] - 1
    inputs = None
    if steps > 0 and {type(criterion) for criterion in stopping_criteria} <= {MaxLengthCriteria, EosTokenCriteria}:
        inputs = _first_inputs(call, input_ids, model_kwargs)
    if inputs is None:
        return model._sample(input_ids, logits_processor, stopping_criteria, generation_config, **model_kwargs)
    loop = _Loop(call, inputs, input_ids, logits_processor, generation_config, has_own_positions)
    sequences = loop.run(call.prefilled.pop().logits, steps)
    stopping_criteria[0](sequences[:, :-1], None)  # for its warning about the model's maximum length
    if not generation_config.return_dict_in_generate:
        return sequences
    kind = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    return kind(sequences=sequences, **loop.records(), **{call.cache_name: loop.exchange.cache()})


def _first_inputs(call: "Call", input_ids: Tensor, model_kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The first decode step's inputs, with a stand-in for its token. None if later steps would differ in other ways."""
    enabled, model = call.enabled, call.enabled.model
    if input_ids.device != model.device or not model_kwargs["use_cache"]:
        return None
    following = model._update_model_kwargs_for_generation(
        call.prefilled[0], dict(model_kwargs), is_encoder_decoder=model.config.is_encoder_decoder
    )
    # With `inputs_embeds`, the prompt has no tokens to take the stand-in from.
    stand_in = input_ids.new_zeros(input_ids.shape[0], 1)
    inputs = model.prepare_inputs_for_generation(stand_in, next_sequence_length=1, **following) | {"return_dict": True}
    known = {enabled.ids_name, enabled.positions_name, enabled.mask_name, "attention_mask", "token_type_ids"}
    if any(isinstance(value, Tensor) and name not in known for name, value in inputs.items()):
        return None
    return None if call.static_inputs(inputs, 1) is None else inputs


class _Loop:
    """One call's steps. Step 0 is the prompt's."""

    def __init__(
        self,
        call: "Call",
        inputs: dict[str, Any],
        input_ids: Tensor,
        processors: Any,
        settings: Any,
        has_own_positions: bool,
    ) -> None:
        assert call.exchange is not None
        self.call, self.exchange, self.settings = call, call.exchange, settings
        self.ordinary_inputs, self.prompt, self.input_ids, self.processors = inputs, input_ids, input_ids, processors
        self.recorded: dict[str, list[Tensor]] = {
            name: []
            for name in ("scores", "logits")
            if settings.return_dict_in_generate and getattr(settings, f"output_{name}")
        }
        only_lengths = {type(p) for p in processors} <= {MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor}
        self.chooses_in_graph = only_lengths and not settings.do_sample and not self.recorded
        self.rows = self._make_rows(inputs.get(call.enabled.positions_name))
        self.reports: list[Tensor] = []
        """What `accept` returned for each step."""
        self.stop = _StopCheck()
        if settings._eos_token_tensor is None:
            self.stop = _NoStopCheck()
        elif input_ids.is_cuda and not has_own_positions and self._extra_steps_are_harmless():
            self.stop = _LateStopCheck(input_ids, settings.do_sample)

    def _make_rows(self, positions: Tensor | None) -> Rows:
        prompt, settings = self.prompt, self.settings
        eos, pad = settings._eos_token_tensor, settings._pad_token_tensor
        eos = prompt.new_zeros(0, dtype=torch.long) if eos is None else eos.flatten().to(prompt.device)
        shortest = max(map(_shortest_length, self.processors), default=0)
        values: dict[str, Any] = {
            "tokens": prompt.new_zeros(prompt.shape[0], 1, dtype=torch.long),
            "positions": None if positions is None else positions - 1,
            "unfinished": prompt.new_ones(prompt.shape[0], dtype=torch.bool),
            "eos": torch.nn.functional.pad(eos, (0, max(EOS_SLOTS - len(eos), 0)), value=-1),
            "pad": prompt.new_zeros((), dtype=torch.long) if pad is None else pad.to(prompt.device),
            "too_short": prompt.new_full((), shortest - prompt.shape[1] - 1, dtype=torch.long),
        }
        for name, value in values.items():
            if value is not None and self.chooses_in_graph:
                values[name] = value = self.exchange.memory.hold(name, value)
            if value is not None and value.ndim > 1:
                _torch.mark_dynamic(value, value.ndim - 2)  # the batch
        return Rows(**values)

    def _extra_steps_are_harmless(self) -> bool:
        model = self.call.enabled.model
        has_states = self.exchange.has_states() or getattr(model, "_is_stateful", False)
        return not (has_states or model.training or user_code.runs_inside_steps(model))

    def run(self, prompt_logits: Tensor, steps: int) -> Tensor:
        call, exchange, stop, reports = self.call, self.exchange, self.stop, self.reports
        traced, enabled, first_length = call.enabled.traced, call.enabled, exchange.layout.length
        reports.append(self._choose(prompt_logits))
        inputs = None
        try:
            while not stop.add(reports[-1]) and len(reports) <= steps:
                if inputs is None or exchange.static is None or exchange.layout.length == exchange.limit:
                    # What a window has dropped cannot be brought back, so no step may be in doubt when it moves.
                    if inputs is not None and stop.wait():
                        break
                    inputs = self._inputs(len(reports) - 1)
                if exchange.static is None:  # the larger cache was refused
                    reports.append(self._choose(enabled.model(**self._ordinary_inputs(len(reports) - 1)).logits))
                    continue
                if self.chooses_in_graph:
                    report = traced(enabled.greedy, (call.cache_name, self.rows), inputs, call.checked)
                else:
                    report = self._choose(traced(enabled.run, (call.cache_name,), inputs, call.checked).logits)
                exchange.layout.length += 1
                reports.append(report)
        finally:
            if stop.wait() and stop.count < len(reports):
                del reports[stop.count :]
                exchange.cut_back(first_length + stop.count - 1)
                stop.undo_random_draws()
        return torch.cat([self.prompt, torch.stack(reports)[:, 0].T], dim=1)

    def _ordinary_inputs(self, steps_done: int) -> dict[str, Any]:
        """What transformers' loop would pass to the model."""
        enabled = self.call.enabled
        inputs = self.ordinary_inputs | {enabled.ids_name: self.rows.tokens}
        if self.rows.positions is not None:
            inputs[enabled.positions_name] = self.rows.positions
        if inputs.get(enabled.mask_name) is not None:
            inputs[enabled.mask_name] = torch.nn.functional.pad(inputs[enabled.mask_name], (0, steps_done), value=1)
        return inputs

    def _inputs(self, steps_done: int) -> dict[str, Any]:
        """The inputs of every step until the static cache is full."""
        enabled, ordinary = self.call.enabled, self._ordinary_inputs(steps_done)
        self.call.last_step = ()
        inputs = self.call.static_inputs(ordinary, 1)
        if inputs is None:
            self.exchange.leave()
            return ordinary
        return inputs | {
            name: ordinary[name] for name in (enabled.ids_name, enabled.positions_name) if name in ordinary
        }

    def _choose(self, logits: Tensor) -> Tensor:
        logits = scores = logits[:, -1].to(copy=True, dtype=torch.float32, device=self.prompt.device)
        for processor in self.processors:
            scores = processor(self.input_ids, scores)
        for name, record in self.recorded.items():
            record.append(scores if name == "scores" else logits)
        if self.settings.do_sample:
            report = accept(self.rows, torch.multinomial(scores.softmax(-1), num_samples=1).squeeze(1))
        else:
            report = accept(self.rows, scores.argmax(-1))
        if self.processors:
            self.input_ids = torch.cat([self.input_ids, self.rows.tokens], dim=1)
        return report

    def records(self) -> dict[str, tuple[Tensor, ...]]:
        return {name: tuple(record[: len(self.reports)]) for name, record in self.recorded.items()}


def _shortest_length(processor: Any) -> int:
    """The length below which this processor forbids an eos token."""
    if type(processor) is MinNewTokensLengthLogitsProcessor:
        return processor.prompt_length_to_skip + processor.min_new_tokens
    return processor.min_length if type(processor) is MinLengthLogitsProcessor else 0


class _StopCheck:
    """Finds the step after which no row goes on. This one reads each report at once."""

    def __init__(self) -> None:
        self.count, self.has_ended = 0, False
        """The steps that are known to be needed, and whether the last of them ended the call."""

    def add(self, report: Tensor) -> bool:
        """Returns whether the call is known to have ended."""
        self.count += 1
        self.has_ended = not any(report.tolist()[1])
        return self.has_ended

    def wait(self) -> bool:
        """The same answer, with no step left in doubt."""
        return self.has_ended

    def undo_random_draws(self) -> None:
        """Those of the steps that were not needed."""


class _NoStopCheck(_StopCheck):
    """Without an eos token only the length ends a call."""

    def add(self, report: Tensor) -> bool:
        return False


class _LateStopCheck(_StopCheck):
    """Reads a report once its copy to the host has arrived."""

    def __init__(self, input_ids: Tensor, is_sampling: bool) -> None:
        super().__init__()
        self.stream = torch.cuda.current_stream(input_ids.device)
        self.generator = torch.cuda.default_generators[input_ids.device.index] if is_sampling else None
        self.offset = 0
        """The generator's offset after the last step that is known to be needed."""
        pinned = torch.empty(RUN_AHEAD + 1, 2, input_ids.shape[0], dtype=torch.long, device="cpu", pin_memory=True)
        self.free = [(buffer, torch.cuda.Event()) for buffer in pinned]
        self.pending: collections.deque[tuple[Tensor, torch.cuda.Event, int]] = collections.deque()

    def add(self, report: Tensor) -> bool:
        buffer, arrived = self.free.pop()
        buffer.copy_(report, non_blocking=True)
        arrived.record(self.stream)
        self.pending.append((buffer, arrived, self.generator.get_offset() if self.generator else 0))
        if len(self.pending) > RUN_AHEAD:
            self.pending[-2][1].synchronize()  # not the newest, so that the device has work meanwhile
        return self._read_arrived()

    def wait(self) -> bool:
        if not self._read_arrived() and self.pending:
            self.pending[-1][1].synchronize()
        return self._read_arrived()

    def _read_arrived(self) -> bool:
        while not self.has_ended and self.pending and self.pending[0][1].query():
            buffer, arrived, self.offset = self.pending.popleft()
            super().add(buffer)
            self.free.append((buffer, arrived))
        return self.has_ended

    def undo_random_draws(self) -> None:
        if self.generator is not None:
            self.generator.set_offset(self.offset)
