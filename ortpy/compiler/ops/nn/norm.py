"""Normalisations.

The standard operators are composites over ortpy.LayerNorm, ortpy.RMSNorm and ortpy.GroupNorm, which
are float32. Doubles are normalised in plain steps.
"""

from __future__ import annotations

from collections.abc import Sequence

from ortpy._kernels.dtypes import FLOAT32, FLOAT64, HALVES
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import like_input
from ortpy.compiler.opdef.registry import INTERNAL, MICROSOFT, composite, operator
from ortpy.compiler.opdef.signature import Ints
from ortpy.compiler.ops.tensor.reduce import axes_from
from ortpy.errors import InvalidGraph
from ortpy.runtime.plan import Recipe


def _layer_facts(node: Node) -> list[Fact]:
    x, axis = node.inputs[0], node.attrs["axis"]
    reduced = x.shape and [*x.shape[:axis], *[1] * len(x.shape[axis:])]
    return [Fact(x.dtype, x.shape), Fact(FLOAT32, reduced), Fact(FLOAT32, reduced)]


@operator("LayerNorm", domain=INTERNAL, facts=_layer_facts, takes_epilogue=True)
def layer_norm(
    x: Value, scale: Value | None = None, bias: Value | None = None, *, axis: int, epsilon: float
) -> Recipe:
    """`scale` and `bias` have one value for each of a normalised row's."""
    return kernels.LayerNorm(axis, epsilon, centred=True)


@operator("RMSNorm", domain=INTERNAL, facts=_layer_facts, takes_epilogue=True)
def rms_norm(
    x: Value, scale: Value | None = None, bias: Value | None = None, *, axis: int, epsilon: float
) -> Recipe:
    return kernels.LayerNorm(axis, epsilon, centred=False)


@operator(domain=INTERNAL, facts=like_input, takes_epilogue=True)
def group_norm(
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    epsilon: float,
    channels_last: int = 0,
) -> Recipe:
    """`scale` and `bias` have one value a channel. With `groups` 0, each channel is a group."""
    return kernels.GroupNorm(groups, epsilon, channels_last)


def cast(g: Builder, x: Value, dtype: int) -> Value:
    return x if x.dtype == dtype else g.Cast(x, to=dtype)


def fills_row(term: Value, x: Value, axis: int) -> bool:
    """Whether `term`, if it broadcasts to x at all, has the shape of x from `axis` on."""
    if term.shape is None or (x.shape is None and axis >= 0):
        return False
    row = [None] * -axis if x.shape is None else x.shape[axis:]
    shape = (1,) * (len(row) - len(term.shape)) + term.shape
    ahead = len(shape) - len(row)
    return all(dim == 1 for dim in shape[:ahead]) and all(
        dim == size or (isinstance(dim, int) and dim != 1)
        for dim, size in zip(shape[ahead:], row, strict=True)
    )


def _standardise(g: Builder, x: Value, axes: Value, epsilon: float, centred: bool) -> list[Value]:
    """In plain steps: the result, the mean and the inverse deviation."""
    mean = g.ReduceMean(x, axes, noop_with_empty_axes=1)
    x = g.Sub(x, mean) if centred else x
    variance = g.ReduceMean(g.Mul(x, x), axes, noop_with_empty_axes=1)
    inverse = g.Reciprocal(g.Sqrt(g.Add(variance, epsilon)))
    return [g.Mul(x, inverse), mean, inverse]


def normalise_layers(
    g: Builder,
    op: str,
    operands: tuple[Value, Value, Value | None],
    axis: int,
    epsilon: float,
    *,
    statistics: bool = False,
) -> list[Value]:
    """The result and, with `statistics`, the mean and the inverse deviation."""
    x, scale, bias = operands
    if x.dtype == FLOAT64:
        y, *rest = _standardise(g, x, axes_from(g, x, axis), epsilon, op == "LayerNorm")
        y = g.Mul(cast(g, y, scale.dtype), scale)
        return [g.Add(y, bias) if bias else y, *rest]
    if x.dtype != scale.dtype:
        x = cast(g, x, FLOAT32)
    takes_scale = x.dtype == scale.dtype and fills_row(scale, x, axis)
    takes_bias = takes_scale and bias is not None and fills_row(bias, x, axis)
    terms = (scale if takes_scale else None, bias if takes_bias else None)
    count = 3 if statistics else 1
    y, *rest = g.several(f"{INTERNAL}.{op}", count, x, *terms, axis=axis, epsilon=epsilon)
    y = y if takes_scale else g.Mul(cast(g, y, scale.dtype), scale)
    return [g.Add(y, bias) if bias and not takes_bias else y, *rest]


def wants_any(outputs: Sequence[Value]) -> bool:
    return any(value.uses for value in outputs)


@composite()
def layer_normalization(
    g: Builder,
    x: Value,
    scale: Value,
    b: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> list[Value]:
    wanted = wants_any(node.outputs[1:])
    y, *rest = normalise_layers(g, "LayerNorm", (x, scale, b), axis, epsilon, statistics=wanted)
    return [y, *(cast(g, value, stash_type) for value in rest)]


@composite("RMSNormalization")
def rms_normalization(
    g: Builder,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    return normalise_layers(g, "RMSNorm", (x, scale, None), axis, epsilon)[0]


@composite()
@composite(domain=MICROSOFT)
def simplified_layer_normalization(
    g: Builder,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> list[Value]:
    wanted = wants_any(node.outputs[1:])
    y, *rest = normalise_layers(g, "RMSNorm", (x, scale, None), axis, epsilon, statistics=wanted)
    return [y, *(cast(g, value, stash_type) for value in rest[1:])]


def _per_channel(g: Builder, values: Value, x: Value) -> Value:
    """Shapes a vector to broadcast along axis 1 of x."""
    if x.rank is not None:
        return g.Reshape(values, [-1] + [1] * (x.rank - 2))
    ones = g.Pow(g.Slice(g.Shape(x), [2], [1 << 30]), 0)
    return g.Reshape(values, g.Concat([-1], ones, axis=0))


def _normalise_groups(
    g: Builder, x: Value, scale: Value, bias: Value, groups: int, epsilon: float
) -> Value:
    if x.dtype != FLOAT64:
        return g.op(f"{INTERNAL}.GroupNorm", x, scale, bias, groups=groups, epsilon=epsilon)
    rows = g.Reshape(x, [0, groups, -1]) if groups else x
    y = _standardise(g, rows, axes_from(g, rows, 2), epsilon, centred=True)[0]
    y = g.Mul(g.Reshape(y, g.Shape(x), allowzero=1), _per_channel(g, scale, x))
    return g.Add(y, _per_channel(g, bias, x))


@composite()
def instance_normalization(
    g: Builder, input: Value, scale: Value, b: Value, *, epsilon: float = 1e-5
) -> Value:
    return _normalise_groups(g, input, scale, b, 0, epsilon)


@composite(since=21)
def group_normalization(
    g: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: int = 1,
) -> Value:
    if num_groups < 1:
        raise InvalidGraph(f"num_groups must be positive, but is {num_groups}")
    return _normalise_groups(g, x, scale, bias, num_groups, epsilon)


@composite("GroupNormalization", until=20)
def group_normalization_18(
    g: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5, num_groups: int
) -> Value:
    """Here `scale` and `bias` have one value a group."""

    def spread(term: Value) -> Value:
        repeats = g.Div(g.Shape(x, start=1, end=2), g.Shape(term))
        return g.Flatten(g.Expand(g.Unsqueeze(term, [1]), repeats), axis=0)

    scale, bias = (g.Squeeze(spread(term), [0]) for term in (scale, bias))
    return g.GroupNormalization(x, scale, bias, epsilon=epsilon, num_groups=num_groups)


def _all_but_channels(g: Builder, x: Value) -> Value:
    if x.rank is not None:
        return g.constant([0, *range(2, x.rank)])
    return g.Concat([0], axes_from(g, x, 2), axis=0)


def _batch_statistics(g: Builder, x: Value) -> tuple[Value, Value]:
    """The mean and the variance of each channel."""
    axes, wide = _all_but_channels(g, x), cast(g, x, FLOAT32 if x.dtype in HALVES else x.dtype)
    mean = g.ReduceMean(wide, axes, keepdims=0)
    centred = g.Sub(wide, _per_channel(g, mean, x))
    return mean, g.ReduceMean(g.Mul(centred, centred), axes, keepdims=0)


@composite(since=14)
def batch_normalization(
    g: Builder,
    x: Value,
    scale: Value,
    b: Value,
    input_mean: Value,
    input_var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Value]:
    """A Mul and an Add, whose operands fold to constants that a convolution can absorb."""
    # Beside half-precision x the terms stay float32, as x itself will be once it is widened.
    dtype = FLOAT32 if x.dtype in HALVES else x.dtype
    scale, b, mean, variance = (cast(g, term, dtype) for term in (scale, b, input_mean, input_var))
    running = []
    if training_mode:
        seen_mean, seen_variance = _batch_statistics(g, x)
        running = [
            cast(g, g.Add(g.Mul(old, momentum), g.Mul(seen, 1 - momentum)), input_mean.dtype)
            for old, seen in ((mean, seen_mean), (variance, seen_variance))
        ]
        mean, variance = seen_mean, seen_variance
    factor = g.Div(scale, g.Sqrt(g.Add(variance, epsilon)))
    shift = g.Sub(b, g.Mul(mean, factor))
    if (factor.rank or 1) == 1:
        factor, shift = _per_channel(g, factor, x), _per_channel(g, shift, x)
    return [g.Add(g.Mul(x, factor), shift), *running]


@composite("BatchNormalization", until=13)
def batch_normalization_9(
    g: Builder,
    x: Value,
    scale: Value,
    b: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 0,
    node: Node,
) -> list[Value]:
    """Listing more than one output selects training, whether or not anything reads them."""
    training = int(len(node.outputs) > 1 and not is_test)
    results = g.several(
        "BatchNormalization",
        3,
        *(x, scale, b, mean, var),
        epsilon=epsilon,
        momentum=momentum,
        training_mode=training,
    )
    if training and wants_any(node.outputs[3:]):
        seen_mean, variance = _batch_statistics(g, x)
        # The specification's "saved variance" is this in onnxruntime.
        inverse_deviation = g.Reciprocal(g.Sqrt(g.Add(variance, epsilon)))
        results += [cast(g, saved, x.dtype) for saved in (seen_mean, inverse_deviation)]
    return results


@composite()
def lp_normalization(g: Builder, input: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise InvalidGraph(f"p must be 1 or 2, but is {p}")
    norm = g.op(f"ReduceL{p}", input, [axis])
    return g.Div(input, g.Where(g.Equal(norm, 0), g.constant(1, input.dtype), norm))


@composite(since=9)
def mean_variance_normalization(
    g: Builder, x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    wide = cast(g, x, FLOAT32) if x.dtype in HALVES else x
    centred = g.Sub(wide, g.ReduceMean(wide, axes))
    deviation = g.Sqrt(g.ReduceMean(g.Mul(centred, centred), axes))
    return cast(g, g.Div(centred, g.Add(deviation, epsilon)), x.dtype)
