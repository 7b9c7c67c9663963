"""Dynamo's graph -> a Trace. Nothing in the result refers to Dynamo's tensors, fake or real."""

import dataclasses
import operator
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from cgbackend import _torch
from cgbackend.ops import registry
from cgbackend.ops.registry import OpInfo
from cgbackend.passes.devices import gpus_of, split_by_device
from cgbackend.passes.floats import is_number, replace_floats
from cgbackend.passes.host_numbers import move_numbers_to_host
from cgbackend.passes.host_scalars import move_host_scalars
from cgbackend.passes.operators import mend_operators
from cgbackend.passes.probe import SDPA, Probe, Unsupported, call_target, probe
from cgbackend.passes.rebinding import idle_rebindings
from cgbackend.passes.shapes import Size, Spec, Sym, plain, python_text, substitute, symbols_in
from cgbackend.passes.subclasses import open_subclasses
from cgbackend.passes.trace import Facts, Input, Kind, Trace, View, describe, facts, leaves, short_name, update
from cgbackend.scope import sources
from cgbackend.scope.reasons import Reason

FLEX = "flex_attention"
_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NAMED = OpInfo(filler_safe=False)  # a Triton kernel or an op in `splitting_ops`, about which nothing else was said


def lower(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    splitting_ops: Collection[str] = (),
    axes: Sequence[tuple[int, int, Size]] = (),
    may_span_gpus: bool = False,
) -> Trace:
    """Raises Unsupported for a graph that must run whole.

    Each of `axes` is (input, axis, size): the caller knows that axis to be a symbol of its own, or one more than it.
    """
    for module in gm.modules():  # these run as they are if the graph is not cut, as do higher-order ops' bodies
        if isinstance(module, fx.GraphModule) and mend_operators(module.graph):
            module.recompile()
    if _needs_gradients(gm.graph):
        raise Unsupported(Reason.GRADIENTS)
    replace_floats(gm)
    opened = open_subclasses(gm, example_inputs)
    trace = _Lowering(gm, opened.graph, splitting_ops, may_span_gpus).run(opened.example_inputs, axes)
    if len(gpus_of(trace)) > 1:
        split_by_device(trace.copy())  # only to see that it can be
    trace.inner = opened.inner
    return trace


def _needs_gradients(graph: fx.Graph) -> bool:
    """Autograd history is made here, and does not merely come in with an input."""
    given = {id(_torch.example(node)) for node in graph.find_nodes(op="placeholder")}
    made = (t for node in graph.nodes for t in _tensors(_torch.example(node)))
    return any(t.grad_fn is not None and (id(t) not in given or t._version) for t in made)


def _pinned(conditions: Sequence[sympy.Basic]) -> dict[sympy.Symbol, Size]:
    """The sizes that a condition fixes. Where sizes may be 1, torch leaves some a symbol and makes others a number."""
    pairs = (pair for each in conditions if isinstance(each, sympy.Eq) for pair in (each.args, each.args[::-1]))
    return {symbol: int(value) for symbol, value in pairs if symbol.is_Symbol and value.is_Integer}


class _Lowering:
    def __init__(
        self, gm: fx.GraphModule, graph: fx.Graph, splitting_ops: Collection[str], may_span_gpus: bool
    ) -> None:
        """`graph` is that of `gm`, or a rewritten copy."""
        self.gm, self.graph, self.splitting_ops = gm, graph, splitting_ops
        self.renames: dict[sympy.Symbol, Size] = {}
        self.fake_mode: Any = _torch.fake_mode_of(graph)
        if self.fake_mode is None:
            raise Unsupported(Reason.NO_TENSORS)
        self.trace = Trace(fx.Graph(), [], [], {}, {}, [], self.find_device(may_span_gpus))
        self.new: dict[fx.Node, Any] = {}
        """What stands for each of Dynamo's nodes. For an op that works in place, that is its argument."""
        self.created: dict[fx.Node, fx.Node] = {}
        self.twin_roots: dict[fx.Node, fx.Node] = {}
        """For the storages of a block that is copied, those of its latest copy."""
        self.fakes: dict[fx.Node, Any] = {}
        self.probes: dict[Any, Probe | None] = {}
        self.scope: tuple[tuple[Any, ...], ...] = ()
        self.grad, self.inference_depth = torch.is_grad_enabled(), 0
        self.in_inference: set[bool] = set()
        self.calling_line = sources.calling_line()

    def find_device(self, may_span_gpus: bool) -> torch.device:
        tensors = [t for node in self.graph.nodes for t in _tensors(_torch.example(node))]
        if not all(map(_torch.is_plain, tensors)):
            raise Unsupported(Reason.NOT_DENSE)
        devices = {tensor.device for tensor in tensors} - {torch.device("cpu")}
        if (len(devices) > 1 and not may_span_gpus) or any(device.type != "cuda" for device in devices):
            raise Unsupported(Reason.DEVICES, ", ".join(map(str, devices)))
        return min(devices, key=str, default=torch.device("cpu"))

    def run(self, example_inputs: Sequence[Any], axes: Sequence[tuple[int, int, Size]]) -> Trace:
        trace = self.trace
        conditions, hints = _torch.size_facts(self.fake_mode)
        placeholders = self.graph.find_nodes(op="placeholder")
        for index, axis, size in axes:
            old = plain(_torch.example(placeholders[index]).shape[axis])
            if isinstance(old, sympy.Symbol) and old not in self.renames:
                extra, symbol = size.as_coeff_Add()
                self.renames[old], hints[symbol] = size, hints[old] - extra
                trace.symbols.setdefault(symbol, f"a[{index}].size({axis}) - {extra}")
        self.renames = _pinned(conditions) | self.renames
        self.add_inputs(example_inputs, hints)
        trace.hints = {symbol: int(hints[symbol]) for symbol in trace.symbols}
        conditions = [substitute(condition, self.renames) for condition in conditions]
        trace.conditions = [c for c in conditions if not c.free_symbols.isdisjoint(trace.symbols)]
        idle = idle_rebindings(self.graph, example_inputs)
        trace.rebindings = list(idle.values())
        self.new |= {each: None for node in idle for each in (node, *node.users)}
        for node in self.graph.nodes:
            if node.op == "output":
                self.add_outputs(node.args[0])
            elif node not in self.new and not self.changes_scope(node):
                origin = _torch.copy_origin(node)
                self.new[node] = self.add(node) if origin is None else self.add_copy(node, origin)
        if idle and any(facts(node).runs_user_code for node in trace.nodes):  # which could tell when it is made
            raise Unsupported(Reason.REBOUND, self.source_line(next(iter(idle))))
        if self.scope or self.inference_depth or self.grad != torch.is_grad_enabled() or len(self.in_inference) > 1:
            raise Unsupported(Reason.GLOBAL_MODE)
        trace.inference = True in self.in_inference
        floats = [item.node for old, item in zip(placeholders, trace.inputs, strict=True) if _torch.wraps_scalar(old)]
        if floats and len(gpus_of(trace)) <= 1:
            move_numbers_to_host(trace, floats, {node for node, value in self.fakes.items() if is_number(value)})
        trace.remove_dead_nodes()
        if len(gpus_of(trace)) <= 1:
            move_host_scalars(trace)
        return trace

    def size(self, value: Any) -> Size:
        return value if isinstance(value, int) else substitute(plain(_torch.sympy_expr(value)), self.renames)

    def is_known(self, sizes: Sequence[Size]) -> bool:
        return all(s in self.trace.symbols for s in symbols_in(sizes)) and None not in map(python_text, sizes)

    def spec(self, value: Any) -> Spec | None:
        if not isinstance(value, Tensor):
            return None
        spec = Spec(
            tuple(map(self.size, value.shape)), tuple(map(self.size, value.stride())), value.dtype, value.device
        )
        return spec if self.is_known((*spec.shape, *spec.strides)) else None

    def scalar(self, value: Any) -> Any:
        """A number that follows from sizes alone, as a constant or a Sym. None for anything else."""
        if isinstance(value, torch.SymInt) and self.is_known([size := self.size(value)]):
            return size if isinstance(size, int) else Sym(size)
        return value if type(value) in (bool, int, float) else None

    def add_inputs(self, example_inputs: Sequence[Any], known: Collection[sympy.Symbol]) -> None:
        nodes = self.graph.find_nodes(op="placeholder")
        readers: list[tuple[Any, str]] = []
        for index, value in enumerate(map(_torch.example, nodes)):
            if isinstance(value, torch.SymInt):
                readers.insert(0, (value, f"a[{index}]"))
            elif isinstance(value, Tensor):
                readers += [(size, f"a[{index}].size({d})") for d, size in enumerate(value.shape)]
                readers += [(size, f"a[{index}].stride({d})") for d, size in enumerate(value.stride())]
        for value, text in readers:
            symbol = plain(value)
            if isinstance(symbol, sympy.Symbol) and symbol in known and symbol not in self.renames:
                self.trace.symbols.setdefault(symbol, text)
        for old, real in zip(nodes, example_inputs, strict=True):
            node, value = self.trace.graph.placeholder(old.name), _torch.example(old)
            node.meta["facts"] = Facts(node, self.spec(value))
            self.trace.inputs.append(
                Input(node, short_name(_torch.source_name(old)), _torch.is_static_input(old, real))
            )
            scalar = self.scalar(value)
            self.new[old], self.fakes[node] = node if scalar is None else scalar, value

    def changes_scope(self, node: fx.Node) -> bool:
        target = node.target
        if target is _torch.AUTOCAST_ENTER:
            self.scope += (tuple(node.args[:3]),)
        elif target is _torch.AUTOCAST_EXIT:
            self.scope = self.scope[:-1]
        elif target is _torch.SET_GRAD:
            self.grad = bool(node.args[0])
        elif target is _torch.INFERENCE_ENTER and node.args[0]:
            self.inference_depth += 1
        elif target is _torch.INFERENCE_EXIT:
            self.inference_depth -= 1
        else:
            return target in _torch.NO_EFFECT
        return True

    def add(self, old: fx.Node) -> Any:
        value = _torch.example(old)
        if isinstance(value, torch.SymInt) and not _is_foreign(old) and (scalar := self.scalar(value)) is not None:
            return scalar
        args: Any
        args, kwargs = fx.node.map_arg((old.args, old.kwargs), self.new.__getitem__)
        if old.target is operator.getitem and isinstance(args[0], tuple):  # of a shape
            return args[0][args[1]]
        if old.target is torch.cuda.get_device_capability:  # a trace is for one device
            return torch.cuda.get_device_capability(*args, **kwargs)
        if old.target == "requires_grad_" and not self.grad and facts(args[0]).root.op != "placeholder":
            return args[0]  # gradient checkpointing asks for this, and with gradients off it changes no value
        if isinstance(value, torch.Size) and None not in (sizes := tuple(map(self.scalar, value))):
            return sizes
        node = self.created[old] = self.trace.graph.create_node(old.op, old.target, args, kwargs, old.name)
        node.meta["facts"] = Facts(node, self.spec(value), scope=self.scope, where=self.source_line(old))
        self.fakes[node] = value
        if old.op == "get_attr" and isinstance(body := operator.attrgetter(str(old.target))(self.gm), fx.GraphModule):
            self.trace.modules[str(old.target)] = body
        elif old.op in ("get_attr", "call_module"):
            raise Unsupported(Reason.OWN_STATE, describe(node))
        elif old.target is operator.getitem and isinstance(self.fakes[args[0]], list | tuple):
            return self.add_item(node, args[0], args[1])
        elif not _tensors(value) and not self.tensor_args(node) and not _is_foreign(old):
            # Arithmetic on sizes may give a plain number, as `not (a == b)` does.
            is_scalar = isinstance(value, _SCALARS) or getattr(old.target, "__module__", None) in ("_operator", "math")
            if not is_scalar and old.target not in _torch.host_calls():
                raise Unsupported(Reason.NOT_AN_OP, describe(node))
            # A scalar that nothing uses may go. One that came from a tensor has marked its source already.
            update(node, kind=Kind.PLAIN if is_scalar else Kind.HOST)
        else:
            self.in_inference.add(self.inference_depth > 0)
            return self.add_op(old, node)
        return node

    def add_copy(self, old: fx.Node, origin: fx.Node) -> Any:
        """For a node of a block that was copied. What holds for its origin holds for it, with its own arguments."""
        ours, theirs = ([self.new[leaf] for leaf in leaves(n) if isinstance(leaf, fx.Node)] for n in (old, origin))
        twins = {their: our for their, our in zip(theirs, ours, strict=True) if isinstance(their, fx.Node)}
        if first := self.created.get(origin):
            args: Any
            args, kwargs = fx.node.map_arg((old.args, old.kwargs), self.new.__getitem__)
            node, about = self.trace.graph.create_node(old.op, old.target, args, kwargs, old.name), facts(first)
            self.twin_roots |= {facts(their).root: facts(our).root for their, our in twins.items()} | {first: node}
            writes = tuple(twins[target] for target in about.writes)
            node.meta = first.meta | {
                "facts": dataclasses.replace(about, root=self.twin_roots[about.root], writes=writes)
            }
            twins[first], self.fakes[node] = node, _torch.example(old)
        result = self.new[origin]
        return twins[result] if isinstance(result, fx.Node) else result

    def source_line(self, node: fx.Node) -> str:
        frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
        if line := sources.model_line([(path, int(line)) for path, line in frames]):
            return line
        # The model is made of torch's own modules, so the user's only line is the one that calls it.
        classes = [getattr(kind, "__name__", kind) for _, kind in node.meta.get("nn_module_stack", {}).values()]
        return f"{self.calling_line}, in its {classes[-1]}" if classes else self.calling_line

    def tensor_args(self, node: fx.Node) -> list[fx.Node]:
        return [arg for arg in node.all_input_nodes if _tensors(self.fakes[arg])]

    def add_item(self, node: fx.Node, source: fx.Node, index: Any) -> fx.Node:
        about, value = facts(source), self.fakes[node]
        if about.probe is None or not isinstance(index, int) or len(about.probe.aliases) != len(self.fakes[source]):
            update(node, root=about.root)
        elif isinstance(value, Tensor) and (alias := about.probe.aliases[index]) is not None:
            update(node, root=facts(self.tensor_args(source)[alias]).root)
        return node

    def add_op(self, old: fx.Node, node: fx.Node) -> fx.Node:
        tensors, value = self.tensor_args(node), self.fakes[node]
        if _torch.is_rebinding(node):
            raise Unsupported(Reason.REBOUND, describe(node))
        if node.target is registry.call_split_op:
            declared = registry.SPLIT_OPS[str(node.args[0])]
            node.meta["label"] = declared.name
            writes = declared.written(node.args[1:], node.kwargs, lambda arg: facts(arg).root.op == "placeholder")
            update(node, kind=Kind.DECLARED, info=declared.info, writes=tuple(writes))
            return node
        if isinstance(node.target, _torch.HigherOrderOperator) and node.target.name() == FLEX:
            update(node, kind=Kind.ATTENTION)
            return node
        if _torch.is_triton_launch(node.target):
            return self.add_triton_launch(old, node)
        seen = self.probe(old, node, tensors)
        if seen is None:  # assume the worst
            shared = (arg for arg in tensors for t in _tensors(value) if _shares(t, self.fakes[arg]))
            root = facts(next(shared, node)).root
            update(node, kind=Kind.UNDECLARED, writes=tuple(tensors), root=root)
            return node
        kind, info = self.classify(node, seen, tensors)
        update(node, kind=kind, info=info, probe=seen, writes=tuple(tensors[index] for index in seen.writes))
        if isinstance(value, Tensor) and (alias := seen.aliases[0]) is not None:
            result = seen.results[0]
            update(node, root=facts(tensors[alias]).root)
            if result is not None and result.id < len(tensors):  # an in-place op, or one with nothing to do
                return tensors[result.id]
        return node

    def add_triton_launch(self, old: fx.Node, node: fx.Node) -> fx.Node:
        """A kernel keeps nothing on the host, so it may be captured. What it does with filler is unknown."""
        launch: Any = fx.node.map_arg(old.kwargs, _torch.example)
        arguments: Any = node.kwargs["kwargs"]
        with _torch.keeping_no_guards(self.fake_mode):
            written = [arguments.get(name) for name in _torch.written_by_triton(launch)]
        writes = tuple(arg for arg in self.tensor_args(node) if arg in written)
        update(node, kind=Kind.DECLARED, info=_NAMED, writes=writes)
        return node

    def probe(self, old: fx.Node, node: fx.Node, tensors: list[fx.Node]) -> Probe | None:
        fakes = [self.fakes[arg] for arg in tensors]
        if isinstance(node.target, _torch.HigherOrderOperator) or not all(isinstance(t, Tensor) for t in fakes):
            return None
        if _is_replaced_method(node):
            return None
        storages = [fake.untyped_storage() for fake in fakes]
        about = {arg: (i, facts(arg).spec or arg, storages.index(storages[i])) for i, arg in enumerate(tensors)}
        shape = repr(fx.node.map_arg((node.args, node.kwargs), lambda arg: None))
        key = (node.target, self.scope, shape, *(about.get(a, a) for a in leaves(node) if isinstance(a, fx.Node)))
        if key not in self.probes:
            # Through the new nodes, since two of Dynamo's may have become one.
            def fake(arg: fx.Node) -> Any:
                new = self.new[arg]
                if isinstance(new, fx.Node):
                    return self.fakes[new]
                return _torch.example(arg) if isinstance(new, Sym | tuple) else new

            args, kwargs = fx.node.map_arg((old.args, old.kwargs), fake)
            run = _runner(old, args, kwargs, self.scope)
            try:
                self.probes[key] = probe(run, fakes, self.size, self.fake_mode)
            except Unsupported as error:
                raise Unsupported(str(error), describe(node)) from None
            except Exception:
                self.probes[key] = None
        return self.probes[key]

    def classify(self, node: fx.Node, seen: Probe, tensors: list[fx.Node]) -> tuple[Kind, OpInfo | None]:
        names = seen.names | ({_torch.op_name(node.target)} if _is_op(node.target) else set())  # type: ignore[arg-type]
        results = _tensors(self.fakes[node])
        if names <= registry.STATELESS_OPS and names:
            return (Kind.HOST_READ, None) if None in map(self.spec, results) else (Kind.DECLARED, registry.STATELESS)
        for name in sorted(names):
            if name in registry.OPS or (name in self.splitting_ops and name != SDPA) or _torch.is_triton_op(name):
                return Kind.DECLARED, registry.OPS.get(name, _NAMED)
        namespaces = {name.split("::")[0] for name in seen.names}
        if namespaces & registry.COLLECTIVE_NAMESPACES:
            return Kind.COLLECTIVE, None
        if namespaces - registry.NATIVE_NAMESPACES:
            return Kind.UNDECLARED, None
        if seen.reads_host or None in map(self.spec, results):
            return Kind.HOST_READ, None
        devices = {tensor.device for tensor in results + [self.fakes[arg] for arg in tensors]}
        if len(devices) > 1 or any(device.type != self.trace.device.type for device in devices):
            return Kind.OTHER_DEVICE, None
        return Kind.ATTENTION if any("scaled_dot_product" in name for name in names) else Kind.PLAIN, None

    def add_outputs(self, outputs: Any) -> None:
        values = [self.new[out] if isinstance(out, fx.Node) else out for out in outputs]
        nodes = {value for value in values if isinstance(value, fx.Node) and isinstance(self.fakes[value], Tensor)}
        sharing = Counter(facts(node).root for node in nodes)
        views = {}
        for node in nodes:
            root, spec = facts(node).root, facts(node).spec
            if root is not node and (root.op == "placeholder" or sharing[root] > 1):
                base = facts(root).spec
                if spec is None or base is None or spec.dtype != base.dtype:
                    raise Unsupported(Reason.SHARED_OUTPUTS, describe(node))
                start, first = (self.size(self.fakes[n].storage_offset()) for n in (node, root))
                if not self.is_known([offset := plain(start - first)]):
                    raise Unsupported(Reason.SHARED_OUTPUTS, describe(node))
                views[node] = View(root, spec, offset)
        self.trace.outputs = [views.get(value, value) if isinstance(value, fx.Node) else value for value in values]


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in _torch.tree_leaves(value) if isinstance(leaf, Tensor)]


def _shares(tensor: Tensor, others: Any) -> bool:
    return any(tensor.untyped_storage() is other.untyped_storage() for other in _tensors(others))


def _is_op(target: Any) -> bool:
    return isinstance(target, _torch.OpOverload | _torch.OpOverloadPacket)


def _is_replaced_method(node: fx.Node) -> bool:
    """Compiled code is cached by the method's name, so one that the user has replaced must stay out of it."""
    method = getattr(Tensor, str(node.target), None) if node.op == "call_method" else None
    module = getattr(method, "__globals__", {}).get("__name__", "torch")
    return module.partition(".")[0] not in ("torch", "cgbackend")


def _is_foreign(node: fx.Node) -> bool:
    target: Any = node.target
    native = not _is_op(target) or _torch.op_name(target).split("::")[0] in registry.NATIVE_NAMESPACES
    return not native or target is registry.call_split_op or isinstance(target, _torch.HigherOrderOperator)


def _runner(node: fx.Node, args: Any, kwargs: Any, scope: tuple[tuple[Any, ...], ...]) -> Any:
    def run(scope: tuple[tuple[Any, ...], ...] = scope) -> Any:
        if scope:
            device_type, dtype, enabled = scope[0]
            with torch.autocast(device_type, dtype, enabled, cache_enabled=False):
                return run(scope[1:])
        return call_target(node, args, kwargs)

    return run
