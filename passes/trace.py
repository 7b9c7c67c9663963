"""The form in which the passes hold a graph: FX nodes, each with the facts that decide where it may run."""

import dataclasses
import enum
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from cgbackend.ops.registry import OpInfo
from cgbackend.passes.probe import Probe
from cgbackend.passes.shapes import Size, Spec, Sym, symbols_in


class Kind(enum.Enum):
    """The value is the reason for a cut at such a node."""

    PLAIN = "plain"
    ATTENTION = "attention"
    DECLARED = "a declared split op"
    UNDECLARED = "an undeclared op"
    COLLECTIVE = "a collective"
    HOST_READ = "a tensor's value is read on the host"
    OTHER_DEVICE = "work on another device"
    UPLOAD = "a 0-d CPU tensor is copied to the device"
    HOST = "work on Python values"


BOUNDARIES = (Kind.ATTENTION, Kind.DECLARED, Kind.UNDECLARED)
"""Each of these runs alone, and no node moves across one."""


@dataclass(frozen=True)
class Facts:
    root: fx.Node
    """The node that made the storage which this one's result lives in."""
    spec: Spec | None = None
    """None unless the result is one tensor whose shape follows from the inputs' shapes."""
    kind: Kind = Kind.PLAIN
    writes: tuple[fx.Node, ...] = ()
    """The arguments that it changes."""
    probe: Probe | None = None
    info: OpInfo | None = None
    """What was declared about the op."""
    scope: tuple[tuple[Any, ...], ...] = ()
    """The arguments of each enclosing `torch.autocast`, outermost first."""
    where: str = ""
    """The user's source line."""

    @property
    def runs_user_code(self) -> bool:
        """It may then use and change more than its arguments."""
        return self.kind in (Kind.DECLARED, Kind.UNDECLARED) and not (self.info and self.info.hides_nothing)


@dataclass(frozen=True)
class Input:
    node: fx.Node
    name: str
    static: bool
    """A parameter, a buffer or a marked tensor: held by address, never copied."""


@dataclass(frozen=True)
class View:
    """An output that shares storage with an input or another output, and is rebuilt from it after each call."""

    base: fx.Node
    spec: Spec
    offset: Size


@dataclass(frozen=True)
class HostNumbers:
    """The inputs that no caller passes, since they follow from the call's Python floats."""

    function: fx.GraphModule
    """From the call's arguments and the symbols' values to those inputs."""
    positions: range
    symbols: frozenset[sympy.Symbol]
    """The sizes that they depend on."""


@dataclass
class Trace:
    graph: fx.Graph
    """It has no output node. Sizes that are arguments appear as `Sym`."""
    inputs: list[Input]
    outputs: list[Any]
    """Each a node, a `View`, a `Sym` or a constant."""
    symbols: dict[sympy.Symbol, str]
    """For each, Python text that reads its value from the call's arguments `a`."""
    hints: dict[sympy.Symbol, int]
    conditions: list[sympy.Basic]
    """What Dynamo assumed about the symbols. One may also name a size that is no input of the graph."""
    device: torch.device
    modules: dict[str, fx.GraphModule] = field(default_factory=dict)
    """What `get_attr` nodes name: the bodies of higher-order ops."""
    inference: bool = False
    """The whole graph sits inside `torch.inference_mode`."""
    inner: list[tuple[int, str]] = field(default_factory=list)
    """The inputs after Dynamo's lie inside tensor subclasses. For each, that input's position and the attributes."""
    numbers: HostNumbers | None = None
    rebindings: list[tuple[int, int]] = field(default_factory=list)
    """Pairs of inputs' positions. Each call sets the first one's `data` to the second, which no node does."""
    findings: Any = None
    """What the frontend saw while the trace was made, for its own use."""

    @property
    def nodes(self) -> Iterator[fx.Node]:
        return (node for node in self.graph.nodes if node.op != "placeholder")

    def size_reader(self) -> Callable[[Any], tuple[int, ...]]:
        """A function from a call's arguments to the symbols' values."""
        return eval(f"lambda a: ({''.join(text + ', ' for text in self.symbols.values())})")

    def with_inner_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Dynamo passes a subclass, and the table what is inside it as well."""
        if len(args) + (len(self.numbers.positions) if self.numbers else 0) == len(self.inputs):
            return args
        return (*args, *(operator.attrgetter(path[1:])(args[index]) for index, path in self.inner))

    def with_numbers(self, args: Sequence[Any], sizes: tuple[int, ...]) -> Sequence[Any]:
        """Raises what the model's arithmetic on its floats raises."""
        if self.numbers is None:
            return args
        position = self.numbers.positions.start
        return (*args[:position], *self.numbers.function.forward(args, sizes), *args[position:])

    def output_nodes(self) -> list[fx.Node]:
        found = (out.base if isinstance(out, View) else out for out in self.outputs)
        return [node for node in found if isinstance(node, fx.Node)]

    def written_roots(self) -> set[fx.Node]:
        return {facts(target).root for node in self.nodes for target in facts(node).writes}

    def copy(self) -> "Trace":
        graph = fx.Graph()
        new: dict[fx.Node, fx.Node] = {}
        for node in self.graph.nodes:
            new[node] = graph.node_copy(node, lambda arg: new[arg])
            update(new[node], root=new[facts(node).root], writes=tuple(new[target] for target in facts(node).writes))
        inputs = [dataclasses.replace(item, node=new[item.node]) for item in self.inputs]
        return dataclasses.replace(self, graph=graph, inputs=inputs, outputs=redirect(self.outputs, new))

    def remove_dead_nodes(self) -> None:
        kept = set(self.output_nodes())
        for node in reversed(list(self.nodes)):
            if not node.users and node not in kept and not has_effect(node):
                self.graph.erase_node(node)


def redirect(outputs: list[Any], new: Mapping[fx.Node, fx.Node]) -> list[Any]:
    def one(out: Any) -> Any:
        if isinstance(out, View):
            return dataclasses.replace(out, base=one(out.base))
        return new.get(out, out) if isinstance(out, fx.Node) else out

    return [one(out) for out in outputs]


def facts(node: fx.Node) -> Facts:
    return node.meta["facts"]


def update(node: fx.Node, **changes: Any) -> None:
    node.meta["facts"] = dataclasses.replace(facts(node), **changes)


def has_effect(node: fx.Node) -> bool:
    """It must run even if nothing uses its result, and in its turn."""
    about = facts(node)
    opaque = about.kind not in (Kind.PLAIN, Kind.ATTENTION, Kind.OTHER_DEVICE)
    return opaque or bool(about.writes) or (about.probe is not None and about.probe.has_effect)


def is_view(node: fx.Node) -> bool:
    about = facts(node)
    return about.root is not node and about.kind is Kind.PLAIN and launches(node) == 0


def launches(node: fx.Node) -> int:
    probe = facts(node).probe
    return 0 if probe is None else probe.launches


def leaves(node: fx.Node) -> list[Any]:
    """Every argument, with containers and slices opened."""
    found: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return found


def node_symbols(node: fx.Node) -> set[sympy.Symbol]:
    """The symbols in the node's size arguments and in the shapes of its tensors."""
    found = set(symbols_in(leaf.expr for leaf in leaves(node) if isinstance(leaf, Sym)))
    for other in (node, *node.all_input_nodes):
        spec = facts(other).spec
        found |= spec.shape_symbols if spec else set()
    return found


def op_label(node: fx.Node) -> str:
    return str(node.meta.get("label") or getattr(node.target, "__name__", node.target))


def describe(node: fx.Node) -> str:
    target, where = op_label(node), facts(node).where
    return f"`{target}` at {where}" if where else f"`{target}`"


def short_name(source: str) -> str:
    """`L['self']._modules['head']._parameters['weight']` as `self.head.weight`."""
    source = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", source)
    return re.sub(r"\b[LG]\['(\w+)'\]", r"\1", source)
