from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ortpy._kernels.runtime.core import Kernel, Packed

def integer_block(bits: int, block: int) -> int: ...

class NBitsWeights(Packed):
    def __init__(
        self,
        quantised: NDArray[Any],
        scales: NDArray[Any],
        zeros: NDArray[Any] | None,
        bits: int,
        depth: int,
        levels: Sequence[float] | None = None,
    ) -> None: ...

class QuantiseForNBits(Kernel):
    def __init__(self, depth: int, block: int, bits: int) -> None: ...

class NBitsGemm(Kernel):
    def __init__(
        self, weights: NBitsWeights, bias: NDArray[Any] | None, quantised: bool
    ) -> None: ...
