"""The random operators."""

from __future__ import annotations

from ortpy._kernels.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64, name_of
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import INTERNAL, composite, operator
from ortpy.compiler.opdef.signature import Ints
from ortpy.errors import InvalidGraph
from ortpy.runtime.plan import Recipe


def _random_facts(node: Node) -> Fact:
    return Fact(node.attrs["dtype"], node.inputs[0].items)


@operator(domain=INTERNAL, facts=_random_facts, random=True)
def random(
    shape: Value,
    *,
    normal: bool,
    dtype: int,
    first: float,
    second: float,
    seed: float | None,
    node: Node,
) -> Recipe:
    return kernels.Random(normal, dtype == FLOAT64, first, second, seed, str(node))


def _draw(
    g: Builder,
    shape: Value | Ints,
    dtype: int,
    parameters: tuple[float, float],
    seed: float | None,
    *,
    normal: bool,
) -> Value:
    if dtype not in FLOATS:
        raise InvalidGraph(f"random values must be floats, not {name_of(dtype)}")
    wide, (first, second) = FLOAT64 if dtype == FLOAT64 else FLOAT32, parameters
    values = g.op(
        "ortpy.Random", shape, normal=normal, dtype=wide, first=first, second=second, seed=seed
    )
    return values if dtype == wide else g.Cast(values, to=dtype)


@composite(random=True)
def random_normal(
    g: Builder,
    *,
    shape: Ints,
    dtype: int = FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _draw(g, shape, dtype, (mean, scale), seed, normal=True)


@composite(random=True)
def random_normal_like(
    g: Builder,
    input: Value,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _draw(g, g.Shape(input), dtype or input.dtype, (mean, scale), seed, normal=True)


@composite(random=True)
def random_uniform(
    g: Builder,
    *,
    shape: Ints,
    dtype: int = FLOAT32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _draw(g, shape, dtype, (low, high), seed, normal=False)


@composite(random=True)
def random_uniform_like(
    g: Builder,
    input: Value,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _draw(g, g.Shape(input), dtype or input.dtype, (low, high), seed, normal=False)


@composite(since=15, random=True)
def bernoulli(
    g: Builder, input: Value, *, dtype: int | None = None, seed: float | None = None
) -> Value:
    wide = FLOAT64 if input.dtype == FLOAT64 else FLOAT32
    draws = g.RandomUniformLike(input, dtype=wide, seed=seed)
    return g.Cast(g.Less(draws, g.Cast(input, to=wide)), to=dtype or input.dtype)


def _class_facts(node: Node) -> Fact:
    shape = node.inputs[0].shape
    return Fact(INT64, [shape[0] if shape else None, node.attrs["sample_size"]])


@operator("Multinomial", domain=INTERNAL, facts=_class_facts, random=True)
def draw_classes(input: Value, *, sample_size: int, seed: float | None, node: Node) -> Recipe:
    return kernels.Multinomial(sample_size, seed, str(node))


@composite(since=7, random=True)
def multinomial(
    g: Builder, input: Value, *, dtype: int = INT32, sample_size: int = 1, seed: float | None = None
) -> Value:
    logits = g.Cast(input, to=FLOAT64)
    return g.Cast(g.op("ortpy.Multinomial", logits, sample_size=sample_size, seed=seed), to=dtype)
