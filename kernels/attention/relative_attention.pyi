from ortpy._kernels.runtime.core import Kernel

class RelativeAttention(Kernel):
    def __init__(self, keeps: bool, replaces: bool, fill: float) -> None: ...
