"""`warm_up`: rehearse every kind of request within two bounds, so that no real one has to wait.

Decode is rehearsed by short generate() calls, one for each batch size and each size of static cache. Of the prompts
that share a trace only the shortest runs, and `dropin/lengths.py` prepares all longer ones from it.
"""

import gc
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import Cache, MaxTimeCriteria, StoppingCriteriaList

from cgbackend import background, scope
from cgbackend.config import whole_number
from cgbackend.dropin import lengths
from cgbackend.dropin.graph import DropIn
from cgbackend.graphs.stopwatch import CaptureReport, Stopwatch
from cgbackend.integrations.transformers.enabled import Enabled
from cgbackend.integrations.transformers.enabling import enabled_for
from cgbackend.integrations.transformers.generation import Generation, Method
from cgbackend.integrations.transformers.static_cache.exchange import MIN_CAPACITY
from cgbackend.integrations.transformers.static_cache.memory import Memory
from cgbackend.report.statistics import stats
from cgbackend.scope.progress import doing, say
from cgbackend.scope.reasons import Reason

NEW_TOKENS = 4
MOST_TRACES = 8
"""For the prompts of one batch size. A model that needs more has a trace for each length."""
_ONLY_END_A_CALL = (
    *("max_new_tokens", "min_new_tokens", "min_length", "max_time"),
    *("stop_strings", "stopping_criteria", "streamer"),
)
_DEPEND_ON_THE_TEXT = ("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "prefill_chunk_size")
_BY_EXAMPLE = "Make the calls that you expect inside `with cgbackend.warming_up():`"


@dataclass(frozen=True)
class Requests:
    """Those that one call of `warm_up` covers."""

    max_batch_size: int
    max_length: int
    settings: dict[str, Any]


def warm_up(model: Any, *, max_batch_size: int, max_length: int, threads: int = 1, **settings: Any) -> CaptureReport:
    """Trace, compile and capture for every request within these bounds, on a model that `enable` has changed.

    `max_length` bounds a prompt and its `max_new_tokens` together, and `threads` the calls that run at one time.
    `settings` are those of generate(). Call again for each other kind of search; the earlier ones stay covered.
    """
    enabled = enabled_for(model)
    requests = _checked(enabled, max_batch_size, max_length, settings)
    threads, stopwatch = whole_number("threads", threads), Stopwatch(enabled.scope)
    inner, shelf = enabled.model, enabled.shelf
    others = [earlier for earlier in enabled.warmed_up if earlier != requests]
    memories = [shelf.take() for _ in range(max(threads, shelf.size))]
    devices = [inner.device] if inner.device.type == "cuda" else []
    try:
        with scope.entered(enabled.scope), scope.warming_up(), torch.random.fork_rng(devices):
            rehearsal = _Rehearsal(model, enabled, requests)
            rehearsal.order_prompts(memories[0])
            rehearsal.decode(memories)
            for earlier in others:  # larger memory has other addresses, and so needs new graphs
                _Rehearsal(model, enabled, earlier).decode(memories)
            rehearsal.prompts(memories[0])
    finally:
        shelf.size = len(memories)
        for memory in memories:
            shelf.put(memory)
    stopwatch.refuse_if_short_of_room(enabled.config)
    enabled.warmed_up = [*others, requests]
    gc.collect()  # after so many new objects, a full collection is due, and would stall a request
    report = stopwatch.report(inner.device)
    with scope.entered(enabled.scope):
        say(str(report))
    return report


def _checked(enabled: Enabled, max_batch_size: Any, max_length: Any, settings: dict[str, Any]) -> Requests:
    model = enabled.model
    batch, length = whole_number("max_batch_size", max_batch_size), whole_number("max_length", max_length, low=2)
    if not enabled.can_generate:
        raise ValueError(f"warm_up() cannot know the inputs of your own loop. {_BY_EXAMPLE}")
    if model.config.is_encoder_decoder:
        raise ValueError(f"warm_up() cannot know an encoder's inputs. {_BY_EXAMPLE}")
    positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    if positions and length > positions:
        raise ValueError(f"max_length is {length}, but the model has only {positions} positions")
    settings = {name: value for name, value in settings.items() if name not in _ONLY_END_A_CALL}
    defaults = settings.get("generation_config") or model.generation_config
    for name, value in settings.items():
        if isinstance(value, torch.Tensor | Cache) and not name.endswith("token_id"):
            raise ValueError(f"warm_up() takes settings, and {name} is an input. {_BY_EXAMPLE}")
    for name in _DEPEND_ON_THE_TEXT:
        if settings.get(name, getattr(defaults, name, None)):
            raise ValueError(f"warm_up() cannot foresee the steps of a call with {name}. {_BY_EXAMPLE}")
    if defaults.pad_token_id is None:
        settings.setdefault("pad_token_id", 0)  # or generate() would log its own choice in each call
    return Requests(batch, length, settings)


class _Prompt(NamedTuple):
    batch: int
    length: int
    is_padded: bool


class _ForDecode(Generation):
    def run_prompt(self, own: Method, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        return own(*args, **inputs)  # which sizes get graphs is decided later


class _ForOrdering(Generation):
    def run_prompt(self, own: Method, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        found = self.enabled.traced.find(own, args, inputs)
        if not isinstance(found, Reason) and isinstance(found.traced.graph, DropIn):
            with background.looking_ahead():
                lengths.order_code(found.traced.graph, found.hit.args)
        return own(*args, **inputs)


class _ForLongerPrompts(Generation):
    def __init__(self, enabled: Enabled, extra_tokens: range, most_graphs: int) -> None:
        super().__init__(enabled)
        self.extra_tokens, self.most_graphs = extra_tokens, most_graphs
        self.prepared: list[int] = []
        """Those of the extra tokens that the prompt's trace serves."""

    def run_prompt(self, own: Method, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        found = self.enabled.traced.find(own, args, inputs)
        if isinstance(found, Reason):
            raise ValueError(f"warm_up() cannot prepare this model, since {_with_detail(found)}. {_BY_EXAMPLE}")
        graph, self.prepared = found.traced.graph, [0]
        if isinstance(graph, DropIn):
            self.prepared = lengths.prepare(graph, found.hit.args, self.extra_tokens, self.most_graphs)
        return found.run(is_prompt=True)


class _Rehearsal:
    def __init__(self, model: Any, enabled: Enabled, requests: Requests) -> None:
        self.model, self.enabled, self.requests = model, enabled, requests
        self.batches = range(requests.max_batch_size, 0, -1)

    def generate(self, generation: Generation, memory: Memory, prompt: _Prompt, new_tokens: int, **more: Any) -> None:
        model, (batch, length, is_padded) = self.enabled.model, prompt
        ids = torch.full((batch, length), model.get_input_embeddings().weight.shape[0] // 2, device=model.device)
        mask = torch.ones_like(ids)
        mask[0, : int(is_padded)] = 0
        settings = self.requests.settings | more | {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        generation.static.memory = memory
        try:
            with generation.entered():
                self.model.generate(input_ids=ids, attention_mask=mask, **settings)
        finally:
            memory.reserve()

    def order_prompts(self, memory: Memory) -> None:
        """Trace each kind of prompt first, and those that are needed last first of all.

        The compiler's process works on their pieces from that end, while this one goes on from the other.
        """
        if self.enabled.config.compiler == "inductor":
            for batch in sorted({1, self.requests.max_batch_size}):
                for length, is_padded in ((2, False), (1, False), (2, True)):
                    self.generate(_ForOrdering(self.enabled), memory, _Prompt(batch, length, is_padded), 1)

    def decode(self, memories: list[Memory]) -> None:
        """The largest batch and cache come first, so that all others fit in their memory."""
        largest = max(MIN_CAPACITY, 1 << (self.requests.max_length - 1).bit_length())
        capacities = [largest >> halvings for halvings in range((largest // MIN_CAPACITY).bit_length())]
        # Any stopping criterion of the user's sends a call to transformers' loop, as a streamer does.
        loops: list[dict[str, Any]] = [{}, {"stopping_criteria": StoppingCriteriaList([_ForceStockLoop(float("inf"))])}]
        if self.requests.settings.get("num_beams", 1) == 1:
            loops.append({"repetition_penalty": 1.5})  # its choice of a token is the op that sampling uses too
        for memory, batch, capacity in itertools.product(memories, self.batches, capacities):
            prompts = [_Prompt(batch, 3, is_padded=False), _Prompt(batch, 3, is_padded=True)]
            if capacity == MIN_CAPACITY:  # a prompt of one token is a case of its own, whatever the capacity
                prompts.append(_Prompt(batch, 1, is_padded=False))
            with doing(f"Warming up decode for batch {batch} and {capacity} slots"):
                for prompt, loop in itertools.product(prompts, loops):
                    generation = _ForDecode(self.enabled)
                    generation.static.min_capacity = capacity
                    self.generate(generation, memory, prompt, NEW_TOKENS, **loop)

    def prompts(self, memory: Memory) -> None:
        """Each kind of batch gets an equal share of `max_graphs`. Large ones need few sizes, and leave more behind."""
        config, longest = self.enabled.config, self.requests.max_length
        kinds = list(itertools.product(self.batches, (True, False)))
        for done, (batch, is_padded) in enumerate(kinds):
            share = (config.max_graphs * 7 // 8 - stats().live_graphs) // (len(kinds) - done)
            with doing(f"Warming up prompts for batch {batch}{', padded' * is_padded}"):
                self._every_length(batch, is_padded, memory, share)
        with doing("Running the largest prompts"):  # the system hands out memory only when it is first written
            for batch, length in ((self.batches[0], longest - 1), (1, min(longest - 1, config.sizes[-1]))):
                self.generate(Generation(self.enabled), memory, _Prompt(batch, length, False), 1)

    def _every_length(self, batch: int, is_padded: bool, memory: Memory, most_graphs: int) -> None:
        traced, longest = self.enabled.traced, self.requests.max_length
        missing, traces_before = set(range(1 + is_padded, longest + 1)), len(traced.table.traces)
        while missing:
            length = min(missing)
            generation = _ForLongerPrompts(self.enabled, range(longest - length + 1), most_graphs)
            self.generate(generation, memory, _Prompt(batch, length, is_padded), 1)
            if not generation.prepared:
                raise ValueError(f"warm_up() cannot prepare this model, since it runs its own prompts. {_BY_EXAMPLE}")
            missing.difference_update(length + tokens for tokens in generation.prepared)
            if len(traced.table.traces) - traces_before > MOST_TRACES:
                raise ValueError(f"warm_up() cannot prepare a model that needs a trace for each length. {_BY_EXAMPLE}")


class _ForceStockLoop(MaxTimeCriteria):
    """Defined outside transformers, so it counts as user code."""


def _with_detail(reason: Reason) -> str:
    detail = scope.detail(reason)
    return f"{reason} ({detail})" if detail else reason
