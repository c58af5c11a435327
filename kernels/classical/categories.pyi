from typing import Any

from numpy.typing import NDArray

from ortpy._kernels.runtime.core import Kernel

class Categories(Kernel):
    def __init__(self, keys: NDArray[Any], truncates: bool, allows_unknown: bool) -> None: ...

class OneHotEncoder(Categories): ...
