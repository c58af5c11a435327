from ortpy._kernels.gemm.float_gemm import Weights
from ortpy._kernels.runtime.core import Kernel

class Linear(Kernel):
    weights: Weights
    overwrites_residual: bool
    def __init__(self, weights: Weights) -> None: ...

class JoinedLinear(Linear):
    def __init__(self, weights: Weights, piece: int) -> None: ...

class PairUp(Kernel): ...

class MatMul(Kernel):
    def __init__(self, transposes_b: bool = False) -> None: ...
