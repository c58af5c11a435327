from ortpy._kernels.runtime.core import Kernel

class GatherQuantisedRows(Kernel):
    def __init__(self, bits: int, block: int) -> None: ...
