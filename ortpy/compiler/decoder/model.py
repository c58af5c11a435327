"""A language model's file, to a plan that gives the last position's logits and the next states."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, HALVES, INT64, numpy_type
from ortpy.compiler.decoder.caches import CacheRewriter, cache_role
from ortpy.compiler.decoder.inputs import (
    carried_role,
    find_logits,
    is_driven,
    pair_states,
    simple_roles,
)
from ortpy.compiler.graph.ir import Graph, Value
from ortpy.compiler.graph.load import Model, ModelFile
from ortpy.compiler.interface import read_metadata, read_type
from ortpy.compiler.lower import lower
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import MICROSOFT
from ortpy.compiler.ops.attention.standard import ROTARY
from ortpy.compiler.passes.pipeline import optimise
from ortpy.compiler.passes.rewrite import Rules, rewrite
from ortpy.runtime.constant import Constant
from ortpy.runtime.interface import Interface, ValueType
from ortpy.runtime.plan import Plan
from ortpy.runtime.roles import Kind, Role
from ortpy.runtime.settings import Tuning

# Inputs that are always 1. A merged model's branch with a past also serves an empty past.
MERGED_SWITCH = "use_cache_branch"
PINNED = (MERGED_SWITCH, "num_logits_to_keep", "logits_to_keep")
QUANTISED_PRODUCTS = frozenset({"MatMulInteger", "QLinearMatMul", "DequantizeLinear"}) | {
    f"{MICROSOFT}.{op}"
    for op in ("MatMulNBits", "MatMulBnb4", "QMoE", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
}
VIEWS = ("Unsqueeze", "Squeeze", "Reshape", "Cast")
SLICE_OPSET = 13
TO_THE_END = (1 << 63) - 1


def compile_decoder(file: ModelFile, model: Model, tuning: Tuning) -> tuple[Plan, Interface]:
    """The interface's metadata gains "decoder": what Decoder needs to know, as plain data."""
    graph, defaults, _ = model
    declared = {info.name: read_type(info.type) for info in file.proto.graph.input}
    output_types = {info.name: read_type(info.type) for info in file.proto.graph.output}
    outputs = dict(zip((info.name for info in file.proto.graph.output), graph.outputs, strict=True))
    is_quantised = any(node.op in QUANTISED_PRODUCTS for node in graph.walk())
    in_halves = tuning.decoder == "float16" or (tuning.decoder == "auto" and is_quantised)

    _pin_inputs(graph, defaults)
    types = {value.name: declared[value.name] for value in graph.inputs}
    roles = simple_roles(types)
    tokens = next(types[name].shape for name in roles if roles[name].kind == Kind.TOKENS) or (None,)
    states = {value.name: value for value in graph.inputs if value.name not in roles}
    pairs = pair_states(states, outputs, types)
    others = {name: kind for name, kind in output_types.items() if name not in pairs.values()}
    logits = find_logits(others)
    graph.sink.set_inputs(
        [
            _last_position(graph, outputs[logits], others[logits]),
            *(_without_casts(states[name], outputs[pairs[name]]) for name in states),
        ]
    )
    optimise(graph, tuning._replace(simplify=True, fuse=True))

    context = _table_length(
        graph, [x for x in graph.inputs if x.name in roles and roles[x.name].kind == Kind.POSITIONS]
    )
    rewriter, names = CacheRewriter(graph), list(types)
    for place, name in enumerate(states, 1):
        past = graph.inputs[index := names.index(name)]
        if (role := cache_role(past, graph.outputs[place])) is not None:
            roles[name] = rewriter.rewrite(index, place, role, in_halves)
        else:
            roles[name] = carried_role(name, types[name]._replace(dtype=past.dtype), tokens[0])
    rewriter.finish()
    ordered = [roles[name] for name in names]
    ordered += [Role(kind.value, INT64, (1,)) for kind in (Kind.PAST_LENGTH, Kind.TOTAL_LENGTH)]
    masks = [x for x, role in zip(graph.inputs, ordered, strict=True) if role.kind == Kind.MASK]
    ordered += _switch_on_final_length(graph, masks)

    vocabulary = (graph.outputs[0].shape or others[logits].shape or (None,))[-1]
    facts = {
        "roles": [tuple(role) for role in ordered],
        "context": context,
        "vocabulary": vocabulary if isinstance(vocabulary, int) else None,
        "takes_one_token": tokens[-1] == 1,
        "is_merged": MERGED_SWITCH in declared,
    }
    interface = Interface(
        [(value.name, ValueType("tensor", value.dtype)) for value in graph.inputs],
        {},
        [(name, ValueType("tensor")) for name in (logits, *pairs.values())],
        read_metadata(file.proto) | {"decoder": facts},
    )
    return lower(graph), interface


def _pin_inputs(graph: Graph, defaults: dict[str, Constant]) -> None:
    """Switches, and inputs with a default that Decoder would never replace, become constants."""
    for value in graph.inputs:
        if value.name in PINNED:
            shape = [1] * (value.rank or 0)
            value.become(Constant.of(np.ones(shape, numpy_type(value.dtype))))
        elif value.name in defaults and not is_driven(value.name):
            value.become(defaults[value.name])
    graph.inputs = [value for value in graph.inputs if value.constant is None]


def _last_position(graph: Graph, logits: Value, declared: ValueType) -> Value:
    """The passes move this selection up through the last layer."""
    if declared.shape is not None and len(declared.shape) < 2:
        return logits
    g = Builder(logits.producer.origins[:1] if logits.producer else ())
    axis = -2 if declared.shape is None else len(declared.shape) - 2
    last = g.Slice(logits, [-1], [TO_THE_END], [axis])
    for node in g.nodes:  # it is checked as a part of the model
        node.version = SLICE_OPSET
    graph.nodes += g.nodes
    return last


def _without_casts(past: Value, present: Value) -> Value:
    """A float16 model may take and give its states as float32. They need not leave float16."""
    first, last = past.sole_use, present.made_by("Cast")
    if past.dtype != FLOAT32 or last is None or first is None or first.op != "Cast":
        return present
    if first.attrs.get("to") not in HALVES or last.attrs.get("to") != FLOAT32:
        return present
    if (joined := last.inputs[0].producer) is None or first.output not in joined.inputs:
        return present
    past.dtype = first.attrs["to"]
    first.output.redirect(past)
    source: Value = last.inputs[0]
    return source


def _switch_on_final_length(graph: Graph, masks: list[Value]) -> list[Role]:
    """Long-context models choose their rotary tables by `If(length > limit)`. All the pieces of a
    prompt must choose as the whole prompt would, so the length becomes an input.
    """
    lengths, roles = [mask.shape[-1:] for mask in masks if mask.shape], list[Role]()
    for node in graph.nodes:
        test = node.inputs[0].made_by("Greater") if node.op == "If" else None
        if test and test.inputs[0].items in lengths and test.inputs[1].constant:
            length, limit = test.inputs
            shape = (1,) * (length.rank or 0)
            graph.inputs.append(Value(f"final length {len(roles)}", length.dtype, shape))
            test.set_inputs([graph.inputs[-1], limit])
            roles.append(Role(Kind.FINAL_LENGTH.value, length.dtype, shape))
    rewrite(graph, Rules())  # drops the steps that have lost their readers
    return roles


def _table_length(graph: Graph, positions: list[Value]) -> int | None:
    """The rows of the shortest table that is indexed by position: of angles, or of embeddings."""

    def behind_views(value: Value) -> Value:
        while value.producer is not None and value.producer.op in VIEWS:
            value = value.producer.inputs[0]
        return value

    gathers = [behind_views(x.inputs[1]).made_by("Gather") for x in graph.nodes if x.op == ROTARY]
    gathers += [
        x for x in graph.nodes if x.op == "Gather" and behind_views(x.inputs[1]) in positions
    ]
    tables = [x.inputs[0].constant for x in gathers if x is not None and x.attrs["axis"] == 0]
    return min((table.shape[0] for table in tables if table and table.shape), default=None)
