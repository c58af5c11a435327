"""The steps that elementwise operators are fused into, and the assembler of their instructions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ortpy._kernels.dtypes import BFLOAT16, BOOL, FLOAT16
from ortpy._kernels.tensor.chain import INSTRUCTIONS
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.lower import lower_node
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.registry import INTERNAL, Lowered, operator
from ortpy.runtime.plan import Recipe

SYMMETRIC = frozenset({"Add", "Mul", "Max", "Min"})
WIDENINGS = {BOOL: "FromBool", FLOAT16: "FromFloat16", BFLOAT16: "FromBfloat16"}


class Line(NamedTuple):
    """One instruction. An operand is an input, an earlier line's result, or a number."""

    name: str
    result: Value
    operands: Sequence[Value | float]


@operator(domain=INTERNAL)
def chain(*operands: Value, lines: Sequence[Line], least_rank: int) -> Recipe:
    """`least_rank` is the highest rank among the constants that have become numbers."""
    return assemble(lines, operands, least_rank)


@operator(domain=INTERNAL)
def fused(
    *operands: Value | None,
    producer: Node,
    lines: Sequence[Line],
    chain_inputs: Sequence[Value],
    residuals: Sequence[Value],
    least_rank: int,
) -> Lowered:
    """`producer`, whose output is the first of `chain_inputs`, with a chain as its epilogue.

    `residuals` are the other inputs that may have the output's whole shape.
    """
    step, rest = lower_node(producer), list(lines)
    block, residual = chain_inputs[0], None
    if (add := _sole_reader(rest, block)) and add.name == "Add":
        other = _after(block, add)[0]
        if isinstance(other, Value) and other in residuals:
            rest.remove(add)
            block, residual = add.result, other
    block, low, high = take_clamp(rest, block)
    kernel = kernels.Fused(
        step.kernel,
        assemble(lines, chain_inputs, least_rank),
        chain_inputs.index(residual) if residual else 0,
        low,
        high,
        assemble(rest, [block, *chain_inputs[1:]]) if rest else None,
        not any(residual in line.operands for line in rest),
    )
    return Lowered(kernel, [*step.inputs, *chain_inputs[1:]])


def take_clamp(lines: list[Line], block: Value) -> tuple[Value, float, float]:
    """Removes the line that clamps the block, if any. Returns what the others read, and limits."""
    if (clamp := _sole_reader(lines, block)) and (bounds := _bounds(block, clamp)):
        lines.remove(clamp)
        return clamp.result, *bounds
    return block, -math.inf, math.inf


def _sole_reader(lines: Sequence[Line], value: Value) -> Line | None:
    readers = [line for line in lines for operand in line.operands if operand is value]
    return readers[0] if len(readers) == 1 else None


def _after(first: Value, line: Line) -> list[Value | float]:
    return [operand for operand in line.operands if operand is not first]


def _can_lead(value: Value, line: Line) -> bool:
    return line.operands[0] is value or line.name in SYMMETRIC


def _bounds(value: Value, line: Line) -> tuple[float, float] | None:
    numbers = [x for x in line.operands if not isinstance(x, Value) and not math.isnan(x)]
    if not _can_lead(value, line) or len(numbers) != len(line.operands) - 1:
        return None
    if line.name == "Clip":
        return numbers[0], numbers[1]
    if line.name == "Min":
        return -math.inf, numbers[0]
    return (numbers[0] if numbers else 0.0, math.inf) if line.name in ("Max", "Relu") else None


def _combine(lines: Sequence[Line]) -> list[Line]:
    """Joins neighbours for which there is one instruction."""
    combined = [lines[0]]
    for line in lines[1:]:
        last = combined[-1]
        name = f"{last.name},{line.name}"
        feeds = name in INSTRUCTIONS and _sole_reader(lines, last.result) is line
        if feeds and _can_lead(last.result, line):
            combined[-1] = Line(name, line.result, [*last.operands, *_after(last.result, line)])
        else:
            combined.append(line)
    return combined


def _with_conversions(lines: Sequence[Line], inputs: Sequence[Value]) -> list[Line]:
    """Within a chain, every value is a float32."""
    converted: list[Line] = []
    for line in lines:
        operands = list(line.operands)
        for index, operand in enumerate(operands):
            if isinstance(operand, Value) and operand.dtype in WIDENINGS and operand in inputs:
                operands[index] = widened = Value()
                converted.append(Line(WIDENINGS[operand.dtype], widened, [operand]))
        converted.append(Line(line.name, line.result, operands))
    if lines[-1].result.dtype == BOOL:
        converted.append(Line("ToBool", Value(), [lines[-1].result]))
    return converted


def assemble(lines: Sequence[Line], inputs: Sequence[Value], least_rank: int = 0) -> Recipe:
    output_type = lines[-1].result.dtype
    lines = _with_conversions(_combine(lines), inputs)
    numbers = [x for line in lines for x in line.operands if not isinstance(x, Value)]
    last_reader = {operand: line for line in lines for operand in line.operands}

    slots = {value: slot for slot, value in enumerate(inputs)}
    output = len(inputs) + len(numbers)
    number_slots = iter(range(len(inputs), output))
    live: dict[Value, int] = {}
    instructions = []
    for line in lines:
        read = [slots[x] if isinstance(x, Value) else next(number_slots) for x in line.operands]
        live = {value: slot for value, slot in live.items() if last_reader[value] is not line}
        free = min(set(range(output + 1, output + len(live) + 2)).difference(live.values()))
        # The output may share memory with an input, so only the last line writes to it.
        live[line.result] = slots[line.result] = output if line is lines[-1] else free
        instructions.append((line.name, slots[line.result], *read))
    return kernels.Chain(instructions, [x.dtype for x in inputs], numbers, output_type, least_rank)
