from ortpy._kernels.runtime.core import Kernel

class Reduce(Kernel):
    def __init__(self, kind: str, keepdims: int, noop_with_empty_axes: int) -> None: ...
