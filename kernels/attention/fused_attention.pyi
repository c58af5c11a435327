from collections.abc import Sequence
from typing import Any

from ortpy._kernels.runtime.core import Kernel

MASK_LIMIT: int

class Attention(Kernel):
    def __init__(
        self,
        views: Sequence[Any],
        mask_rules: Sequence[tuple[bool, bool, float]],
        scale: float,
        scales_by_depth: bool,
        softcap: float,
        left: int,
        right: int,
        grouped: bool,
        short_masks: bool,
        zeroed_rows: str,
        in_int16: bool = False,
        packed_queries: bool = False,
        balanced: bool = False,
    ) -> None: ...
