"""Chooses the next token from logits."""

from __future__ import annotations

import math
import operator

import numpy as np

from ortpy.errors import InvalidArgument, RuntimeException
from ortpy.runtime.constant import Array


class Sampler:
    """Temperature first, then top-k, then top-p. A temperature of 0 takes the likeliest token."""

    def __init__(self, temperature: float, top_k: int, top_p: float, seed: int | None) -> None:
        if not 0 <= temperature < math.inf:
            raise InvalidArgument(f"temperature must be 0 or more, not {temperature}")
        if operator.index(top_k) < 0:
            raise InvalidArgument(f"top_k must be positive, or 0 for all tokens, not {top_k}")
        if not 0 < top_p <= 1:
            raise InvalidArgument(f"top_p must be above 0 and at most 1, not {top_p}")
        if seed is not None and operator.index(seed) < 0:
            raise InvalidArgument(f"seed must be 0 or more, not {seed}")
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self.random = np.random.default_rng(seed) if temperature else None

    def choose(self, logits: Array) -> int:
        best = int(logits.argmax())  # of a NaN, if there is one
        if not math.isfinite(logits[best]):
            raise RuntimeException(
                f"the largest logit is {logits[best]}; if a float16 cache overflowed, use "
                "cache_dtype='float32'"
            )
        if self.random is None:
            return best
        tokens = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p < 1:
            kept = _nucleus(weights, self.top_p)
            tokens, weights = tokens[kept], weights[kept]
        sums = weights.cumsum()
        return int(tokens[np.searchsorted(sums, self.random.random() * sums[-1], "right")])


def _nucleus(weights: Array, share: float) -> Array:
    """The indices of the fewest weights that make up this share of them all."""
    total = weights.sum()
    # Even all the lighter ones together fit in what is left out, so they need no sorting.
    heavy = np.flatnonzero(weights >= (1 - share) * total / len(weights))
    order = heavy[np.argsort(-weights[heavy], kind="stable")]
    return order[: np.searchsorted(weights[order].cumsum(), share * total) + 1]
