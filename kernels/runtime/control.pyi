from collections.abc import Callable
from typing import Any

from ortpy._kernels.runtime.core import Kernel
from ortpy._kernels.runtime.program import Program

class If(Kernel):
    then_branch: Program
    else_branch: Program
    def __init__(self, then_branch: Program, else_branch: Program) -> None: ...

class Refusal(Kernel):
    def __init__(self, reason: str) -> None: ...

class Repetition(Kernel):
    body: Program
    prologue: Program | None

class Loop(Repetition):
    def __init__(
        self,
        body: Program,
        prologue: Program | None,
        carried: int,
        empties: list[Any],
        counter_rank: int,
    ) -> None: ...

class Scan(Repetition):
    def __init__(
        self,
        body: Program,
        prologue: Program | None,
        carried: int,
        empties: list[Any],
        inputs: list[tuple[int, int]],
        outputs: list[tuple[int, int]],
    ) -> None: ...

class Invoker:
    def __call__(self, index: int, arguments: list[Any]) -> list[Any]: ...

class Driver(Kernel):
    function: Callable[..., list[Any]]
    programs: tuple[Program, ...]
    def __init__(self, function: Callable[..., list[Any]], *programs: Program) -> None: ...
