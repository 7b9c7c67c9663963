"""Decide where each node runs, and order the nodes into as few segments as their dependencies allow."""

import enum
import heapq
import operator
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import sympy
from torch import fx

from cgbackend.passes.padding import RANDOM, Proof
from cgbackend.passes.trace import BOUNDARIES, Kind, Trace, facts, has_effect, is_view, launches, node_symbols

CONTEXT = "its shapes depend on more than the token count"
STATE = "it touches an input that the graph writes"
SHARED_WRITE = "it touches a tensor that is written in another piece"
OVERLAP = "it touches inputs that share storage"
NOT_TENSORS = "it takes or gives Python values"
SMALL = "too little work for a piece of its own"

MIN_LAUNCHES = 3
"""A piece with fewer, and no matrix product, saves less than its copies and its compilation cost."""
_HEAVY = ("mm", "matmul", "linear", "convolution")


class Place(enum.Enum):
    CAPTURED = "captured"
    """Compiled, and under PIECEWISE a graph of its own."""
    COMPILED = "compiled"
    EAGER = "eager"


@dataclass
class Segment:
    place: Place
    nodes: list[fx.Node]
    causes: list[tuple[fx.Node, str]] = field(default_factory=list)
    """Why nodes of this segment are not captured."""


def partition(trace: Trace, proof: Proof | None = None, key: Collection[sympy.Symbol] = ()) -> list[Segment]:
    """With a proof, cut for PIECEWISE graphs that are keyed by the symbols in `key`. Without, cut at attention only."""
    return _Partition(trace, proof, frozenset(key)).run()


def is_item(node: fx.Node) -> bool:
    """It takes one member of another node's tuple."""
    source = node.all_input_nodes[0] if node.target is operator.getitem and node.all_input_nodes else None
    return (
        source is not None and source.op != "placeholder" and facts(source).spec is None and facts(node).probe is None
    )


class _Partition:
    def __init__(self, trace: Trace, proof: Proof | None, key: frozenset[sympy.Symbol]) -> None:
        self.trace, self.proof, self.key = trace, proof, key
        self.written = trace.written_roots()
        self.outputs = set(trace.output_nodes())
        self.places: dict[fx.Node, Place] = {}
        self.causes: dict[fx.Node, str] = {}
        # Views of weights are repeated in each segment that needs them, so that no weight is ever copied.
        self.repeated = {item.node for item in trace.inputs if item.static and item.node not in self.written}
        for node in trace.nodes:
            self.places[node], cause = self.first_place(node)
            if cause:
                self.causes[node] = cause
            weight_view = is_view(node) and not node_symbols(node) and facts(node).spec and node not in self.outputs
            if node.op == "get_attr" or (weight_view and self.repeated.issuperset(node.all_input_nodes)):
                self.repeated.add(node)

    def first_place(self, node: fx.Node) -> tuple[Place, str]:
        about = facts(node)
        if is_item(node):
            return self.places[node.all_input_nodes[0]], ""
        if about.kind is Kind.ATTENTION and about.probe is None:  # flex attention is only fast when compiled
            return Place.COMPILED, about.kind.value
        if about.kind is not Kind.PLAIN:
            return Place.EAGER, about.kind.value
        gives_tensors = about.spec is not None or all(is_item(user) and facts(user).spec for user in node.users)
        if about.probe is None or not gives_tensors or not all(facts(arg).spec for arg in node.all_input_nodes):
            return Place.EAGER, NOT_TENSORS
        if self.proof is None:
            return Place.COMPILED, ""
        if any(root.op == "placeholder" for root in self.touched(node)):
            return Place.COMPILED, STATE
        if not node_symbols(node) <= self.key:
            return Place.COMPILED, CONTEXT
        cause = RANDOM if about.probe.random else self.proof.unsafe.get(node, "")
        return Place.COMPILED if cause else Place.CAPTURED, cause

    def touched(self, node: fx.Node) -> set[fx.Node]:
        """The written storages that the node makes, views, reads or writes."""
        return {facts(other).root for other in (node, *node.all_input_nodes)} & self.written

    def demote(self, node: fx.Node, place: Place, cause: str) -> None:
        producer = node.all_input_nodes[0] if is_item(node) else node
        for member in (producer, *filter(is_item, producer.users)):
            self.places[member] = place
        self.causes.setdefault(producer, cause)

    def run(self) -> list[Segment]:
        segments = self.schedule()
        for step in (self.confine_writes, self.drop_small_graphs, self.confine_writes, self.separate_overlaps):
            while step(segments):
                segments = self.schedule()
        merged: list[Segment] = []
        only = sum(segment.place is not Place.EAGER for segment in segments) == 1
        for segment in segments:
            if (
                segment.place is Place.COMPILED
                and not _alone(segment)
                and _is_small(segment, 1 if only else MIN_LAUNCHES)
            ):
                segment.place = Place.EAGER
            last = merged[-1] if merged else None
            if last and last.place is segment.place is Place.EAGER and not (_alone(last) or _alone(segment)):
                last.nodes += segment.nodes
            else:
                merged.append(segment)
        for segment in merged:
            segment.causes = [(node, self.causes[node]) for node in segment.nodes if node in self.causes]
            segment.nodes = self.with_repeated(segment.nodes)
        return merged

    def confine_writes(self, segments: list[Segment]) -> bool:
        """Values are copied into and out of graphs, so a tensor, its views and its writes share one graph or none."""
        homes: dict[fx.Node, set[int]] = defaultdict(set)
        members: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for index, segment in enumerate(segments):
            for node in segment.nodes:
                for root in {facts(other).root for other in (node, *facts(node).writes)} & self.written:
                    homes[root].add(index)
                    members[root].append(node)
        loose = [node for root in homes if len(homes[root]) > 1 for node in members[root]]
        loose = [node for node in loose if self.places[node] is Place.CAPTURED]
        for node in loose:
            self.demote(node, Place.COMPILED, SHARED_WRITE)
        return bool(loose)

    def drop_small_graphs(self, segments: list[Segment]) -> bool:
        graphs = [segment for segment in segments if segment.place is Place.CAPTURED]
        limit = 1 if all(_is_small(segment, MIN_LAUNCHES) for segment in graphs) else MIN_LAUNCHES
        small = [node for segment in graphs if _is_small(segment, limit) for node in segment.nodes]
        for node in small:
            self.demote(node, Place.COMPILED, SMALL)
        return bool(small)

    def separate_overlaps(self, segments: list[Segment]) -> bool:
        """A piece is compiled for inputs that do not overlap, which matters where it writes one."""
        found = False
        for segment in segments:
            if segment.place is not Place.COMPILED:
                continue
            inside = set(segment.nodes)
            taken = {arg for node in segment.nodes for arg in node.all_input_nodes if arg not in inside}
            for root in {facts(target).root for node in segment.nodes for target in facts(node).writes}:
                if sum(facts(arg).root is root for arg in taken) > 1:
                    found = True
                    for node in segment.nodes:
                        if root in self.touched(node):
                            self.demote(node, Place.EAGER, OVERLAP)
        return found

    def schedule(self) -> list[Segment]:
        segments: list[Segment] = []
        region: list[fx.Node] = []
        for node in self.trace.nodes:
            if node in self.repeated or is_item(node):
                continue
            if facts(node).kind in BOUNDARIES:
                segments += [*self.schedule_region(region), Segment(self.places[node], _with_items(node))]
                region = []
            else:
                region.append(node)
        return segments + self.schedule_region(region)

    def schedule_region(self, region: list[fx.Node]) -> list[Segment]:
        """Stay in one place while any node there is ready. Effects and uses of written tensors keep their order."""
        position = {member: index for index, node in enumerate(region) for member in _with_items(node)}
        waiting, followers = [0] * len(region), defaultdict(list)
        ready: dict[Place, list[int]] = defaultdict(list)
        last_ordered = None
        for index, node in enumerate(region):
            needs = {position[arg] for arg in node.all_input_nodes if arg in position}
            if has_effect(node) or (self.touched(node) - {node} and not is_view(node)):
                needs |= set() if last_ordered is None else {last_ordered}
                last_ordered = index
            waiting[index] = len(needs)
            for need in needs:
                followers[need].append(index)
            if not needs:
                ready[self.places[node]].append(index)
        segments = []
        while any(ready.values()):
            place = min((queue[0], place.value, place) for place, queue in ready.items() if queue)[2]
            segments.append(Segment(place, []))
            while ready[place]:
                index = heapq.heappop(ready[place])
                segments[-1].nodes += _with_items(region[index])
                for follower in followers[index]:
                    waiting[follower] -= 1
                    if not waiting[follower]:
                        heapq.heappush(ready[self.places[region[follower]]], follower)
        return segments

    def with_repeated(self, nodes: list[fx.Node]) -> list[fx.Node]:
        result: dict[fx.Node, None] = {}

        def add(node: fx.Node) -> None:
            for arg in node.all_input_nodes:
                if arg in self.repeated and arg.op != "placeholder" and arg not in result:
                    add(arg)
            result[node] = None

        for node in nodes:
            add(node)
        return list(result)


def _with_items(node: fx.Node) -> list[fx.Node]:
    return [
        node,
        *(member for user in node.users if is_item(user) and user.args[0] is node for member in _with_items(user)),
    ]


def _alone(segment: Segment) -> bool:
    return facts(segment.nodes[0]).kind in BOUNDARIES


def _is_small(segment: Segment, limit: int) -> bool:
    probes = [probe for node in segment.nodes if (probe := facts(node).probe) is not None]
    heavy = any(name.endswith(_HEAVY) for probe in probes for name in probe.names)
    return not heavy and sum(map(launches, segment.nodes)) < limit
