"""Turn a trace's checks and inputs into one straight-line function that reads them all."""

import ast
import re
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cgbackend._torch import Check, Compare, Layout

_PATH = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?<![\w.])[LG](?:\.[^\W\d]\w*|\['\w+'\]|\[\d+\])+""")
"""Attributes and items from `L` or `G` on. Strings match too, so that what is in them does not count."""
_LAZY = re.compile(r" (and|or|if) ")


@dataclass(frozen=True)
class Script:
    code: types.CodeType
    """Of a function from the locals `L` to four tuples: values, objects, tensors and inputs."""
    values: Sequence[str]
    objects: Sequence[str]
    tensors: Sequence[str]
    """The expressions behind the first three."""
    layouts: Sequence[Layout]
    inputs: Sequence[int]
    """The positions, among the graph's inputs, of those in the fourth."""


def write_script(checks: Sequence[Check], inputs: Mapping[int, str]) -> Script:
    """Expressions share long prefixes, such as the path to a layer. Each is followed once."""
    groups = [[check.text for check in checks if check.compare is how] for how in Compare]
    lines = _Lines()
    results = ["".join(f"{lines.add(text)}, " for text in texts) for texts in (*groups, inputs.values())]
    body = "".join(f"    {name} = {text}\n" for text, name in lines.names.items())
    module = compile(f"def read(L):\n{body}    return ({'), ('.join(results)})", "<checks>", "exec")
    code = next(constant for constant in module.co_consts if isinstance(constant, types.CodeType))
    layouts = [check.layout for check in checks if check.layout is not None]
    return Script(code, groups[0], groups[1], groups[2], layouts, list(inputs))


class _Lines(ast.NodeTransformer):
    """Gives each attribute, item and call a variable of its own."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.by_path: dict[str, str] = {"L": "L", "G": "G"}

    def add(self, text: str) -> str:
        if not _LAZY.search(text):
            text = _PATH.sub(lambda found: self._path(found[0]) if found[0][0] in "LG" else found[0], text)
        return text if text.isidentifier() else f"({self._text(ast.parse(text, mode='eval').body)})"

    def _path(self, path: str) -> str:
        """Most of the text is paths, and parsing each from its start would take as long as tracing a layer."""
        if path not in self.by_path:
            start = path.rindex("[" if path.endswith("]") else ".")
            self.by_path[path] = self._name(self._path(path[:start]) + path[start:])
        return self.by_path[path]

    def _text(self, node: ast.expr) -> str:
        match node:
            case ast.Name(name):
                return name
            case ast.Constant(value):
                return repr(value) if isinstance(value, str | int) else ast.unparse(node)
            case ast.Attribute(owner, name):
                return self._name(f"{self._text(owner)}.{name}")
            case ast.Subscript(owner, key) if not isinstance(key, ast.Slice):
                return self._name(f"{self._text(owner)}[{self._text(key)}]")
            case ast.Call(function, arguments, []):
                return self._name(f"{self._text(function)}({', '.join(map(self._text, arguments))})")
            case ast.BoolOp() | ast.IfExp():  # a later operand may be valid only if an earlier one holds
                return f"({ast.unparse(node)})"
        return f"({ast.unparse(self.generic_visit(node))})"

    def visit(self, node: ast.AST) -> ast.AST:
        return ast.Name(self._text(node)) if isinstance(node, ast.expr) and not isinstance(node, ast.Slice) else node

    def _name(self, text: str) -> str:
        return self.names.setdefault(text, f"v{len(self.names)}")
