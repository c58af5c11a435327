from typing import Any

ISA: str
ISA_NAMES: tuple[str, ...]
RANK_LIMIT: int

def available_isas() -> list[str]: ...

class Kernel:
    fallback: object

class Storage:
    size: int
    def __init__(self, size: int) -> None: ...
    @staticmethod
    def over(mapped: Any) -> Storage: ...

class Packed:
    storage: Storage
    def __init__(self, array: Any) -> None: ...
    def layout(self) -> Any: ...
    def adopt(self, layout: Any, storage: Storage) -> None: ...

class Donated:
    array: Any
    def __init__(self, array: Any) -> None: ...
