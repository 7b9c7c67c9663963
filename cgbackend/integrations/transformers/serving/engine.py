"""The model's process: the warm-up, and which requests join the batch."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin
from transformers.cli.serving.utils import CBGenerateRunner, GenerateRunner, logger

from cgbackend import scope
from cgbackend.config import Config
from cgbackend.integrations.transformers.batching.keeping import Refused
from cgbackend.integrations.transformers.batching.settings import settings_for
from cgbackend.integrations.transformers.enabling import enable, enabled_for
from cgbackend.integrations.transformers.rehearsal import warm_up
from cgbackend.integrations.transformers.serving import choices
from cgbackend.report.statistics import stats

WARMED_LENGTH = 4096
"""Without a batch, a longer request has to capture its graphs. Warming up for it would hold its cache for good."""


class Options(NamedTuple):
    config: Config
    must_batch: bool
    """The user has asked for continuous batching, so transformers' own is better than none."""


def make_batching(
    options: Options,
    state: Any,
    model: Any,
    processor: Any,
    send: Callable[..., None],
    settings: Any,
    limit: int | None,
) -> Any:
    if isinstance(model, GenerationMixin):
        enable(model, options.config)
        try:
            settings = settings_for(enabled_for(model).steppers, model.generation_config, settings, longest=limit)
        except Refused as refusal:
            logger.warning(f"cgbackend cannot batch this model's requests: {refusal}")
            if options.must_batch:
                return _TheirBatch(model, processor, send, settings, limit)
        else:
            if model.device.type == "cpu":  # a larger step is no faster there, and every other client waits for it
                settings.max_batch_tokens = settings.max_batch_tokens or options.config.sizes[-1]
            return _OurBatch(model, processor, send, settings, limit)
    return OneAtATime.make(options, state, model, processor, send)


class _WithCounts:
    """Adds ours to the line that the server logs every ten seconds."""

    def state(self) -> tuple[int, int, str]:
        running, waiting, details = super().state()  # type: ignore[misc]
        now = stats()
        steps = ", ".join(f"{count} {mode}" for mode, count in now.steps.items())
        return running, waiting, f"{details}, steps so far: {steps}, traces: {now.traces}, captures: {now.captures}"


class OneAtATime(_WithCounts, GenerateRunner):
    @classmethod
    def make(cls, options: Options, state: Any, model: Any, processor: Any, send: Callable[..., None]) -> Any:
        if isinstance(model, GenerationMixin):
            enable(model, options.config)
            logger.info("Warming up generate()")
            length = min(state.context_length(model.config) or WARMED_LENGTH, WARMED_LENGTH)
            try:
                warm_up(model, max_batch_size=1, max_length=length)
            except Exception as error:  # it makes up its own calls, which this model may not take
                if options.config.strict:
                    raise
                logger.warning(f"The first requests will be slower: {str(error).partition('. Make the calls')[0]}")
        return cls(model, processor, send)

    def generate(self, request_id: int, inputs: dict[str, Any], *args: Any) -> None:
        super().generate(request_id, _as_tensors(inputs), *args)


class _TheirBatch(_WithCounts, CBGenerateRunner):
    pass


class _OurBatch(_WithCounts, CBGenerateRunner):
    def __init__(self, model: Any, *args: Any) -> None:
        logger.info("Warming up continuous batching")
        with scope.warming_up():
            super().__init__(model, *args)
        processor = self.manager.batch_processor
        processor.choose = choices.Chooser(model.device)
        for runner in processor.stepper.runners:
            runner.skip_guards()
        self.manager.logit_processor.supported_keys[choices.KEY] = choices.Request

    def generate(self, request_id: int, inputs: dict[str, Any], settings: dict[str, Any], stream: bool) -> None:
        """What cannot join the batch, such as a beam search, goes to generate(). So does what that would refuse."""
        self.manager.batch_processor.cache.can_hold_request(len(inputs["input_ids"]) + 1)  # raises for an empty one
        request = None
        with contextlib.suppress(Exception):
            request = choices.request_for(self.model, self.processor, inputs["input_ids"], settings)
        if request is None:
            GenerateRunner.generate(self, request_id, _as_tensors(inputs), settings, stream)
        else:
            super().generate(request_id, inputs, {choices.KEY: request}, stream)

    def _build_continuous_batching_kwargs(self, settings: dict[str, Any]) -> dict[str, Any]:
        request = settings[choices.KEY]
        return settings | {"max_new_tokens": request.max_new_tokens, "eos_token_id": request.eos_tokens}

    def _collect_output(self, output: Any, ids: list[int], tokens: list[int], finished: list[tuple[int, Any]]) -> None:
        """A ValueError is the request's own fault, and the server answers it with status 400."""
        count = len(finished)
        super()._collect_output(output, ids, tokens, finished)
        kind, _, message = (output.error or "").partition(": ")
        if kind == ValueError.__name__ and len(finished) > count:
            finished[-1] = finished[-1][0], ValueError(message)


def _as_tensors(inputs: dict[str, Any]) -> dict[str, Any]:
    """The server sends lists where it expects continuous batching."""
    if not isinstance(inputs["input_ids"], list):
        return inputs
    return {name: torch.tensor([value], dtype=torch.long) for name, value in inputs.items()}
