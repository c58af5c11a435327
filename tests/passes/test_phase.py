"""PyTorch's spelling of atan2 gives PyTorch's angle where it reads a Fourier transform."""

import numpy as np
import pytest
from support import check, f32, i64, rand

ANGLE = """
    re = Gather<axis = -1>(z, first)  im = Gather<axis = -1>(z, second)
    ratio = Div(im, re)  a = Atan(ratio)  up = Add(a, pi)  down = Sub(a, pi)
    above = Greater(im, zero)  turned = Where(above, up, down)
    left = Less(re, zero)  y = Where(left, turned, a)
"""
CONSTS = {"first": i64(0), "second": i64(1), "zero": f32(0), "pi": f32(np.pi), "size": i64(20)}


@pytest.mark.parametrize(
    "transform",
    [
        "z = STFT(x, size, , size)",
        "t = STFT(x, size, , size)  u = Div(t, pi)  z = Identity(u)",
        "t = Reshape(x, frames)  z = DFT<onesided=1>(t)",
    ],
)
def test_real_bins_turn_by_plus_pi_and_silence_by_nothing(transform):
    x = rand(1, 400, 1)
    x[0, 100:140] = 0
    want = f32(np.angle(np.fft.rfft(x.reshape(1, 20, 20).astype(np.float64)) + 0.0))
    consts = {**CONSTS, "frames": i64([1, 20, 20, 1])}
    check(f"{transform} {ANGLE}", {"x": x}, want, consts, tol=1e-3)


def test_elsewhere_the_arithmetic_means_what_it_says():
    check(ANGLE, {"z": f32([[-1, 0], [0, 0]])}, f32([-np.pi, np.nan]), CONSTS)
