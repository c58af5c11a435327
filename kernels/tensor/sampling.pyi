from ortpy._kernels.runtime.core import Kernel

class Random(Kernel):
    def __init__(
        self,
        is_normal: bool,
        is_double: bool,
        first: float,
        second: float,
        seed: float | None,
        node_name: str,
    ) -> None: ...

class Multinomial(Kernel):
    def __init__(self, samples: int, seed: float | None, node_name: str) -> None: ...
