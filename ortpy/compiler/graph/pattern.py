"""Patterns that read like the arithmetic they match: `x * op.Sigmoid(x)`.

A variable matches any value, the same one wherever it stands. A number matches a one-element
constant equal to it. `a | b` matches either. Add and Mul match in both orders. Keywords must equal
the node's attributes, and `.named("n")` hands the node itself to the rule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ortpy.compiler.graph.ir import Node, Value, scalar_operand

COMMUTATIVE = frozenset({"Add", "Mul", "And", "Or", "Max", "Min", "Equal"})

# Variables and named nodes by name; every matched node is a key too.
Bindings = dict[Any, Any]


class Pattern:
    def matches(self, value: Value, found: Bindings) -> Iterator[Bindings]:
        raise NotImplementedError

    def roots(self) -> set[str]:
        """The operators that a match can end in."""
        return set()

    def __add__(self, other: Operand) -> Call:
        return Call("Add", (self, other))

    def __radd__(self, other: Operand) -> Call:
        return Call("Add", (other, self))

    def __sub__(self, other: Operand) -> Call:
        return Call("Sub", (self, other))

    def __rsub__(self, other: Operand) -> Call:
        return Call("Sub", (other, self))

    def __mul__(self, other: Operand) -> Call:
        return Call("Mul", (self, other))

    def __rmul__(self, other: Operand) -> Call:
        return Call("Mul", (other, self))

    def __truediv__(self, other: Operand) -> Call:
        return Call("Div", (self, other))

    def __rtruediv__(self, other: Operand) -> Call:
        return Call("Div", (other, self))

    def __pow__(self, other: Operand) -> Call:
        return Call("Pow", (self, other))

    def __neg__(self) -> Call:
        return Call("Neg", (self,))

    def __or__(self, other: Pattern) -> Either:
        return Either(self, other)


Operand = Pattern | float


class Variable(Pattern):
    def __init__(self, name: str, test: Callable[[Value], object] | None = None) -> None:
        self.name, self.test = name, test

    def matches(self, value: Value, found: Bindings) -> Iterator[Bindings]:
        if self.name in found:
            if found[self.name] is value:
                yield found
        elif self.test is None or self.test(value):
            yield {**found, self.name: value}


class Either(Pattern):
    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices

    def matches(self, value: Value, found: Bindings) -> Iterator[Bindings]:
        for choice in self.choices:
            yield from choice.matches(value, found)

    def roots(self) -> set[str]:
        return {root for choice in self.choices for root in choice.roots()}


class Call(Pattern):
    def __init__(
        self,
        op: str,
        operands: Sequence[Operand],
        attrs: dict[str, Any] | None = None,
        name: str = "",
    ) -> None:
        self.op, self.operands, self.attrs, self.name = op, operands, attrs or {}, name

    def named(self, name: str) -> Call:
        return Call(self.op, self.operands, self.attrs, name)

    def roots(self) -> set[str]:
        return {self.op}

    def matches(self, value: Value, found: Bindings) -> Iterator[Bindings]:
        node = value.producer
        if node is None or node.op != self.op or value is not node.output:
            return
        if len(node.inputs) != len(self.operands) or found.get(self.name, node) is not node:
            return
        if any(node.attrs.get(key) != wanted for key, wanted in self.attrs.items()):
            return
        found = {**found, node: None, self.name: node} if self.name else {**found, node: None}
        yield from self._match_operands(node, node.inputs, 0, found)
        if self.op in COMMUTATIVE:
            yield from self._match_operands(node, node.inputs[::-1], 0, found)

    def _match_operands(
        self, node: Node, values: list[Any], index: int, found: Bindings
    ) -> Iterator[Bindings]:
        if index == len(values):
            yield found
        elif values[index] is None:
            return
        elif isinstance(operand := self.operands[index], Pattern):
            for extended in operand.matches(values[index], found):
                yield from self._match_operands(node, values, index + 1, extended)
        elif scalar_operand(node, values[index]) == operand:
            yield from self._match_operands(node, values, index + 1, found)


class _Operators:
    def __getattr__(self, name: str) -> Callable[..., Call]:
        return lambda *operands, **attrs: Call(name, operands, attrs)


op = _Operators()


def variables(names: str) -> list[Variable]:
    return [Variable(name) for name in names.split()]


def constants(names: str) -> list[Variable]:
    return [Variable(name, lambda value: value.constant) for name in names.split()]


def match(pattern: Pattern, root: Node, *, exclusive: bool = True) -> Iterator[dict[str, Any]]:
    """Each way in which the pattern ends in `root`.

    If `exclusive`, only those where nothing outside the match reads a value from within it.
    """
    for found in pattern.matches(root.output, {}):
        inner = [key for key in found if isinstance(key, Node) and key is not root]
        readers = (use for node in inner for value in node.outputs for use in value.uses)
        if not exclusive or all(use in found for use in readers):
            yield {key: bound for key, bound in found.items() if isinstance(key, str)}
