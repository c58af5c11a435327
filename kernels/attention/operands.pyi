from collections.abc import Sequence

STAGE_LIMIT: int

class View:
    def __init__(
        self, steps: Sequence[tuple[str, Sequence[tuple[str, int, int]]]] = ()
    ) -> None: ...
