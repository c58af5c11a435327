from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ortpy._kernels.conv.filters import Filter
from ortpy._kernels.conv.window import Window
from ortpy._kernels.gemm.float_gemm import FloatWeights

def phase_matrices_shape(window: Window, groups: int, shape: Sequence[int]) -> tuple[int, ...]: ...
def phase_matrices(window: Window, groups: int, weights: NDArray[Any]) -> NDArray[Any]: ...

class ConvTranspose(Filter):
    def __init__(
        self,
        window: Window,
        groups: int,
        constant_shape: Sequence[int] | None = None,
        weights: FloatWeights | None = None,
    ) -> None: ...
