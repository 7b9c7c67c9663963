"""Give a block the nodes, writes and checks of an equal one that Dynamo has traced."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dynamo import variables
from torch._dynamo.source import TensorPropertySource
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._guards import ChainedSource, Source

from cgbackend._torch.blocks.likeness import Likeness, Pairs, layout, require
from cgbackend._torch.blocks.recording import Recording
from cgbackend._torch.dynamo import _is_new
from cgbackend._torch.graphs import example, is_rebinding, running_again
from cgbackend._torch.guards import value_at

_ORIGIN = "cgbackend_copy_of"
_SIZES = (torch.SymInt, torch.Size)


def copy_origin(node: fx.Node) -> fx.Node | None:
    """The node that this one is a copy of. The two share an example value, unless a block returns or keeps it."""
    return node.meta.get(_ORIGIN)


class Template(NamedTuple):
    block: Recording
    witness: Recording
    """An earlier block that went the same way. Whatever it touched, `block` may have reached by a shared path."""


def any_of(paths: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(paths, key=len, reverse=True)))})(?!\\w)")


def is_older(variable: Any, block: Recording) -> bool:
    return not _is_new(variable) or getattr(variable.mutation_type, "birth", -1) < block.start


def can_be_copied(block: Recording, writes: dict[Any, Any]) -> bool:
    """`writes` has the variables whose attributes the trace has set."""
    names = [node.target if node.op == "call_method" else getattr(node.target, "__name__", "") for node in block.nodes]
    changes_layouts = any(map(_reshapes_in_place, names)) or any(map(is_rebinding, block.nodes))
    if not block.nodes or not block.is_sealed or changes_layouts:
        return False
    given = {example(node).untyped_storage(): example(node) for node, kept in block.inputs.items() if kept}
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
        fake = example(variable.proxy.node)
        storage, block.outputs[variable.proxy.node] = fake.untyped_storage(), layout(fake)
        is_whole = given.get(storage, made.setdefault(storage, fake)) is fake
        return is_whole and not fake.requires_grad and variable not in writes

    return all(map(can_leave, [block.result, *(write[0] for write in block.writes.values())]))


def _reshapes_in_place(name: Any) -> bool:
    ops = getattr(torch.ops.aten, name.partition(".")[0], None) if re.match(r"[a-z]\w*_($|\.)", name) else None
    return ops is not None and any(torch.Tag.inplace_view in getattr(ops, each).tags for each in ops.overloads())


class Copy:
    """Making one raises Unlike if the template does not hold for the call. Only `make` adds anything that runs."""

    def __init__(
        self, template: Template, tx: Any, module: Any, arguments: dict[Any, Any], changes: list[tuple[int, Any]]
    ) -> None:
        self.block, self.tx = template.block, tx
        self.like = Likeness(tx.output.side_effects)
        self._pair_calls(module, arguments)
        self._pair_own_objects()
        self._check_containers()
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
                is_older_list = type(items) is variables.ListVariable and is_older(items, block)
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
        for module, name in like.numbers:  # the recording has followed only these
            path = known[id(module)].source.name if id(module) in known else self.block.module.source.name
            require(name in self.block.numbered and path.startswith(self.block.module.source.name))
        self.under_roots = any_of(source.name for source in like.roots).match
        require(all(variable.source and self.under_roots(variable.source.name) for variable in self.own.values()))
        require(not any(id(items) in self.own for items in self.lists))

    def _check_containers(self) -> None:
        """The real lists and dicts were compared, and they lack what the trace has put into them."""
        effects, roots = self.tx.output.side_effects, self.like.roots
        under_either = any_of(source.name for source in (*roots, *roots.values())).match
        for variable in effects.id_to_variable.values():
            if variable.source is not None and not is_object(variable) and effects.is_modified(variable):
                require(id(variable) not in self.own and id(variable) not in self.twins)
                require(not isinstance(variable.source, ChainedSource) or not under_either(variable.source.name))

    def _check_what_was_seen(self, witness: Recording, changes: list[tuple[int, Any]]) -> None:
        block, own = self.block, self.own.keys()
        given = {id(old) for old, _ in self.like.variables.differing()}
        require(block.recognised.keys().isdisjoint(own | given))
        require(witness.touched.keys().isdisjoint(own) and block.touched.keys().isdisjoint(self.twins))
        # These can be read without showing among an instruction's operands, so any change counts.
        for time, variable in itertools.takewhile(lambda change: change[0] > witness.start, reversed(changes)):
            require(not is_older(variable, witness if time < block.start else block))
        for owner, now in self.tx.output.side_effects.store_attr_mutations.items():
            if id(owner) in block.touched and id(owner) not in own and is_older(owner, block):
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
            require(type(twin) is variables.TensorVariable and twin.as_proxy().node.op == "placeholder")
            old, new = example(node), example(twin.as_proxy().node)
            require(all(a == b for a, b in zip((*old.shape, *old.stride()), (*new.shape, *new.stride()), strict=True)))
            require(layout(old)[2:] == layout(new)[2:])
            nodes.add(node, twin.as_proxy().node)
            self.like.variables.add(output.side_effects[node.meta["grapharg"].example], twin)

    def _check_inputs(self, witness: Recording) -> None:
        storages, sizes = Pairs(), self.tx.output.shape_env
        require(all(_is_same(layout(example(node)), kept, sizes) for node, kept in self.block.outputs.items()))
        for node, kept in self.block.inputs.items():
            twin = self.like.nodes.get(node)
            require(twin is node or node not in witness.inputs)
            if kept is not None:
                require(_is_same(layout(example(twin)), kept, sizes))
                storages.add(example(node).untyped_storage(), example(twin).untyped_storage())

    def _renamed(self, source: Any) -> Any:
        if source in self.like.roots:
            return self.like.roots[source]
        parts = {each.name: getattr(source, each.name) for each in dataclasses.fields(source) if each.init}
        inner = {name: self._renamed(part) for name, part in parts.items() if isinstance(part, Source)}
        return dataclasses.replace(source, **inner) if inner else source

    def make(self) -> Any:
        graph, block = self.tx.output.graph, self.block
        self.copies = {node: self.like.nodes.get(node) for node in block.inputs}
        self.fakes = {id(example(old)): example(new) for old, new in self.copies.items()}
        for node in block.nodes:
            if isinstance(example(node), _SIZES):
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
            with running_again(self.tx.fake_mode):
                memory = fake.new_empty(fake.untyped_storage().nbytes() // fake.itemsize)
                self.fakes[id(fake)] = memory.as_strided(fake.shape, fake.stride(), fake.storage_offset())
        return wrap_fx_proxy(self.tx, fx.Proxy(node, self.tx.output.current_tracer), self.fakes[id(fake)])


def is_object(variable: Any) -> bool:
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
