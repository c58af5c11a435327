"""Everything besides the model and the machine that shapes a plan.

The compiler sees no other option, and the cache's key covers every field.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ortpy.runtime.constant import Array

PRECISIONS = ("float32", "int16", "bfloat16", "int8")  # from the most exact to the least
DECODER_KEY = "ortpy.decoder"  # the config entry through which Decoder sets `Tuning.decoder`


class Tuning(NamedTuple):
    """What the passes may do. Fields are numbers or text."""

    simplify: bool = True
    fuse: bool = True
    winograd: bool = True
    precision: str = "float32"
    wider_precision: str = "float32"  # for the layers that `precision` does not suit
    # A sample's answer is the same bits whatever the batch, its neighbours and the thread count.
    deterministic: bool = False
    skip_padding: bool = False  # an encoder may give zeros for the padding in its outputs
    decoder: str = ""  # if set, compile for Decoder, with caches of this type or "auto"


class CustomOperator(NamedTuple):
    function: Callable[..., Any]
    output_types: tuple[int, ...]


class Settings(NamedTuple):
    tuning: Tuning = Tuning()
    sizes_by_name: Mapping[str, int] = {}
    sizes_by_denotation: Mapping[str, int] = {}
    initializers: Mapping[str, Array] = {}
    # Each function is `call(attributes, expected outputs, inputs)`.
    operators: Mapping[str, CustomOperator] = {}
    # The initializers that feeds override, or None for all that may be. The others are constants.
    overridden: tuple[str, ...] | None = ()
