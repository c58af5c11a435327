from typing import Any

from numpy.typing import ArrayLike, NDArray

class Format: ...

class Weights:
    def __init__(
        self,
        format: Format,
        weights: NDArray[Any],
        zeros: ArrayLike,
        groups: int,
        is_compact: bool,
        is_unstrided: bool,
    ) -> None: ...
