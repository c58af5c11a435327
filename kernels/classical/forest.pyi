from typing import Any

from numpy.typing import NDArray

from ortpy._kernels.runtime.core import Kernel, Packed

COLUMN_STRIDE: int

class Forest(Kernel):
    def __init__(
        self,
        slots: Packed,
        columns: Packed,
        values: Packed,
        memberships: Packed,
        weights: Packed,
        targets: Packed,
        base: Packed,
        tree_count: int,
        aggregate: int,
        takes_doubles: bool,
        dtype: int,
    ) -> None: ...

def reachable_nodes(children: NDArray[Any], roots: NDArray[Any]) -> NDArray[Any]: ...
