"""MurmurHash3 in its 32-bit form, by which scikit-learn's hashing vectorisers choose columns."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ortpy._kernels.dtypes import INT32, UINT32
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.registry import MICROSOFT, operator
from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe


def _facts(node: Node) -> Fact:
    return Fact(UINT32 if node.attrs["positive"] else INT32, node.inputs[0].shape)


@operator(domain=MICROSOFT, facts=_facts, keeps_halves=True)
def murmur_hash3(x: Value, *, seed: int = 0, positive: int = 1) -> Recipe:
    def compute(x: Array) -> Array:
        if x.dtype.hasobject:
            hashes = _hash_strings(x.ravel().tolist(), seed)
        elif x.itemsize in (4, 8):
            hashes = _hash_rows(x.reshape(-1, 1).view(np.uint8), seed)
        else:
            raise InvalidArgument(f"it hashes strings and numbers of 4 or 8 bytes, not {x.dtype}")
        return hashes.view(np.uint32 if positive else np.int32).reshape(x.shape)

    return kernels.NumpyKernel(compute)


def _hash_strings(strings: list[str], seed: int) -> Array:
    """Keys of one length are hashed together."""
    keys = [text.encode(errors="surrogateescape") for text in strings]
    by_length = defaultdict(list)
    for index, key in enumerate(keys):
        by_length[len(key)].append(index)
    hashes = np.empty(len(keys), np.uint32)
    for length, indices in by_length.items():
        rows = np.frombuffer(b"".join([keys[index] for index in indices]), np.uint8)
        hashes[indices] = _hash_rows(rows.reshape(len(indices), length), seed)
    return hashes


def _hash_rows(keys: Array, seed: int) -> Array:
    """The hash of each row of bytes. All arithmetic wraps at 32 bits."""
    count, length = keys.shape
    padded = np.zeros((count, length + -length % 4), np.uint8)
    padded[:, :length] = keys
    words = _rotated(padded.view("<u4") * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    state = np.full(count, seed & 0xFFFFFFFF, np.uint32)
    for index, word in enumerate(words.T):
        state ^= word
        if index < length // 4:  # a last word that is incomplete is only mixed in
            state = _rotated(state, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= np.uint32(length)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * np.uint32(factor)
    return state


def _rotated(words: Array, bits: int) -> Array:
    return np.asarray(words << bits | words >> (32 - bits))
