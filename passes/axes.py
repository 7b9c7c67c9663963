"""Find a graph's batch and length, for callers who state neither."""

from dataclasses import dataclass

import sympy
from torch import fx

from cgbackend.passes.shapes import Size, Spec, product, symbols_in
from cgbackend.passes.trace import Kind, Trace, facts


@dataclass(frozen=True)
class TokenAxes:
    batch: Size
    length: Size

    @property
    def symbols(self) -> frozenset[sympy.Symbol]:
        return frozenset(symbols_in((self.batch, self.length)))

    @property
    def padded(self) -> sympy.Symbol | None:
        """The length's symbol. The batch stays exact unless the length is a constant."""
        symbols = symbols_in([self.length]) or symbols_in([self.batch])
        return symbols[-1] if symbols else None


def find_token_axes(trace: Trace) -> TokenAxes:
    """From the first attention's query, or else the first lookup, or else the first tensor that changes each call."""
    for node in trace.nodes:
        about = facts(node)
        spec = facts(node.all_input_nodes[0]).spec if node.all_input_nodes else None
        if about.kind is Kind.ATTENTION and spec is not None and len(spec.shape) >= 3 and _takes_query_first(node):
            return TokenAxes(spec.shape[0] if len(spec.shape) > 3 else 1, spec.shape[-2])
    # Where attention is spelled out in matrix products, the only input that varies in decode is the context's mask.
    for node in trace.nodes:
        about = facts(node)
        if about.spec is not None and about.probe is not None and "aten::embedding" in about.probe.names:
            return _axes_of(about.spec)
    written = trace.written_roots()
    specs = [facts(item.node).spec for item in trace.inputs if not item.static and item.node not in written]
    candidates = [spec for spec in specs if spec is not None and spec.shape]
    candidates.sort(key=lambda spec: not spec.shape_symbols)
    return _axes_of(candidates[0]) if candidates else TokenAxes(1, 1)


def _takes_query_first(node: fx.Node) -> bool:
    probe = facts(node).probe
    return probe is None or len(probe.calls) == 1  # not a whole layer, such as multi_head_attention_forward


def _axes_of(spec: Spec) -> TokenAxes:
    # Token ids are [batch, length] or [length]. Activations have one more axis, for their features.
    has_features = spec.dtype.is_floating_point and len(spec.shape) > 1 and isinstance(spec.shape[-1], int)
    shape = spec.shape[:-1] if has_features else spec.shape
    if len(shape) > 2:
        varying = [size for size in shape[1:] if not isinstance(size, int)]
        return TokenAxes(shape[0], varying[0] if varying else shape[1])
    return TokenAxes(product(shape[:-1]), shape[-1])
