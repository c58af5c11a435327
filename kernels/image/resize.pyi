from ortpy._kernels.image.resize_axes import Sampling
from ortpy._kernels.runtime.core import Kernel

class Resize(Kernel):
    def __init__(self, sampling: Sampling, extrapolation_value: float) -> None: ...
