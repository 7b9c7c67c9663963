"""Give a block the nodes, writes and checks of an equal one that Dynamo has traced."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo import variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.base import MutationType
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._guards import Source

from cgbackend._torch.blocks.likeness import Likeness, Pairs, Unlike, fake_of, layout, require
from cgbackend._torch.blocks.recording import Recording, is_whole_number
from cgbackend._torch.dynamo import _is_new
from cgbackend._torch.guards import thread_settings, value_at

_MEMBER = re.compile(r"\._modules\[.*\['?\d+'?\]+$|\._modules\['\d+'\]$")
"""The end of the path to a member of a ModuleList or a Sequential."""
_ORIGIN = "cgbackend_copy_of"
_SIZES = (torch.SymInt, torch.Size)


def copy_origin(node: fx.Node) -> fx.Node | None:
    """The node that this one is a copy of. The two share an example value, unless a block returns or keeps it."""
    return node.meta.get(_ORIGIN)


class _Template(NamedTuple):
    block: Recording
    witness: Recording
    """An earlier block that went the same way. Whatever it touched, `block` may have reached by a shared path."""


class Blocks:
    """For the length of one trace."""

    def __init__(self) -> None:
        self.clock = itertools.count()
        self._start(None)

    def _start(self, output: Any) -> None:
        self.output = output
        self.open: Recording | None = None
        self.recorded: list[Recording] = []
        self.templates: list[_Template] = []
        self.changes: list[tuple[int, Any]] = []
        """With the time, each list, cell, global or other variable that has been changed, but for plain objects."""
        self.settings: Any = None
        self.renames: list[dict[str, str]] = []
        """For each copy, the paths to its own objects by those of its template."""

    def copies_of(self, texts: Collection[str]) -> list[str]:
        """For each expression about a template's own objects, the same about each copy's, unless that is among them."""
        found: dict[str, None] = {}
        about: dict[re.Pattern[str], list[list[str]]] = {}
        for paths in self.renames:
            pattern = _any_of(paths)
            if pattern not in about:
                about[pattern] = [parts for parts in map(pattern.split, texts) if len(parts) > 1]
            found |= dict.fromkeys("".join(paths.get(part, part) for part in parts) for parts in about[pattern])
        known = set(texts)
        return [text for text in found if text not in known]

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """The caller holds the compile lock."""
        hooks = [
            (variables.UnspecializedNNModuleVariable, "call_function", self._call_module),
            (InstructionTranslatorBase, "step", self._step),
            (SideEffects, "store_attr", self._store_attribute),
            (SideEffects, "mutation", self._change),
            (MutationType, "__init__", self._make_mutable),
        ]
        value = property(self._read_constant, lambda constant, new: vars(constant).update(value=new))
        with contextlib.ExitStack() as stack:
            for owner, name, hook in hooks:
                stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), hook)))
            stack.enter_context(mock.patch.object(variables.ConstantVariable, "value", value, create=True))
            yield

    def _read_constant(self, constant: Any) -> Any:
        if self.open is not None:
            self.open.note_read(constant)
        return constant.__dict__["value"]

    def _step(self, step: Callable[[Any], bool], frame: Any) -> bool:
        return step(frame) if self.open is None else self.open.step(step, frame)

    def _make_mutable(self, init: Callable[..., None], kind: Any, *args: Any, **kwargs: Any) -> None:
        init(kind, *args, **kwargs)
        kind.birth = next(self.clock)

    def _change(self, change: Callable[..., None], effects: Any, variable: Any) -> None:
        is_loop = self.open is None and "Iterator" in type(variable).__name__  # the one over the layers
        if not is_loop:
            self.changes.append((next(self.clock), variable))
        change(effects, variable)

    def _store_attribute(
        self, store: Callable[..., None], effects: Any, owner: Any, name: str, *args: Any, **kwargs: Any
    ) -> None:
        if not _is_object(owner):
            self.changes.append((next(self.clock), owner))
        elif self.open is not None and _is_older(owner, self.open):
            self.open.writes[owner, name] = (args or tuple(kwargs.values()))[:2]
        store(effects, owner, name, *args, **kwargs)

    def _call_module(self, call: Callable[..., Any], module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        output = tx.output
        if output is not self.output:  # Dynamo may start a trace over
            self._start(output)
        is_member = module.source is not None and _MEMBER.search(module.source.name)
        if self.open or not is_member or not output.is_root_tracer() or torch.is_grad_enabled():
            return call(module, tx, args, kwargs)
        self._forget_if_settings_changed()
        arguments = dict(enumerate(args)) | kwargs
        for template in reversed(self.templates):
            if type(template.block.module.value) is type(module.value):
                try:
                    copy = _Copy(template, tx, module, arguments, self.changes)
                except Unlike:
                    continue
                self.renames.append({old.name: new.name for old, new in copy.like.roots.items()})
                return copy.make()
        return self._record(call, module, tx, arguments)

    def _forget_if_settings_changed(self) -> None:
        """The lengths are those of the other things that a block can leave behind."""
        output, sizes = self.output, self.output.shape_env
        left = output.root_tx.debug_locals, output.side_effects.tensor_hooks, output.random_calls
        now = thread_settings(), [len(each) for each in left], len(sizes.var_to_range) - len(sizes.backed_var_to_val)
        if now != self.settings:
            self.settings, self.recorded, self.templates = now, [], []

    def _record(self, call: Callable[..., Any], module: Any, tx: Any, arguments: dict[Any, Any]) -> Any:
        witnesses, numbered = [], set()
        for earlier in self.recorded:
            with contextlib.suppress(Unlike):
                like = Likeness(self.output.side_effects)
                like.pair_objects(earlier.module.value, module.value)
                witnesses.append(earlier)
                numbered |= like.numbers
        block = Recording(module, arguments, numbered, next(self.clock))
        block.writes_before = {
            each: dict(writes) for each, writes in self.output.side_effects.store_attr_mutations.items()
        }
        given = dict(arguments)
        for key, variable in arguments.items() if witnesses else ():
            if is_whole_number(variable):
                given[key] = block.follow(key, variable)
        last_node, self.open = next(reversed(self.output.graph.nodes), None), block
        try:
            args = [variable for key, variable in given.items() if isinstance(key, int)]
            block.result = call(module, tx, args, {key: each for key, each in given.items() if isinstance(key, str)})
        finally:
            self.open = None
        _take_nodes(block, self.output.graph, last_node)
        self.recorded.append(block)
        witness = next((each for each in reversed(witnesses) if each.path == block.path), None)
        writes = self.output.side_effects.store_attr_mutations
        if witness is not None and block.has_followed_all(self.output.guards) and _can_be_copied(block, writes):
            self.templates.append(_Template(block, witness))
        self._forget_if_settings_changed()
        return block.result


def _around(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: hook(original, *args, **kwargs)


def _any_of(paths: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(paths, key=len, reverse=True)))})(?!\\w)")


def _is_older(variable: Any, block: Recording) -> bool:
    return not _is_new(variable) or getattr(variable.mutation_type, "birth", -1) < block.start


def _take_nodes(block: Recording, graph: fx.Graph, last_before: fx.Node | None) -> None:
    """Dynamo puts each new input among the first nodes."""
    added = itertools.takewhile(
        lambda node: node is not last_before and node.op != "placeholder", reversed(graph.nodes)
    )
    block.nodes = list(added)[::-1]
    block.graph_inputs = [(node.meta["grapharg"].source, node) for node in graph.find_nodes(op="placeholder")]
    inside = set(block.nodes)
    taken = [node for each in block.nodes for node in each.all_input_nodes if node not in inside]
    block.inputs = {node: layout(fake_of(node)) if isinstance(fake_of(node), Tensor) else None for node in taken}


def _can_be_copied(block: Recording, writes: dict[Any, Any]) -> bool:
    """`writes` has the variables whose attributes the trace has set."""
    names = [node.target if node.op == "call_method" else getattr(node.target, "__name__", "") for node in block.nodes]
    if not block.nodes or not block.is_sealed or any(map(_reshapes_in_place, names)):
        return False
    given = {fake_of(node).untyped_storage(): fake_of(node) for node, kept in block.inputs.items() if kept}
    made: dict[Any, Tensor] = {}

    def can_leave(variable: Any) -> bool:
        if any(variable.unwrap() is each.unwrap() for each in block.arguments.values()):
            return True
        block.note_read(variable)
        kind = type(variable := variable.realize())
        if kind is variables.TupleVariable:
            return all(map(can_leave, variable.items))
        if kind is not variables.TensorVariable or variable.proxy.node not in block.nodes:
            return kind in (variables.ConstantVariable, variables.SymNodeVariable, variables.TensorVariable)
        # It is the one tensor in new memory that leaves the block, or an input that was written in place.
        fake = fake_of(variable.proxy.node)
        storage, block.outputs[variable.proxy.node] = fake.untyped_storage(), layout(fake)
        is_whole = given.get(storage, made.setdefault(storage, fake)) is fake
        return is_whole and layout(fake)[1][-1] == 0 and variable not in writes

    return all(map(can_leave, [block.result, *(write[0] for write in block.writes.values())]))


def _reshapes_in_place(name: Any) -> bool:
    ops = getattr(torch.ops.aten, name.partition(".")[0], None) if re.match(r"[a-z]\w*_($|\.)", name) else None
    return ops is not None and any(torch.Tag.inplace_view in getattr(ops, each).tags for each in ops.overloads())


class _Copy:
    """Making one raises Unlike if the template does not hold for the call. Only `make` adds anything that runs."""

    def __init__(
        self, template: _Template, tx: Any, module: Any, arguments: dict[Any, Any], changes: list[tuple[int, Any]]
    ) -> None:
        self.block, self.tx = template.block, tx
        self.like = Likeness(tx.output.side_effects)
        self._pair_calls(module, arguments)
        self._pair_own_objects()
        self._check_what_was_seen(template.witness, changes)
        self._pair_own_tensors()
        self._check_inputs(template.witness)

    def _pair_calls(self, module: Any, arguments: dict[Any, Any]) -> None:
        block, like = self.block, self.like
        like.pair_variables(block.module, module)
        require(list(block.arguments) == list(arguments))
        numbers = [number for _, number in block.numbers.values()]
        for key, variable in block.arguments.items():
            if not any(number.origin == key for number in numbers):
                like.pair_variables(variable, arguments[key])
        for number in numbers:
            if isinstance(number.origin, Source):
                value = value_at(self.tx.output, self._renamed(number.origin))
            else:
                value = vars(arguments[number.origin].realize()).get("value")
            require(type(value) is int and (value == number.value or not number.is_read))
            require(all(test(value) == test(number.value) for test in number.tests))
            for items, item in number.lookups:
                require(-len(items.items) <= value < len(items.items))
                is_older_list = type(items) is variables.ListVariable and _is_older(items, block)
                require(items.source or is_older_list or id(items) in like.variables.by_old)
                like.pair_variables(item, like.variables.get(items).items[value])
        self.lists = [items for number in numbers for items, _ in number.lookups]

    def _pair_own_objects(self) -> None:
        """Those that the trace has variables for. Their attributes may have been set by the trace."""
        like, known = self.like, self.tx.output.side_effects.id_to_variable
        self.own: dict[int, Any] = {}
        self.twins: set[int] = set()
        done = 0
        while done < len(pairs := like.objects.differing()):
            for old, new in pairs[done:]:
                before, now = self.block.writes_before.get(known.get(id(old)), {}), like.writes_to(known.get(id(new)))
                like.pair_all(before, now)
                if id(old) in known:
                    self.own[id(known[id(old)])] = known[id(old)]
                if id(new) in known:
                    self.twins.add(id(known[id(new)]))
            done = len(pairs)
        require(like.numbers <= set(self.block.numbered))
        self.under_roots = _any_of(source.name for source in like.roots).match
        require(all(variable.source and self.under_roots(variable.source.name) for variable in self.own.values()))
        require(not any(id(items) in self.own for items in self.lists))

    def _check_what_was_seen(self, witness: Recording, changes: list[tuple[int, Any]]) -> None:
        block, own = self.block, self.own.keys()
        given = {id(old) for old, _ in self.like.variables.differing()}
        require(block.recognised.keys().isdisjoint(own | given))
        require(witness.touched.keys().isdisjoint(own) and block.touched.keys().isdisjoint(self.twins))
        # These can be read without showing among an instruction's operands, so any change counts.
        for time, variable in itertools.takewhile(lambda change: change[0] > witness.start, reversed(changes)):
            require(not _is_older(variable, witness if time < block.start else block))
        for owner, now in self.tx.output.side_effects.store_attr_mutations.items():
            if id(owner) in block.touched and id(owner) not in own and _is_older(owner, block):
                before, first = (each.writes_before.get(owner, {}) for each in (block, witness))
                require(before.keys() == now.keys())
                for name, value in before.items():
                    require(_is_same_value(value, now[name]))
                    require(_constant(value) or value is first.get(name))  # or it may lead to the block's own objects

    def _pair_own_tensors(self) -> None:
        """Each becomes an input of the graph. Sizes that may vary must stay equal to the template's."""
        output, nodes = self.tx.output, self.like.nodes
        for source, node in self.block.graph_inputs:
            if isinstance(source, TensorPropertySource) or not self.under_roots(source.name):
                continue
            renamed = self._renamed(source)
            value = value_at(output, renamed)
            require(isinstance(value, Tensor) and value is self.like.objects.get(node.meta["grapharg"].example))
            twin = VariableBuilder(self.tx, renamed)(value).realize()
            require(type(twin) is variables.TensorVariable and twin.proxy.node.op == "placeholder")
            old, new = fake_of(node), fake_of(twin.proxy.node)
            require(all(a == b for a, b in zip((*old.shape, *old.stride()), (*new.shape, *new.stride()), strict=True)))
            nodes.add(node, twin.proxy.node)
            self.like.variables.add(output.side_effects[node.meta["grapharg"].example], twin)

    def _check_inputs(self, witness: Recording) -> None:
        storages, sizes = Pairs(), self.tx.output.shape_env
        require(all(_is_same(layout(fake_of(node)), kept, sizes) for node, kept in self.block.outputs.items()))
        for node, kept in self.block.inputs.items():
            twin = self.like.nodes.get(node)
            require(twin is node or node not in witness.inputs)
            if kept is not None:
                require(_is_same(layout(fake_of(twin)), kept, sizes))
                storages.add(fake_of(node).untyped_storage(), fake_of(twin).untyped_storage())

    def _renamed(self, source: Any) -> Any:
        if source in self.like.roots:
            return self.like.roots[source]
        parts = {each.name: getattr(source, each.name) for each in dataclasses.fields(source) if each.init}
        inner = {name: self._renamed(part) for name, part in parts.items() if isinstance(part, Source)}
        return dataclasses.replace(source, **inner) if inner else source

    def make(self) -> Any:
        graph, block = self.tx.output.graph, self.block
        self.copies = {node: self.like.nodes.get(node) for node in block.inputs}
        self.fakes = {id(fake_of(old)): fake_of(new) for old, new in self.copies.items()}
        for node in block.nodes:
            if isinstance(fake_of(node), _SIZES):
                self.copies[node] = node
            else:
                self.copies[node] = graph.node_copy(node, self.copies.__getitem__)
                self.copies[node].meta[_ORIGIN] = node
        self.made: dict[Any, Any] = {}
        for (owner, name), (value, *kind) in block.writes.items():
            if id(owner) in self.own:
                owner = VariableBuilder(self.tx, self._renamed(owner.source))(self.like.objects.get(owner.value))
            self.tx.output.side_effects.store_attr(owner.realize(), name, self._translated(value), *kind)
        return self._translated(block.result)

    def _translated(self, variable: Any) -> Any:
        variable = variable.unwrap()
        if id(variable) in self.like.variables.by_old:
            return self.like.variables.get(variable)
        if variable not in self.made:
            self.made[variable] = self._made_like(variable)
        return self.made[variable]

    def _made_like(self, variable: Any) -> Any:
        kind = type(variable)
        if kind is variables.ConstantVariable:
            return kind.create(variable.value)  # without the template's source
        if kind is variables.TupleVariable:
            return kind(list(map(self._translated, variable.items)))
        node = self.copies.get(variable.proxy.node) if kind is variables.TensorVariable else None
        if node is None or copy_origin(node) is not variable.proxy.node:
            return variable
        fake = node.meta.pop("example_value")
        if id(fake) not in self.fakes:
            with self.tx.fake_mode:
                self.fakes[id(fake)] = fake.new_empty_strided(fake.shape, fake.stride())
        return wrap_fx_proxy(self.tx, fx.Proxy(node, self.tx.output.current_tracer), self.fakes[id(fake)])


def _is_object(variable: Any) -> bool:
    """It holds nothing but attributes."""
    is_plain = type(variable) is variables.UserDefinedObjectVariable
    return is_plain or isinstance(variable, variables.UnspecializedNNModuleVariable)


def _constant(variable: Any) -> str | None:
    return repr(variable.value) if type(variable := variable.realize()) is variables.ConstantVariable else None


def _is_same_value(first: Any, second: Any) -> bool:
    return first.unwrap() is second.unwrap() or (_constant(first) is not None and _constant(first) == _constant(second))


def _is_same(now: tuple[Any, ...], then: tuple[Any, ...], sizes: Any) -> bool:
    """For layouts. Dynamo may have found two symbols equal since."""
    kind, numbers, *rest = then
    return now == (kind, [each if isinstance(each, int) else sizes.replace(each) for each in numbers], *rest)
