"""Cut a trace that spans several GPUs into parts that each stay on one, with the copies between them.

The work falls into rounds. Each round first makes its copies, and then runs one part for each device that has work.
A copy comes as early as it can, and all else as late, so that few values have to leave their part.
"""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import fx

from cgbackend.passes.partition import is_item
from cgbackend.passes.probe import Unsupported
from cgbackend.passes.trace import Facts, Input, Kind, Trace, describe, facts, has_effect, update
from cgbackend.scope.reasons import Reason


@dataclass
class Part:
    trace: Trace
    """Its inputs are those of the whole trace, and then `takes`."""
    takes: list[fx.Node]
    gives: list[fx.Node]


def gpus_of(trace: Trace) -> set[torch.device]:
    return {spec.device for node in trace.graph.nodes if (spec := facts(node).spec) and spec.device.type == "cuda"}


def split_by_device(trace: Trace) -> list[fx.Node | Part]:
    """The copies and the parts, in the order in which they run. Equal copies are merged in `trace` itself."""
    _merge_copies(trace)
    devices = {node: _device_of(node) for node in trace.nodes}
    rounds = _rounds(trace, devices)
    groups: dict[tuple[int, bool, str], list[fx.Node]] = defaultdict(list)
    for node in trace.nodes:
        groups[rounds[node], not _is_copy(node), str(devices[node])].append(node)
    steps: list[fx.Node | Part] = []
    for (_, is_part, _), nodes in sorted(groups.items()):
        steps += [_part(trace, nodes, devices[nodes[0]])] if is_part else nodes
    return steps


def _is_copy(node: fx.Node) -> bool:
    about = facts(node)
    copies = about.probe is not None and about.probe.names == {"aten::_to_copy"} and len(node.all_input_nodes) == 1
    return about.kind is Kind.OTHER_DEVICE and copies


def _device_of(node: fx.Node) -> torch.device:
    about = facts(node)
    is_simple = about.kind in (Kind.PLAIN, Kind.ATTENTION) or (about.info is not None and about.info.hides_nothing)
    related = (node,) if _is_copy(node) else (node, *filter(is_item, node.users), *node.all_input_nodes)
    devices = [spec.device for each in related if (spec := facts(each).spec)]
    if not (is_simple or _is_copy(node)) or {device.type for device in devices} != {"cuda"}:
        raise Unsupported(Reason.DEVICES, f"{describe(node)} is neither work on one GPU nor a copy to one")
    return devices[0]


def _merge_copies(trace: Trace) -> None:
    """Each layer on another device asks for the mask and the positions anew."""
    kept = {*trace.written_roots(), *(facts(node).root for node in trace.output_nodes())}
    earlier: dict[tuple[fx.Node, object], fx.Node] = {}
    for node in list(trace.nodes):
        about = facts(node)
        if about.writes:
            written = {facts(target).root for target in about.writes}
            earlier = {key: copy for key, copy in earlier.items() if facts(key[0]).root not in written}
        elif _is_copy(node) and node not in kept:
            first = earlier.setdefault((node.all_input_nodes[0], about.spec), node)
            if first is not node:
                for view in [other for other in trace.nodes if facts(other).root is node]:
                    update(view, root=first)
                node.replace_all_uses_with(first)
                trace.graph.erase_node(node)


def _rounds(trace: Trace, devices: dict[fx.Node, torch.device]) -> dict[fx.Node, int]:
    rounds: dict[fx.Node, int] = {}
    followers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node, earlier in _dependencies(trace, devices).items():
        rounds[node] = max((rounds[each] + _is_copy(node) for each in earlier), default=0)
        for each in earlier:
            followers[each].append(node)
    last = {devices[node]: rounds[node] for node in sorted(rounds, key=rounds.__getitem__) if not _is_copy(node)}
    for node in reversed(rounds):
        if not _is_copy(node):
            rounds[node] = min([last[devices[node]], *(rounds[each] - _is_copy(each) for each in followers[node])])
    for node in filter(is_item, rounds):
        rounds[node] = rounds[node.all_input_nodes[0]]
    return rounds


def _dependencies(trace: Trace, devices: dict[fx.Node, torch.device]) -> dict[fx.Node, set[fx.Node]]:
    """For each node, those that must run first: its arguments, and others that use a storage which either writes."""
    found: dict[fx.Node, set[fx.Node]] = {}
    writer: dict[object, fx.Node] = {}
    readers: dict[object, list[fx.Node]] = defaultdict(list)
    for node in trace.nodes:
        read = {facts(arg).root for arg in node.all_input_nodes}
        written: set[object] = {facts(target).root for target in facts(node).writes}
        if has_effect(node) and not written:  # such as a draw from the device's generator
            written.add(devices[node])
        found[node] = {arg for arg in node.all_input_nodes if arg.op != "placeholder"}
        found[node].update(writer[storage] for storage in (*read, *written) if storage in writer)
        for storage in written:
            found[node].update(readers.pop(storage, ()))
            writer[storage] = node
        for storage in read:
            readers[storage].append(node)
    return found


def _part(trace: Trace, nodes: list[fx.Node], device: torch.device) -> Part:
    inside, graph = set(nodes), fx.Graph()
    used = dict.fromkeys(arg for node in nodes for arg in node.all_input_nodes)
    takes = [arg for arg in used if arg not in inside and arg.op != "placeholder"]
    returned = set(trace.output_nodes())
    gives = [node for node in nodes if node in returned or not inside.issuperset(node.users)]
    written_here = {facts(target).root for node in nodes for target in facts(node).writes}
    written_elsewhere = {facts(t).root for node in trace.nodes if node not in inside for t in facts(node).writes}
    shared = [node for node in takes if facts(node).root in written_here]
    shared += [node for node in gives if facts(node).root in written_elsewhere or facts(node).spec is None]
    if shared:  # values leave a part as copies
        raise Unsupported(Reason.DEVICES, f"the result of {describe(shared[0])} cannot leave its part")

    new: dict[fx.Node, fx.Node] = {}
    inputs = []
    for item in (*trace.inputs, *(Input(node, node.name, static=False) for node in takes)):
        new[item.node] = placeholder = graph.placeholder(item.node.name)
        placeholder.meta["facts"] = Facts(placeholder, facts(item.node).spec)
        inputs.append(dataclasses.replace(item, node=placeholder))
    for node in nodes:
        about = facts(node)
        new[node] = graph.node_copy(node, new.__getitem__)
        sharing = (facts(new[arg]).root for arg in node.all_input_nodes if facts(arg).root is about.root)
        update(new[node], root=next(sharing, new[node]), writes=tuple(new[target] for target in about.writes))
    outputs = [new[node] for node in gives]
    return Part(dataclasses.replace(trace, graph=graph, inputs=inputs, outputs=outputs, device=device), takes, gives)
