from ortpy._kernels.runtime.core import Kernel

class Softmax(Kernel):
    def __init__(self, axis: int, logarithm: bool) -> None: ...
