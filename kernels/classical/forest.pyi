from typing import Any

from numpy.typing import NDArray

from ortpy._kernels.runtime.core import Kernel

class Forest(Kernel):
    def __init__(
        self,
        tests: Any,
        leaves: Any,
        roots: NDArray[Any],
        base: NDArray[Any],
        aggregate: int,
        dtype: int,
    ) -> None: ...
