from ortpy._kernels.runtime.core import Kernel

class ByteProduct:
    depth: int
    columns: int
    def __init__(self, kernel: Kernel, depth: int, columns: int) -> None: ...
