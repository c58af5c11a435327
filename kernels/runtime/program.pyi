from collections.abc import Callable, Sequence
from typing import Any

from ortpy._kernels.runtime.core import Kernel

NO_OPERAND: int

def constant_operand(index: int) -> int: ...
def adopt_main_thread() -> None: ...

class StepFailure(Exception): ...

class Flag:
    value: bool

class Program:
    input_count: int
    output_count: int
    kernels: list[Kernel]
    labels: Sequence[Any]
    def __init__(
        self,
        steps: list[tuple[Kernel, list[int], list[int], list[int]]],
        labels: Sequence[Any],
        constants: list[Any],
        input_count: int,
        results: list[int],
        slot_count: int,
    ) -> None: ...
    def run(
        self,
        arguments: list[Any],
        threads: int = 1,
        terminate: Flag | None = None,
        memory_limit: int = ...,
        observer: Callable[[Any, Kernel, int, int, list[Any], list[Any]], None] | None = None,
        deterministic: bool = False,
    ) -> list[Any]: ...

class NumpyKernel(Kernel):
    function: Callable[..., Any]
    def __init__(self, function: Callable[..., Any]) -> None: ...
