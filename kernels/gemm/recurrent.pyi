from ortpy._kernels.gemm.byte_product import ByteProduct
from ortpy._kernels.gemm.float_gemm import FloatWeights
from ortpy._kernels.runtime.core import Kernel

ACTIVATIONS: tuple[str, ...]

class Recurrent(Kernel):
    def __init__(
        self,
        gates: int,
        hidden: int,
        activations: list[list[tuple[str, float, float]]],
        *,
        reverse: bool,
        batch_first: bool,
        clip: float,
        input_forget: bool,
        resets_first: bool,
        packed: tuple[FloatWeights, ...] | tuple[ByteProduct, ...],
    ) -> None: ...
