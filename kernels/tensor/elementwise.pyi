from collections.abc import Sequence

from ortpy._kernels.runtime.core import Kernel
from ortpy._kernels.tensor.chain import Chain

class Elementwise(Kernel):
    name: str
    numbers: tuple[float, ...]
    def __init__(
        self, name: str, numbers: Sequence[float], gives_bool: bool, chain: Chain | None
    ) -> None: ...

class SameShape(Kernel): ...

class Cast(Kernel):
    def __init__(self, target: int) -> None: ...

class BitCast(Kernel):
    def __init__(self, target: int) -> None: ...

def casts_natively(source: int, target: int) -> bool: ...
