from ortpy._kernels.runtime.core import Kernel

class StringSplit(Kernel):
    def __init__(self, delimiter: str, most_cuts: int) -> None: ...
