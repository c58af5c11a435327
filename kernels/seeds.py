"""The process's seed, for the random operators to which their model gives none."""

import operator

_seed: int | None = None


def set_seed(seed: int) -> None:
    """Sessions made from here on draw the same random numbers in every process."""
    global _seed
    _seed = operator.index(seed)


def key_for(node_name: str) -> bytes | None:
    """Eight bytes that differ from node to node, or None if no seed is set."""
    if _seed is None:
        return None
    from hashlib import blake2b

    return blake2b(ascii((_seed, node_name)).encode(), digest_size=8).digest()
