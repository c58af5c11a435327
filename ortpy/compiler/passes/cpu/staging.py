"""Has a pointwise convolution compute its own input, band by band, which stays in cache.

The input is a depthwise convolution's output, or a plane times a squeeze-and-excite gate. This runs
after elementwise steps are fused, so either convolution may be inside an `ortpy.Fused`.
"""

from __future__ import annotations

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.lower import lower_node

MAX_WEIGHTS = 64 << 10  # that stay in the L2 cache from band to band


def stage_pointwise_inputs(graph: Graph) -> None:
    own = set(graph.nodes)
    for index, node in enumerate(graph.nodes):
        for body in node.graphs:
            stage_pointwise_inputs(body)
        conv = _within(node)
        if not _is_small_pointwise(conv):
            continue
        x = conv.inputs[0]
        if x.sole_use is not node or node.inputs.count(x) > 1 or not (first := x.producer):
            continue
        if first in own and (staged := _staged(first, conv)):
            graph.nodes[index] = _replace(node, first, staged)
    graph.nodes = [node for node in graph.nodes if not node.removed]


def _within(node: Node) -> Node:
    return node.attrs["producer"] if node.op == "ortpy.Fused" else node


def _is_float_conv(node: Node) -> bool:
    if node.op != "ortpy.Conv" or node.fallback or node.inputs[1].constant is None:
        return False
    is_plain = node.attrs["precision"] == "float32" and node.attrs["input_slope"] == 1
    return is_plain and node.inputs[0].dtype == node.inputs[1].dtype == FLOAT32


def _is_small_pointwise(conv: Node) -> bool:
    if not _is_float_conv(conv) or conv.attrs["group"] != 1:
        return False
    weights, attrs = conv.inputs[1].constant, conv.attrs
    if weights.shape[2:] != (1,) * attrs["rank"] or conv.inputs[0].rank != attrs["rank"] + 2:
        return False
    is_dense = not any(attrs["pads"]) and all(stride == 1 for stride in attrs["strides"])
    return is_dense and 0 < weights.size <= MAX_WEIGHTS and lower_node(conv).kernel.name == "Conv"


def _staged(first: Node, conv: Node) -> Node | None:
    """The node that does the work of both, if there is one."""
    depthwise, origins = _within(first), (*conv.origins, *first.origins)
    if first.op == "Mul" and not first.fallback:
        x, gate = first.inputs[::-1] if _is_gate(*first.inputs) else first.inputs
        if not _is_gate(gate, x) or _is_gate(x, gate):
            return None
        inputs = [x, gate, *conv.inputs[1:]]
        return Node("ortpy.GatedConv", inputs, conv.outputs, {"pointwise": conv}, origins)
    if not _is_float_conv(depthwise) or lower_node(depthwise).kernel.name != "Depthwise":
        return None
    if len(first.inputs) > len(depthwise.inputs):  # its activation reads other values
        return None
    if first.attrs.get("least_rank", 0) > depthwise.attrs["rank"] + 2:
        return None
    inputs, attrs = [*first.inputs, *conv.inputs[1:]], {"first": first, "pointwise": conv}
    return Node("ortpy.SeparableConv", inputs, conv.outputs, attrs, origins)


def _is_gate(gate: Value, x: Value) -> bool:
    """Whether it has one value for each sample and channel of x."""
    if not gate.shape or not x.shape or gate.rank != x.rank or gate.dtype != FLOAT32:
        return False
    is_flat = all(size == 1 for size in gate.shape[1:-1])
    return is_flat and isinstance(x.shape[-1], int) and gate.shape[-1] == x.shape[-1]


def _replace(node: Node, first: Node, staged: Node) -> Node:
    first.remove()
    if node.op != "ortpy.Fused":
        node.remove()
        return staged
    staged.detach()
    node.set_inputs([*staged.inputs, *node.inputs[len(_within(node).inputs) :]])
    node.attrs["producer"] = staged
    node.origins = (*node.origins, *first.origins)
    return node
