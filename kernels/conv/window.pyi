from collections.abc import Sequence

class Window:
    rank: int
    transposed: bool
    def __init__(
        self,
        rank: int,
        kernel_shape: Sequence[int] = (),
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
        ceil_mode: int = False,
        transposed: bool = False,
        output_padding: Sequence[int] = (),
        output_shape: Sequence[int] = (),
        overhang: str = "refused",
    ) -> None: ...
    def output_size(self, index: int, size: int) -> int: ...
    def axes_for(self, sizes: Sequence[int], taps: Sequence[int]) -> list[dict[str, int]]: ...
