"""Speed rewrites. Each gives the same values, up to rounding."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from cgbackend.kernels import prompt, sdpa
from cgbackend.kernels.checks import KERNEL_DTYPES, MAX_HEAD_SIZE
from cgbackend.kernels.decode import extent_if_used, fastest_attention
from cgbackend.passes.build import insert_kernel
from cgbackend.passes.shapes import Spec, quotient
from cgbackend.passes.trace import Kind, Trace, facts

_SDPA_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def rewrite_attention(trace: Trace, decode: bool) -> None:
    """Fold repeated keys into grouped-query attention, and use our kernels: for `decode`, or else for prompts."""
    order = {node: position for position, node in enumerate(trace.graph.nodes)}
    last_write = {facts(target).root: order[node] for node in trace.nodes for target in facts(node).writes}
    extents: dict[fx.Node, fx.Node] = {}
    for node in list(trace.nodes):
        if node.target is not F.scaled_dot_product_attention or facts(node).kind is not Kind.ATTENTION:
            continue
        args: dict[str, Any] = dict(zip(_SDPA_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)
        if not all(len(spec_of(args[name]).shape) == 4 for name in _SDPA_PARAMETERS[:3]):
            continue
        folded = [_unrepeated(args[name], order, last_write) for name in ("key", "value")]
        if folded[0] and folded[1] and spec_of(folded[0]).shape[1] == spec_of(folded[1]).shape[1]:
            grouped: dict[str, Any] = args | {"key": folded[0], "value": folded[1], "enable_gqa": True}
            # On CUDA, only the kernels without a mask take grouped heads; with one, SDPA would go unfused.
            if trace.device.type == "cpu" or (decode and _is_masked_decode(node, grouped)):
                args = grouped
                node.args, node.kwargs = tuple(args[name] for name in _SDPA_PARAMETERS[:3]), _options(args)
        mask = args.get("attn_mask")
        if decode and _is_masked_decode(node, args) and facts(args["attn_mask"]).root not in last_write:
            assert isinstance(mask, fx.Node)
            _use_decode_kernel(node, args, extents, mask)
        elif not decode and spec_of(node).device.type == "cpu" and not _autocasts(node):
            node.target = prompt.scaled_dot_product_attention
    trace.remove_dead_nodes()


def spare_attention_plans(trace: Trace) -> None:
    """For a trace whose attention runs between graphs, at any length."""
    for node in trace.nodes if trace.device.type == "cuda" else ():
        if node.target is F.scaled_dot_product_attention and facts(node).kind is Kind.ATTENTION:
            node.target = sdpa.scaled_dot_product_attention


def _options(args: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in args.items() if name not in _SDPA_PARAMETERS[:3]}


def spec_of(node: fx.Node) -> Spec:
    spec = facts(node).spec
    return spec or Spec((), (), torch.bool, torch.device("meta"))


def _unrepeated(node: fx.Node, order: Mapping[fx.Node, int], last_write: Mapping[fx.Node, int]) -> fx.Node | None:
    """x, if `node` is x [B, Hkv, S, D] with each head repeated in place and neither has changed since."""
    chain, names = [node], []
    while len(chain) < 4 and len(chain[-1].all_input_nodes) == 1 and (probe := facts(chain[-1]).probe) is not None:
        names.append(probe.names - {"aten::slice", "aten::alias"})
        chain.append(chain[-1].all_input_nodes[0])
    reshapes = {"aten::clone", "aten::view", "aten::_unsafe_view"}
    if len(chain) < 4 or not names[0] <= reshapes or names[1:] != [{"aten::expand"}, {"aten::unsqueeze"}]:
        return None
    out, expanded, lifted, source = (spec_of(item).shape for item in chain)
    if len(source) != 4 or len(expanded) != 5:
        return None
    batch, heads, keys, width = source
    repeats = expanded[2]
    if (lifted, expanded, out) != (
        (batch, heads, 1, keys, width),
        (batch, heads, repeats, keys, width),
        (batch, heads * repeats, keys, width),
    ):
        return None
    changed = any(last_write.get(facts(item).root, -1) > order[node] for item in (node, chain[3]))
    return None if changed else chain[3]


def _is_masked_decode(node: fx.Node, args: dict[str, Any]) -> bool:
    """One query token and a bool mask over keys that the graph writes in place: a static cache."""
    mask = args.get("attn_mask")
    if not isinstance(mask, fx.Node) or args.get("dropout_p") or args.get("is_causal") or _autocasts(node):
        return False
    q, k, v, m = (spec_of(args[name]) for name in _SDPA_PARAMETERS[:4])
    if m.dtype != torch.bool or len(m.shape) != 4 or q.shape[2] != 1 or not isinstance(args.get("scale"), float | None):
        return False
    fits = q.dtype in KERNEL_DTYPES and all(isinstance(s.shape[3], int) and s.shape[3] <= MAX_HEAD_SIZE for s in (q, v))
    return (
        fits
        and facts(args["key"]).root.op == "placeholder"
        and k.shape[:2] == v.shape[:2]  # SDPA needs equal lengths too, but may have left them two symbols
        and k.shape[0] == q.shape[0]
        and 0 not in (*q.shape, *k.shape, *v.shape)
        and quotient(q.shape[1], k.shape[1]) is not None
        and m.shape[3] == k.shape[2]
    )


def _autocasts(node: fx.Node) -> bool:
    return bool(facts(node).scope) or torch.is_autocast_enabled(spec_of(node).device.type)


def _use_decode_kernel(node: fx.Node, args: dict[str, Any], extents: dict[fx.Node, fx.Node], mask: fx.Node) -> None:
    spec = spec_of(node)
    if mask not in extents:
        extents[mask] = insert_kernel(node, extent_if_used, (mask,), Spec((1,), (1,), torch.int32, spec.device))
    # The node keeps its spec, so its result is copied if later views need other strides than the kernel's.
    node.target, node.kwargs = fastest_attention, {}
    node.args = (args["query"], args["key"], args["value"], mask, extents[mask], args.get("scale"))
