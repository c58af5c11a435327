"""The feeds of `-I`: arbitrary values, in sizes that agree with each other and with those given."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortpy._kernels import dtypes
from ortpy.compiler.graph.load import open_model
from ortpy.compiler.interface import read_type
from ortpy.errors import InvalidArgument
from ortpy.runtime.interface import DeclaredDim, ValueType

# How exporters name a decoder's inputs. Nothing else in a file says that the mask must cover the
# cache and the new tokens together.
TOKENS = re.compile(r"(decoder_)?(input_ids|inputs?_embeds)|tokens")
CACHE = re.compile(r"(?!.*(encoder|cross))(.*[._])?(past|cache)(?!_position)([._\d].*)?")
MASK = re.compile(r"(?!.*(encoder|cross)).*(attention|attn)_mask")
POSITIONS = re.compile(r"position_ids|cache_position")

Sizes = list[int | None]  # None is a size that is still free


def make_up(
    path: str, missing: Mapping[str, ValueType], given: Mapping[str, Any], fixed: Mapping[str, int]
) -> dict[str, Any]:
    """Values for the `missing` inputs of the model at `path`. `fixed` has sizes by name."""
    with open_model(path) as file:
        declared = {info.name: read_type(info.type).shape for info in file.proto.graph.input}
    shapes = {name: (None,) if shape is None else shape for name, shape in declared.items()}
    known = dict(fixed)
    arrays = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
    for name, array in arrays.items():
        pairs = zip(shapes[name], array.shape, strict=False)
        known |= {dim: size for dim, size in pairs if isinstance(dim, str)}
    sizes: dict[str, Sizes] = {
        name: [_size(dim, known) for dim in shapes[name]] for name in missing
    }
    sizes |= {name: list(array.shape) for name, array in arrays.items()}

    decoder_values = _settle_decoder(path, shapes, sizes)
    random = np.random.default_rng(0)
    return {
        name: _value(value_type, sizes[name], random, decoder_values.get(name))
        for name, value_type in missing.items()
    }


def _size(dim: DeclaredDim, known: Mapping[str, int]) -> int | None:
    return known.get(dim) if isinstance(dim, str) else dim


def _settle_decoder(
    path: str, declared: Mapping[str, tuple[DeclaredDim, ...]], sizes: dict[str, Sizes]
) -> dict[str, Any]:
    """Fills in `sizes`, if the model has a cache. Returns the values that may not be arbitrary."""

    def named(pattern: re.Pattern[str], least_rank: int) -> list[str]:
        return [n for n in sizes if pattern.fullmatch(n) and len(sizes[n]) >= least_rank]

    def agree(places: list[tuple[str, int]], default: int) -> int:
        stated = (size for name, axis in places if (size := sizes[name][axis]) is not None)
        chosen = next(stated, default)
        for name, axis in places:
            sizes[name][axis] = chosen if sizes[name][axis] is None else sizes[name][axis]
        return chosen

    caches = {name: _length_axis(declared[name]) for name in named(CACHE, 3)}
    if not caches:
        return {}
    tokens, masks, positions = named(TOKENS, 2), named(MASK, 2), named(POSITIONS, 1)
    pasts = [(name, axis) for name, axis in caches.items() if axis is not None]
    batches = [(name, 0) for name in (*tokens, *masks)]
    batches += [(name, -2) for name in positions if len(sizes[name]) > 1]
    batches += [(name, 1 if len(sizes[name]) == 5 else 0) for name in caches]  # 5: [2, batch, ...]
    agree(batches, 1)
    lengths = [(name, 1) for name in tokens] + [(name, -1) for name in positions]
    new = agree(lengths + [(name, -2) for name in masks if len(sizes[name]) > 2], 1)
    covered = [size for name in masks if (size := sizes[name][-1]) is not None]
    # Where all the caches have fixed lengths, the mask follows those.
    pasts = pasts or [(name, -2) for name in caches if not covered]
    past = agree(pasts, max(covered[0] - new, 0) if covered else 1)
    agree([(name, -1) for name in masks], past + new)

    if any(sizes[name][-1] is None for name in caches):
        from ortpy.cli.head_sizes import head_sizes

        for name, size in head_sizes(path).items():
            if name in caches and sizes[name][-1] is None:
                sizes[name][-1] = size
    counts = {"past_sequence_length": past, "total_sequence_length": past + new}
    counts |= {"total_seq_len": past + new, "seqlens_k": past + new - 1}
    return counts | dict.fromkeys(positions, np.arange(past, past + new))


def _length_axis(shape: tuple[DeclaredDim, ...]) -> int | None:
    """Mostly the last but one. Some caches of keys are transposed, and some states do not grow."""
    return next((axis for axis in (-2, -1) if not isinstance(shape[axis], int)), None)


def _value(value_type: ValueType, sizes: Sizes, random: np.random.Generator, fill: Any) -> Any:
    """Floats between 0 and 1. Integers are 1, which is a valid index, length and mask."""
    if (content := value_type.content) is not None:
        inner = [_size(dim, {}) for dim in ((None,) if content.shape is None else content.shape)]
        return [_value(content, inner, random, None)] if value_type.kind == "seq" else {}
    shape = [1 if size is None else size for size in sizes]
    dtype = dtypes.numpy_type(value_type.dtype or dtypes.FLOAT32)
    try:
        if "float" in dtype.name:
            return np.asarray(random.random(shape, np.float32), dtype)
        if dtype.hasobject:
            return np.full(shape, "text", dtype)
        return np.full(shape, 1 if fill is None else fill, dtype)
    except ValueError:
        raise InvalidArgument(f"cannot make up an input of the shape {shape}") from None
