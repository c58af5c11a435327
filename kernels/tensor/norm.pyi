from ortpy._kernels.runtime.core import Kernel

class LayerNorm(Kernel):
    def __init__(self, axis: int, epsilon: float, centred: bool) -> None: ...

class GroupNorm(Kernel):
    def __init__(self, groups: int, epsilon: float, channels_last: int) -> None: ...
