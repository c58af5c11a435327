from ortpy._kernels.runtime.core import Kernel

class NonMaxSuppression(Kernel):
    def __init__(self, centred: int) -> None: ...
