"""Works out what a decoder's inputs and outputs mean, from the names that exporters give them."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping

from ortpy._kernels.dtypes import INT32, INT64
from ortpy.compiler.graph.ir import Value
from ortpy.errors import InvalidArgument
from ortpy.runtime.interface import DeclaredDim, ValueType
from ortpy.runtime.roles import Kind, Role

NAMED_KINDS = {
    "input_ids": Kind.TOKENS,
    "attention_mask": Kind.MASK,
    "attn_mask": Kind.MASK,
    "mask": Kind.MASK,
    "position_ids": Kind.POSITIONS,
    "positions": Kind.POSITIONS,
    "cache_position": Kind.POSITIONS,
    "past_sequence_length": Kind.PAST_LENGTH,
    "seqlens_k": Kind.LAST_POSITION,
    "past_seq_len": Kind.LAST_POSITION,
    "total_sequence_length": Kind.TOTAL_LENGTH,
    "total_seq_len": Kind.TOTAL_LENGTH,
}
# What tells a state's input from its output: `past_key_values.0.key` and `present.0.key`.
TENSE = re.compile(r"(past|present)(_key_values?)?|(?<![a-z])(new|next|in|out)(put)?(?![a-z])|\W|_")
STATE_NAME = re.compile(r"past|cache|(?<!hidden_)state")
NOT_LOGITS = re.compile(r"hidden|embed|pool|present|attention")

Types = Mapping[str, ValueType]


def refusal(role: str, name: str, declared: ValueType, reason: str) -> InvalidArgument:
    shape = "" if declared.shape is None else f" of shape {list(declared.shape)}"
    return InvalidArgument(f"Decoder cannot drive the {role} {name!r}, {declared}{shape}: {reason}")


def is_driven(name: str) -> bool:
    return name in NAMED_KINDS or name.startswith("past")


def simple_roles(types: Types) -> dict[str, Role]:
    """Of the inputs that are not states."""
    kinds = {name: NAMED_KINDS[name] for name in types if name in NAMED_KINDS}
    if Kind.TOKENS not in kinds.values():
        if (first := next((name for name in types if name not in kinds), None)) is None:
            raise InvalidArgument("Decoder cannot drive a model without the input 'input_ids'")
        if types[first].dtype not in (INT32, INT64):
            raise refusal("input", first, types[first], "it takes token ids, as 'input_ids'")
        kinds[first] = Kind.TOKENS
    return {name: _simple_role(name, kind, types[name]) for name, kind in kinds.items()}


def _simple_role(name: str, kind: Kind, declared: ValueType) -> Role:
    is_per_token = kind in (Kind.TOKENS, Kind.MASK, Kind.POSITIONS)
    dims = (None,) * (1 + is_per_token) if declared.shape is None else declared.shape
    shape = tuple(dim if isinstance(dim, int) else 1 for dim in dims)
    if declared.kind != "tensor" or (is_per_token and not shape):
        raise refusal("input", name, declared, "it must be a tensor with an axis for the tokens")
    if kind == Kind.MASK and isinstance(dims[-1], int):
        raise refusal("input", name, declared, "its length must be free")
    # Multimodal positions have a leading axis for time, height and width.
    if any(size != 1 for size in (shape[-2:] if kind == Kind.POSITIONS else shape)):
        raise refusal("input", name, declared, "its batch size and its length must be free, or 1")
    return Role(kind.value, declared.dtype, shape)


def pair_states(
    inputs: Mapping[str, Value], outputs: Mapping[str, Value], types: Types
) -> dict[str, str]:
    """The output that is each input's next value: by name, or else by the graph's shape."""
    by_stem = {TENSE.sub("", name.lower()): name for name in outputs}
    pairs: dict[str, str] = {}
    for name in inputs:
        if (output := by_stem.pop(TENSE.sub("", name.lower()), None)) is not None:
            pairs[name] = output
    unpaired = {value: name for name, value in inputs.items() if name not in pairs}
    # Exporters list the logits first.
    for output in [name for name in list(outputs)[1:] if name not in pairs.values()]:
        if unpaired and (source := _nearest_state(outputs[output], unpaired)) is not None:
            pairs[unpaired.pop(source)] = output
    for name in unpaired.values():
        reason = "it is not the tokens, a mask or positions, and no output gives its next value"
        raise refusal("input", name, types[name], reason)
    return {name: pairs[name] for name in inputs}


def _nearest_state(output: Value, candidates: Mapping[Value, str]) -> Value | None:
    pending, seen = deque([(output, 0)]), {output}
    while pending:
        value, distance = pending.popleft()
        if value in candidates and (distance <= 1 or STATE_NAME.search(candidates[value])):
            return value
        if (node := value.producer) is not None and node.op != "Shape":
            sources = [x for x in dict.fromkeys(node.inputs) if x is not None and x not in seen]
            seen.update(sources)
            pending += [(source, distance + 1) for source in sources]
    return None


def find_logits(types: Types) -> str:
    """Among the outputs that are not states."""
    for name in sorted(types, key=lambda name: name != "logits"):
        if "logits" in name:
            return name
    for name, declared in types.items():
        if len(types) > 1 or NOT_LOGITS.search(name):
            raise refusal("output", name, declared, "no output is called 'logits'")
        return name
    raise InvalidArgument("Decoder cannot drive a model without the output 'logits'")


def carried_role(name: str, declared: ValueType, batch: DeclaredDim) -> Role:
    """A state starts as zeros. One free axis is the batch, and one more may grow from nothing."""
    if declared.kind != "tensor" or declared.shape is None:
        raise refusal("input", name, declared, "a state must be a tensor of a known rank")
    shape = [dim if isinstance(dim, int) else 1 for dim in declared.shape]
    free = [axis for axis, dim in enumerate(declared.shape) if not isinstance(dim, int)]
    if isinstance(batch, str) and batch in declared.shape:
        free.remove(declared.shape.index(batch))
    elif free and (free[0] == 0 or len(free) > 1):
        del free[0]
    if len(free) > 1:
        raise refusal("input", name, declared, "the sizes of several of its axes are unknown")
    for axis in free:
        shape[axis] = 0
    return Role(Kind.CARRIED.value, declared.dtype, tuple(shape), *free)
