from collections.abc import Sequence
from typing import Any

from ortpy._kernels.runtime.core import Kernel

INSTRUCTIONS: dict[str, int]
INPUT_LIMIT: int
OPERATOR_LIMIT: int

class Chain(Kernel):
    def __init__(
        self,
        instructions: Sequence[tuple[Any, ...]],
        input_types: Sequence[int],
        numbers: Sequence[float],
        output_type: int,
        least_rank: int = 0,
    ) -> None: ...
