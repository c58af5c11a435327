from collections.abc import Sequence

def scaled_length(length: int, scale: float) -> int: ...

class Sampling:
    def __init__(
        self,
        mode: str,
        coordinates: str,
        rounding: str,
        aspect_policy: str,
        axes: Sequence[int],
        antialias: int,
        exclude_outside: int,
        cubic_a: float,
    ) -> None: ...
