"""Holds a node against the signature of its operator's function."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from inspect import CO_VARARGS, CO_VARKEYWORDS
from typing import Any

from ortpy.compiler.graph.ir import Graph, Node
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Constant

# How operators annotate their attributes.
Ints = tuple[int, ...]
Floats = tuple[float, ...]
Strings = tuple[str, ...]

_SCALARS: dict[str, Any] = {
    "int": int,
    "float": (float, int),
    "str": str,
    "Constant": Constant,
    "Graph": Graph,
}
_LISTS: dict[str, Any] = {"Ints": int, "Floats": (float, int), "Strings": str}


class Signature:
    def __init__(self, function: Callable[..., Any], skipped: int) -> None:
        code = function.__code__
        positional, keywords = code.co_argcount, code.co_kwonlyargcount
        self.inputs = code.co_varnames[skipped:positional]
        self.required_inputs = len(self.inputs) - len(function.__defaults__ or ())
        self.variadic = (
            code.co_varnames[positional + keywords] if code.co_flags & CO_VARARGS else ""
        )
        self.takes_any_attribute = bool(code.co_flags & CO_VARKEYWORDS)
        self.attributes = set(code.co_varnames[positional : positional + keywords])
        self.wants_node = "node" in self.attributes
        self.attributes.discard("node")
        self.defaults = function.__kwdefaults__ or {}
        self.annotations = function.__annotations__

    def role(self, index: int) -> str:
        if index < len(self.inputs):
            return self.inputs[index]
        return f"{self.variadic or 'captured'}[{index - len(self.inputs)}]"

    def complete(self, node: Node) -> None:
        """Checks the node, and fills in its attributes' defaults."""
        count = len(node.inputs) - node.captured
        if count > len(self.inputs) and not self.variadic:
            raise InvalidGraph(f"{node} has {count} inputs, but takes at most {len(self.inputs)}")
        for index in range(self.required_inputs):
            if index >= count or node.inputs[index] is None:
                raise InvalidGraph(f"{node} lacks its input '{self.inputs[index]}'")
        has_gap = self.variadic and None in node.inputs[len(self.inputs) :]
        if has_gap and "None" not in str(self.annotations.get(self.variadic)):
            raise InvalidGraph(f"{node} has an input without a name")

        attrs = node.attrs
        attrs.pop("consumed_inputs", None)  # a hint of opsets 1 to 5, without meaning
        for name, value in attrs.items():
            if name in self.attributes:
                if value is not None and not _fits(value, self.annotations.get(name)):
                    raise InvalidGraph(f"{node}: attribute '{name}' has the wrong type")
            elif not self.takes_any_attribute:
                raise InvalidGraph(f"{node} has the unknown attribute '{name}'")
        if len(attrs) < len(self.attributes) or self.takes_any_attribute:
            node.attrs = {**self.defaults, **attrs}
            if missing := self.attributes - node.attrs.keys():
                raise InvalidGraph(f"{node} lacks the attribute '{min(missing)}'")


def _fits(value: object, annotation: object) -> bool:
    kind = str(annotation).partition(" |")[0]
    if kind in _LISTS:
        # A list from a file is all of one type.
        return isinstance(value, tuple | array) and (
            not value or isinstance(value[0], _LISTS[kind])
        )
    return isinstance(value, _SCALARS.get(kind, object))
