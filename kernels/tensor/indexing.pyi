from collections.abc import Sequence

from ortpy._kernels.errors import InvalidArgument
from ortpy._kernels.runtime.core import Kernel

def index_error(position: Sequence[int], value: int, axis: int, limit: int) -> InvalidArgument: ...

class Gather(Kernel):
    def __init__(self, axis: int) -> None: ...

class GatherElements(Kernel):
    def __init__(self, axis: int) -> None: ...

class GatherND(Kernel):
    def __init__(self, batch_dims: int) -> None: ...

class ScatterElements(Kernel):
    def __init__(self, axis: int, reduction: str) -> None: ...

class ScatterND(Kernel):
    def __init__(self, reduction: str) -> None: ...
