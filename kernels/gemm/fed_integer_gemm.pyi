from ortpy._kernels.conv.window import Window
from ortpy._kernels.runtime.core import Kernel

class FedIntegerGemm(Kernel):
    def __init__(self, window: Window | None = None, groups: int = 1) -> None: ...
