from collections.abc import Sequence

from ortpy._kernels.runtime.core import Kernel

class GroupByExpert(Kernel): ...

class ForEachExpert(Kernel):
    def __init__(self, products: Sequence[Kernel], columns: int) -> None: ...

class MixExperts(Kernel): ...
