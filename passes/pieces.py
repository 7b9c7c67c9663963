"""A segment as a piece: a small FX graph with canonical names, so that equal layers give equal pieces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch import fx

from cgbackend import _torch
from cgbackend.passes.linears import Linear, call_kernel, find_linears, widening_nodes
from cgbackend.passes.operators import mend_operators
from cgbackend.passes.shapes import Spec, Sym, evaluator, substitute, symbols_in
from cgbackend.passes.trace import Trace, facts, leaves


@dataclass(frozen=True)
class Ref:
    """A value of the piece: its inputs are numbered first, then its steps."""

    index: int


@dataclass(frozen=True)
class Instruction:
    op: str
    target: Any
    scope: tuple[tuple[Any, ...], ...]
    text: str
    """The arguments as text, which tells 1 from 1.0 and from True."""
    args: Any = field(compare=False)
    body: fx.GraphModule | None = field(compare=False, default=None)


@dataclass(frozen=True)
class Piece:
    """Called as `piece(*symbols, *inputs)`, and returns a tuple."""

    symbols: tuple[sympy.Symbol, ...]
    inputs: tuple[Spec | None, ...]
    steps: tuple[Instruction, ...]
    outputs: tuple[Ref, ...]
    storages: tuple[int, ...]
    """For each output, the position of the first output that shares its memory."""
    fresh: tuple[bool, ...]
    """For each output, whether it is a tensor in memory that the piece makes."""
    linears: tuple[tuple[Linear, ...], ...]
    """The linear layers, in groups that can be computed together at the first."""
    widening: tuple[int, ...]
    """The values that make float weights of quantised ones, which our kernel does not need."""

    def module(self, fixed: Mapping[sympy.Symbol, int] | None = None, rewrites: bool = False) -> fx.GraphModule:
        """Symbols in `fixed` become constants, and are no longer arguments."""
        fixed = fixed or {}
        graph, bodies = fx.Graph(), {}
        tracer = fx.proxy.GraphAppendingTracer(graph)
        free = [symbol for symbol in self.symbols if symbol not in fixed]
        proxies = [fx.Proxy(graph.placeholder(symbol.name), tracer) for symbol in free]
        values = [graph.placeholder(f"input_{index}") for index in range(len(self.inputs))]

        def resolve(leaf: Any) -> Any:
            if isinstance(leaf, Sym):
                size = evaluator(free, substitute(leaf.expr, fixed), symbolic=True)(*proxies)
                return size.node if isinstance(size, fx.Proxy) else size
            return values[leaf.index] if isinstance(leaf, Ref) else leaf

        groups = {group[0].result: number for number, group in enumerate(self.linears) if rewrites}
        computed: dict[int, tuple[Linear, Any]] = {}
        scopes: list[tuple[tuple[Any, ...], fx.Node]] = []

        def enter(scope: tuple[tuple[Any, ...], ...]) -> None:
            while tuple(entered for entered, _ in scopes) != scope[: len(scopes)]:
                graph.call_function(_torch.AUTOCAST_EXIT, (scopes.pop()[1],))
            for arguments in scope[len(scopes) :]:
                # No cache of cast weights: a graph would keep reading a copy that has been freed.
                scopes.append((arguments, graph.call_function(_torch.AUTOCAST_ENTER, (*arguments, False))))

        for index, step in enumerate(self.steps):
            enter(step.scope)
            if (number := groups.get(len(values))) is not None:
                layers = self.linears[number]
                given = [layer.map(dict(enumerate(values)).get) for layer in layers]
                outs = call_kernel(tracer, given)
                computed |= {layer.result: (layer, outs[position]) for position, layer in enumerate(layers)}
            args, kwargs = fx.node.map_aggregate(step.args, resolve)
            if step.body is not None:
                bodies[f"body_{index}"] = step.body
                values.append(graph.get_attr(f"body_{index}"))
            elif len(values) in computed:
                layer, out = computed[len(values)]
                x: Any = fx.Proxy(values[layer.x], tracer)
                values.append(out.view(x.size()[:-1] + out.size()[1:]).node)
            else:
                values.append(graph.create_node(step.op, step.target, args, kwargs))
        enter(())
        graph.output(tuple(values[ref.index] for ref in self.outputs))
        for widening in reversed(self.widening if rewrites else ()):
            if not values[widening].users:
                graph.erase_node(values[widening])
        mend_operators(graph)
        return fx.GraphModule(bodies, graph)


def make_piece(
    trace: Trace, nodes: Sequence[fx.Node], inputs: Mapping[fx.Node, Spec | None], outputs: Sequence[fx.Node]
) -> tuple[Piece, list[sympy.Symbol]]:
    """The piece, and the trace's symbols in the order of its own."""
    sizes = [size for spec in inputs.values() if spec for size in (*spec.shape, *spec.strides)]
    symbols = symbols_in(sizes + [leaf.expr for node in nodes for leaf in leaves(node) if isinstance(leaf, Sym)])
    # A Python int may be zero or negative, and sympy would simplify `max(n, 1)` for a positive one.
    names = {s: sympy.Symbol(f"n{i}", integer=True, positive=s.is_positive) for i, s in enumerate(symbols)}
    refs = {node: Ref(index) for index, node in enumerate((*inputs, *nodes))}

    def canonical(leaf: Any) -> Any:
        if isinstance(leaf, Sym):
            return Sym(substitute(leaf.expr, names))
        return refs[leaf] if isinstance(leaf, fx.Node) else leaf

    def renamed(spec: Spec | None) -> Spec | None:
        return spec and spec.replace(names)

    steps = []
    for node in nodes:
        args = fx.node.map_aggregate((node.args, node.kwargs), canonical)
        if node.op == "get_attr":
            body = trace.modules[str(node.target)]
            steps.append(Instruction(node.op, None, (), _body_text(body), args, body))
        else:
            steps.append(Instruction(node.op, node.target, facts(node).scope, repr(args), args))
    roots = [facts(node).root for node in outputs]
    groups = find_linears(nodes, trace.device)
    piece = Piece(
        symbols=tuple(names.values()),
        inputs=tuple(map(renamed, inputs.values())),
        steps=tuple(steps),
        outputs=tuple(refs[node] for node in outputs),
        storages=tuple(map(roots.index, roots)),
        fresh=tuple(facts(node).spec is not None and facts(node).root in nodes for node in outputs),
        linears=tuple(tuple(layer.map(lambda node: refs[node].index) for layer in group) for group in groups),
        widening=tuple(refs[node].index for node in widening_nodes(nodes, groups)),
    )
    return piece, symbols


def _body_text(body: Any) -> str:
    """The code of a higher-order op's body, whatever its values are named."""
    lines = []
    for module in body.modules():
        numbers = {node: f"%{index}" for index, node in enumerate(module.graph.nodes)}
        for node in numbers:
            target = "" if node.op == "placeholder" else node.target
            lines.append(repr((node.op, target, fx.node.map_arg((node.args, node.kwargs), numbers.__getitem__))))
    return "\n".join(lines)
