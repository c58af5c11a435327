"""What each input of a compiled decoder is for: the compiler finds out, and Decoder acts on it."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    TOKENS = "tokens"
    MASK = "mask"
    POSITIONS = "positions"
    PAST_LENGTH = "past length"
    LAST_POSITION = "last position"
    TOTAL_LENGTH = "total length"
    FINAL_LENGTH = "final length"  # once all the pieces of a prompt are in
    # These three are states. The program gives the logits, and then each state's next value.
    CACHE = "cache"  # a buffer with room to spare, written in place
    WINDOW = "window"  # the same, but it evicts old positions when it is full
    CARRIED = "carried"  # replaced as a whole by each call, as a recurrent state is


class Role(NamedTuple):
    kind: str
    dtype: int
    shape: tuple[int, ...] = ()  # for one token, or of a state before any
    axis: int = -1  # along which a state grows, if it does
    window: int = 0

    @property
    def is_state(self) -> bool:
        return self.kind in (Kind.CACHE, Kind.WINDOW, Kind.CARRIED)
