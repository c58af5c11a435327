"""What a running program remembers of the graph, and the error messages made from it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ortpy import errors
from ortpy._kernels.errors import Lines
from ortpy._kernels.runtime.program import StepFailure

MAX_OPERANDS_SHOWN = 12

# What Python code raises when a malformed node breaks its assumptions.
MALFORMED = (ValueError, LookupError, ArithmeticError)
# Signatures check the types of attributes and the presence of inputs, so these are ortpy's own.
BUGS = (TypeError, AttributeError)


class Origin(NamedTuple):
    """A node as the model file has it."""

    op: str
    name: str

    def __str__(self) -> str:
        return f"{self.op.rpartition('.')[2]} '{self.name}'"


class ChannelsLast(Origin):
    """The same node, where it runs on images whose channels have been moved to the last axis."""

    __slots__ = ()


class Operand(NamedTuple):
    role: str
    name: str
    producer: Origin | None
    is_constant: bool
    is_channels_last: bool = False  # here, though not in the model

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


def raise_if_strict(bug: Exception) -> None:
    """Users get a Fail for a bug, or lose an optimisation. Tests set ORTPY_STRICT, and get it."""
    if os.environ.get("ORTPY_STRICT"):
        raise bug


def _internal_error(bug: Exception, subject: object) -> errors.Fail:
    raise_if_strict(bug)
    return errors.Fail(
        f"ortpy failed on {subject} by a fault of its own ({type(bug).__name__}: {bug}). Please "
        "report it; a lower graph_optimization_level may get round it"
    )


@contextmanager
def blame(node: object) -> Iterator[None]:
    """Makes whatever goes wrong in the block an ortpy error that names the node or its label."""
    try:
        yield
    except errors.Fail as error:
        if (subject := Lines.of(node)) in str(error):
            raise
        raise type(error)(Lines(f"{subject}: {error}")) from error.__cause__
    except BUGS as error:
        raise _internal_error(error, node) from error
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
    except BUGS as error:
        raise _internal_error(error, "the model") from error
    except (*MALFORMED, RecursionError) as error:
        raise errors.InvalidGraph(f"the model is malformed: {error}") from error


def explain(failure: StepFailure) -> errors.Fail:
    """The failure's cause, with its node, its operands, and the nodes that it ran inside."""
    cause, trail = failure.args
    label, descriptions = trail[0]
    message = str(cause) or type(cause).__name__
    if any(operand and operand.is_channels_last for operand in label.operands):
        from ortpy.runtime.model_order import in_model_order

        moved = [bool(operand and operand.is_channels_last) for operand in label.operands]
        message, descriptions = in_model_order(message, descriptions, moved)
    pairs = zip(label.operands, descriptions, strict=True)
    rows = [(operand.role, text, operand.source) for operand, text in pairs if operand]
    rows = rows[:MAX_OPERANDS_SHOWN]
    role_width, text_width = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))

    lines = [f"{label}: {message}"]
    lines += [
        f"  {role:{role_width}}  {text:{text_width}}  {source}" for role, text, source in rows
    ]
    if merged := label.origins[1:MAX_OPERANDS_SHOWN]:
        lines.append(f"  runs as one step with {', '.join(map(str, merged))}")
    lines += [f"  inside {outer}" for outer, _ in trail[1:] if str(outer) != str(label)]

    if isinstance(cause, errors.Fail):
        return type(cause)(Lines.of(*lines))
    kind = errors.RuntimeException if isinstance(cause, MemoryError) else errors.InvalidArgument
    error = kind(Lines.of(*lines))
    error.__cause__ = cause
    return error
