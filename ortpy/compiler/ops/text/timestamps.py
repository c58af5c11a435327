"""Whisper's rules for timestamp tokens, which come in pairs between the pieces of text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ortpy.compiler.ops.text.token_search import FORBIDDEN
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array

LATEST_START = 50  # the first timestamp is at most a second in


class Timestamps(NamedTuple):
    """Tokens below `end` are text, and those from `first` on are times."""

    end: int
    first: int
    never: list[int]
    only_in_the_prompt: list[int]

    @classmethod
    def of(cls, attrs: Mapping[str, int]) -> Timestamps:
        def tokens(*names: str) -> list[int]:
            return [
                attrs[f"{name}_token_id"]
                for name in names
                if attrs.get(f"{name}_token_id", -1) >= 0
            ]

        if not 0 <= attrs["eos_token_id"] < attrs.get("beginning_timestamp_token_id", -1):
            raise InvalidGraph("timestamps need a beginning_timestamp_token_id after eos_token_id")
        return cls(
            attrs["eos_token_id"],
            attrs["beginning_timestamp_token_id"],
            tokens("no_timestamps", "start_of_lm"),
            tokens("decoder_start", "translate", "transcribe"),
        )

    def apply(self, scores: Array, sequences: Array) -> None:
        if max(self.first, *self.never, *self.only_in_the_prompt, 0) >= scores.shape[1]:
            raise InvalidGraph(f"a special token lies outside the vocabulary of {scores.shape[1]}")
        scores[:, self.never] = FORBIDDEN
        for row, sequence in zip(scores, sequences, strict=True):
            self._apply_to_row(row, sequence)

    def _apply_to_row(self, scores: Array, sequence: Array) -> None:
        is_time, times = sequence >= self.first, scores[self.first :]
        has_begun = is_time[:-1].any()  # a token follows the first timestamp
        if has_begun:
            scores[self.only_in_the_prompt] = FORBIDDEN
        else:
            times[LATEST_START + 1 :] = FORBIDDEN
        closes_text = is_time[-1] and has_begun and not is_time[-2]
        if closes_text:
            scores[: self.end] = FORBIDDEN
        elif is_time[-1]:
            times[:] = FORBIDDEN
        if is_time.any():  # time goes forwards, though a piece may start when the last one ends
            scores[self.first : sequence[is_time][-1] + (not closes_text)] = FORBIDDEN
        allowed = times[times > FORBIDDEN]
        if allowed.size and np.logaddexp.reduce(allowed) > scores[: self.first].max():
            scores[: self.first] = FORBIDDEN
