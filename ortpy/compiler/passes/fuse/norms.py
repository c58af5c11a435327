"""Recognises normalisations and softmax, however they are spelt."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Dim, Node, Value, scalar_operand
from ortpy.compiler.graph.pattern import (
    Bindings,
    Call,
    Pattern,
    constants,
    op,
    variables,
)
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.nn.window import channels_first, channels_first_perm
from ortpy.compiler.ops.tensor.reduce import reduced_axes
from ortpy.compiler.passes.fuse.linear import is_moderate
from ortpy.compiler.passes.rewrite import Results, Rules

LAYER_NORM, RMS_NORM, GROUP_NORM = "ortpy.LayerNorm", "ortpy.RMSNorm", "ortpy.GroupNorm"
RESHAPES = frozenset({"Reshape", "Unsqueeze", "Squeeze", "Expand"})

rules = Rules()
layout_rules = Rules()


# Statistics: means, variances and the like, with one element for each row that is normalised.


class Reduction(Call):
    """Matches with or without axes, and keeps the node under `name`."""

    def __init__(self, kind: str, operand: Pattern, name: str) -> None:
        super().__init__(f"Reduce{kind}", (operand,), name=name)

    def matches(self, value: Value, found: Bindings) -> Iterator[Bindings]:
        if (node := value.made_by(self.op)) and found.get(self.name, node) is node:
            found = {**found, node: None, self.name: node}
            yield from self._match_operands(node, node.inputs[:1], 0, found)


class Statistic(Pattern):
    """Matches `pattern` behind any reshapes, by which TensorFlow restores the reduced axes.

    It notes the values on the way, for `_common_axes` to check. One that is `spread` is broadcast
    against the full tensor, so it must have its 1s on exactly the reduced axes.
    """

    def __init__(self, pattern: Pattern, *, spread: bool = False) -> None:
        self.pattern, self.spread = pattern, spread

    def matches(self, value: Value, found: Bindings) -> Iterator[Bindings]:
        passed = [value]
        while (node := passed[-1].producer) and node.op in RESHAPES and len(passed) < 4:
            passed.append(node.inputs[0])
        for extended in self.pattern.matches(passed[-1], found):
            yield {
                **extended,
                "statistics": (*extended.get("statistics", ()), *passed),
                "spread": (*extended.get("spread", ()), *passed[: self.spread]),
                "reshaped": extended.get("reshaped") or len(passed) > 1,
            }


def _axes_of(node: Node) -> list[int] | None:
    """Counted from the back, so that they need no known rank."""
    rank, given = node.inputs[0].rank, node.input(1)
    if rank is not None:
        return [axis - rank for axis in reduced_axes(node) or ()] or None
    axes = given.integers() if given else None
    return sorted(set(axes)) if axes and max(axes) < 0 else None


def _without_ones(shape: Sequence[Dim]) -> list[Dim]:
    return [dim for dim in shape if dim != 1]


def _common_axes(found: Bindings) -> list[int] | None:
    """The axes that the matched reductions share, if their results broadcast along just those."""
    x, reductions = found["x"], [found[name] for name in ("first", "second") if name in found]
    axes = _axes_of(reductions[0])
    if x.dtype != FLOAT32 or axes is None or any(_axes_of(node) != axes for node in reductions):
        return None
    if not found["reshaped"] and all(node.attrs["keepdims"] for node in reductions):
        return axes
    if x.shape is None or any(value.shape is None for value in found["statistics"]):
        return None
    kept = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape, -x.rank))
    if any(_without_ones(value.shape) != _without_ones(kept) for value in found["statistics"]):
        return None
    lined_up = all((1,) * (x.rank - value.rank) + value.shape == kept for value in found["spread"])
    return axes if lined_up else None


Writer = Callable[[Builder, Bindings, list[int]], Results]


def _recognises(pattern: Pattern) -> Callable[[Writer], Writer]:
    """Registers a rule for a pattern with reductions.

    It applies even if something else reads the mean or the variance, which are then computed twice:
    the fused kernel is as fast as the one elementwise step that it replaces.
    """

    def register(write: Writer) -> Writer:
        @rules.on(*pattern.roots())
        def rule(g: Builder, node: Node) -> Results:
            for found in pattern.matches(node.output, {}):
                if (axes := _common_axes(found)) and (results := write(g, found, axes)):
                    return results
            return None

        return write

    return register


x, gain, bias = variables("x gain bias")
epsilon, number = constants("epsilon number")


@rules.pattern((Reduction("Sum", x, "node") * number) | (Reduction("Sum", x, "node") / number))
def mean_from_sum(g: Builder, x: Value, number: Value, node: Node) -> Results:
    axes, scaling = reduced_axes(node), node.output.sole_use
    if x.dtype != FLOAT32 or not axes or x.shape is None or scaling is None:
        return None
    sizes: list[Any] = [x.shape[axis] for axis in axes]
    factor = scalar_operand(scaling, number)
    if not factor or not all(isinstance(size, int) for size in sizes):
        return None
    count = factor if scaling.op == "Div" else 1 / factor
    if not math.isclose(count, math.prod(sizes), rel_tol=2e-7):
        return None
    return g.ReduceMean(*node.inputs, **node.attrs)


# Layer, RMS and instance normalisation


def _square(value: Pattern) -> Pattern:
    return (value * value) | (value**2)


def _over_deviation(value: Pattern, variance: Pattern) -> tuple[Pattern, Pattern]:
    """`value` divided by the deviation and perhaps scaled, and the inverse deviation alone."""
    padded = Statistic((Statistic(variance) + epsilon) | variance)
    root = Statistic(op.Sqrt(padded), spread=True)
    inverse = Statistic(op.Reciprocal(root) | (1 / root) | (padded**-0.5), spread=True)
    scaled = (value * (inverse * gain)) | (value * (gain / root)) | (gain * value / root)
    return (value / root) | (value * inverse) | scaled, inverse


_mean = Reduction("Mean", x, "first")
_spread_mean = Statistic(_mean, spread=True)
_centred = x - _spread_mean
_mean_square = Reduction("Mean", _square(x), "second")
_by_moments = Statistic(_mean_square) - Statistic(_square(Statistic(_mean)))
_variance = (
    Reduction("Mean", _square(_centred), "second")
    | op.Max(_by_moments, 0)
    | op.Relu(_by_moments)
    | _by_moments
)
_standardised, _inverse = _over_deviation(_centred, _variance)
# Keras writes layer normalisation as it does batch normalisation: x * factor + shift.
_by_factor_and_shift = x * (_inverse * gain) + (bias - _spread_mean * (_inverse * gain))


@_recognises(_standardised | _by_factor_and_shift)
def layer_norm(g: Builder, found: Bindings, axes: list[int]) -> Results:
    return _normalise(g, LAYER_NORM, found, axes)


@_recognises(_over_deviation(x, _mean_square)[0])
def rms_norm(g: Builder, found: Bindings, axes: list[int]) -> Results:
    return _normalise(g, RMS_NORM, found, axes)


def _normalise(g: Builder, kind: str, found: Bindings, axes: list[int]) -> Results:
    epsilon = 0.0
    if "epsilon" in found:
        epsilon = found["epsilon"].scalar()
        if epsilon is None or found["epsilon"].rank > (found["x"].rank or -axes[0]):
            return None
    y = _normalise_axes(g, kind, found["x"], axes, epsilon)
    if y is not None and "gain" in found:
        y = g.Mul(y, found["gain"])
    return g.Add(y, found["bias"]) if y is not None and "bias" in found else y


def _normalise_axes(
    g: Builder, kind: str, x: Value, axes: list[int], epsilon: float
) -> Value | None:
    rank = x.rank or 0
    if kind == LAYER_NORM and rank > 3 and axes == list(range(2 - rank, 0)):
        return g.op(GROUP_NORM, x, groups=0, epsilon=epsilon)
    if axes == list(range(axes[0], 0)):
        return g.op(kind, x, axis=axes[0], epsilon=epsilon)
    if x.shape is None:
        return None
    if kind == LAYER_NORM and axes == list(range(1 - rank, -1)):
        return g.op(GROUP_NORM, x, groups=0, epsilon=epsilon, channels_last=1)
    groups, members = x.shape[-2:]
    is_grouped = kind == LAYER_NORM and rank > 3 and axes == [*range(1 - rank, -2), -1]
    if is_grouped and isinstance(groups, int) and isinstance(members, int) and groups * members:
        y = g.Reshape(x, [0] * (rank - 2) + [groups * members])
        y = g.op(GROUP_NORM, y, groups=groups, epsilon=epsilon, channels_last=1)
        return g.Reshape(y, [0] * (rank - 2) + [groups, members])
    # Beside a convolution, which works with its channels last, these transposes cancel.
    perm = sorted(range(rank), key=lambda axis: axis - rank in axes)
    y = g.op(kind, g.Transpose(x, perm=perm), axis=-len(axes), epsilon=epsilon)
    return g.Transpose(y, perm=np.argsort(perm).tolist())


@rules.on("Reshape")
def group_norm(g: Builder, node: Node) -> Results:
    """PyTorch reshapes to [batch, groups, -1], normalises instances, and reshapes back."""
    norm = node.inputs[0].made_by(GROUP_NORM)
    split = norm and norm.inputs[0].made_by("Reshape")
    if not norm or not split or norm.attrs["groups"] or norm.attrs["channels_last"]:
        return None
    x, rows = split.inputs[0], split.output
    if (x.rank or 0) < 2 or (rows.rank or 0) < 2 or x.shape != node.output.shape:
        return None
    (batch, channels), groups = x.shape[:2], rows.shape[1]
    if rows.shape[0] != batch or not isinstance(channels, int) or not isinstance(groups, int):
        return None
    if not groups or channels % groups or any(v and not v.constant for v in norm.inputs[1:]):
        return None
    terms = (term and np.repeat(term.array(), channels // groups) for term in norm.inputs[1:])
    return g.copy(norm, x, *terms, groups=groups)


def _is_term_of(norm: Node, term: Value) -> bool:
    """Whether this constant varies along just the axes that the scale and bias of `norm` do."""
    x = norm.inputs[0]
    if term.constant is None or term.shape is None or term.dtype != FLOAT32 or not x.shape:
        return False
    if norm.op == GROUP_NORM:
        axes = range(x.rank)[-1:] if norm.attrs["channels_last"] else range(1, 2)
    else:
        axes = range(x.rank)[norm.attrs["axis"] :]
    wanted = tuple(dim if axis in axes else 1 for axis, dim in enumerate(x.shape))
    return (1,) * (x.rank - len(term.shape)) + term.shape == wanted


@rules.on("Mul", "Add")
@layout_rules.on("Mul", "Add")
def absorb_term(g: Builder, node: Node) -> Results:
    for y, other in (node.inputs, node.inputs[::-1]):
        norm = y.producer
        if norm is None or norm.op not in (LAYER_NORM, RMS_NORM, GROUP_NORM):
            continue
        if len(norm.outputs) > 1 or y.sole_use is None or not _is_term_of(norm, other):
            return None
        term, old = other.array().ravel(), (norm.input(1), norm.input(2))
        if not is_moderate(term):
            return None
        if any(v and (v.constant is None or v.constant.size != term.size) for v in old):
            return None
        scale, shift = (v.constant.array().ravel() if v and v.constant else None for v in old)
        if node.op == "Mul":
            scale = term if scale is None else scale * term
            shift = None if shift is None else shift * term
        else:
            shift = term if shift is None else shift + term
        return g.copy(norm, norm.inputs[0], scale, shift)
    return None


# Softmax

_peak = Reduction("Max", x, "first")
_shifted = x - Statistic(_peak | op.Max(Statistic(_peak), -math.inf), spread=True)
_total = Statistic(Reduction("Sum", op.Exp(_shifted), "second"), spread=True)


@_recognises((op.Exp(_shifted) / _total) | (op.Exp(_shifted) * op.Reciprocal(_total)))
def softmax(g: Builder, found: Bindings, axes: list[int]) -> Results:
    return g.Softmax(found["x"], axis=axes[0]) if len(axes) == 1 else None


@_recognises(_shifted - op.Log(_total))
def log_softmax(g: Builder, found: Bindings, axes: list[int]) -> Results:
    return g.LogSoftmax(found["x"], axis=axes[0]) if len(axes) == 1 else None


# Layout


@layout_rules.on(GROUP_NORM)
def sink_transpose(g: Builder, node: Node) -> Results:
    transpose = node.inputs[0].made_by("Transpose")
    if not transpose or not (perm := channels_first_perm(node.inputs[0])):
        return None
    x, terms = transpose.inputs[0], node.inputs[1:]
    if not node.attrs["channels_last"]:
        return channels_first(g, g.copy(node, x, *terms, channels_last=1), len(perm) - 2)
    if len(perm) == 3 and not terms and not node.attrs["groups"]:
        return channels_first(g, g.op(LAYER_NORM, x, axis=-1, epsilon=node.attrs["epsilon"]), 1)
    return None
