from collections.abc import Sequence

from ortpy._kernels.conv.window import Window
from ortpy._kernels.gemm.float_gemm import FloatWeights
from ortpy._kernels.runtime.core import Packed

def winograd_form(
    window: Window, sizes: Sequence[int], inputs: int, outputs: int, in_int16: bool = False
) -> tuple[int | None, float]: ...

class WinogradWeights(Packed):
    form: int
    def __init__(self, direct: FloatWeights, taps: int, form: int, spare: int = 0) -> None: ...

class Winograd:
    def __init__(
        self, direct: FloatWeights, taps: int, expected: WinogradWeights | None = None
    ) -> None: ...
