"""What a runtime is timed on. A workload has one or more legs, and each turn runs one of them."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

Feed = dict[str, Any]
Run = Callable[[Feed], list[Any]]


class Workload(Protocol):
    legs: int
    answer: list[Any]  # what the latest warm-up or turn computed

    def warm_up(self, run: Run) -> None: ...

    def time_leg(self, run: Run, leg: int, seconds: float) -> float: ...


class Calls:
    """One call for each feed, in order. Its time is that of all the calls together."""

    legs = 1

    def __init__(self, *feeds: Feed) -> None:
        self.feeds = feeds
        self.answer: list[Any] = []

    def judged(self, feed: Feed, outputs: list[Any]) -> list[Any]:
        return outputs

    def warm_up(self, run: Run) -> None:
        self.time_leg(run, 0, 0)

    def time_leg(self, run: Run, leg: int, seconds: float) -> float:
        """The median over as many repeats as fill that many seconds."""
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while not times or time.perf_counter() < deadline:
            self.answer = []
            started = time.perf_counter()
            self.answer = [run(feed) for feed in self.feeds]
            times.append(time.perf_counter() - started)
        self.answer = list(map(self.judged, self.feeds, self.answer))
        return statistics.median(times)


class Detections(Calls):
    """YOLO's box coordinates would drown its class scores, so the two are judged apart."""

    def judged(self, feed: Feed, outputs: list[Any]) -> list[Any]:
        return np.split(outputs[0], [4], axis=1)


class PaddedStates(Calls):
    """An encoder's states for a padded batch. The rows of padding are not judged."""

    def judged(self, feed: Feed, outputs: list[Any]) -> list[Any]:
        return [outputs[0][feed["attention_mask"] != 0]]


class Generation:
    """Reads a prompt in one call, then takes the remaining tokens singly, with a growing KV cache.

    The tokens are given, not sampled, so that every runtime does the same work. The first leg is
    the prompt; the rest is cut into short legs to let the runtimes alternate within one text.
    """

    TOKENS_PER_LEG = 16

    def __init__(self, tokens: Sequence[int], prompt_length: int, empty_cache: Feed) -> None:
        self.tokens = np.array([tokens], np.int64)
        self.prompt_length = prompt_length
        self.cache = self.empty_cache = empty_cache
        self.leg_starts = range(prompt_length, len(tokens), self.TOKENS_PER_LEG)
        self.legs = 1 + len(self.leg_starts)
        self.answer: list[Any] = []

    def warm_up(self, run: Run) -> None:
        self._step(run, 0, 8)
        self._step(run, 8, 9)

    def time_leg(self, run: Run, leg: int, seconds: float) -> float:
        started = time.perf_counter()
        if leg == 0:
            self._step(run, 0, self.prompt_length)
        else:
            positions = range(self.leg_starts[leg - 1], self.tokens.size)
            for position in positions[: self.TOKENS_PER_LEG]:
                self._step(run, position, position + 1)
        return time.perf_counter() - started

    def _step(self, run: Run, start: int, end: int) -> None:
        feed = {
            "input_ids": self.tokens[:, start:end],
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end, dtype=np.int64)[None],
        }
        logits, *present = run(feed | (self.cache if start else self.empty_cache))
        self.cache = dict(zip(self.empty_cache, present, strict=True))
        self.answer = [logits[:, -1].copy(), present[-2]]
