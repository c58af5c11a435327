"""Key and value caches: the steps that append to them, and their shared and quantised forms."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, INT8, INT64, UINT8, name_of
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import INTERNAL, operator
from ortpy.errors import InvalidGraph
from ortpy.errors import NotImplemented as Unsupported
from ortpy.runtime.plan import Recipe

APPEND, APPEND_TO_WINDOW = f"{INTERNAL}.AppendToCache", f"{INTERNAL}.AppendToWindow"


def _cache_facts(node: Node) -> Fact:
    new = node.inputs[0]
    if node.attrs.get("token_major", 1):
        batch, _, heads, size = new.shape or [None] * 4
        return Fact(new.dtype, [batch, heads, None, size])
    axis = node.attrs["axis"]
    return Fact(new.dtype, new.shape and [*new.shape[:axis], None, *new.shape[axis + 1 :]])


@operator(domain=INTERNAL, facts=_cache_facts, keeps_halves=True)
def append_to_cache(
    new: Value,
    starts: Value,
    total: Value,
    past: Value | None = None,
    *,
    axis: int = 2,
    token_major: int = 1,
) -> Recipe:
    """`new` is [batch, added, heads, size] if `token_major`, and otherwise laid out like `past`."""
    return kernels.AppendToCache(axis, bool(token_major))


def _window_facts(node: Node) -> list[Fact]:
    return [_cache_facts(node), Fact(INT64, node.inputs[1].shape), _cache_facts(node)]


@operator(domain=INTERNAL, facts=_window_facts, keeps_halves=True)
def append_to_window(
    new: Value, starts: Value, ends: Value, first_queries: Value, past: Value, *, window: int
) -> Recipe:
    return kernels.AppendToWindow(window)


class SharedBuffers(NamedTuple):
    """Caches of a fixed capacity, of which `past_length` positions are filled.

    A beam search that does not reorder them says, in `indirection` of [batch, beams, capacity],
    from which beam's cache each position is to be read.
    """

    past_length: Value
    indirection: Value | None

    def length(self, g: Builder) -> Value:
        return g.Cast(g.Reshape(self.past_length, [1]), to=INT64)

    def append(self, g: Builder, past: Value, new: Value, total: Value) -> Value:
        starts = g.Expand(self.length(g), g.Shape(past, end=1))
        return g.op(APPEND, g.Transpose(new, perm=[0, 2, 1, 3]), starts, total, past)

    def read(self, g: Builder, cache: Value, total: Value) -> Value:
        if self.indirection is None:
            return cache
        rows, heads, capacity = (g.Shape(cache, start=i, end=i + 1) for i in range(3))

        def count_to(size: Value, *shape: int) -> Value:
            return g.Reshape(g.Range(g.constant(0, INT64), g.Squeeze(size), 1), shape)

        own, positions = count_to(rows, -1, 1, 1), count_to(total, -1)
        chosen = g.Cast(g.Slice(self.indirection, [0], total, [2]), to=INT64)
        first_beam = g.Sub(own, g.Mod(own, g.Shape(chosen, start=1, end=2)))
        source = g.Add(first_beam, g.Reshape(chosen, g.Concat(rows, [1, -1], axis=0)))
        source = g.Where(g.Less(positions, self.length(g)), source, own)
        head = g.Add(g.Mul(source, heads), count_to(heads, -1, 1))
        return g.Gather(g.Flatten(cache, axis=3), g.Add(g.Mul(head, capacity), positions))


class Quantisation(NamedTuple):
    """A cache holds round(x / scale): as int8, or as two values a byte with 8 added to each.

    Attention reads the integers. The keys' scale goes onto the queries, and the values' onto the
    result.
    """

    scale: Value  # [heads, size], or [1, 1]
    bits: int

    @classmethod
    def of(
        cls, g: Builder, kind: str, scale: Value | None, past: Value | None, bits: int, heads: int
    ) -> Quantisation | None:
        if kind == "NONE":
            return None
        if kind not in ("PER_TENSOR", "PER_CHANNEL") or bits not in (4, 8) or scale is None:
            raise InvalidGraph(
                "a quantised cache needs its scale, the type PER_TENSOR or PER_CHANNEL, and a "
                "kv_cache_bit_width of 4 or 8"
            )
        if past is not None and past.dtype != (wanted := INT8 if bits == 8 else UINT8):
            raise Unsupported(
                f"a cache of {bits} bits must be {name_of(wanted)}, not {name_of(past.dtype)}"
            )
        shape = [1, 1] if kind == "PER_TENSOR" else [heads, -1]
        return cls(g.Reshape(g.Cast(scale, to=FLOAT32), shape), bits)

    def store(self, g: Builder, new: Value) -> Value:
        """`new` is [batch, added, heads, size]."""
        limit = 1 << self.bits - 1
        scaled = g.Div(
            g.Cast(new, to=FLOAT32), g.Where(g.Equal(self.scale, 0), np.float32(1), self.scale)
        )
        rounded = g.Clip(g.Round(scaled), -limit, limit - 1)
        if self.bits == 8:
            return g.Cast(rounded, to=INT8)
        pairs = g.Reshape(g.Add(rounded, limit), [0, 0, 0, -1, 2])
        return g.Cast(
            g.ReduceSum(g.Mul(pairs, np.array([1, 16], np.float32)), [4], keepdims=0), to=UINT8
        )

    def integers(self, g: Builder, cache: Value) -> Value:
        """As float32."""
        if self.bits == 4:
            halves = g.BitwiseAnd(cache, 15), g.BitShift(cache, 4, direction="RIGHT")
            pairs = g.Concat(*(g.Unsqueeze(half, [4]) for half in halves), axis=4)
            cache = g.Sub(g.Cast(g.Reshape(pairs, [0, 0, 0, -1]), to=INT8), 8)
        return g.Cast(cache, to=FLOAT32)

    def rescale(self, g: Builder, x: Value, group: int) -> Value:
        """Multiplies x[batch, sequence, heads, size], of whose heads `group` share each scale."""
        scale = self.scale
        if not scale.shape or scale.shape[0] != 1:
            each = g.Expand(g.Unsqueeze(scale, [1]), [1, group, 1])
            scale = g.Flatten(each, axis=2)
        return g.Mul(g.Cast(x, to=FLOAT32), scale)
