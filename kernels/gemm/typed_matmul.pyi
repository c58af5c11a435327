from ortpy._kernels.runtime.core import Kernel

class TypedMatMul(Kernel):
    def __init__(self, transposes_b: bool = False) -> None: ...
