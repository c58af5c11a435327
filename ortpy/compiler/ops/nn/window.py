"""What convolution and pooling share.

Their kernels see [batch, *spatial, channels]. The standard operators are composites that transpose
to that order and back, and the layout pass cancels the transposes between neighbours.
"""

from __future__ import annotations

from typing import Any

from ortpy._kernels.conv.window import Window
from ortpy.compiler.graph.ir import Dim, Value
from ortpy.compiler.opdef.builder import Builder, rank_of
from ortpy.compiler.opdef.signature import Ints
from ortpy.errors import InvalidArgument
from ortpy.runtime.labels import ChannelsLast, Origin

# How many numbers an attribute has for each spatial axis.
PER_AXIS = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 1, "pads": 2}


def spatial_rank_of(*images: Value, **attrs: Any) -> int:
    """Of operands that have the same rank. A window's attributes may imply it too."""
    for image in images:
        if image.rank is not None:
            return image.rank - 2
    for name, per_axis in PER_AXIS.items():
        if attrs.get(name):
            return len(attrs[name]) // per_axis
    return rank_of(images[0], (4, 3, 5)) - 2


def channels_last(g: Builder, x: Value, spatial_rank: int) -> Value:
    """Errors of the nodes written from here to `channels_first` show shapes in the old order."""
    is_last_in_model = any(channels_first_perm(node.output) for node in g.nodes)
    moved = g.Transpose(x, perm=(0, *range(2, spatial_rank + 2), 1))
    if not is_last_in_model:
        g.origins = tuple(ChannelsLast(*origin) for origin in g.origins)
    return moved


def channels_first(g: Builder, x: Value, spatial_rank: int) -> Value:
    g.origins = tuple(Origin(*origin) for origin in g.origins)
    return g.Transpose(x, perm=(0, spatial_rank + 1, *range(1, spatial_rank + 1)))


def channels_first_perm(value: Value | None) -> Ints | None:
    """The permutation that made the value, if it is one that `channels_first` writes."""
    transpose = value.made_by("Transpose") if value else None
    perm: Ints = (transpose and transpose.attrs["perm"]) or ()
    last = len(perm) - 1
    return perm if last >= 2 and perm == (0, last, *range(1, last)) else None


def output_shape(window: Window, x: Value, channels: Dim | None = None) -> list[Dim | None]:
    """For a facts rule. `channels` defaults to the input's."""
    batch, *sizes, input_channels = x.shape or [None] * (window.rank + 2)
    outputs = [_output_size(window, axis, size) for axis, size in enumerate(sizes)]
    return [batch, *outputs, input_channels if channels is None else channels]


def _output_size(window: Window, axis: int, size: Dim | None) -> Dim | None:
    try:
        if isinstance(size, int):
            return window.output_size(axis, size)
        # Output length is monotonic and linear up to rounding, so two far-apart probes settle it.
        return size if all(window.output_size(axis, n) == n for n in (1 << 20, 1 << 40)) else None
    except InvalidArgument:
        return None
