"""The padding proof: which nodes give the same real rows when filler rows are appended to the token axes."""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import sympy
import torch
from torch import fx

from cgbackend.ops.registry import is_random
from cgbackend.passes import padding_rules as rules
from cgbackend.passes.probe import Call, Probe, Value
from cgbackend.passes.shapes import Size, Sym, product, quotient, symbols_in
from cgbackend.passes.trace import Kind, Trace, facts, leaves, node_symbols

MIXES = "it mixes rows along a token axis"
SIZE_AS_VALUE = "it uses the token count as a value"
NO_RULE = "it has no padding rule"
RANDOM = "it draws random numbers"
WRITES_INPUT = "it writes token rows to an input"
IRREGULAR = "a shape is no multiple of the token count"
NOT_FILLER_SAFE = "it is not declared filler_safe"


@dataclass(frozen=True)
class Rows:
    """An axis that holds [outer, symbol + extra, inner] elements, flattened. Filler follows the real rows."""

    symbol: sympy.Symbol
    inner: Size = 1
    extra: int = 0
    """1 for a table of offsets, which has one entry more than there are requests."""


Layout = tuple[Rows | None, ...]


@dataclass
class Proof:
    layouts: dict[fx.Node, Layout] = field(default_factory=dict)
    """For each tensor that can be padded."""
    unsafe: dict[fx.Node, str] = field(default_factory=dict)
    row_indices: set[fx.Node] = field(default_factory=set)
    """Inputs that pick rows of a padded axis. Negative entries must be wrapped by the real length."""
    last_tokens: set[fx.Node] = field(default_factory=set)
    """Lookups of each request's last token. They are safe only after `last_tokens.wrap_last_tokens`."""


Why = str
"""The reason that a node is unsafe. The functions that judge one return it in place of layouts."""


def prove(
    trace: Trace,
    padded: Collection[sympy.Symbol],
    step_inputs: Mapping[fx.Node, bool] | None = None,
    tokens: sympy.Symbol | None = None,
) -> Proof:
    """Judge every node. `step_inputs` are a Runner's declared tensors, each with whether it holds offsets.

    They may pick rows of the `tokens` axis.
    """
    proof, padded, step_inputs = Proof(), frozenset(padded), step_inputs or {}
    results: dict[fx.Node, Sequence[Layout | None]] = {}
    written = trace.written_roots()
    returned = {facts(node).root for node in trace.output_nodes()}
    judged: dict[tuple[object, ...], Sequence[Layout | None] | str] = {}
    for node in trace.graph.nodes:
        about, source = facts(node), next(iter(node.all_input_nodes), None)
        operands = [arg for arg in node.all_input_nodes if facts(arg).spec is not None]
        layout, foreign = None, about.kind in (Kind.DECLARED, Kind.UNDECLARED)
        reads_context = foreign and tokens is not None  # it may find padded tensors for itself, whatever it is given
        if node.target is operator.getitem and source in results and isinstance(node.args[1], int):
            layout = results[source][node.args[1]]
        elif node.op != "placeholder" and (reads_context or not padded.isdisjoint(node_symbols(node))):
            given = tuple(proof.layouts.get(arg) for arg in operands)
            picked = _picked_by(node, step_inputs, tokens, written, returned) if tokens is not None else None
            key = (node if foreign else about.probe or node, about.kind, given, picked is not None)
            if key not in judged:
                judged[key] = _judge(node, given, padded, tokens if picked is not None else None)
            verdict = judged[key]
            if isinstance(verdict, str):
                proof.unsafe[node] = verdict
            elif about.kind is not Kind.DECLARED and _writes_input(node, step_inputs):
                proof.unsafe[node] = WRITES_INPUT
            elif about.spec is None:
                results[node] = verdict
            else:
                layout = verdict[0]
            if picked is not None and not step_inputs[picked]:
                proof.row_indices.add(picked)
            elif picked is not None and about.probe is not None and "aten::index" in about.probe.names:
                proof.last_tokens.add(node)  # the other lookups refuse a negative index
        if about.spec is not None and (layout := layout or _default(about.spec.shape, padded)) is not None:
            proof.layouts[node] = layout
    return proof


def _writes_input(node: fx.Node, step_inputs: Collection[fx.Node]) -> bool:
    roots = (facts(target).root for target in facts(node).writes)
    return any(root.op == "placeholder" and root not in step_inputs for root in roots)


def _picked_by(
    node: fx.Node,
    step_inputs: Mapping[fx.Node, bool],
    tokens: sympy.Symbol,
    written: Collection[fx.Node],
    returned: Collection[fx.Node],
) -> fx.Node | None:
    """For `hidden[index]` that picks token rows: the declared input that the index is made of, if that is safe."""
    lookup = lookup_of(node)
    if lookup is None or lookup[1] != [tokens]:
        return None
    chain = [lookup[0]]
    steps: list[Call] = []
    while len(chain[-1].all_input_nodes) == 1 and (step := facts(chain[-1]).probe) is not None:
        steps = [call for call in step.calls if call.name != "aten::_to_copy"] + steps
        chain.append(chain[-1].all_input_nodes[0])
    source = chain[-1]
    holds_any_row = all((spec := facts(link).spec) and spec.dtype in (torch.int32, torch.int64) for link in chain)
    # An in-place op is no link of the chain, but changes the index all the same.
    if source not in step_inputs or not holds_any_row or any(facts(link).root in written for link in chain):
        return None
    if step_inputs[source]:
        return source if _gives_last_tokens(steps) else None
    # Its negative entries are wrapped in its buffer, so nothing else may see them.
    is_seen = any(len(link.users) > 1 or facts(link).root in returned for link in chain)
    return source if not is_seen and all(call.op.is_view for call in steps) else None


def lookup_of(node: fx.Node) -> tuple[fx.Node, list[Size]] | None:
    """For a lookup with one index: the index, and the lengths of the axes that it picks from."""
    probe = facts(node).probe
    if probe is None or len(node.all_input_nodes) != 2:
        return None
    lookups = [rule(call) for call in probe.calls if (rule := rules.rule_for(call.op, call.name)) in rules.LOOKUPS]
    if len(lookups) != 1 or len(lookups[0]) != 2:
        return None
    (table, dims), (index, _) = lookups[0]
    if index.id > 1:  # the op made it of an argument
        return None
    return node.all_input_nodes[index.id], [size for size, to in zip(table.shape, dims, strict=True) if to is None]


def _gives_last_tokens(steps: Sequence[Call]) -> bool:
    """`offsets[1:] - 1`. Any other index made from offsets may be below -1, or past the end for a filler request."""
    sign = {"aten::sub": -1, "aten::add": 1}
    starts = [call.args["start"] for call in steps if call.name == "aten::slice"]
    added = [(sign[call.name] * call.args["alpha"], call.args["other"]) for call in steps if call.name in sign]
    return len(steps) == 2 and starts == [1] and added in ([(-1, 1)], [(1, -1)])


def _default(shape: Iterable[Size], padded: frozenset[sympy.Symbol]) -> Layout | None:
    """For a tensor that is padded by copying, or whose rows are all equal: any way of reading an axis will do."""
    layout: list[Rows | None] = []
    for size in shape:
        symbols = [symbol for symbol in symbols_in([size]) if symbol in padded]
        if not symbols:
            layout.append(None)
        elif len(symbols) == 1 and size == symbols[0] + 1 and symbols[0].name == "num_reqs":
            layout.append(Rows(symbols[0], extra=1))
        elif len(symbols) == 1 and _count(size, symbols[0], padded) is not None:
            layout.append(Rows(symbols[0]))
        else:
            return None
    return tuple(layout)


def _count(size: Size, divisor: Size, padded: frozenset[sympy.Symbol]) -> Size | None:
    """`size / divisor`, if that is whole and does not change with padding."""
    result = quotient(size, divisor)
    return None if result is None or padded.intersection(symbols_in([result])) else result


def _judge(
    node: fx.Node, given: Sequence[Layout | None], padded: frozenset[sympy.Symbol], pickable: sympy.Symbol | None
) -> Sequence[Layout | None] | Why:
    about = facts(node)
    known = [layout for layout in given if layout is not None]
    if len(known) < len(given):
        return IRREGULAR
    if about.kind is Kind.DECLARED:
        if about.info is None or not about.info.filler_safe:
            return NOT_FILLER_SAFE
        return _declared_results(node, known, padded)
    if about.kind is Kind.UNDECLARED:
        return NOT_FILLER_SAFE
    if about.probe is None or about.probe.reads_host or len(given) < len(node.all_input_nodes):
        return NO_RULE
    if not about.probe.calls and any(isinstance(leaf, Sym) for leaf in leaves(node)) and about.root is node:
        return SIZE_AS_VALUE
    return judge_calls(about.probe, known, padded, pickable)


def _declared_results(
    node: fx.Node, given: Sequence[Layout], padded: frozenset[sympy.Symbol]
) -> list[Layout | None] | Why:
    """An axis of a declared op's result is read like the operand's axis of the same length."""
    specs = [spec for arg in node.all_input_nodes if (spec := facts(arg).spec) is not None]
    seen = {
        size: rows
        for spec, layout in zip(specs, given, strict=True)
        for size, rows in zip(spec.shape, layout, strict=True)
    }
    seen |= {symbol: Rows(symbol) for symbol in padded}
    items = {user.args[1]: user for user in node.users if user.target is operator.getitem and type(user.args[1]) is int}
    nodes = [node] if facts(node).spec else [items.get(i) for i in range(1 + max(map(int, items), default=-1))]  # type: ignore[arg-type]
    results: list[Layout | None] = []
    for spec in (facts(item).spec if item else None for item in nodes):
        if spec and any(size not in seen and padded.intersection(symbols_in([size])) for size in spec.shape):
            return IRREGULAR
        results.append(tuple(map(seen.get, spec.shape)) if spec else None)
    return results


def judge_calls(
    probe: Probe, given: Sequence[Layout], padded: frozenset[sympy.Symbol], pickable: sympy.Symbol | None = None
) -> list[Layout | None] | Why:
    layouts = dict(enumerate(given))
    for call in probe.calls:
        for value in rules.tensors(call):
            layouts.setdefault(value.id, (None,) * len(value.shape))  # a constant
        judged = _judge_call(call, layouts, padded, pickable)
        if isinstance(judged, Why):
            return judged
        for output, layout in zip(call.outputs, judged, strict=True):
            if isinstance(layout, Why):
                return layout
            if layouts.setdefault(output.id, layout) != layout:
                return MIXES
    return [layouts.get(result.id) if result else None for result in probe.results]


def _judge_call(
    call: Call, layouts: dict[int, Layout], padded: frozenset[sympy.Symbol], pickable: sympy.Symbol | None
) -> Sequence[Layout | Why] | Why:
    operands = rules.tensors(call)
    sized = {
        name
        for name, arg in call.args.items()
        for item in (arg if isinstance(arg, list) else [arg])
        if isinstance(item, Sym) and item.expr.free_symbols & padded
    }
    shapes = (size for value in (*operands, *call.outputs) for size in value.shape)
    if not sized and padded.isdisjoint(symbols_in(shapes)):
        return [(None,) * len(output.shape) for output in call.outputs]
    if is_random(call.op, call.args):
        return RANDOM
    if not sized <= rules.SIZE_ARGUMENTS or (sized and call.name == "aten::arange"):
        return SIZE_AS_VALUE
    if not call.outputs and "assert" in call.name and "metadata" in call.name:
        return []
    if call.name in rules.RESHAPES:
        return [_reshape(operands[0], layouts[operands[0].id], call.outputs[0], padded)]
    if call.name in rules.CHUNKED:
        return [_rechunk(operands[0], layouts[operands[0].id], call.outputs[0], padded)]
    rule = rules.rule_for(call.op, call.name)
    if rule is None or not call.outputs:
        return NO_RULE
    if call.name == "aten::slice":
        rows = layouts[operands[0].id][call.args["dim"]]
        if rows is None and sized:
            return SIZE_AS_VALUE
        drops_one = call.args["start"] == 1 or call.args["end"] == -1
        if rows is not None and rows.extra and drops_one and call.outputs[0].shape == (rows.symbol,):
            return [(Rows(rows.symbol),)]
    wiring = rule(call)
    if rule in rules.LOOKUPS and pickable is not None:
        table, dims = wiring[0]
        if all(
            to is not None or rows in (None, Rows(pickable)) for to, rows in zip(dims, layouts[table.id], strict=True)
        ):
            picked = [to is None and size == pickable for to, size in zip(dims, table.shape, strict=True)]
            layouts = layouts | {
                table.id: tuple(None if p else r for p, r in zip(picked, layouts[table.id], strict=True))
            }
    repeats = rule is rules.factory or call.name == "aten::expand"
    return [_follow(wiring, layouts, output, padded, repeats) for output in call.outputs]


def _follow(
    wiring: rules.Wiring, layouts: dict[int, Layout], output: Value, padded: frozenset[sympy.Symbol], repeats: bool
) -> Layout | Why:
    result: list[Rows | None] = [None] * len(output.shape)
    fallback = _default(output.shape, padded)
    if fallback is None:
        return MIXES if wiring else IRREGULAR
    for value, dims in wiring:
        for rows, size, to in zip(layouts[value.id], value.shape, dims, strict=True):
            if rows is None:
                if to is not None and fallback[to] is not None and size != 1:
                    return MIXES
            elif to is None or output.shape[to] != size or result[to] not in (None, rows):
                return MIXES
            else:
                result[to] = rows
    if not repeats and any(wanted and not rows for wanted, rows in zip(fallback, result, strict=True)):
        return MIXES
    return tuple(rows or wanted for rows, wanted in zip(result, fallback, strict=True))


def _reshape(value: Value, layout: Layout, output: Value, padded: frozenset[sympy.Symbol]) -> Layout | Why:
    """A row keeps its distance from the next, counted in elements. Find the result's axis with that step."""
    result: list[Rows | None] = [None] * len(output.shape)
    # A view as another dtype, or of complex numbers as pairs, scales that distance.
    before, after = value.dtype.itemsize, output.dtype.itemsize
    for dim, rows in enumerate(layout):
        if rows is None:
            continue
        step = rows.inner * product(value.shape[dim + 1 :]) * before
        for to, size in enumerate(output.shape):
            inner = _count(step, product(output.shape[to + 1 :]) * after, padded)
            if inner and not result[to] and _count(size, (rows.symbol + rows.extra) * inner, padded) is not None:
                result[to] = Rows(rows.symbol, inner, rows.extra)
                break
        else:
            return MIXES
    wanted = _default(output.shape, padded)
    if wanted is None or [rows is None for rows in wanted] != [rows is None for rows in result]:
        return MIXES
    return tuple(result)


def _rechunk(value: Value, layout: Layout, output: Value, padded: frozenset[sympy.Symbol]) -> Layout | Why:
    rows = layout[0]
    if rows is not None and _count(output.shape[0], rows.symbol * rows.inner, padded) is None:
        return MIXES
    return layout
