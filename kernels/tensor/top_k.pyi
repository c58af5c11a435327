from ortpy._kernels.runtime.core import Kernel

class TopK(Kernel):
    def __init__(self, axis: int, largest: int) -> None: ...
