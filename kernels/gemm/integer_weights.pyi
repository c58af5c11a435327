from typing import Any

from numpy.typing import ArrayLike, NDArray

from ortpy._kernels.runtime.core import Packed

class Format: ...

class IntegerWeights(Packed):
    def __init__(
        self,
        format: Format,
        weights: NDArray[Any],
        zeros: ArrayLike,
        groups: int,
        is_compact: bool,
        is_unstrided: bool,
    ) -> None: ...
