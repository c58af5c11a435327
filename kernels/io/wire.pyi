from collections.abc import Callable
from typing import Any

KINDS: tuple[str, ...]

class WireError(Exception): ...

class Field:
    name: str
    message_class: type | None
    is_repeated: bool
    def __init__(self, name: str, kind: Any, is_repeated: bool, is_payload: bool) -> None: ...

def decode(
    message_class: type, read: Callable[[int, int], bytes], size: int, max_messages: int
) -> Any: ...
