from ortpy._kernels.runtime.core import Kernel

class PackRows(Kernel):
    def __init__(self, batch_axis: int, axis: int) -> None: ...

class UnpackRows(Kernel):
    def __init__(self, batch_axis: int, axis: int, clears: bool, hides_padding: bool) -> None: ...
