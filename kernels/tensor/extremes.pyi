from ortpy._kernels.runtime.core import Kernel

class ArgExtreme(Kernel):
    def __init__(self, axis: int, keepdims: int, largest: bool, last: int) -> None: ...
