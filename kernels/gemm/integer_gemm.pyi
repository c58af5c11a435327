from typing import Any

from numpy.typing import ArrayLike
from ortpy._kernels.conv.window import Window
from ortpy._kernels.gemm.integer_weights import Format, Weights
from ortpy._kernels.runtime.core import Kernel

FORMAT: Format
INPUT_TYPE: int

class Product(Kernel):
    def __init__(
        self,
        weights: Weights,
        window: Window | None = None,
        scales: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        output: Any = None,
        addition: tuple[Any, Any] | None = None,
    ) -> None: ...
