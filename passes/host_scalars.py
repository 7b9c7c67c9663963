"""Move a CUDA graph's 0-d CPU tensors to the device, where they only take part in its arithmetic.

A kernel takes such a tensor by value, which a capture would freeze. On the device it is read at each replay.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, fx

from cgbackend.passes.probe import Call, Value
from cgbackend.passes.trace import Facts, Kind, Trace, facts, update

_FACTORIES = (torch.tensor, torch.as_tensor, torch.scalar_tensor, torch.full, torch.ones, torch.zeros)
_ALSO_POINTWISE = {"aten::_to_copy", "aten::copy_", "aten::where", "aten::rsub", "aten::floor_divide"}
_READS_ON_HOST = {"aten::masked_fill", "aten::masked_fill_"}
"""These call `item()` on their value."""
_ARITHMETIC = {"add", "sub", "mul", "div"}
"""With 16-bit floats, CUDA keeps a CPU scalar in float32 for these, but would round one on the device first."""


def move_host_scalars(trace: Trace) -> None:
    inputs = {item.node for item in trace.inputs if _is_host_scalar(item.node)}
    written = trace.written_roots()
    if trace.device.type != "cuda" or any(root.op == "placeholder" and _is_on_host(root) for root in written):
        return  # a scalar might share storage with an input that changes in mid-step
    moved, users = _find_movable(trace, inputs, written | {facts(node).root for node in trace.output_nodes()})
    uploads: dict[fx.Node, fx.Node] = {}
    start = next(trace.nodes, None)
    for node in list(trace.nodes):
        about = facts(node)
        if about.runs_user_code:
            uploads, start = {}, node.next  # the user's op may have changed a scalar that it was not given
        if node not in moved and node not in users:
            continue
        update(node, kind=Kind.PLAIN)
        if node in users:
            _keep_precision(node)
        else:
            update(node, spec=_on_device(node, trace.device))
            if not node.all_input_nodes:
                node.update_kwarg("device", trace.device)
        for source in [arg for arg in node.all_input_nodes if arg in inputs]:
            if source not in uploads:
                uploads[source] = _add_upload(trace, source, start)
            node.replace_input_with(source, uploads[source])
        if about.root in inputs:
            update(node, root=facts(node.all_input_nodes[0]).root)
    # A FULL graph reads an input that is not static from a buffer on the device, which each replay fills.
    copied = {node.args[0] for node in trace.nodes if facts(node).kind is Kind.UPLOAD}
    trace.inputs = [dataclasses.replace(item, static=False) if item.node in copied else item for item in trace.inputs]


def _find_movable(trace: Trace, inputs: set[fx.Node], exposed: set[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
    """The nodes that compute scalars on the host for the device alone, and the device's nodes that use any scalar."""
    moved, users = set(), set()
    for node in trace.nodes:
        about = facts(node)
        if about.kind is not Kind.OTHER_DEVICE or about.probe is None or about.spec is None or about.probe.random:
            continue
        calls = about.probe.calls
        if about.spec.device == trace.device:
            # On the device `to()` has nothing to copy, which would show if its result were written or returned.
            needs_copy = node in exposed and calls[-1].name == "aten::_to_copy"
            if all(map(_is_pointwise, calls)) and not needs_copy:
                users.add(node)
        elif _is_host_scalar(node) and about.root not in exposed:
            follows_inputs = all(_is_pointwise(call) and call.args.get("device") is None for call in calls)
            if follows_inputs if node.all_input_nodes else node.target in _FACTORIES:
                moved.add(node)
    while True:
        stuck = {node for node in moved if not (moved | users).issuperset(node.users)}
        for node in moved | users:
            if any(_is_on_host(arg) and arg not in moved and arg not in inputs for arg in node.all_input_nodes):
                stuck.add(node)
        if not stuck:
            return moved, users
        moved, users = moved - stuck, users - stuck


def _is_on_host(node: fx.Node) -> bool:
    spec = facts(node).spec
    return spec is None or spec.device.type == "cpu"


def _is_host_scalar(node: fx.Node) -> bool:
    spec = facts(node).spec
    return spec is not None and spec.device.type == "cpu" and not spec.shape


def _is_pointwise(call: Call) -> bool:
    known = torch.Tag.pointwise in call.op.tags or call.op.is_view or call.name in _ALSO_POINTWISE
    return known and call.name not in _READS_ON_HOST


def _on_device(node: fx.Node, device: torch.device) -> Any:
    spec = facts(node).spec
    assert spec is not None
    return dataclasses.replace(spec, device=device)


def _add_upload(trace: Trace, source: fx.Node, before: fx.Node | None) -> fx.Node:
    with trace.graph.inserting_before(before):
        node = trace.graph.call_function(upload, (source, trace.device))
    node.meta["facts"] = Facts(node, _on_device(source, trace.device), Kind.UPLOAD)
    return node


def _keep_precision(node: fx.Node) -> None:
    about = facts(node)
    assert about.probe is not None
    assert about.spec is not None
    call, dtype = about.probe.calls[0], about.spec.dtype
    name, operands = call.name.removeprefix("aten::"), node.all_input_nodes
    if len(about.probe.calls) > 1 or name.removesuffix("_") not in _ARITHMETIC or len(operands) != 2:
        return
    values = [call.args["self"], call.args["other"]]
    in_order = all(isinstance(value, Value) and value.id == index for index, value in enumerate(values))
    if dtype in (torch.float16, torch.bfloat16) and in_order and any(value.dtype != dtype for value in values):
        options = {key: value for key, value in call.args.items() if key in ("alpha", "rounding_mode")}
        node.op, node.target, node.args, node.kwargs = "call_function", in_float32, (name, dtype, *operands), options
        node.meta["label"] = name


def upload(scalar: Tensor, device: torch.device) -> Tensor:
    """A fill takes its value along, so unlike a copy it does not wait. Under FULL the scalar is on the device."""
    if not scalar.is_cpu:
        return scalar
    return torch.full((), scalar.item(), dtype=scalar.dtype, device=device)


def in_float32(name: str, dtype: torch.dtype, first: Tensor, second: Tensor, **options: Any) -> Tensor:
    result = getattr(torch, name.removesuffix("_"))(first.float(), second.float(), **options)
    return first.copy_(result) if name.endswith("_") else result.to(dtype)
