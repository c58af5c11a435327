from ortpy._kernels.gemm.float_gemm import Weights

class Winograd:
    def __init__(self, direct: Weights, taps: int) -> None: ...
