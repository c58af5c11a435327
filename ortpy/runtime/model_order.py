"""Rewrites an error about channels-last operands in the order of axes that the model uses."""

from __future__ import annotations

import re

SHAPE = re.compile(r"\[\d+(?:, \d+){2,}\]")  # of rank 3 or more
SHAPE_OF_DATA = re.compile(f"(?<!weights of shape ){SHAPE.pattern}")
AXIS = re.compile(r"(?<!spatial )\baxis (\d+)")


def in_model_order(
    message: str, descriptions: list[str], moved: list[bool]
) -> tuple[str, list[str]]:
    """`float32[1, 8, 8, 3]` becomes `float32[1, 3, 8, 8]`, and `axis 3` becomes `axis 1`."""
    shapes = [found[0] if (found := SHAPE.search(text)) else "" for text in descriptions]
    images = {shape for shape, is_moved in zip(shapes, moved, strict=True) if shape and is_moved}
    rank = max((shape.count(",") + 1 for shape in images), default=0)

    def model_shape(found: re.Match[str]) -> str:
        batch, *spatial, channels = found[0][1:-1].split(", ")
        # A shape that no operand has is that of a result.
        is_image = found[0] in images or (len(spatial) + 2 == rank and found[0] not in shapes)
        return f"[{', '.join([batch, channels, *spatial])}]" if is_image else found[0]

    def model_axis(found: re.Match[str]) -> str:
        axis = int(found[1])
        return f"axis {1 if axis == rank - 1 else axis + 1}" if 0 < axis < rank else found[0]

    pairs = zip(descriptions, moved, strict=True)
    operands = [SHAPE.sub(model_shape, text) if is_moved else text for text, is_moved in pairs]
    return AXIS.sub(model_axis, SHAPE_OF_DATA.sub(model_shape, message)), operands
