from ortpy._kernels.conv.window import Window
from ortpy._kernels.runtime.core import Kernel

class Col2Im(Kernel):
    def __init__(self, window: Window) -> None: ...

class FoldTaps(Kernel):
    def __init__(self, window: Window) -> None: ...
