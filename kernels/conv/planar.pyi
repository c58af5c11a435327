from ortpy._kernels.conv.filters import Filter
from ortpy._kernels.conv.window import Window

class PlanarConv(Filter):
    def __init__(self, window: Window, groups: int, channels_last: bool) -> None: ...
