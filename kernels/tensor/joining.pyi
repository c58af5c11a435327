from ortpy._kernels.runtime.core import Kernel

class Concat(Kernel):
    def __init__(self, axis: int) -> None: ...

class Split(Kernel):
    def __init__(self, axis: int, last_may_be_shorter: bool) -> None: ...
