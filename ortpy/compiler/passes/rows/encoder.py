"""Finds the steps that could run on a batch's live rows alone, starting from its embeddings.

These are row-wise steps, and attention, in which rows meet only within their own sequence.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.infer import operator_of
from ortpy.compiler.opdef.sizes import same_size
from ortpy.compiler.ops.attention.scoring import Mask
from ortpy.compiler.ops.attention.standard import ATTENTION, MASKS, RELATIVE_BIAS, ROTARY
from ortpy.compiler.passes.rows.axes import sources_of
from ortpy.compiler.passes.rows.layouts import (
    BATCH,
    POSITION,
    Layout,
    as_factors,
    axis_of,
    expanded,
    is_plain,
    reshaped,
)
from ortpy.compiler.passes.rows.unfused import Unfused, unfused_attention


class Side(NamedTuple):
    """An operand from outside that varies by row, such as a rotary table. It is packed too."""

    place: int  # among its reader's inputs
    layout: Layout  # of the reader's output


class Attending(NamedTuple):
    """What decides which keys an attention's queries see."""

    query: Value
    key: Value
    masks: Sequence[Mask]
    is_causal: bool = False
    zeroes_hidden_rows: bool = False


class Encoder:
    """`tokens` is packed, `steps` run on the result, and any other reader of theirs is an exit."""

    def __init__(self, graph: Graph, projected: Value, layout: Layout, skip_padding: bool) -> None:
        self.skip_padding = skip_padding
        self.steps: list[Node] = []
        self.attentions: dict[Node, Attending] = {}  # by the fused step, or else the Softmax
        self.unfused: list[Unfused] = []
        self.sides: dict[Node, list[Side]] = {}
        self.targets: dict[Node, list[Any]] = {}  # the shapes that Reshapes and Expands ask for
        self.size_readers: list[Node] = []  # Shapes that can be read off `tokens` instead
        self.biases: set[Value] = set()  # computed from packed rows, and added to scores
        # What depends on the steps' results, and so cannot help to decide which rows are live.
        self.late: set[Value] = set()
        self.tokens, first_steps = _earliest_tokens(projected, layout)
        self.layouts = {self.tokens: layout}
        shape: Any = self.tokens.shape
        self.sizes = {name: shape[axis_of(layout, name)] for name in (BATCH, POSITION)}

        softmaxes = (node for node in graph.nodes if node.op == "Softmax")
        unfused = {
            x.mixing: x for node in softmaxes if (x := unfused_attention(node, skip_padding))
        }
        before_attention, attended = _operand_sources(graph, unfused.keys()), set[Value]()
        for node in graph.nodes:
            follows_attention = not attended.isdisjoint(node.inputs)
            if node in before_attention:
                reads = [x for x in node.inputs if x in self.layouts]
                may_join = node in first_steps or any(
                    x is projected or x is not self.tokens for x in reads
                )
            else:
                may_join = follows_attention and self.masking_operand(node) is None
            if node.op == "Shape" and self._reads_known_sizes(node):
                self.size_readers.append(node)
            elif node in unfused and self._join_unfused(unfused[node]):
                self.late.add(node.output)
                attended.update(self.layouts.keys() & node.outputs)
            elif may_join and self._join(node):
                self.steps.append(node)
                self.late.update(node.outputs)
                if follows_attention or (node.op == ATTENTION and node.output in self.layouts):
                    attended.update(node.outputs)
            elif not self.late.isdisjoint(node.inputs):
                self.late.update(node.outputs)

    def exits(self) -> list[tuple[Value, Node]]:
        inside = {*self.steps, *self.size_readers}
        values = (
            x for step in (*self.steps, *(x.mixing for x in self.unfused)) for x in step.outputs
        )
        packed = (x for x in values if x in self.layouts or x in self.biases)
        return [(x, use) for x in packed for use in x.uses if use not in inside]

    def masking_operand(self, node: Node) -> Value | None:
        """The weights or the condition by which a Mul or a Where may drop whole rows."""
        inside = [x for x in node.inputs if x in self.layouts]
        if node.op not in ("Mul", "Where") or len(inside) != 1 or inside[0].rank is None:
            return None
        other: Value = node.inputs[node.op == "Mul" and node.inputs[0] is inside[0]]
        layout = self.layouts[inside[0]]
        if other in self.late or other.constant is not None or not is_plain(layout):
            return None
        place = inside[0].rank - axis_of(layout, POSITION)
        varies = other.shape and place <= len(other.shape) and other.shape[-place] != 1
        return other if varies else None

    def _reads_known_sizes(self, shape: Node) -> bool:
        x, items = shape.inputs[0], shape.output.items
        if x not in self.layouts or x is self.tokens or not items:
            return False
        return all(as_factors(item, self.sizes) for item in items)

    def _join(self, node: Node) -> bool:
        """Notes the layout of the node's outputs, if it can run on packed rows."""
        first = self.layouts.get(node.inputs[0])
        if node.graphs or node.fallback or any(x.shape is None for x in node.outputs):
            return False
        if node.op == ATTENTION:
            return self._join_attention(node)
        if node.op == RELATIVE_BIAS:
            return self._join_bias(node)
        if node.op == "DynamicQuantizeLinear":
            # Its range covers the padding too, so leaving that out changes more than rounding.
            if self.skip_padding and first:
                self.layouts[node.output] = first
            return node.output in self.layouts
        if node.op in ("Reshape", "Flatten", "Expand"):
            found: Any = first and (
                expanded(node, first) if node.op == "Expand" else reshaped(node, first, self.sizes)
            )
            if found:
                self.layouts[node.output], self.targets[node] = found
            return bool(found)
        return self._join_row_wise(node)

    def _join_row_wise(self, node: Node) -> bool:
        layout: Layout = {}
        moved: dict[int, Layout] = {i: {} for i, x in enumerate(node.inputs) if x in self.layouts}
        varying: set[int] = set()
        for axis in range(node.output.rank or 0):
            sources: dict[int, Any] = dict(enumerate(sources_of(node, axis) or ()))
            for index, found in moved.items():
                if factors := self.layouts[node.inputs[index]].get(sources.get(index, -1)):
                    layout[axis] = found[axis] = factors
            for index, source in sources.items() if axis in layout else ():
                if source is not None and node.inputs[index].shape[source] != 1:
                    varying.add(index)
        for index, found in moved.items():
            if found != layout or len(found) != len(self.layouts[node.inputs[index]]):
                return False
        if sides := sorted(varying - moved.keys()):
            broadcasts = node.op == ROTARY or operator_of(node).elementwise
            is_early = self.late.isdisjoint(node.inputs[index] for index in sides)
            if not (broadcasts and is_early and is_plain(layout)):
                return False
            self.sides[node] = [Side(index, layout) for index in sides]
        if not layout or (node.op == "Concat" and len(moved) < len(node.inputs)):
            return False
        self.layouts.update(dict.fromkeys(node.outputs, layout))
        return True

    def folded_heads(self, operand: Value, place: int) -> int:
        """How many heads share axis 0 with the batch; 0 unless the positions are at `place`."""
        layout, rank = self.layouts.get(operand, {}), operand.rank or 0
        batch: Any = layout.get(0, ())
        if rank < 3 or layout.get(rank + place) != (POSITION,) or batch[:1] != (BATCH,):
            return 0
        return int(math.prod(batch[1:]))

    def _join_attention(self, node: Node) -> bool:
        """Its queries are packed too, or else are a few rows of each sequence or another text's."""
        query, key, value = node.inputs[:3]
        if len(node.inputs) > MASKS.stop or node.attrs["left"] >= 0:
            return False
        if node.attrs["right"] > (0 if query in self.layouts else -1):
            return False
        rules = zip(node.inputs[MASKS], node.attrs["mask_rules"], strict=False)
        masks = [Mask(x, *rule) for x, rule in rules if x and x not in self.biases]
        is_causal, zeroes = node.attrs["right"] == 0, node.attrs["zeroed_rows"] != "none"
        return self._attends(
            node, Attending(query, key, masks, is_causal, zeroes), value, node.output
        )

    def _join_unfused(self, found: Unfused) -> bool:
        (query, key), value = found.scores.inputs[:2], found.mixing.inputs[1]
        attending, output = Attending(query, key, found.masks), found.mixing.output
        if self.tokens in (query, key, value) or not is_plain(self.layouts.get(key, {})):
            return False
        if joins := self._attends(found.softmax, attending, value, output):
            self.unfused.append(found)
        return joins

    def _attends(self, node: Node, attending: Attending, value: Value, output: Value) -> bool:
        query, key, masks = attending.query, attending.key, [x.value for x in attending.masks]
        heads, is_packed = self.folded_heads(key, -1), query in self.layouts
        if not heads or heads != self.folded_heads(value, -2):
            return False
        if is_packed and heads != self.folded_heads(query, -2):
            return False
        if not masks or not self.late.isdisjoint(masks) or any(x in self.layouts for x in masks):
            return False
        rank = output.rank or 0
        # Masks are paired head by head, so the heads must lie along one axis.
        has_one_head_axis = rank - 3 + (heads > 1) <= 1 or len(masks) == 1
        if not has_one_head_axis or any(x.rank != rank for x in (query, key, value)):
            return False
        if any(mask.rank is None or mask.rank > rank for mask in masks):
            return False
        if is_packed:
            self.layouts[output] = self.layouts[query]
        self.attentions[node] = attending
        return True

    def _join_bias(self, node: Node) -> bool:
        query, key, *others = node.inputs
        if not self.folded_heads(key, -2) or not self.late.isdisjoint(others):
            return False
        if self.layouts.get(query, self.layouts[key]) != self.layouts[key]:
            return False
        self.biases.add(node.output)
        return True


def _operand_sources(graph: Graph, unfused: Iterable[Node]) -> set[Node]:
    """The attentions, and the steps that lead to their queries, keys, values or biases."""
    found = set(unfused)
    for node in reversed(graph.nodes):
        if node.op in (ATTENTION, RELATIVE_BIAS) or any(
            use in found and use.op != "Shape" and (use.op != ATTENTION or x in use.inputs[:3])
            for x in node.outputs
            for use in x.uses
        ):
            found.add(node)
    return found


def _earliest_tokens(tokens: Value, layout: Layout) -> tuple[Value, set[Node]]:
    """Goes up through the embeddings' sums and normalisation, so that they too skip the padding."""
    steps = set[Node]()
    while (node := tokens.producer) and len(node.outputs) == 1 and (tokens.sole_use or not steps):
        sources = [sources_of(node, axis) for axis in layout]
        if not (operator_of(node).elementwise or node.op.endswith(("Norm", "Gather", "Linear"))):
            break
        shape: Any = tokens.shape
        whole = (
            x
            for index, x in enumerate(node.inputs)
            if all(
                found and found[index] == axis and same_size(x.shape[axis], shape[axis])
                for axis, found in zip(layout, sources, strict=True)
            )
        )
        if (source := next(whole, None)) is None or source.constant is not None:
            break
        tokens = source
        steps.add(node)
    return tokens, steps
