"""What a running program remembers of the graph, and the error messages made from it."""

from __future__ import annotations

from typing import NamedTuple

from ortpy import errors
from ortpy._kernels.runtime.program import StepFailure
from ortpy.compiler.graph.ir import Origin

MAX_OPERANDS_SHOWN = 12


class Operand(NamedTuple):
    role: str
    name: str
    producer: Origin | None
    is_constant: bool

    @property
    def source(self) -> str:
        if self.producer is not None:
            return f"from {self.producer}"
        kind = "constant" if self.is_constant else "input"
        return f"{kind} '{self.name}'" if self.name else kind


class Label(NamedTuple):
    op: str
    origins: tuple[Origin, ...]
    operands: list[Operand | None]
    outputs: list[str]

    def __str__(self) -> str:
        return str(self.origins[0]) if self.origins else self.op


def explain(failure: StepFailure) -> errors.Fail:
    """The failure's cause, with its node, its operands, and the nodes that it ran inside."""
    cause, trail = failure.args
    label, descriptions = trail[0]
    pairs = zip(label.operands, descriptions, strict=True)
    rows = [(operand.role, text, operand.source) for operand, text in pairs if operand]
    rows = rows[:MAX_OPERANDS_SHOWN]
    role_width, text_width = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))

    lines = [f"{label}: {str(cause) or type(cause).__name__}"]
    lines += [
        f"  {role:{role_width}}  {text:{text_width}}  {source}" for role, text, source in rows
    ]
    if merged := label.origins[1:MAX_OPERANDS_SHOWN]:
        lines.append(f"  runs as one step with {', '.join(map(str, merged))}")
    lines += [f"  inside {outer}" for outer, _ in trail[1:] if str(outer) != str(label)]

    if isinstance(cause, errors.Fail):
        return type(cause)("\n".join(lines))
    kind = errors.RuntimeException if isinstance(cause, MemoryError) else errors.InvalidArgument
    error = kind("\n".join(lines))
    error.__cause__ = cause
    return error
