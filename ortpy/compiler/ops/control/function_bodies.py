"""Operators that run as the function bodies by which the standard defines them."""

from __future__ import annotations

from typing import Any

from ortpy import errors
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.graph.proto import Message
from ortpy.compiler.graph.reader import Context, GraphReader, Scope, read_opsets
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.infer import operator_of
from ortpy.compiler.opdef.registry import composite
from ortpy.runtime.constant import Constant

# The opset in which each first appears.
DEFINED_BY_BODY = {
    "GroupedMatMul": 29,
    "Pack": 29,
    "Unpack": 29,
}


def expand_by_body(g: Builder, *inputs: Value | None, node: Node, **attrs: Any) -> list[Any]:
    from onnx import __version__, defs, helper

    if defs.onnx_opset_version() < DEFINED_BY_BODY[node.op]:
        raise errors.NotImplemented(
            f"ortpy takes this operator's definition from the onnx package, and onnx {__version__} "
            f"lacks opset {DEFINED_BY_BODY[node.op]}: upgrade it, with `pip install --upgrade onnx`"
        )
    schema = defs.get_schema(node.op, min(node.version, defs.onnx_opset_version()))
    _check(node, schema)
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]
    attrs = {**{a.name: helper.get_attribute_value(a) for a in defaults}, **attrs}
    call = helper.make_node(
        node.op,
        [f"input{index}" if value else "" for index, value in enumerate(inputs)],
        [f"output{index}" for index in range(len(node.outputs))],
        **attrs,
    )
    function, reader = _function_for(schema, call, inputs), GraphReader()
    context = Context({"": schema.since_version, **read_opsets(function.opset_import)})
    nodes, results = reader.inline(function, call, list(inputs), context, Scope())
    for written in nodes:
        for part in (written, *(inner for body in written.graphs for inner in body.walk())):
            part.origins = g.origins
            operator_of(part).signature.complete(part)
    g.nodes += nodes
    return results


def _check(node: Node, schema: Any) -> None:
    if len(node.inputs) > schema.max_input or len(node.outputs) > schema.max_output:
        raise errors.InvalidGraph("it has more inputs or outputs than its operator")
    for index in range(schema.min_input):
        if node.input(index) is None:
            raise errors.InvalidGraph(f"it lacks its input '{schema.inputs[index].name}'")
    for name, value in node.attrs.items():
        if name not in schema.attributes or isinstance(value, Constant):
            raise errors.InvalidGraph(f"it has the unknown attribute '{name}'")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in node.attrs:
            raise errors.InvalidGraph(f"it lacks the attribute '{name}'")


def _function_for(schema: Any, call: Message, inputs: tuple[Value | None, ...]) -> Message:
    from onnx import FunctionProto, TypeProto, helper

    def type_of(value: Value | None) -> Message:
        if value is None:
            return TypeProto()
        dims = [dim if isinstance(dim, int) else None for dim in value.shape or ()]
        return helper.make_tensor_type_proto(value.dtype, None if value.shape is None else dims)

    types = [type_of(value).SerializeToString() for value in inputs]
    try:
        serialized = schema.get_context_dependent_function(call.SerializeToString(), types)
    except Exception as error:  # onnx's C++ raises several classes with no other common base
        raise errors.InvalidGraph(str(error)) from error
    if not serialized:
        raise errors.InvalidGraph(
            "the standard does not define it for these attributes, types and ranks"
        )
    return FunctionProto.FromString(serialized)


for _name, _since in DEFINED_BY_BODY.items():
    composite(_name, since=_since)(expand_by_body)
