"""The proof that a trace's results do not depend on the static cache's empty slots.

Empty slots are filler, so the padding proof says which ops keep the slots apart. transformers' own ops are trusted. Of
all others only attention may mix the slots, and only with a mask that comes from the cache's count of tokens.
"""

from collections.abc import Collection

import sympy
from torch import fx

from cgbackend.passes.padding import prove
from cgbackend.passes.probe import SDPA
from cgbackend.passes.trace import Kind, Trace, describe, facts


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


_WEIGH_KEYS = _aten("_softmax _safe_softmax") | {SDPA}
_KEEP_ZEROS = _aten("_to_copy clone _unsafe_view mul mul_ div div_")
"""After these, the weights of empty slots are still zero."""
_SUM_UP = _KEEP_ZEROS | _aten("matmul bmm mm sum")
_KEEP_MASKS = _KEEP_ZEROS | _aten(
    "add add_ sub rsub where masked_fill masked_fill_ maximum scalar_tensor eq ne lt le gt ge "
    "bitwise_not bitwise_and bitwise_or logical_not logical_and logical_or"
)
"""What masks are made and applied with. Any other op, such as `tanh`, may undo one."""


def find_leak(
    trace: Trace,
    slotted: Collection[fx.Node],
    symbols: Collection[sympy.Symbol],
    counter: fx.Node | None,
    outside: Collection[fx.Node],
    may_count_slots: bool,
) -> str | None:
    """`slotted` nodes have an axis of slots, and `symbols` are such axes' lengths. `outside` nodes are not trusted.

    With `may_count_slots`, a slot's number is its token's position.
    """
    mixing = prove(trace, symbols).unsafe
    masked = {counter}
    """Values that say which slots are in use, and scores that have been masked with them."""
    weights: set[fx.Node] = set()
    """Attention's, which are zero for empty slots."""
    for node in trace.nodes:
        about, inputs, ops = facts(node), node.all_input_nodes, _ops(node)
        is_masked = not masked.isdisjoint(inputs)
        has_weights = not weights.isdisjoint(inputs)
        is_foreign = about.kind in (Kind.DECLARED, Kind.UNDECLARED)
        if ops & _WEIGH_KEYS and any(each in slotted for each in inputs):
            if not is_masked:
                return f"{describe(node)} has no mask that hides the empty slots"
            weights.add(node)
        elif node in outside and node in mixing:
            is_attention = (has_weights and ops <= _SUM_UP) or (is_foreign and is_masked)
            if not is_attention and not (may_count_slots and _counts_from_zero(node)):
                return f"{describe(node)} would take in the empty slots, or their number"
        elif has_weights and node in slotted and ops <= _KEEP_ZEROS:
            weights.add(node)

        keeps_masks = node not in outside or node not in slotted or ops <= _KEEP_MASKS
        if not keeps_masks:
            masked.difference_update(about.writes)
        # Positions also reach the queries and the keys, through floats and through the cache, and mask nothing there.
        is_float = about.spec is not None and about.spec.dtype.is_floating_point
        if is_masked and keeps_masks and "aten::index_copy_" not in ops and (node in slotted or not is_float):
            masked.update((node, *about.writes))
    return None


def _ops(node: fx.Node) -> set[str]:
    """Without views."""
    probe = facts(node).probe
    return {call.name for call in probe.calls if not call.op.is_view} if probe else set()


def _counts_from_zero(node: fx.Node) -> bool:
    probe = facts(node).probe
    return _ops(node) == {"aten::arange"} and probe is not None and not probe.calls[0].args.get("start")
