from typing import Any

from numpy.typing import NDArray

from ortpy._kernels.runtime.core import Packed

HAS_BFLOAT16: bool

def peak_gflops(seconds: float = 0.02) -> float: ...

class FloatWeights(Packed):
    count: int
    def __init__(
        self, array: NDArray[Any], taps: int = 1, may_narrow: bool = True, bfloat16: bool = False
    ) -> None: ...
