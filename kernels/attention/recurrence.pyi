from ortpy._kernels.runtime.core import Kernel

class LinearAttention(Kernel):
    def __init__(self, scale: float, by_value: bool, records: str, kept: int) -> None: ...

class CausalConv(Kernel):
    def __init__(self, dilation: int) -> None: ...
