"""The table of operators. An operator is a function of its name, and its signature is its schema.

Positional parameters are the inputs, and keyword-only ones the attributes. One called `node`
receives the Node instead, for its outputs or its version.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ortpy.compiler.graph.ir import NEWEST, Node, Value
from ortpy.compiler.opdef.facts import FactsRule, same_type
from ortpy.compiler.opdef.operator_index import FAMILIES
from ortpy.compiler.opdef.signature import Signature
from ortpy.runtime.plan import Recipe

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"
INTERNAL = "ortpy"  # what passes and composites write, and no model may

Function = TypeVar("Function", bound=Callable[..., Any])


class Lowered(NamedTuple):
    """A kernel with its own list of inputs, as when it holds the node's weights packed."""

    kernel: Recipe
    inputs: Sequence[Value | None]


class Operator:
    def __init__(
        self,
        function: Callable[..., Any],
        *,
        is_composite: bool = False,
        since: int = 1,
        until: int = NEWEST,
        facts: FactsRule = same_type,
        body_facts: Callable[[Node], None] | None = None,
        elementwise: bool = False,
        random: bool = False,
        takes_epilogue: bool = False,
        keeps_halves: bool = False,
    ) -> None:
        """
        since, until: the opsets, inclusive, in which the operator has this meaning.
        facts: what is known of the outputs. Their element types must be right.
        body_facts: gives the inputs of the node's subgraphs their facts.
        elementwise: each output element depends on the broadcast inputs at its position alone.
        random: equal inputs may give different outputs, so it is neither folded nor merged.
        takes_epilogue: with float32 output, its kernel applies `call.epilogue`.
        keeps_halves: float16 and bfloat16 inputs reach it as they are, not widened to float32.
        """
        self.function, self.is_composite = function, is_composite
        self.since, self.until = since, until
        self.module = _defining_module()
        self.facts, self.body_facts = facts, body_facts
        self.elementwise, self.random = elementwise, random
        self.takes_epilogue, self.keeps_halves = takes_epilogue, keeps_halves
        self.signature = Signature(function, skipped=int(is_composite))

    def call(self, node: Node, *leading: object) -> Any:
        inputs = node.inputs[: len(node.inputs) - node.captured]
        attrs = {**node.attrs, "node": node} if self.signature.wants_node else node.attrs
        return self.function(*leading, *inputs, **attrs)


def _defining_module() -> str:
    """The module whose import registers the operator.

    The function's `__module__` will not do, since a helper in another module may have made it.
    """
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "<module>" and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals["__name__"])


OPERATORS: dict[str, list[Operator]] = {}
_imported: set[str] = set()  # the operators all of whose versions are registered


def operator(name: str = "", *, domain: str = "", **traits: Any) -> Callable[[Function], Function]:
    """Registers a function that returns a kernel's Recipe, or a Lowered.

    The name defaults to the function's in camel case. `traits` are those of Operator.
    """

    def register(function: Function) -> Function:
        op = name or function.__name__.title().replace("_", "")
        OPERATORS.setdefault(f"{domain}.{op}" if domain else op, []).append(
            Operator(function, **traits)
        )
        return function

    return register


def composite(name: str = "", *, domain: str = "", **traits: Any) -> Callable[[Function], Function]:
    """Registers a function that takes a Builder first, and returns the outputs made with it.

    Old versions are composites that write the newest, so passes meet one form of each operator.
    """
    return operator(name, domain=domain, is_composite=True, **traits)


def import_operator(op: str) -> None:
    for family in FAMILIES[op].split():
        importlib.import_module(f"ortpy.compiler.ops.{family}")
    _imported.add(op)


def import_all_operators() -> None:
    for op in FAMILIES:
        import_operator(op)


def find(op: str, version: int) -> Operator | None:
    if op not in _imported and op in FAMILIES:
        import_operator(op)
    for candidate in OPERATORS.get(op, ()):
        if candidate.since <= version <= candidate.until:
            return candidate
    return None
