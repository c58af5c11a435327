"""Finds out whether a model can take several tokens after a past.

A merged model's branch with a past may have been traced for a single token, without a causal mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ortpy.errors import Fail
from ortpy.generation.states import States
from ortpy.runtime.labels import Label
from ortpy.runtime.roles import Role
from ortpy.session import InferenceSession

MASKS = slice(3, 6)  # among the inputs of an attention step


def is_causal(session: InferenceSession, roles: Sequence[Role]) -> bool:
    """Runs two tokens after one, twice, with a different second token.

    The first one's cache entries must not change. They do in a causal model too if the tokens share
    a quantisation scale, so it is also enough that every attention masks the two differently.
    """
    entries, masked = [], []

    def observe(label: Label, kernel: Any, start: int, end: int, inputs: Any, outputs: Any) -> None:
        if label.op == "ortpy.Attention":
            masks = [x for x in inputs[MASKS] if x is not None and x.shape[-2:-1] == (2,)]
            masked.append(any((x[..., 0, :] != x[..., 1, :]).any() for x in masks))

    for following in (0, 1):
        states = States(session, roles)
        states.reserve(3)
        states.advance([1])
        states.observer = observe
        masked.clear()
        try:
            states.advance([0, following])
        except Fail:
            return False
        growing = [(states.arrays[i], roles[i].axis) for i in states.indices]
        entries.append([x.take([1], axis).tobytes() for x, axis in growing if axis >= 0])
    # The last attention has only the last query, and needs no mask.
    return entries[0] == entries[1] or (len(masked) > 1 and all(masked[:-1]))
