"""Moves the transposes that follow channels-last kernels towards the outputs.

Each meets the opposite transpose in front of the next such kernel, and the two cancel, so a
convolutional network runs channels-last from end to end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder, as_list
from ortpy.compiler.opdef.infer import operator_of
from ortpy.compiler.opdef.sizes import same_size
from ortpy.compiler.ops.nn.window import channels_first, channels_first_perm
from ortpy.compiler.ops.tensor.reduce import KINDS, reduced_axes
from ortpy.compiler.passes.rewrite import ANY, Results, Rules
from ortpy.runtime.labels import ChannelsLast

Perm = tuple[int, ...]
# Writes the node again for `x`, its first input as it was before the transpose.
Sinker = Callable[[Builder, Node, Value, Perm], Results]

WINDOWS = frozenset({"ortpy.Conv", "ortpy.ConvTranspose", "ortpy.MaxPool", "ortpy.AveragePool"})
NEARBY_STEPS = 4

SINKERS: dict[str, Sinker] = {}


def layout_rules() -> Rules:
    rules = Rules()
    # At rank 3 a transpose is its own inverse, so a node could be turned back and forth for ever.
    settled: set[Node] = set()

    @rules.on(ANY)
    def sink(g: Builder, node: Node) -> Results:
        perms = [perm for value in node.inputs if (perm := channels_first_perm(value))]
        if not perms or node in settled or node.fallback:
            return None
        results = None
        if node.op == "Concat" or operator_of(node).elementwise:
            results = _through_all_inputs(g, node, max(perms, key=len))
        if results is None and node.op in SINKERS and (perm := channels_first_perm(node.inputs[0])):
            results = SINKERS[node.op](g, node, node.inputs[0].producer.inputs[0], perm)
        settled.update(g.nodes)
        if results is not None:  # so that errors show shapes as the model has them
            for moved in (node, *g.nodes):
                moved.origins = tuple(ChannelsLast(*origin) for origin in moved.origins)
        return results

    return rules


def _is_free(shape: Sequence[Any] | None, perm: Perm) -> bool:
    """Whether a value of this shape has the same order in memory before the transpose."""
    if shape is None:
        return False
    order = [perm[axis] for axis, size in enumerate(shape, len(perm) - len(shape)) if size != 1]
    return order == sorted(order)


def _through_all_inputs(g: Builder, node: Node, perm: Perm) -> Results:
    saved = added = 0
    for value in filter(None, node.inputs):
        if value.rank is None or value.rank > len(perm):
            return None
        if channels_first_perm(value) == perm:
            saved += not _is_free(value.shape, perm)
        elif value.constant is None:
            added += not _is_free(value.shape, perm)
    # An even trade pays only among convolutions, where the new transpose is likely to cancel.
    if added > saved or (added and added == saved and not _is_near_a_window(node)):
        return None
    inputs = [value and _untransposed(g, value, perm) for value in node.inputs]
    changed = {"axis": perm[node.attrs["axis"]]} if node.op == "Concat" else {}
    return g.Transpose(g.copy(node, *inputs, **changed), perm=perm)


def _is_near_a_window(node: Node) -> bool:
    layer = [node]
    for _ in range(NEARBY_STEPS):
        layer = list({v.producer for n in layer for v in n.inputs[:2] if v and v.producer})
        if any(producer.op in WINDOWS for producer in layer):
            return True
    return False


def _untransposed(g: Builder, value: Value, perm: Perm) -> Value:
    if channels_first_perm(value) == perm and value.producer:
        source: Value = value.producer.inputs[0]
        return source
    if all(size == 1 for size in value.shape or ()):
        return value
    if missing := len(perm) - (value.rank or 0):
        value = g.Unsqueeze(value, list(range(missing)))
    return g.Transpose(value, perm=[perm.index(axis) for axis in range(len(perm))])


def sinks(*ops: str) -> Callable[[Sinker], Sinker]:
    def register(sinker: Sinker) -> Sinker:
        SINKERS.update(dict.fromkeys(ops, sinker))
        return sinker

    return register


def _mapped(axes: Sequence[int] | None, perm: Perm) -> list[int] | None:
    """None for unknown axes, and for invalid ones, which the kernel will report."""
    if axes is None or any(not -len(perm) <= axis < len(perm) for axis in axes):
        return None
    return [perm[axis] for axis in axes]


def _without(perm: Perm, removed: Sequence[int]) -> list[int]:
    """The permutation of the axes that remain."""
    kept = [axis for axis in perm if axis not in removed]
    return [sorted(kept).index(axis) for axis in kept]


@sinks("Split", "Softmax", "LogSoftmax", "QuantizeLinear", "DequantizeLinear")
def _along_an_axis(g: Builder, node: Node, x: Value, perm: Perm) -> Results:
    if node.attrs.get("block_size") or not (axes := _mapped([node.attrs["axis"]], perm)):
        return None
    attrs = {**node.attrs, "axis": axes[0]}
    parts = g.several(node.op, len(node.outputs), x, *node.inputs[1:], **attrs)
    return [g.Transpose(part, perm=perm) for part in as_list(parts)]


@sinks("Slice")
def _slice(g: Builder, node: Node, x: Value, perm: Perm) -> Results:
    starts, ends, given = node.inputs[1], node.inputs[2], node.input(3)
    count = starts.shape[0] if starts.rank == 1 else None
    implied = range(count) if isinstance(count, int) else None
    if not (axes := _mapped(given.integers() if given else implied, perm)):
        return None
    return g.Transpose(g.Slice(x, starts, ends, axes, node.input(4)), perm=perm)


@sinks("Pad")
def _pad(g: Builder, node: Node, x: Value, perm: Perm) -> Results:
    given = node.input(3)
    if not (axes := _mapped(given.integers() if given else range(len(perm)), perm)):
        return None
    return g.Transpose(g.copy(node, x, node.inputs[1], node.input(2), axes), perm=perm)


@sinks("Resize")
def _resize(g: Builder, node: Node, x: Value, perm: Perm) -> Results:
    if not (axes := _mapped(node.attrs["axes"] or range(len(perm)), perm)):
        return None
    return g.Transpose(g.copy(node, x, *node.inputs[1:], axes=axes), perm=perm)


@sinks(*(f"Reduce{name}" for name in KINDS))
def _reduce(g: Builder, node: Node, x: Value, perm: Perm) -> Results:
    if not (axes := _mapped(reduced_axes(node), perm)):
        return None
    return g.Transpose(
        g.copy(node, x, axes), perm=perm if node.attrs["keepdims"] else _without(perm, axes)
    )


@sinks("Squeeze")
def _squeeze(g: Builder, node: Node, x: Value, perm: Perm) -> Results:
    given = node.input(1)
    if not (axes := _mapped(given.integers() if given else None, perm)):
        return None
    return g.Transpose(g.Squeeze(x, axes), perm=_without(perm, axes))


@sinks("Unsqueeze")
def _unsqueeze(g: Builder, node: Node, x: Value, perm: Perm) -> Results:
    """A new spatial axis, as exporters add to run a 1-D convolution as a 2-D one."""
    axes, rank = node.inputs[1].integers() or [], len(perm) + 1
    if len(axes) != 1 or not -rank <= axes[0] < rank or axes[0] % rank < 2:
        return None
    return g.Transpose(
        g.Unsqueeze(x, [axes[0] % rank - 1]), perm=(0, rank - 1, *range(1, rank - 1))
    )


@sinks("Reshape")
def _reshape(g: Builder, node: Node, x: Value, perm: Perm) -> Results:
    """Pixels that are regrouped, as where tokens become an image again."""
    before, after = node.inputs[0].shape, node.output.shape
    if not before or not after or len(after) < 3 or node.inputs[1].shape != (len(after),):
        return None
    channels = before[1]
    if not isinstance(channels, int) or not channels or not all(map(same_size, before[:2], after)):
        return None
    if any(use.op != "Shape" and use is not node for use in node.inputs[0].uses):
        return None
    # A 0 copies a spatial size, and those move by one place in the target as they do in the input.
    target = g.Concat(g.Gather(node.inputs[1], [0, *range(2, len(after))]), [channels], axis=0)
    return channels_first(g, g.copy(node, x, target), len(after) - 2)


@sinks("ortpy.LayerNorm")
def _instance_norm(g: Builder, node: Node, x: Value, perm: Perm) -> Results:
    if len(perm) != 3 or node.attrs["axis"] not in (-1, 2) or len(node.inputs + node.outputs) > 2:
        return None
    y = g.op("ortpy.GroupNorm", x, groups=0, epsilon=node.attrs["epsilon"], channels_last=1)
    return g.Transpose(y, perm=perm) if x.dtype == FLOAT32 else None


@sinks("Shape")
def _shape(g: Builder, node: Node, x: Value, perm: Perm) -> Results:
    return g.Gather(g.Shape(x), list(perm[node.attrs["start"] : node.attrs["end"]]))
