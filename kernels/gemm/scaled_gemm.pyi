from typing import Any

from numpy.typing import NDArray

from ortpy._kernels.gemm.float_gemm import FloatWeights

GAINFUL_BITS: frozenset[int]

class ScaledWeights(FloatWeights):
    def __init__(self, array: NDArray[Any], bits: int, taps: int = 1) -> None: ...
    @property
    def bits(self) -> int: ...
