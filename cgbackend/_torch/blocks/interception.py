"""Step in where Dynamo calls a block: copy an earlier one if that holds, and otherwise record this one."""

import contextlib
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo import variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.base import MutationType

from cgbackend._torch.blocks.copying import Copy, Template, any_of, can_be_copied, is_object, is_older
from cgbackend._torch.blocks.likeness import Likeness, layout
from cgbackend._torch.blocks.recording import Recording, is_whole_number
from cgbackend._torch.graphs import example
from cgbackend._torch.guards import thread_settings
from cgbackend._torch.unguarded import _around

_MEMBER = re.compile(r"\._modules\[.*\['?\d+'?\]+$|\._modules\['\d+'\]$")
"""The end of the path to a member of a ModuleList or a Sequential."""


class Blocks:
    """For the length of one trace."""

    def __init__(self) -> None:
        self.clock = itertools.count()
        self.renames: dict[int, list[dict[str, str]]] = {}
        """By the id of an OutputGraph, for each copy: the paths to its own objects, by those of its template."""
        self._start(None)

    def _start(self, output: Any) -> None:
        self.output = output
        self.renames.setdefault(id(output), [])
        self.open: Recording | None = None
        self.recorded: list[Recording] = []
        self.templates: list[Template] = []
        self.changes: list[tuple[int, Any]] = []
        """With the time, each list, cell, global or other variable that has been changed, but for plain objects."""
        self.settings: Any = None

    def copies_of(self, output: Any, texts: Collection[str]) -> list[str]:
        """For each expression about a template's own objects, the same about each copy's, unless that is among them."""
        found: dict[str, None] = {}
        about: dict[re.Pattern[str], list[list[str]]] = {}
        for paths in self.renames.get(id(output), ()):
            pattern = any_of(paths)
            if pattern not in about:
                about[pattern] = [parts for parts in map(pattern.split, texts) if len(parts) > 1]
            found |= dict.fromkeys("".join(paths.get(part, part) for part in parts) for parts in about[pattern])
        known = set(texts)
        return [text for text in found if text not in known]

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """The caller holds the compile lock."""
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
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
        if not is_object(owner):
            self.changes.append((next(self.clock), owner))
        elif self.open is not None and is_older(owner, self.open):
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
                    copy = Copy(template, tx, module, arguments, self.changes)
                except Exception:  # Unlike, or a value that Dynamo cannot take, and that tracing may never look at
                    continue
                self.renames[id(output)].append({old.name: new.name for old, new in copy.like.roots.items()})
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
            with contextlib.suppress(Exception):
                like = Likeness(self.output.side_effects)
                like.pair_objects(earlier.module.value, module.value)
                witnesses.append(earlier)
                numbered |= {name for _, name in like.numbers}
        block = Recording(module, arguments, numbered, next(self.clock))
        block.writes_before = {
            each: dict(writes) for each, writes in self.output.side_effects.store_attr_mutations.items()
        }
        given = dict(arguments)
        for key, variable in arguments.items() if witnesses else ():
            if is_whole_number(variable):
                given[key] = block.follow(key, variable)
        last_node, self.open = next(iter(reversed(self.output.graph.nodes)), None), block
        try:
            args = [variable for key, variable in given.items() if isinstance(key, int)]
            block.result = call(module, tx, args, {key: each for key, each in given.items() if isinstance(key, str)})
        finally:
            self.open = None
        _take_nodes(block, self.output.graph, last_node)
        self.recorded.append(block)
        witness = next((each for each in reversed(witnesses) if each.path == block.path), None)
        writes = self.output.side_effects.store_attr_mutations
        if witness is not None and block.has_followed_all(self.output.guards) and can_be_copied(block, writes):
            # Only now, since a tensor that the block merely returns or keeps has just become an input.
            placeholders = self.output.graph.find_nodes(op="placeholder")
            block.graph_inputs = [(node.meta["grapharg"].source, node) for node in placeholders]
            self.templates.append(Template(block, witness))
        self._forget_if_settings_changed()
        return block.result


def _take_nodes(block: Recording, graph: fx.Graph, last_before: fx.Node | None) -> None:
    """Dynamo puts each new input among the first nodes."""
    added = itertools.takewhile(
        lambda node: node is not last_before and node.op != "placeholder", reversed(graph.nodes)
    )
    block.nodes = list(added)[::-1]
    inside = set(block.nodes)
    taken = [node for each in block.nodes for node in each.all_input_nodes if node not in inside]
    block.inputs = {node: layout(example(node)) if isinstance(example(node), Tensor) else None for node in taken}
