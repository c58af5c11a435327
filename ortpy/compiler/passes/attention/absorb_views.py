"""Lets attention and rotary kernels read and write through the reshapes and transposes around them.

An exporter splits heads like this, for 4 texts of 27 tokens and 12 heads of 32:

    qkv [4, 27, 1152] -> Slice 0:384 -> Reshape [0, 0, 12, 32] -> Transpose -> q [4, 12, 27, 32]
    attention [4, 12, 27, 32] -> Transpose -> Reshape [batch, 27, 384]

The Slice and the Transposes would each copy. Instead the kernel takes qkv itself as its input, with
the list of steps, which is called a view. In each call it applies them to strides alone: q then has
the strides (31104, 32, 1152, 1) in qkv. It writes its output the same way, straight into the
[4, 27, 384] result.

A size in a step's target is a number, or says where the kernel will find it: along an axis of an
input ("input"), in the shape after an earlier step ("stage"), or in an element of a vector that
becomes one more input ("item"). Above, `batch` is axis 0 of input 0.

So nothing about the shapes has to be proved here. If strides cannot express a step in some call,
the kernel declines, and its fallback runs the steps as they were.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ortpy._kernels.attention.operands import STAGE_LIMIT
from ortpy._kernels.dtypes import INT64
from ortpy._kernels.runtime.core import RANK_LIMIT
from ortpy.compiler.graph.ir import Dim, Graph, Node, Symbol, Value, scalar_operand
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.attention.standard import ATTENTION, ROTARY, ROWS
from ortpy.compiler.ops.tensor.movement import permutation
from ortpy.compiler.passes.rewrite import Results, Rules, rewrite

OPERAND_COUNTS = {ATTENTION: ROWS + 1, ROTARY: 3}
MASKS = range(3, 6)
REORDERINGS = frozenset({"Reshape", "Transpose", "Squeeze", "Unsqueeze"})
SELECTIONS = frozenset({"Slice", "Split", "Gather"})
MAX_SCALE = 1e12  # beyond this, moving a factor could change where a product overflows

# A size in a step: (kind, which input or stage, index). A "number" is the index itself.
Argument = tuple[str, int, int]
View = tuple[tuple[str, tuple[Argument, ...]], ...]


class Step(NamedTuple):
    op: str
    arguments: Sequence[int] | Value  # a Value holds the target of a Reshape or an Expand
    result: Value | None  # None for the first half of a Gather, which is a Slice and a Squeeze


class Cut(NamedTuple):
    source: Value
    axis: int
    start: int
    end: int
    step: int = 1


def scaled(value: Value) -> tuple[Value, float] | None:
    """(x, factor), if the value is x times a positive number."""
    node = value.producer
    if node is None or node.op not in ("Mul", "Div"):
        return None
    for x, other in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else (node.inputs,):
        number = scalar_operand(node, other)
        if number is not None and 1 / MAX_SCALE < number < MAX_SCALE:
            return x, number if node.op == "Mul" else 1 / number
    return None


def sliced(value: Value) -> Cut | None:
    """How the value is cut from another, if by a fixed range of one axis."""
    node = value.producer
    if node is not None and node.op == "Slice":
        given = [node.input(index) for index in (3, 1, 2, 4)]
        defaults: list[list[int]] = [[0], [], [], [1]]
        lists = [x.integers() if x else default for x, default in zip(given, defaults, strict=True)]
        numbers = [items[0] for items in lists if items and len(items) == 1]
        if len(numbers) == 4 and numbers[3] > 0:
            return Cut(node.inputs[0], *numbers)
    elif node is not None and node.op == "Split":
        x, axis = node.inputs[0], node.attrs["axis"]
        if not x.shape or not -len(x.shape) <= axis < len(x.shape):
            return None
        sizes: list[Any] = [part.shape and part.shape[axis] for part in node.outputs]
        if all(isinstance(size, int) for size in sizes) and sum(sizes) == x.shape[axis]:
            start = sum(sizes[: (index := node.outputs.index(value))])
            return Cut(x, axis, start, start + sizes[index])
    return None


def _target_length(target: Value) -> int:
    size = target.shape[0] if target.shape and target.rank == 1 else None
    return size if target.dtype == INT64 and isinstance(size, int) and size <= RANK_LIMIT else 0


def _steps_to(value: Value) -> list[Step]:
    """The steps that make the value from its producer's first input; none if it is no view."""
    node = value.producer
    if node is None:
        return []
    if node.op in ("Reshape", "Expand") and _target_length(node.inputs[1]):
        return [
            Step("ExactReshape" if node.attrs.get("allowzero") else node.op, node.inputs[1], value)
        ]
    if node.op == "Transpose" and (perm := permutation(node)):
        return [Step(node.op, perm, value)]
    if node.op in ("Squeeze", "Unsqueeze") and (axes := node.input(1)) and axes.integers():
        return [Step(node.op, axes.integers() or (), value)]
    if (cut := sliced(value)) is not None and cut.step == 1:
        return [Step("Slice", (cut.axis, cut.start, cut.end), value)]
    if node.op == "Gather" and node.inputs[1].rank == 0:
        index, axis = node.inputs[1].scalar(), node.attrs["axis"]
        if isinstance(index, int) and 0 <= index < 2**31:
            return [Step("Slice", (axis, index, index + 1), None), Step("Squeeze", [axis], value)]
    return []


def _is_needed_anyway(value: Value) -> bool:
    """Whether the value must be made for another reader, so that a view would save nothing.

    Readers that each cut out a part, as of merged queries, keys and values, can all be views.
    """
    readers = [use for use in value.uses if use.op != "Shape"]
    return len(readers) > 1 and any(use.op not in SELECTIONS for use in readers)


def _trace_operand(
    value: Value, takes_scale: bool, is_mask: bool
) -> tuple[Value, list[Step], float]:
    """Goes back from an operand: the value to read instead, the steps between, and their factor.

    All layers share a mask, and each follows its Expand as strides, so other readers do not count.
    """
    steps: list[Step] = []
    scale = 1.0
    while is_mask or not _is_needed_anyway(value):
        if takes_scale and (scaling := scaled(value)) is not None:
            if not 1 / MAX_SCALE < scale * scaling[1] < MAX_SCALE:
                break
            value, scale = scaling[0], scale * scaling[1]
        elif value.producer and (more := _steps_to(value)) and len(steps) < STAGE_LIMIT // 4:
            value, steps = value.producer.inputs[0], more + steps
        else:
            break
    return value, steps, scale


def _trace_output(value: Value) -> list[Step]:
    """The reshapes and transposes after the kernel, as long as each result has just one reader."""
    chain, steps = [value], list[Step]()
    while len(steps) < STAGE_LIMIT // 8:
        readers = [use for use in chain[-1].uses if use.op != "Shape"]
        if len(readers) != 1 or readers[0].op not in REORDERINGS:
            break
        if readers[0].inputs[0] is not chain[-1] or not (more := _steps_to(readers[0].output)):
            break
        steps += more
        chain.append(readers[0].output)
    while steps and not _shapes_stay_within(chain):
        del steps[-1], chain[-1]
    return steps


def _shapes_stay_within(chain: list[Value]) -> bool:
    """Whether nothing outside the chain needs the Shape of a value in it, other than the last.

    Those values will no longer exist. The kernel can supply their sizes only to its own steps.
    """
    own = {value.producer for value in chain[1:]}
    pending = [use for value in chain[:-1] for use in value.uses if use not in own]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if not node.outputs or node.output.items is None or None in node.output.items:
            return False
        if node.op not in ("Shape", "Gather", "Slice", "Concat", "Cast", *REORDERINGS):
            return False
        fresh = [use for use in node.output.uses if use not in own and use not in seen]
        seen.update(fresh)
        pending += fresh
    return True


class _Sizes:
    """Encodes steps for the kernel, noting which input or earlier step has each symbolic size."""

    def __init__(self, inputs: list[Value | None]) -> None:
        self.inputs, self.stage_count = inputs, 0
        self.known: dict[Dim | None, Argument] = {}
        for index, value in enumerate(inputs):
            self.note(value, "input", index)

    def note(self, value: Value | None, kind: str, which: int) -> None:
        for axis, dim in enumerate(value.shape or () if value else ()):
            if isinstance(dim, Symbol):
                self.known.setdefault(dim, (kind, which, axis))

    def add_stage(self, value: Value | None) -> None:
        self.note(value, "stage", self.stage_count)
        self.stage_count += 1

    def view(self, steps: list[Step]) -> View:
        encoded = []
        for op, given, result in steps:
            if isinstance(given, Value):
                arguments = [self.item(given, index) for index in range(_target_length(given))]
            else:
                arguments = [("number", 0, number) for number in given]
            encoded.append((op, tuple(arguments)))
            self.add_stage(result)
        return tuple(encoded)

    def item(self, target: Value, index: int) -> Argument:
        item = target.items[index] if target.items else None
        if isinstance(item, int):
            return "number", 0, item
        if item in self.known:
            return self.known[item]
        concat = target.made_by("Concat")
        if concat and all(_target_length(part) for part in concat.inputs):
            for part in concat.inputs:
                if index < _target_length(part):
                    return self.item(part, index)
                index -= _target_length(part)
        if target not in self.inputs:
            self.inputs.append(target)
        return "item", self.inputs.index(target), index


def _absorb(g: Builder, node: Node, after: list[Step]) -> Value | None:
    count, is_attention = OPERAND_COUNTS[node.op], node.op == ATTENTION
    inputs = [node.input(index) for index in range(count)]
    before: list[list[Step]] = [[] for _ in inputs]
    scales = []
    for index, operand in enumerate(inputs[: MASKS.stop if is_attention else 1]):
        if operand is not None:
            traced = _trace_operand(operand, is_attention and index < 2, index in MASKS)
            inputs[index], before[index] = traced[:2]
            scales.append(traced[2])
    attrs = dict(node.attrs)
    if is_attention:
        attrs["scale"] *= math.prod(scales)
    if not any(before) and not after and attrs == node.attrs:
        return None

    sizes = _Sizes(inputs)
    views = [sizes.view(steps) for steps in before]
    if after:
        sizes.add_stage(node.output)
    views.append(sizes.view(after))
    if not any(views):
        return g.op(node.op, *inputs, **attrs)
    fused = g.op(node.op, *inputs, **{**attrs, "views": views})
    return g.guard(fused, _unfused(node.op, attrs, views))


def _unfused(op: str, attrs: dict[str, Any], views: list[View]) -> Callable[..., Value]:
    """Writes the fallback: each view as plain steps again, around a kernel that has none."""

    def write(g: Builder, *inputs: Any) -> Value:
        stages: list[Value] = []

        def size(kind: str, which: int, index: int) -> Any:
            if kind == "number":
                return [index]
            if kind == "item":
                return g.Slice(inputs[which], [index], [index + 1])
            return g.Shape(
                (inputs if kind == "input" else stages)[which], start=index, end=index + 1
            )

        def follow(x: Value, view: View) -> Value:
            for step, arguments in view:
                numbers: Any = [index for _, _, index in arguments]
                if any(kind != "number" for kind, _, _ in arguments):
                    numbers = g.Concat(*[size(*argument) for argument in arguments], axis=0)
                if step == "Transpose":
                    x = g.Transpose(x, perm=numbers)
                elif step == "Slice":
                    x = g.Slice(x, numbers[1:2], numbers[2:], numbers[:1])
                elif step == "ExactReshape":
                    x = g.Reshape(x, numbers, allowzero=1)
                else:
                    x = g.op(step, x, numbers)
                stages.append(x)
            return x

        operands = [follow(x, view) for x, view in zip(inputs, views[:-1], strict=False)]
        stages.append(g.op(op, *operands, **attrs))
        return follow(stages[-1], views[-1])

    return write


def absorb_views(graph: Graph) -> None:
    rules = Rules()
    # A kernel that absorbs the steps after it is written where the last of them stands, because
    # their targets may be computed after the kernel's own place in the graph.
    waiting: dict[Node, tuple[Node, list[Step]]] = {}
    written: set[Node | None] = set()

    @rules.on(ATTENTION, ROTARY, *REORDERINGS)
    def absorb(g: Builder, node: Node) -> Results:
        kernel, after = waiting.pop(node, (node, []))
        if kernel.op not in OPERAND_COUNTS or kernel in written:
            return None
        if kernel is node and node.op == ATTENTION and (after := _trace_output(node.output)):
            last = after[-1].result
            assert last is not None and last.producer is not None
            waiting[last.producer] = node, after
            return None
        if (fused := _absorb(g, kernel, after)) is not None:
            fused.shape = node.output.shape
            written.add(fused.producer)
        return fused

    rewrite(graph, rules)
