from ortpy._kernels.runtime.core import Kernel

class ReverseSequence(Kernel):
    def __init__(self, batch_axis: int, time_axis: int) -> None: ...

class TensorScatter(Kernel):
    def __init__(self, axis: int, mode: str) -> None: ...
