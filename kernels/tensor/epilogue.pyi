from ortpy._kernels.runtime.core import Kernel
from ortpy._kernels.tensor.chain import Chain

class Fused(Kernel):
    def __init__(
        self,
        producer: Kernel,
        whole: Chain,
        residual: int,
        low: float,
        high: float,
        rest: Chain | None,
        residual_is_spare: bool,
    ) -> None: ...
    @property
    def producer(self) -> Kernel: ...
