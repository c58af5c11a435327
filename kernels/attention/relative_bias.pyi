from ortpy._kernels.runtime.core import Kernel

class RelativeBias(Kernel):
    def __init__(self, query_scale: float, key_scale: float, packed_queries: bool) -> None: ...
