from ortpy._kernels.runtime.core import Kernel

class Cumulative(Kernel):
    def __init__(self, kind: str, exclusive: int, reverse: int) -> None: ...
