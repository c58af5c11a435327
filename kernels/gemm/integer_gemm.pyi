from typing import Any

from numpy.typing import ArrayLike

from ortpy._kernels.conv.window import Window
from ortpy._kernels.gemm.integer_weights import Format, IntegerWeights
from ortpy._kernels.runtime.core import Kernel

INPUT_TYPE: int

class IntegerFormat(Format): ...

class IntegerGemm(Kernel):
    def __init__(
        self,
        weights: IntegerWeights,
        window: Window | None = None,
        scales: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        output: Any = None,
        addition: tuple[Any, Any] | None = None,
    ) -> None: ...
