from typing import Any

from numpy.typing import NDArray

from ortpy._kernels.gemm.float_gemm import FloatWeights
from ortpy._kernels.runtime.core import Kernel

class Linear(Kernel):
    weights: FloatWeights
    overwrites_residual: bool
    def __init__(self, weights: FloatWeights) -> None: ...

class JoinedLinear(Linear):
    def __init__(self, weights: FloatWeights, piece: int) -> None: ...

class ToBfloat16(Kernel): ...

class MatMul(Kernel):
    def __init__(self, transposes_b: bool = False) -> None: ...

def bfloat16_bits(array: NDArray[Any]) -> NDArray[Any]: ...
