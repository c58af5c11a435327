"""Gives the phase of a Fourier transform as PyTorch computes it.

PyTorch exports angle(z) as Atan(im / re), plus pi if im > 0 and otherwise minus pi, where re < 0.
That is wrong where im is exactly 0, as it is in the first and last bins of a real signal: it gives
-pi, or NaN in silence, where the model was trained with pi and 0. A less exact transform hides
this behind its rounding error, so this rule applies at every level of optimisation.
"""

from __future__ import annotations

import math

from ortpy.compiler.graph.ir import Value
from ortpy.compiler.graph.pattern import constants, op, variables
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.infer import operator_of
from ortpy.compiler.passes.rewrite import Results, Rules

TRANSFORMS = ("STFT", "DFT")
SCALINGS = ("Mul", "Div", "Neg")
MAX_STEPS = 16  # between the transform and the imaginary part

rules = Rules()

real, imaginary = variables("real imaginary")
half_turn, other_half_turn = constants("half_turn other_half_turn")
_slope = op.Atan(imaginary / real)
_turned = op.Where(op.Greater(imaginary, 0), _slope + half_turn, _slope - other_half_turn)


@rules.pattern(op.Where(op.Less(real, 0), _turned, _slope), exclusive=False)
def exported_angle(
    g: Builder, real: Value, imaginary: Value, half_turn: Value, other_half_turn: Value
) -> Results:
    if not (_is_pi(half_turn) and _is_pi(other_half_turn) and _is_from_transform(imaginary)):
        return None
    is_silent = g.And(g.Equal(imaginary, 0), g.Equal(real, 0))
    slope = g.Where(is_silent, imaginary, g.Atan(g.Div(imaginary, g.Abs(real))))
    turn = g.Where(g.Less(imaginary, 0), g.Neg(half_turn), half_turn)
    return g.Where(g.Less(real, 0), g.Sub(turn, slope), slope)


def _is_pi(value: Value) -> bool:
    number = value.scalar()
    return isinstance(number, float) and math.isclose(number, math.pi, rel_tol=1e-3)


def _is_from_transform(value: Value | None) -> bool:
    for _ in range(MAX_STEPS):
        if value is None or (node := value.producer) is None:
            return False
        if node.op in TRANSFORMS:
            return True
        if node.op not in SCALINGS and not operator_of(node).keeps_halves:  # moves data, or casts
            return False
        value = next((x for x in node.inputs if x and x.constant is None), None)
    return False
