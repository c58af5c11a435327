"""Computes only the rows that a Gather, a Slice or a strided 1x1 convolution goes on to read.

A classifier ends in Gather(hidden, 0, axis=1), where hidden is [8, 128, 768]. That selection moves
up through the last layer's normalisations, products and residual sums, and through its attention's
queries, so all of these work on [8, 1, 768]. It stops at the layer's input, which the keys and
values need whole.

One sweep from the outputs finds the values whose readers all want the same rows. The steps that
make them are then written again for those rows, and the originals lose their readers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ortpy._kernels.dtypes import INT64
from ortpy._kernels.tensor.movement import slice_range
from ortpy.compiler.graph.ir import Dim, Graph, Node, Symbol, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.sizes import product, same_size, slice_bounds
from ortpy.compiler.ops.attention.scoring import length_of
from ortpy.compiler.ops.attention.standard import ATTENTION, MASKS, OFFSETS, RELATIVE_BIAS
from ortpy.compiler.ops.tensor.movement import ANY_LENGTH
from ortpy.compiler.passes.rewrite import Results, Rules, rewrite
from ortpy.compiler.passes.rows.axes import (
    ROW_WISE,
    Sources,
    broadcast_sources,
    is_per_tensor,
    sources_of,
)
from ortpy.compiler.passes.simplify.shapes import constant_target

CONV = "ortpy.Conv"
COSTLY = frozenset({"MatMul", ATTENTION, RELATIVE_BIAS, CONV, *ROW_WISE})


class Pick(NamedTuple):
    """Some positions along one axis: those that `indices` lists, or else a slice."""

    start: int | Value = 0
    end: int | Value = ANY_LENGTH
    step: int = 1
    indices: Value | None = None

    def length_from(self, length: Dim) -> int | None:
        if self.indices is not None:
            size = product(self.indices.shape or ())
            return size if isinstance(size, int) else None
        if isinstance(length, int) and isinstance(self.start, int) and isinstance(self.end, int):
            return len(slice_range(length, self.start, self.end, self.step))
        return None

    @property
    def suits_broadcast(self) -> bool:
        """Whether it leaves an axis of length 1 as it is."""
        return self.indices is None and self.length_from(1) == 1

    @property
    def is_stride(self) -> bool:
        return self == Pick(step=self.step)


Selection = dict[int, Pick]  # by axis; an empty one stands for the whole value


def compute_only_read_rows(graph: Graph) -> None:
    readers: dict[Node, Selection] = {}
    movable: dict[Node, list[Selection]] = {}
    _survey(graph, readers, movable)
    if not readers:
        return
    writer, rules = _Writer(movable), Rules()

    @rules.on("Gather", "Slice", CONV)
    def read_selected(g: Builder, node: Node) -> Results:
        if node not in readers or node.inputs[0].producer not in movable:
            return None
        selected = writer.selected(g, node.inputs[0], readers[node])
        if node.op == CONV:
            return g.copy(node, selected, *node.inputs[1:], strides=())
        if node.op == "Gather" and node.inputs[1].rank == 0:
            return g.Gather(selected, g.constant(0, node.inputs[1].dtype), **node.attrs)
        return selected

    rewrite(graph, rules)


def _survey(
    graph: Graph, readers: dict[Node, Selection], movable: dict[Node, list[Selection]]
) -> None:
    """Finds the selections, and the steps worth narrowing with what each needs of its inputs."""
    wanted: dict[Value, Selection] = {value: {} for value in graph.outputs}
    found: list[tuple[Node, list[Selection]]] = []
    for node in reversed(graph.nodes):
        asked = [wanted[value] for value in node.outputs if value in wanted]
        if not asked:
            continue
        for body in node.graphs:
            _survey(body, readers, movable)
        needs = _needs(node, asked[0]) if asked[0] and asked.count(asked[0]) == len(asked) else None
        if needs is not None:
            found.append((node, [*needs, asked[0]]))
        elif selection := _selection(node):
            readers[node], needs = selection, [selection]
        # A narrowed Reshape gets a constant target, so the sizes in the old one are not needed.
        inputs = node.inputs[:1] if needs and node.op == "Reshape" else node.inputs
        for index, value in enumerate(inputs):
            need = needs[index] if needs and index < len(needs) else {}
            if value is not None and wanted.setdefault(value, need) != need:
                wanted[value] = {}
    for node, needs in reversed(found):
        if node.op in COSTLY or any(x and x.producer in movable for x in node.inputs):
            movable[node] = needs


def _selection(node: Node) -> Selection:
    """What the node reads of its first input, unless that may be all of it."""
    shape = node.inputs[0].shape if node.op in ("Gather", "Slice", CONV) else None
    if not shape or len(shape) < 2:
        return {}
    if node.op == CONV:
        return _strides(node) if _is_pointwise(node) else {}
    picks = _gathered(node, shape) if node.op == "Gather" else _sliced(node)
    counts = [(pick.length_from(shape[axis]), shape[axis]) for axis, pick in picks.items()]
    return {} if any(length in (1, count) for count, length in counts) else picks


def _gathered(gather: Node, shape: Sequence[Dim]) -> Selection:
    indices, axis = gather.inputs[1], gather.attrs["axis"]
    if indices.rank not in (0, 1) or not -len(shape) <= axis < len(shape):
        return {}
    axis, index = axis % len(shape), indices.scalar()
    least = length if isinstance(length := shape[axis], int) else 1
    if isinstance(index, int) and -least <= index < least:
        return {axis: Pick(index, index + 1 or ANY_LENGTH)}
    # Indices that repeat could ask for more rows than there are.
    listed = indices.integers() or []
    is_few = indices.shape in ((), (1,)) or 0 < len(listed) == len(set(listed))
    return {axis: Pick(indices=indices)} if is_few else {}


def _sliced(node: Node) -> Selection:
    bounds: Any = slice_bounds(node) or {}
    picks = {}
    for axis, (start, end, step) in bounds.items():
        limits = [
            min(limit, ANY_LENGTH) if isinstance(limit, int) else computed
            for limit, computed in zip((start, end), node.inputs[1:3], strict=True)
        ]
        is_fixed = isinstance(start, int) and isinstance(end, int)
        if not isinstance(step, int) or step < 1 or not (is_fixed or len(bounds) == 1):
            return {}
        if (pick := Pick(limits[0], limits[1], step)) != Pick():
            picks[axis] = pick
    return picks


def _is_pointwise(conv: Node) -> bool:
    taps = (conv.inputs[1].shape or ())[2:]
    return taps == (1,) * conv.attrs["rank"] and not any(conv.attrs["pads"])


def _strides(conv: Node, after: Selection | None = None) -> Selection:
    """The convolution's strides, times those of a selection that follows it."""
    strides = conv.attrs["strides"] or (1,) * conv.attrs["rank"]
    steps = {axis: n * (after or {}).get(axis, Pick()).step for axis, n in enumerate(strides, 1)}
    is_valid = len(steps) == conv.attrs["rank"] and all(0 < n < 1 << 31 for n in steps.values())
    return {axis: Pick(step=step) for axis, step in steps.items() if step > 1 and is_valid}


def _needs(node: Node, selection: Selection) -> list[Selection] | None:
    """What the node needs of each input to give this much of its outputs; None if all."""
    if node.output.shape is None:
        return None
    if node.op == CONV:
        return _convolution_needs(node, selection)
    if node.op == "Reshape":
        narrowed = _narrowed_reshape(node, selection)
        return narrowed and [narrowed[0], {}]
    needs: list[Selection] = [{} for _ in node.inputs]
    for axis, pick in selection.items():
        is_attention = node.op == ATTENTION
        sources = _query_sources(node, axis, pick) if is_attention else sources_of(node, axis)
        if sources is None or node.output.shape[axis] == 1:
            return None
        for value, source, need in zip(node.inputs, sources, needs, strict=True):
            if source is None or value.shape[source] == 1:
                continue
            is_whole = isinstance(length := value.shape[source], int)
            if not (is_whole or pick.suits_broadcast or same_size(length, node.output.shape[axis])):
                return None
            need[source] = pick
    if node.op == ATTENTION and _counts_positions(node):
        needs[0] = {}  # where the first query stands follows from the whole length
    return needs


def _convolution_needs(conv: Node, selection: Selection) -> list[Selection] | None:
    """Any convolution can take longer strides, and a pointwise one can also pass them on."""
    is_spatial = all(0 < axis <= conv.attrs["rank"] for axis in selection)
    if not is_spatial or not all(pick.is_stride for pick in selection.values()):
        return None
    if not (strides := _strides(conv, selection)):
        return None
    if _is_pointwise(conv):
        return [strides, *[{} for _ in conv.inputs[1:]]]
    return [{} for _ in conv.inputs] if conv.attrs["auto_pad"] in ("NOTSET", "VALID") else None


def _counts_positions(attention: Node) -> bool:
    return bool(max(attention.attrs["left"], attention.attrs["right"]) >= 0)


def _query_sources(attention: Node, axis: int, pick: Pick) -> Sources | None:
    if any(x is not None and x.rank is None for x in attention.inputs):
        return None
    query, shape = attention.inputs[0].shape, attention.output.shape or ()
    if attention.attrs["views"] or axis != len(shape) - 2 or len(query) < 2:
        return None
    if _counts_positions(attention):
        is_run = pick.indices is None and pick.step == 1 and isinstance(pick.start, int)
        if not is_run or not same_size(query[-2], shape[axis]):
            return None
    sources: Sources = [len(query) - 2, *[None] * (len(attention.inputs) - 1)]
    sources[MASKS] = broadcast_sources(attention, axis)[MASKS]
    return sources


def _narrowed_reshape(reshape: Node, selection: Selection) -> tuple[Selection, list[int]] | None:
    """The selection before a Reshape that keeps its axes intact, and the target that then fits."""
    if reshape.inputs[0].shape is None or reshape.output.shape is None:
        return None
    before, after = reshape.inputs[0].shape, reshape.output.shape
    narrow_before, narrow_after, moved = list(before), list(after), {}
    for axis, pick in selection.items():
        for source, length in enumerate(before):
            if same_size(length, after[axis]) and (
                same_size(product(before[:source]), product(after[:axis]))
                or same_size(product(before[source + 1 :]), product(after[axis + 1 :]))
            ):
                break
        else:
            return None
        moved[source] = pick
        narrow_before[source] = narrow_after[axis] = pick.length_from(length) or Symbol()
    target = constant_target(Value(shape=tuple(narrow_before)), tuple(narrow_after))
    return None if target is None else (moved, target)


class _Writer:
    """Writes the narrowed steps where the first selection that reads them stands."""

    def __init__(self, movable: dict[Node, list[Selection]]) -> None:
        self.movable = movable
        self.order = {node: index for index, node in enumerate(movable)}
        self.narrowed: dict[Value, Value] = {}

    def selected(self, g: Builder, value: Value, selection: Selection) -> Value:
        unwritten, pending = set[Node](), [value]
        while pending:
            x = pending.pop()
            maker = None if x in self.narrowed else x.producer
            if maker in self.movable and maker not in unwritten:
                unwritten.add(maker)
                pending += filter(None, maker.inputs)
        for node in sorted(unwritten, key=self.order.__getitem__):
            outputs = self._write(g, node)
            self.narrowed.update(zip(node.outputs, outputs, strict=True))
        return self._operand(g, value, selection)

    def _operand(self, g: Builder, value: Value, selection: Selection) -> Value:
        if not selection:
            return value
        return self.narrowed[value] if value in self.narrowed else _select(g, value, selection)

    def _write(self, g: Builder, node: Node) -> list[Value]:
        *needs, selection = self.movable[node]
        attrs = dict(node.attrs)
        if node.op == CONV:
            steps = _strides(node, selection)
            if node.inputs[0] in self.narrowed:
                steps = {}
            else:
                needs[0] = {}
            attrs["strides"] = [steps.get(axis + 1, Pick()).step for axis in range(attrs["rank"])]
        inputs: list[Any] = [
            x and self._operand(g, x, need) for x, need in zip(node.inputs, needs, strict=True)
        ]
        if node.op == "Reshape":
            narrowed: Any = _narrowed_reshape(node, selection)
            inputs[1], attrs["allowzero"] = narrowed[1], 0
        elif node.op == ATTENTION and _counts_positions(node):
            inputs = _with_later_queries(g, inputs, *selection.values())
        outputs = g.several(node.op, len(node.outputs), *inputs, **attrs)
        g.nodes[-1].origins = node.origins
        return outputs


def _with_later_queries(g: Builder, inputs: list[Any], pick: Pick) -> list[Any]:
    """Attention's inputs for a run of its queries, which keep their positions among the keys."""
    query, axis = inputs[0], inputs[0].rank - 2
    first = g.constant([pick.start])
    if isinstance(pick.start, int) and pick.start < 0:
        first = g.Max(g.Add(length_of(g, query, axis), first), [0])
    inputs = [_select(g, query, {axis: pick}), *inputs[1:], *[None] * (OFFSETS + 1 - len(inputs))]
    inputs[OFFSETS] = first if inputs[OFFSETS] is None else g.Add(inputs[OFFSETS], first)
    return inputs


def _select(g: Builder, value: Value, selection: Selection) -> Value:
    # An integer product is recognised by the DequantizeLinear right in front of it.
    if (dequantise := value.made_by("DequantizeLinear")) and is_per_tensor(dequantise):
        source, *parameters = dequantise.inputs
        return g.copy(dequantise, _select(g, source, selection), *parameters)
    for axis, pick in selection.items():
        if pick.indices is not None:
            value = g.Gather(value, g.Reshape(pick.indices, [-1]), axis=axis)
        else:
            start, end = ([x] if isinstance(x, int) else g.Cast(x, to=INT64) for x in pick[:2])
            value = g.Slice(value, start, end, [axis], [pick.step])
    return value
