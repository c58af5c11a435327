from ortpy._kernels.gemm.float_gemm import FloatWeights

class BalancedWeights(FloatWeights):
    @property
    def is_balanced(self) -> bool: ...
