"""Sequences, which run as Python lists, and optionals, which are their element or None."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortpy._kernels.dtypes import BOOL, FLOAT32, INT64, UNKNOWN
from ortpy._kernels.runtime.control import Invoker
from ortpy.compiler.graph.ir import Fact, Graph, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.bodies import check_body, own_inputs
from ortpy.compiler.opdef.infer import learn
from ortpy.compiler.opdef.registry import operator
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe


def _container(node: Node) -> Fact:
    return Fact(node.inputs[0].dtype, container=True)


def _listed(sequence: object) -> list[Array]:
    if not isinstance(sequence, list):
        raise InvalidArgument("input_sequence must be a sequence")
    return sequence


def _alike(tensors: list[Array]) -> list[Array]:
    if not all(isinstance(tensor, np.ndarray) for tensor in tensors):
        raise InvalidArgument("a sequence can hold only tensors")
    if len(types := {tensor.dtype for tensor in tensors}) > 1:
        raise InvalidArgument(f"a sequence cannot mix {' and '.join(sorted(map(str, types)))}")
    return tensors


def _empty_facts(node: Node) -> Fact:
    return Fact(node.attrs["dtype"] or FLOAT32, container=True)


@operator(since=11, facts=_empty_facts)
def sequence_empty(*, dtype: int | None = None) -> Recipe:
    return kernels.NumpyKernel(list)


@operator(since=11, facts=_container, keeps_halves=True)
def sequence_construct(first: Value, *others: Value) -> Recipe:
    return kernels.NumpyKernel(lambda *tensors: _alike(list(tensors)))


def _insert_facts(node: Node) -> Fact:
    return Fact(node.inputs[1].dtype or node.inputs[0].dtype, container=True)


@operator(since=11, facts=_insert_facts, keeps_halves=True)
def sequence_insert(input_sequence: Value, tensor: Value, position: Value | None = None) -> Recipe:
    return kernels.SequenceInsert()


@operator(since=11, facts=_container, keeps_halves=True)
def sequence_erase(input_sequence: Value, position: Value | None = None) -> Recipe:
    return kernels.SequenceErase()


@operator(since=11, keeps_halves=True)
def sequence_at(input_sequence: Value, position: Value) -> Recipe:
    return kernels.SequenceAt()


@operator(since=11, facts=lambda node: Fact(INT64, ()), keeps_halves=True)
def sequence_length(input_sequence: Value) -> Recipe:
    return kernels.SequenceLength()


@operator(since=11, facts=_container, keeps_halves=True)
def split_to_sequence(
    input: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Recipe:
    def cut(x: Array, split: Array | None = None) -> list[Array]:
        if not -x.ndim <= axis < x.ndim:
            raise InvalidArgument(f"axis {axis} does not exist at rank {x.ndim}")
        length, before = x.shape[axis], (slice(None),) * (axis % x.ndim)
        if split is None and not keepdims:
            return [np.asarray(x.take(index, axis), x.dtype) for index in range(length)]
        return [x[(*before, slice(*part))] for part in _parts(length, split)]

    return kernels.NumpyKernel(cut)


def _parts(length: int, split: Array | None) -> list[tuple[int, int]]:
    """Where each part of a SplitToSequence starts and ends."""
    sizes: Any = 1 if split is None else split.tolist()
    if isinstance(sizes, int) and sizes > 0:
        return [(start, min(start + sizes, length)) for start in range(0, length, sizes)]
    if np.ndim(sizes) != 1 or min(sizes, default=0) < 0 or sum(sizes) != length:
        raise InvalidArgument(f"an axis of {length} cannot be split into parts of {sizes}")
    return [(end - size, end) for size, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]


@operator(since=11, keeps_halves=True)
def concat_from_sequence(input_sequence: Value, *, axis: int, new_axis: int = 0) -> Recipe:
    def compute(sequence: Any) -> Any:
        parts = _alike(_listed(sequence))
        if new_axis:
            return np.stack(parts, axis)
        # As in Concat, a part that is empty along the axis may have any other sizes.
        filled = [part for part in parts if part.ndim != parts[0].ndim or part.shape[axis]]
        return np.concatenate(filled or parts[:1], axis)

    return kernels.NumpyKernel(compute)


def _map_body_facts(node: Node) -> None:
    body, inputs = node.attrs["body"], own_inputs(node)
    check_body(node, body, len(inputs), len(node.outputs))
    for inner, outer in zip(body.inputs, inputs, strict=False):
        learn(inner, Fact(outer.dtype, None if outer.container else outer.shape))


def _map_facts(node: Node) -> list[Fact]:
    return [Fact(value.dtype, container=True) for value in node.attrs["body"].outputs]


@operator(since=17, facts=_map_facts, body_facts=_map_body_facts, keeps_halves=True)
def sequence_map(input_sequence: Value, *additional_inputs: Value, body: Graph) -> Recipe:
    count, output_count = 1 + len(additional_inputs), len(body.outputs)

    def map_over(invoke: Invoker, *operands: Any) -> list[list[Array]]:
        inputs, captured = operands[:count], operands[count:]
        length = len(_listed(inputs[0]))
        columns = [x if isinstance(x, list) else [x] * length for x in inputs]
        if len(lengths := {len(column) for column in columns}) > 1:
            raise InvalidArgument(f"the sequences have different lengths: {sorted(lengths)}")
        rows = [invoke(0, [*row, *captured]) for row in zip(*columns, strict=True)]
        return [[row[index] for row in rows] for index in range(output_count)]

    return kernels.Driver(map_over, body.plan)


def _optional_facts(node: Node) -> Fact:
    described = node.input(0) or node.attrs["type"]
    return Fact(described.dtype if described else UNKNOWN, container=True)


@operator(since=15, facts=_optional_facts, keeps_halves=True)
def optional(input: Value | None = None, *, type: Value | None = None) -> Recipe:
    if input is None and type is None:
        raise InvalidGraph("it needs an input or the attribute 'type'")
    return kernels.Identity() if input else kernels.NumpyKernel(lambda: None)


@operator(since=15, facts=lambda node: Fact(BOOL, ()), keeps_halves=True)
def optional_has_element(input: Value | None = None) -> Recipe:
    return kernels.NumpyKernel(lambda element=None: np.array(element is not None))


@operator(since=15, keeps_halves=True)
def optional_get_element(input: Value) -> Recipe:
    def unwrap(element: Any) -> Any:
        if element is None:
            raise InvalidArgument("the optional is empty")
        return element

    return kernels.NumpyKernel(unwrap)
