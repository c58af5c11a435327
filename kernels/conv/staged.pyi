from ortpy._kernels.conv.depthwise import Depthwise
from ortpy._kernels.gemm.float_gemm import FloatWeights
from ortpy._kernels.runtime.core import Kernel
from ortpy._kernels.tensor.chain import Chain

class StagedPointwise(Kernel):
    overwrites_residual: bool
    def __init__(self, weights: FloatWeights, chain: Chain | None) -> None: ...

class SeparableConv(StagedPointwise):
    def __init__(
        self,
        weights: FloatWeights,
        depthwise: Depthwise,
        low: float,
        high: float,
        activation: Chain | None,
    ) -> None: ...

class GatedConv(StagedPointwise):
    def __init__(self, weights: FloatWeights, gating: Chain) -> None: ...
