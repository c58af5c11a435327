from ortpy._kernels.conv.window import Window
from ortpy._kernels.runtime.core import Kernel

class GridSample(Kernel):
    def __init__(self, mode: str, padding: str, aligned: int) -> None: ...

class RoiAlign(Kernel):
    def __init__(
        self,
        height: int,
        width: int,
        sampling_ratio: int,
        scale: float,
        half_pixel: bool,
        takes_maximum: bool,
    ) -> None: ...

class DeformedPatches(Kernel):
    def __init__(self, window: Window, groups: int, offset_groups: int) -> None: ...
