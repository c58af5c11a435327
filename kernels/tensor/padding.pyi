from ortpy._kernels.runtime.core import Kernel

class Pad(Kernel):
    def __init__(self, mode: str) -> None: ...
