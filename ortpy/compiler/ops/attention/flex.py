"""FlexAttention: attention whose scores and probabilities pass through subgraphs."""

from __future__ import annotations

from ortpy._kernels.dtypes import FLOAT32, FLOAT64
from ortpy.compiler.graph.ir import Fact, Graph, Node, Value
from ortpy.compiler.opdef.bodies import captured_inputs, check_body, inline
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.infer import learn
from ortpy.compiler.opdef.registry import composite


def _precision(node: Node) -> int:
    return node.attrs["softmax_precision"] or (
        FLOAT64 if node.inputs[0].dtype == FLOAT64 else FLOAT32
    )


def _modifier_facts(node: Node) -> None:
    for body in node.graphs:
        check_body(node, body, 1, 1)
        learn(body.inputs[0], Fact(_precision(node), [None] * 4))


@composite(domain="ai.onnx.preview", body_facts=_modifier_facts)
def flex_attention(
    g: Builder,
    Q: Value,
    K: Value,
    V: Value,
    *,
    prob_mod: Graph | None = None,
    scale: float | None = None,
    score_mod: Graph | None = None,
    softmax_precision: int | None = None,
    node: Node,
) -> Value:
    def modified(x: Value, body: Graph | None) -> Value:
        return x if body is None else inline(g, body, [x, *captured_inputs(node)])[0]

    def heads(x: Value) -> Value:
        return g.Shape(x, start=1, end=2)

    def for_each_query_head(x: Value) -> Value:
        group = g.Concat([1, 1], g.Div(heads(Q), heads(x)), [1, 1], axis=0)
        shape = g.Concat(g.Shape(x, end=1), heads(Q), g.Shape(x, start=2), axis=0)
        return g.Reshape(g.Expand(g.Unsqueeze(x, [2]), group), shape, allowzero=1)

    precision, wide = _precision(node), FLOAT64 if Q.dtype == FLOAT64 else FLOAT32
    q, k, v = (g.Cast(x, to=wide) for x in (Q, for_each_query_head(K), for_each_query_head(V)))
    scores = g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))
    if scale is None:
        scores = g.Div(scores, g.Sqrt(g.Cast(g.Shape(Q, start=3), to=wide)))
    else:
        scores = g.Mul(scores, scale)
    probabilities = g.Softmax(modified(g.Cast(scores, to=precision), score_mod), axis=-1)
    weights = g.Cast(modified(probabilities, prob_mod), to=wide)
    return g.Cast(g.MatMul(weights, v), to=Q.dtype)
