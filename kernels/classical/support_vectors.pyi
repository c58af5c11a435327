from ortpy._kernels.runtime.core import Kernel, Packed

PANEL: int

class SupportVectorMachine(Kernel):
    def __init__(
        self,
        panels: Packed,
        weights: Packed,
        starts: Packed,
        rho: Packed,
        calibration: Packed,
        features: int,
        parameters: tuple[int, float, float, float],
    ) -> None: ...
