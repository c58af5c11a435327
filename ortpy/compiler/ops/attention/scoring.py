"""How attention's scores become weights, for the fused kernel and for the plain steps alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ortpy.compiler.graph.ir import Value
from ortpy.compiler.opdef.builder import Builder


class Mask(NamedTuple):
    """Floats are added to the scores. Where booleans differ from `keeps`, `fill` is added to the
    score, or `replaces` it.
    """

    value: Value
    keeps: bool = True
    replaces: bool = False
    fill: float = -math.inf


class Scoring(NamedTuple):
    """How scores become weights. Offsets, lengths and sinks broadcast to [batch, heads, 1, 1]."""

    scale: float | None = None  # by default, 1 / sqrt(head size)
    softcap: float = 0.0
    masks: Sequence[Mask] = ()
    short_masks: bool = False  # a mask hides the keys beyond its end
    offsets: Value | None = None  # the position of the first query among the keys
    left: int = -1  # how far a query sees before its position, or -1 for all the way
    right: int = -1
    lengths: Value | None = None  # how many of the keys are real
    sinks: Value | None = None  # a further score, without a value


def length_of(g: Builder, x: Value, axis: int) -> Value:
    return g.Shape(x, start=axis, end=axis + 1)


def positions(g: Builder, count: Value) -> Value:
    """0, 1, 2... for a count of shape [1]."""
    zero = g.constant(0, count.dtype)
    return g.Range(zero, g.Squeeze(count, [0]), 1)
