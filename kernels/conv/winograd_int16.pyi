from ortpy._kernels.conv.winograd import Winograd
from ortpy._kernels.gemm.scaled_gemm import ScaledWeights

class Int16WinogradWeights(ScaledWeights):
    form: int
    def __init__(self, direct: ScaledWeights, taps: int, form: int) -> None: ...

class Int16Winograd(Winograd):
    def __init__(
        self, direct: ScaledWeights, taps: int, expected: Int16WinogradWeights | None = None
    ) -> None: ...
