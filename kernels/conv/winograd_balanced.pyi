from ortpy._kernels.conv.winograd import Winograd, WinogradWeights
from ortpy._kernels.gemm.float_gemm import FloatWeights

MAX_CHANNELS: int

class BalancedWinogradWeights(WinogradWeights):
    def __init__(self, direct: FloatWeights, taps: int, form: int) -> None: ...

class BalancedWinograd(Winograd):
    def __init__(
        self, direct: FloatWeights, taps: int, expected: BalancedWinogradWeights | None = None
    ) -> None: ...
