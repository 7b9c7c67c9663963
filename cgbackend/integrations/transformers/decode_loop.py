"""A decode loop for greedy and sampled calls in which no user code runs between steps.

It returns what transformers' own loop would. Its inputs stay in place from step to step, a step chooses its token
inside its graph, and on CUDA the host runs ahead of the device. What it does not know goes to transformers' loop.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, GenerationMixin, MaxLengthCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.generation.utils import ALL_CACHE_NAMES

from cgbackend.integrations.transformers import choosing, joined, user_code
from cgbackend.integrations.transformers.static_cache.decoder import StaticDecoder
from cgbackend.integrations.transformers.static_cache.traced_code import marked
from cgbackend.kernels.choice import Rows, accept
from cgbackend.traces.calls import Found

RUN_AHEAD = 8
"""The host waits when more steps than this are unconfirmed, and that one wait confirms this many."""
EOS_SLOTS = 8
"""Calls with up to this many eos tokens share a graph."""
CACHE_FIELD = "cache" if "cache" in GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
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
    static: StaticDecoder,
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
    new_tokens = generation_config.max_length - input_ids.shape[1]
    is_known = user_code.are_all(stopping_criteria, MaxLengthCriteria, EosTokenCriteria)
    if not (is_known and new_tokens > 1 and model_kwargs["use_cache"] and input_ids.device == model.device):
        return model._sample(input_ids, logits_processor, stopping_criteria, generation_config, **model_kwargs)
    loop = _Loop(static, input_ids, logits_processor, generation_config, model_kwargs)
    sequences = loop.run(new_tokens, may_run_ahead=input_ids.is_cuda and not has_own_positions)
    stopping_criteria[0](sequences[:, :-1], None)  # for its warning about the model's maximum length
    if not generation_config.return_dict_in_generate:
        return sequences
    kind = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    cache = next((loop.model_kwargs[name] for name in ALL_CACHE_NAMES if name in loop.model_kwargs), None)
    return kind(sequences=sequences, **loop.records(), **{CACHE_FIELD: cache})


class _Loop:
    """One call's steps. Step 0 is the prompt's."""

    rows: Rows

    def __init__(
        self, static: StaticDecoder, input_ids: Tensor, processors: Any, settings: Any, model_kwargs: dict[str, Any]
    ) -> None:
        self.static, self.model, self.steps = static, static.enabled.model, static.enabled.steps
        self.prompt, self.input_ids, self.processors, self.settings = input_ids, input_ids, processors, settings
        self.model_kwargs, self.steps_in_kwargs = model_kwargs, 0
        """As in transformers' loop, but brought up to date only when a step needs them."""
        self.recorded: dict[str, list[Tensor]] = {
            name: []
            for name in ("scores", "logits")
            if settings.return_dict_in_generate and getattr(settings, f"output_{name}")
        }
        self.by_op = None if self.recorded else choosing.settings_of(processors, settings.do_sample, input_ids)
        """The settings, if one of our ops makes the choice. Otherwise the processors run."""
        self.too_short = choosing.shortest_length(processors) - input_ids.shape[1]
        """How many new tokens may not be an eos token."""
        self.chooser: choosing.Chooser | None = None
        self.noise_drawn = 0
        """For how many steps. One that is made again keeps its noise."""
        self.joined: joined.JoinedSteps | None = None
        self.reports: list[Tensor] = []
        """What `accept` returned for each step."""

    def run(self, new_tokens: int, may_run_ahead: bool) -> Tensor:
        reports, stop = self.reports, _StopCheck()
        if self.settings._eos_token_tensor is None:
            stop = _NoStopCheck()
        elif may_run_ahead:
            stop = _LateStopCheck(self.prompt, self.settings.do_sample)
        logits = self._take(self.model._prefill(self.prompt, self.settings, self.model_kwargs))
        self.rows = self._make_rows(self.model_kwargs.get(self.steps.positions_name))
        if self.by_op is not None:
            self.chooser = choosing.chooser_for(self.by_op, logits.shape[-1], self.rows, self.static.take_memory())
            self.chooser.recount(self.processors, self.prompt, [])
        reports.append(self._choose(logits))
        del logits
        # Older releases of transformers switch to batched experts here, on any GPU.
        with getattr(self.model, "_optimize_model_for_decode", contextlib.nullcontext)():
            self._decode(new_tokens, stop)
        return torch.cat([self.prompt, torch.stack(reports)[:, 0].T], dim=1)

    def _decode(self, new_tokens: int, stop: "_StopCheck") -> None:
        static, reports = self.static, self.reports
        step: Found | None = None
        try:
            while not stop.add(reports[-1]) and len(reports) < new_tokens:
                step = step and static.prepare_again(step)
                if step is None:
                    # What a window has dropped cannot be brought back, so no step may be in doubt when it moves.
                    if len(reports) > 1 and stop.wait():
                        break
                    inputs = self._next_inputs()
                    step = self._prepare(inputs)
                if (step is None or not static.can_run_ahead) and stop.wait():
                    break
                report = None if step is None else self._run_within_memory(step)
                if step is not None and report is None:
                    if stop.wait():
                        break
                    step = None  # it holds the static cache
                    static.give_up_memory()
                    inputs = self._next_inputs()
                reports.append(self._choose(self._take(self.model(**inputs))) if report is None else report)
        finally:
            if stop.wait() and stop.count < len(reports):
                static.take_back(len(reports) - stop.count)
                del reports[stop.count :]
                stop.undo_random_draws()

    def _run_within_memory(self, step: Found) -> Tensor | None:
        """None if the step ran out of memory, and has been undone."""
        try:
            return self._run(step)
        except torch.OutOfMemoryError:
            if not (self.static.can_run_ahead and self.static.is_midway):
                raise
        rows, last = self.rows, self.reports[-1]
        rows.tokens.copy_(last[0, :, None])
        rows.unfinished.copy_(last[1])
        rows.too_short.fill_(self.too_short - len(self.reports))
        if self.chooser is not None:
            self.chooser.recount(self.processors, self.prompt, [report[0] for report in self.reports])
        return None

    def _run(self, step: Found) -> Tensor:
        if self.joined is None or self.joined.traced is not step.traced:
            self.joined = None
            if self.chooser is not None and joined.can_join(step.traced, self.chooser):
                self.joined = joined.JoinedSteps(step, self.chooser)
        if self.joined is None:
            return self._choose(self.static.run(step.run, 1).logits)
        self._draw_noise()
        return self.static.run(functools.partial(self.joined.run, step), 1)

    def _draw_noise(self) -> None:
        if self.chooser is not None and self.noise_drawn == len(self.reports):
            self.chooser.draw_noise()
            self.noise_drawn += 1

    def _take(self, outputs: Any, steps: int = 1) -> Any:
        """Bring `model_kwargs` past the steps that ended with these outputs. Returns the logits."""
        self.model_kwargs = self.model._update_model_kwargs_for_generation(
            outputs, self.model_kwargs, self.model.config.is_encoder_decoder, steps
        )
        self.steps_in_kwargs += steps
        return outputs.get("logits")

    def _next_inputs(self) -> dict[str, Any]:
        """What transformers' loop would pass to the model."""
        if self.steps_in_kwargs < len(self.reports):
            self._take({}, len(self.reports) - self.steps_in_kwargs)
        tokens = self.rows.tokens.clone()
        inputs = self.model.prepare_inputs_for_generation(tokens, next_sequence_length=1, **self.model_kwargs)
        return inputs | {"return_dict": True}

    def _prepare(self, inputs: dict[str, Any]) -> Found | None:
        """A step that reads its token and position from the rows, if no other input changes from step to step."""
        steps, rows = self.steps, self.rows
        in_place = {steps.ids_name: rows.tokens, steps.positions_name: rows.positions}
        in_place = {name: marked(name, value) for name, value in in_place.items() if value is not None}
        known = {*in_place, steps.mask_name, "attention_mask", "token_type_ids"}
        if any(isinstance(value, Tensor) and name not in known for name, value in inputs.items()):
            return None
        return self.static.prepare(inputs | in_place, 1)

    def _make_rows(self, positions: Tensor | None) -> Rows:
        prompt, settings = self.prompt, self.settings
        eos, pad = settings._eos_token_tensor, settings._pad_token_tensor
        eos = prompt.new_zeros(0, dtype=torch.long) if eos is None else eos.flatten().to(prompt.device)
        values: dict[str, Any] = {
            "tokens": prompt.new_zeros(prompt.shape[0], 1, dtype=torch.long),
            "positions": None if positions is None else (positions[..., -1:] - 1).contiguous(),
            "unfinished": prompt.new_ones(prompt.shape[0], dtype=torch.bool),
            "eos": torch.nn.functional.pad(eos, (0, max(EOS_SLOTS - len(eos), 0)), value=-1),
            "pad": prompt.new_zeros((), dtype=torch.long) if pad is None else pad.to(prompt.device),
            "too_short": prompt.new_full((), self.too_short, dtype=torch.long),
        }
        for name, value in values.items():
            if value is not None and self.by_op is not None:
                values[name] = self.static.take_memory().hold(name, value)
        return Rows(**values)

    def _choose(self, logits: Tensor) -> Tensor:
        if self.chooser is not None:
            self._draw_noise()
            return self.chooser.op(logits[:, -1:].to(self.prompt.device), *self.chooser.state.values())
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
