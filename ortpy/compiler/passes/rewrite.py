"""The engine behind every pass: one walk over a graph, applying rules until none fits."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ortpy.compiler.graph.ir import Fact, Graph, Node, Value
from ortpy.compiler.opdef.builder import Builder, as_list
from ortpy.compiler.opdef.infer import infer, learn, operator_of
from ortpy.errors import InvalidGraph
from ortpy.runtime.labels import blame

if TYPE_CHECKING:
    from ortpy.compiler.graph.pattern import Pattern

Results = Value | Sequence[Value] | None
# Returns what replaces the node's outputs, or None to leave the node alone.
Rule = Callable[[Builder, Node], Results]
Function = TypeVar("Function", bound=Callable[..., Any])

ANY = "*"
COMPOSITE = "()"
WITH_BODIES = "{}"  # any node that has subgraphs
MAX_ORIGINS = 64  # a node that absorbs a long chain would otherwise copy the whole list each time


def imported(name: str) -> Any:
    """`imported("fuse.norms.rules")` is that member of a module of the passes."""
    module, _, member = name.rpartition(".")
    return getattr(importlib.import_module(f"ortpy.compiler.passes.{module}"), member)


class Rules:
    def __init__(self, *parts: Rules) -> None:
        # A name stands for the Rules of a module that is not yet imported.
        self.entries: list[tuple[set[str], Rule | str]] = [e for p in parts for e in p.entries]
        self._by_op: dict[tuple[str, int], list[Rule]] = {}

    @classmethod
    def deferred(cls, name: str, ops: str) -> Rules:
        """The Rules of that name, imported when a node of one of these operators is first met."""
        rules = cls()
        rules.entries.append((set(ops.split()), name))
        return rules

    def on(self, *ops: str) -> Callable[[Rule], Rule]:
        """Registers `rule(g, node)` for nodes of these operators, or of ANY."""

        def register(rule: Rule) -> Rule:
            self.entries.append((set(ops), rule))
            return rule

        return register

    def pattern(
        self, pattern: Pattern, *, exclusive: bool = True
    ) -> Callable[[Function], Function]:
        """Registers `rule(g, **variables and named nodes)` for wherever the pattern matches."""
        from ortpy.compiler.graph.pattern import match

        def register(function: Function) -> Function:
            def rule(g: Builder, node: Node) -> Results:
                for found in match(pattern, node, exclusive=exclusive):
                    results: Results = function(g, **found)
                    if results is not None:
                        return results
                return None

            self.entries.append((pattern.roots(), rule))
            return function

        return register

    def for_node(self, node: Node) -> list[Rule]:
        if (found := self._by_op.get((node.op, node.version))) is None:
            kinds = {node.op, ANY, WITH_BODIES} if node.graphs else {node.op, ANY}
            if operator_of(node).is_composite:
                kinds.add(COMPOSITE)
            found = []
            for ops, rule in self.entries:
                if not ops.isdisjoint(kinds):
                    found += (
                        _deferred(rule, ops).for_node(node) if isinstance(rule, str) else [rule]
                    )
            self._by_op[node.op, node.version] = found
        return found


def _deferred(name: str, ops: set[str]) -> Rules:
    rules: Rules = imported(name)
    missed = {op for own, _ in rules.entries for op in own} - ops
    assert not missed, f"{name} also has rules for {sorted(missed)}: name them in pipeline.py"
    return rules


def rewrite(
    graph: Graph, rules: Rules, *, refresh_facts: bool = False, is_body: bool = False
) -> None:
    """Rules see each node after its producers, and then the nodes that they have written.

    Subgraphs are rewritten too. Whatever loses its last reader is removed.
    """
    pending, kept, g = graph.nodes[::-1], [], Builder((), in_body=is_body)
    while pending:
        node = pending.pop()
        if node.removed or (not node.outputs[0].uses and _remove_if_unused(node)):
            continue
        if node.graphs:
            _rewrite_bodies(node, rules, refresh_facts)
        if refresh_facts or node.graphs:
            infer(node)
        if (fitting := rules.for_node(node)) and _apply(fitting, node, g):
            pending += reversed(g.nodes)
            g.nodes = []
        else:
            kept.append(node)
    graph.nodes = [node for node in kept if not node.removed]


def _rewrite_bodies(node: Node, rules: Rules, refresh_facts: bool) -> None:
    first = len(node.inputs) - node.captured
    for body in node.graphs:
        stand_ins = body.inputs[len(body.inputs) - node.captured :]
        for inner, outer in zip(stand_ins, node.inputs[first:], strict=True):
            inner.copy_facts(outer)
    if body_facts := operator_of(node).body_facts:
        with blame(node):
            body_facts(node)
    for body in node.graphs:
        rewrite(body, rules, refresh_facts=refresh_facts, is_body=True)


def _apply(rules: list[Rule], node: Node, g: Builder) -> bool:
    g.origins = node.origins[:1]
    try:
        for rule in rules:
            if (results := rule(g, node)) is not None:
                _replace(node, as_list(results), g.nodes)
                return True
            while g.nodes:  # written by a rule that then gave up
                g.nodes.pop().detach()
    except Exception:
        with blame(node):
            raise
    return False


def _replace(node: Node, results: list[Value], written: list[Node]) -> None:
    if len(results) < len(node.outputs) and any(x.uses for x in node.outputs[len(results) :]):
        raise InvalidGraph(f"{node} lists more outputs than its operator gives")
    for old, new in zip(node.outputs, results, strict=False):
        if old.uses:
            new.name = new.name or old.name
            if new.shape is None or not new.dtype:
                learn(new, Fact(new.dtype or old.dtype, old.shape, old.container))
            old.redirect(new)
    _pass_on_origins(_remove_if_unused(node), written)


def _pass_on_origins(removed: list[Node], written: list[Node]) -> None:
    """A written node continues a removed one of its operator; the last one absorbs the others."""
    if not written:
        return
    heirs = {new.op: new for new in written}
    for old in removed:
        if heir := heirs.pop(old.op, None):
            heir.origins = old.origins
    continued = {origin for new in written for origin in new.origins}
    absorbed = [o for old in reversed(removed) for o in old.origins if o not in continued]
    written[-1].origins = (*written[-1].origins, *dict.fromkeys(absorbed))[:MAX_ORIGINS]


def _remove_if_unused(node: Node) -> list[Node]:
    """Removes the node, and the producers that only it needed; returns all that went."""
    removed, candidates = [], [node]
    while candidates:
        node = candidates.pop()
        if not node.removed and node.is_unused:
            node.remove()
            removed.append(node)
            candidates += [value.producer for value in node.inputs if value and value.producer]
    return removed
