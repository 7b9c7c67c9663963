"""For each ATen op, which axis of the result each axis of an operand becomes.

A rule gives the wiring: for each tensor operand, one entry per axis. An int is the result's axis, with row i computed
from row i alone. None means that the rows of that axis are mixed. `padding.py` checks the wiring against the shapes,
so an op that changes an axis's length, as a slice does, fails there.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from cgbackend.passes.probe import Call, Value

Wiring = list[tuple[Value, Sequence[int | None]]]
Rule = Callable[[Call], Wiring]


def tensors(call: Call) -> list[Value]:
    found = (item for arg in call.args.values() for item in (arg if isinstance(arg, list) else [arg]))
    return [item for item in found if isinstance(item, Value)]


def _rank(call: Call) -> int:
    return len(call.outputs[0].shape)


def _first(call: Call) -> Value:
    return tensors(call)[0]


def _wrapped(dims: Any, rank: int) -> set[int]:
    """No dims means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return {dim % max(rank, 1) for dim in listed}


def _broadcast(value: Value, rank: int, mixed: Iterable[int] = ()) -> tuple[Value, list[int | None]]:
    return value, [None if dim in mixed else dim for dim in range(rank - len(value.shape), rank)]


def pointwise(call: Call) -> Wiring:
    return [_broadcast(value, _rank(call)) for value in tensors(call)]


def factory(call: Call) -> Wiring:
    """A tensor argument gives only the dtype and the device."""
    return []


def along(dims: Callable[[Call], Any]) -> Rule:
    """The result keeps the operands' axes, and rows mix along `dims`."""

    def rule(call: Call) -> Wiring:
        rank = _rank(call)
        return [_broadcast(value, rank, _wrapped(dims(call), rank)) for value in tensors(call)]

    return rule


def reduction(call: Call) -> Wiring:
    value = _first(call)
    rank, mixed = len(value.shape), _wrapped(call.args.get("dim"), len(value.shape))
    kept = [dim for dim in range(rank) if dim not in mixed or _rank(call) == rank]
    return [(value, [None if dim in mixed else kept.index(dim) for dim in range(rank)])]


def permutation(call: Call) -> Wiring:
    value = _first(call)
    rank = len(value.shape)
    order = [dim % rank for dim in call.args.get("dims", range(rank))]
    if "dims" not in call.args and rank > 1:
        a, b = call.args.get("dim0", 0), call.args.get("dim1", 1)
        order[a], order[b] = order[b], order[a]
    return [(value, [order.index(dim) for dim in range(rank)])]


def stack(call: Call) -> Wiring:
    new = call.args["dim"] % _rank(call)
    return [(value, [dim + (dim >= new) for dim in range(len(value.shape))]) for value in tensors(call)]


def _product(a: Value, b: Value, rank: int) -> Wiring:
    """`a @ b`, where either may be a vector."""
    has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
    batch = rank - has_rows - has_columns
    left = [*range(batch - len(a.shape) + 2, batch), batch, None] if has_rows else [None]
    right = [*range(batch - len(b.shape) + 2, batch), None, rank - 1] if has_columns else [None]
    return [(a, left), (b, right)]


def matmul(call: Call) -> Wiring:
    *added, a, b = tensors(call)
    return _product(a, b, _rank(call)) + [_broadcast(value, _rank(call)) for value in added]


def linear(call: Call) -> Wiring:
    x, weight, *bias = tensors(call)
    wiring: Wiring = [(x, [*range(len(x.shape) - 1), None]), (weight, [None] * len(weight.shape))]
    return wiring + [_broadcast(value, _rank(call)) for value in bias]


def _lookup(table: Value, indices: Sequence[Value | None], rank: int) -> Wiring:
    """`table[indices]`, where None skips an axis."""
    used = [dim for dim, index in enumerate(indices) if index is not None]
    width = rank - len(table.shape) + len(used)
    start = used[0] if used[-1] - used[0] + 1 == len(used) else 0
    others = iter([*range(start), *range(start + width, rank)])
    wiring: Wiring = [(table, [None if dim in used else next(others) for dim in range(len(table.shape))])]
    return wiring + [_broadcast(index, start + width) for index in indices if index is not None]


def embedding(call: Call) -> Wiring:
    return _lookup(call.args["weight"], [call.args["indices"]], _rank(call))


def index(call: Call) -> Wiring:
    return _lookup(call.args["self"], call.args["indices"], _rank(call))


def index_select(call: Call) -> Wiring:
    table, rank = call.args["self"], _rank(call)
    dim = call.args["dim"] % max(rank, 1)
    return [_broadcast(table, rank, [dim]), (call.args["index"], [dim] * len(call.args["index"].shape))]


def gather(call: Call) -> Wiring:
    rank = _rank(call)
    return [_broadcast(call.args["self"], rank, _wrapped(call.args["dim"], rank)), _broadcast(call.args["index"], rank)]


def by_sample(call: Call) -> Wiring:
    """Only the first axis of the first operand passes."""
    x, *weights = tensors(call)
    return [(x, [0, *[None] * (len(x.shape) - 1)]), *((value, [None] * len(value.shape)) for value in weights)]


def attention(call: Call) -> Wiring:
    """Only batch axes pass: those before the heads, or the first of three."""
    rank = _rank(call)
    return [_broadcast(value, rank, range(rank - (3 if rank > 3 else 2), rank)) for value in tensors(call)]


def _dim(call: Call) -> Any:
    return call.args["dim"]


def _normalized(call: Call) -> Any:
    return range(-len(call.args["normalized_shape"]), 0)


def _padded(call: Call) -> Any:
    pad = call.args["pad"]
    return [-1 - i for i in range(len(pad) // 2) if pad[2 * i : 2 * i + 2] != [0, 0]]


_TABLE: dict[Rule, str] = {
    pointwise: """_to_copy clone copy alias detach lift_fresh fill zero where masked_fill floor_divide expand slice
        repeat zeros_like ones_like full_like empty_like gelu silu mish softplus hardtanh hardsigmoid hardswish
        leaky_relu elu celu threshold rsub polar complex __lshift__ __rshift__""",
    factory: "zeros ones full empty new_zeros new_ones new_full new_empty",
    along(_dim): """_softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp cummax cummin sort topk cat split
        split_with_sizes unsafe_split glu scatter scatter_add scatter_reduce""",
    along(lambda call: call.args["dims"]): "flip roll",
    along(lambda call: [-2, -1]): "tril triu",
    along(_normalized): "native_layer_norm rms_norm",
    along(_padded): "constant_pad_nd",
    reduction: """sum nansum mean prod amax amin max min argmax argmin any all var std var_mean std_mean logsumexp
        linalg_vector_norm select unbind""",
    permutation: "permute transpose t",
    stack: "stack",
    matmul: "matmul mm bmm mv addmm baddbmm",
    linear: "linear",
    embedding: "embedding",
    index: "index",
    index_select: "index_select",
    gather: "gather",
    by_sample: "convolution _weight_int4pack_mm_for_cpu _weight_int8pack_mm",
    attention: "scaled_dot_product_attention",
}
RULES: dict[str, Rule] = {f"aten::{name}": rule for rule, names in _TABLE.items() for name in names.split()}
RULES |= {f"_c10d_functional::{name}": pointwise for name in ("all_reduce", "broadcast", "wait_tensor")}

RESHAPES = frozenset(
    f"aten::{name}" for name in ("view", "_unsafe_view", "squeeze", "unsqueeze", "view_as_real", "view_as_complex")
)
"""They keep the elements' order, so `padding.py` follows an axis through them by its stride."""
CHUNKED = frozenset(f"_c10d_functional::{name}" for name in ("all_gather_into_tensor", "reduce_scatter_tensor"))
"""They join or divide axis 0 in equal chunks, one for each rank."""
LOOKUPS = (embedding, index, index_select)
SIZE_ARGUMENTS = frozenset({"size", "start", "end"})
"""Where a padded size may be passed: it shapes the result, and is not a value in it."""


@functools.cache
def rule_for(op: Any, name: str) -> Rule | None:
    functional = name if name.endswith("__") else name.removesuffix("_")
    if "out" in op.__name__.split(".")[-1]:
        return None
    return pointwise if torch.Tag.pointwise in op.tags and name.startswith("aten::") else RULES.get(functional)
