"""Find out, by running a few tokens, whether paging would get a model wrong."""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from cgbackend.integrations.paged.attention import PAGED, LayerCache, PagedPass, attention, refusal

_SURVEY = "cgbackend_survey"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_HARMLESS_ARGUMENTS = {"scaling", "sliding_window", "position_ids", "cache_position", "logits_to_keep"}
_CHECK_PROMPTS = (9, 4, 6)
"""The lengths of the prompts on which a new PagedModel is compared with its model."""
_ROUNDING = {torch.bfloat16: 0.25, torch.float16: 0.05}
_STRICT = 0.01
"""The errors that rounding may explain in half precision and otherwise, as shares of the logits' spread."""


def check_config(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"PagedModel takes a transformers model; got {type(model).__name__}")
    if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise refusal(model, "is not a decoder with a language model head")
    if others := set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES:
        raise refusal(model, f"has layers of type {', '.join(sorted(others))}")
    for module in model.modules():
        rope = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope or "longrope" in rope:
            raise refusal(module, f"has rope type {rope}, so the longest request would change the others")


def twin(model: nn.Module, also_shared: Iterable[Any] = ()) -> Any:
    """Modules with their own config but the same tables of weights, so that a rebound weight is seen by both."""
    tables = [table for module in model.modules() for table in (module._parameters, module._buffers)]
    shared = {id(item): item for item in itertools.chain(tables, model.parameters(), model.buffers(), also_shared)}
    return copy.deepcopy(model, shared).eval()


def survey(model: Any, hidden_states: bool) -> tuple[list[tuple[Tensor, int | None]], bool]:
    """Run a few tokens to learn each attention's keys and window, and to refuse what paging would get wrong.

    Also returns whether the attentions are called in the order of their `layer_idx`, once each.
    """
    AttentionInterface.register(PAGED, attention)
    AttentionInterface.register(_SURVEY, attention)
    AttentionMaskInterface.register(_SURVEY, _describe_mask)  # with none for PAGED, transformers builds no mask
    model.config._attn_implementation = _SURVEY
    found: list[tuple[Tensor, int | None]] = []
    are_in_order: list[bool] = []

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> Tensor:
        are_in_order.append(getattr(module, "layer_idx", None) == len(found))
        found.append((key, _window(module, key, value, mask, options)))
        return (query + (key + value).repeat_interleave(query.shape[1] // key.shape[1], 1)).transpose(1, 2).contiguous()

    def logits(positions: list[int]) -> Tensor:
        found.clear()
        table = model.get_input_embeddings().weight
        position_ids = torch.tensor([positions], device=table.device)
        input_ids = (position_ids + len(table) // 2) % len(table)
        options = {"use_cache": False, "return_dict": True, "output_hidden_states": hidden_states}
        return model(input_ids=input_ids, position_ids=position_ids, cgbackend_attend=attend, **options).logits[0]

    forwards = logits([0, 1, 2])
    if not found:
        raise refusal(model, "does not call its attention through transformers' AttentionInterface")
    backwards = logits([2, 1, 0]).flip(0)
    # This attention keeps each token to itself, so the order of the rows must not matter.
    tolerance = max(1e-4, 8 * torch.finfo(found[0][0].dtype).eps) * forwards.abs().max()
    if (forwards - backwards).abs().max() > tolerance:
        raise refusal(model, "ignores position_ids, or mixes tokens outside attention")
    return found, all(are_in_order)


def _describe_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any) -> Tensor:
    """Stands for a mask during the survey. Whatever the model computes from it has no `rule`, and is refused."""
    mask: Any = torch.zeros(1, 1, 1, 1, device=options.get("device"))
    first, second = torch.arange(2, device=mask.device)
    mask.rule = local_size, bool(mask_function(first, first, first, second))
    return mask


def _window(module: nn.Module, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> int | None:
    if mask is not None and not hasattr(mask, "rule"):
        raise refusal(module, "makes its own attention mask or bias")
    window, sees_ahead = (
        (options.get("sliding_window"), not getattr(module, "is_causal", True)) if mask is None else mask.rule
    )
    if sees_ahead:
        raise refusal(module, "is not causal")
    if key.shape != value.shape:
        raise refusal(module, f"has keys of size {key.shape[-1]} and values of size {value.shape[-1]}")
    for name, option in options.items():
        changes_scores = isinstance(option, Tensor) or (type(option) in (int, float) and option)
        if changes_scores and name not in _HARMLESS_ARGUMENTS:
            raise refusal(module, f"passes {name} to its attention, which paged_attention does not have")
    return window


def compare_with_own(model: Any, own: Any, layers: list[tuple[Tensor, int | None]], block_size: int) -> None:
    """Refuse a model whose paged logits are not those of its `own` forward, in a prefill or in a decode step."""
    table, dtype = own.get_input_embeddings().weight, layers[0][0].dtype
    backends: Any = torch.backends
    matmul = backends.cuda.matmul if table.is_cuda else backends.mkldnn.matmul
    if dtype is torch.float32:  # its products may have been allowed fewer digits
        dtype = {"tf32": torch.float16, "bf16": torch.bfloat16}.get(matmul.fp32_precision, dtype)
    lengths = [length + 1 for length in _CHECK_PROMPTS]
    requests = ((torch.arange(sum(lengths), device=table.device) * 3 + len(table) // 2) % len(table)).split(lengths)

    def own_logits(ids: Tensor, **options: Any) -> Tensor:
        return own(input_ids=ids[None], use_cache=False, return_dict=True, **options).logits[0]

    wanted = [own_logits(ids) for ids in requests]
    # These two calls round alike, so this comparison is strict in any dtype.
    numbered = own_logits(requests[0], position_ids=torch.arange(lengths[0], device=table.device)[None])
    if _errors(numbered, wanted[0]).median() > _STRICT:
        raise refusal(model, "does not number a request's positions 0, 1, 2, ... as `positions` does")

    blocks = -(-max(lengths) // block_size)
    caches = nn.ModuleList(LayerCache(key, window, blocks * len(requests), block_size) for key, window in layers)
    prefill = _paged_logits(model, caches, requests, [range(length) for length in _CHECK_PROMPTS])
    decode = _paged_logits(model, caches, requests, [range(length, length + 1) for length in _CHECK_PROMPTS])
    steps = {
        "a prefill, so its attention does more than paged_attention": (prefill, [rows[:-1] for rows in wanted]),
        "a decode step, so it needs more of the past than keys and values": (decode, [rows[-1:] for rows in wanted]),
    }
    for cause, (found, rows) in steps.items():
        errors = _errors(found, torch.cat(rows))
        # In half precision, rounding may send a token to another expert, so a few rows may be far off.
        error = errors.median() if dtype in _ROUNDING else errors.max()
        if not error <= _ROUNDING.get(dtype, _STRICT):
            raise refusal(model, f"differs from its own forward by {error:.0%} of the logits' spread in {cause}")


def _paged_logits(model: Any, caches: Any, requests: Sequence[Tensor], spans: list[range]) -> Tensor:
    """One step over these positions of each request, on one rank. The requests own equal shares of the caches."""
    device = requests[0].device
    num_blocks, block_size = caches[0].k.shape[:2]
    block_table = torch.arange(num_blocks, dtype=torch.int32, device=device).view(len(requests), -1)
    room = block_table.shape[1] * block_size
    input_ids = torch.cat([ids[span.start : span.stop] for ids, span in zip(requests, spans, strict=True)])
    slots = torch.tensor([i * room + position for i, span in enumerate(spans) for position in span], device=device)
    starts = torch.tensor([0, *itertools.accumulate(map(len, spans))], dtype=torch.int32, device=device)
    seq_lens = torch.tensor([span.stop for span in spans], dtype=torch.int32, device=device)
    step = PagedPass(caches, slots, (block_table, starts, seq_lens), None, {})
    options = {"use_cache": False, "return_dict": True, "cgbackend_attend": step}
    return model(input_ids=input_ids[None], position_ids=(slots % room)[None], **options).logits[0]


def _errors(found: Tensor, wanted: Tensor) -> Tensor:
    """For each row of logits, the spread of its error over its own spread. An equal shift changes no token."""
    allowed = (wanted > torch.finfo(wanted.dtype).min).all(0)  # some models rule tokens out
    found, wanted = found[:, allowed].float(), wanted[:, allowed].float()
    return (found - wanted).std(1) / wanted.std(1).clamp(min=1e-12)
