from typing import Any

from numpy.typing import NDArray

from ortpy._kernels.runtime.core import Kernel, Packed

def integer_block(bits: int, block: int) -> int: ...

class BlockWeights(Packed):
    def __init__(
        self,
        levels: NDArray[Any],
        scales: NDArray[Any],
        zeros: NDArray[Any] | None,
        bits: int,
        depth: int,
    ) -> None: ...

class QuantiseBlocks(Kernel):
    def __init__(self, depth: int, block: int, bits: int) -> None: ...

class BlockGemm(Kernel):
    def __init__(
        self, weights: BlockWeights, bias: NDArray[Any] | None, quantised: bool
    ) -> None: ...
