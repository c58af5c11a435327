"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortpy._kernels.dtypes import INT64, numpy_type
from ortpy.compiler.graph.ir import Dim, Fact, Graph, Node, Value
from ortpy.compiler.graph.reader import declared_shapes
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.bodies import check_body, common_shape, learn_carried, own_inputs
from ortpy.compiler.opdef.infer import learn
from ortpy.compiler.opdef.registry import operator
from ortpy.compiler.opdef.signature import Ints
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.plan import Plan, Recipe


def _either(a: Value, b: Value) -> Fact:
    return Fact(a.dtype or b.dtype, common_shape(a.shape, b.shape), a.container or b.container)


def _check_branches(node: Node) -> None:
    for branch in node.graphs:
        check_body(node, branch, 0, len(node.outputs))
    # A branch that cannot be taken may make no sense for these shapes, so no pass should see it.
    if isinstance(condition := node.inputs[0].scalar(), bool):
        taken = node.attrs["then_branch" if condition else "else_branch"]
        node.graphs, node.attrs = [taken], {"then_branch": taken, "else_branch": taken}


def _if_facts(node: Node) -> list[Fact]:
    return list(map(_either, node.attrs["then_branch"].outputs, node.attrs["else_branch"].outputs))


@operator("If", facts=_if_facts, body_facts=_check_branches, keeps_halves=True)
def if_(cond: Value, *, then_branch: Graph, else_branch: Graph) -> Recipe:
    return kernels.If(then_branch.plan, else_branch.plan)


def _stacked(entry: Value, axis: int, length: Dim | None) -> Fact:
    """Only numbers are kept: a symbol's size is not known if there is no iteration."""
    if entry.shape is None or not -len(entry.shape) - 1 <= axis <= len(entry.shape):
        return Fact(entry.dtype)
    shape: list[Dim | None] = [dim if isinstance(dim, int) else None for dim in entry.shape]
    shape.insert(axis % (len(shape) + 1), length)
    return Fact(entry.dtype, shape)


def _empty_stacks(
    stacks: Sequence[Value], body: Graph, first: int, axes: Ints
) -> list[Array | None]:
    """The scan outputs of no iteration. Sizes that are neither known nor declared are 0."""
    empties: list[Array | None] = []
    hints = declared_shapes(body).outputs[first:]
    for stack, declared, axis in zip(stacks, hints, axes, strict=False):
        hint = _stacked(Value(shape=declared), axis, 0).shape or [0]
        known = stack.shape or hint
        if len(hint) != len(known):
            hint = known
        dims = [a if isinstance(a, int) else b for a, b in zip(known, hint, strict=True)]
        shape = [dim if isinstance(dim, int) else 0 for dim in dims]
        shape[axis % len(shape)] = 0
        empties.append(np.empty(shape, numpy_type(stack.dtype)) if stack.dtype else None)
    return empties


def _prologue(node: Node) -> Plan | None:
    """The steps that `hoist_invariants` has taken out of the body."""
    return node.graphs[1].plan if len(node.graphs) > 1 else None


def _loop_body_facts(node: Node) -> None:
    body, starts = node.attrs["body"], own_inputs(node)[2:]
    check_body(node, body, 2 + len(starts), 1 + max(len(starts), len(node.outputs)))
    counter, condition = body.inputs[:2]
    # Some exporters declare these two as vectors of one value, and rely on it.
    counter_shape, condition_shape = (
        (1,) if shape and len(shape) == 1 else () for shape in declared_shapes(body).inputs[:2]
    )
    learn(counter, Fact(INT64, counter_shape))
    condition.become(condition.constant or Constant.of(np.ones(condition_shape, bool)))
    learn_carried(body, starts, body.inputs[2 : 2 + len(starts)], body.outputs[1:])


def _loop_facts(node: Node) -> list[Fact]:
    starts, results = own_inputs(node)[2:], node.attrs["body"].outputs[1:]
    stacks = [_stacked(entry, 0, None) for entry in results[len(starts) :]]
    return [*map(_either, starts, results), *stacks]


@operator(facts=_loop_facts, body_facts=_loop_body_facts, keeps_halves=True)
def loop(
    M: Value | None = None, cond: Value | None = None, *v_initial: Value, body: Graph, node: Node
) -> Recipe:
    stacks = node.outputs[len(v_initial) :]
    empties = _empty_stacks(stacks, body, 1 + len(v_initial), (0,) * len(stacks))
    return kernels.Loop(
        body.plan, _prologue(node), len(v_initial), empties, body.inputs[0].rank or 0
    )


def _scan_parts(node: Node) -> tuple[list[Value], list[Value]]:
    """The initial state, and the inputs that are scanned."""
    inputs, scanned = own_inputs(node), node.attrs["num_scan_inputs"]
    if not 0 < scanned <= len(inputs):
        raise InvalidGraph(f"num_scan_inputs is {scanned}, but there are {len(inputs)} inputs")
    return inputs[:-scanned], inputs[-scanned:]


def _for_each(node: Node, name: str, count: int) -> Ints:
    values: Ints = node.attrs[name] or (0,) * count
    if len(values) != count:
        raise InvalidGraph(f"{name} has {len(values)} values, but needs {count}")
    return values


def _scan_body_facts(node: Node) -> None:
    body, (starts, stacks) = node.attrs["body"], _scan_parts(node)
    check_body(node, body, len(starts) + len(stacks), max(len(starts), len(node.outputs)))
    axes = _for_each(node, "scan_input_axes", len(stacks))
    for entry, stack, axis in zip(body.inputs[len(starts) :], stacks, axes, strict=False):
        shape = None
        if stack.shape and -len(stack.shape) <= axis < len(stack.shape):
            shape = list(stack.shape)
            del shape[axis]
        learn(entry, Fact(stack.dtype, shape))
    learn_carried(body, starts, body.inputs[: len(starts)], body.outputs)


def _scan_facts(node: Node) -> list[Fact]:
    results, (starts, stacks) = node.attrs["body"].outputs, _scan_parts(node)
    shape, axis = stacks[0].shape, _for_each(node, "scan_input_axes", len(stacks))[0]
    length = shape[axis] if shape and -len(shape) <= axis < len(shape) else None
    entries = results[len(starts) :]
    pairs = zip(entries, _for_each(node, "scan_output_axes", len(entries)), strict=True)
    return [*map(_either, starts, results), *(_stacked(*pair, length) for pair in pairs)]


@operator(since=9, facts=_scan_facts, body_facts=_scan_body_facts, keeps_halves=True)
def scan(
    *inputs: Value,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
    node: Node,
) -> Recipe:
    def walks(side: str, count: int) -> list[tuple[int, int]]:
        axes, directions = (
            _for_each(node, f"scan_{side}_{x}", count) for x in ("axes", "directions")
        )
        return list(zip(axes, directions, strict=True))

    carried = len(inputs) - num_scan_inputs
    scanned, outputs = walks("input", num_scan_inputs), walks("output", len(body.outputs) - carried)
    empties = _empty_stacks(node.outputs[carried:], body, carried, tuple(x for x, _ in outputs))
    return kernels.Scan(body.plan, _prologue(node), carried, empties, scanned, outputs)
