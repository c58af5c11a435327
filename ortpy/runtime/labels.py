"""What a running program remembers of the graph, and the error messages made from it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ortpy import errors
from ortpy._kernels.runtime.program import StepFailure

MAX_OPERANDS_SHOWN = 12

# What Python code raises when a malformed node breaks its assumptions.
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


class Origin(NamedTuple):
    """A node as the model file has it."""

    op: str
    name: str

    def __str__(self) -> str:
        return f"{self.op.rpartition('.')[2]} '{self.name}'"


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


@contextmanager
def blame(node: object) -> Iterator[None]:
    """Makes whatever goes wrong in the block an ortpy error that names the node or its label."""
    try:
        yield
    except errors.Fail as error:
        if str(node) in str(error):
            raise
        raise type(error)(f"{node}: {error}") from error.__cause__
    except MALFORMED as error:
        raise errors.InvalidGraph(f"{node} is malformed: {error}") from error


@contextmanager
def as_model_errors() -> Iterator[None]:
    """The same for a whole load, where no node is to blame."""
    try:
        yield
    except errors.Fail:
        raise
    except MemoryError as error:
        raise errors.RuntimeException(f"out of memory while loading the model: {error}") from None
    except (*MALFORMED, RecursionError) as error:
        raise errors.InvalidGraph(f"the model is malformed: {error}") from error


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
