"""One file of the cache: a header, a summary, the plan's text, and the aligned blobs.

A checksum covers the plan and every weight, and is checked at each load: kernels trust the layout
of packed weights, so one damaged byte could otherwise be a wrong answer or a crash.
"""

from __future__ import annotations

import json
import mmap
import struct
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_128

from ortpy.runtime.cache.encoding import ALIGNMENT
from ortpy.runtime.constant import Array

MAGIC = b"ortpy plan\r\n\x1a\n\0\0"
# The magic, the checksum of what follows it, and the sizes of the summary, the text and the blobs.
HEADER = struct.Struct("<16s16sQQQ")
CHECKED_FROM = 32
MAX_SUMMARY_BYTES = 1 << 26


class BadEntry(Exception):
    """The message completes "the entry ..."."""


def pieces_of(summary: dict[str, Any], text: bytes, blobs: list[Array]) -> list[Any]:
    """The file's contents, without a copy of the blobs."""
    described = json.dumps(summary).encode()
    pieces: list[Any] = [described, text]
    size = HEADER.size + len(described) + len(text)
    start = _aligned(size)
    for blob in (*blobs, np.empty(0, np.uint8)):
        pieces += [bytes(_aligned(size) - size), blob]
        size = _aligned(size) + len(blob)
    sizes = len(described), len(text), size - start
    checksum = xxh3_128(HEADER.pack(MAGIC, b"", *sizes)[CHECKED_FROM:])
    for piece in pieces:
        checksum.update(piece)
    return [HEADER.pack(MAGIC, checksum.digest(), *sizes), *pieces]


def read_summary(file: BinaryIO) -> dict[str, Any]:
    """Unchecked: good for a listing, or as a hint."""
    header = file.read(HEADER.size)
    if len(header) < HEADER.size or not header.startswith(MAGIC):
        raise BadEntry("is not one of ortpy's")
    try:
        return dict(json.loads(file.read(min(HEADER.unpack(header)[2], MAX_SUMMARY_BYTES))))
    except (ValueError, TypeError, RecursionError):
        raise BadEntry("is damaged") from None


def read_entry(file: BinaryIO, name: str) -> tuple[bytes, Array]:
    """The plan's text, and the blobs as an array over the mapped file."""
    if read_summary(file).get("name") != name:
        raise BadEntry("belongs to another model or build")
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _, checksum, summary_size, text_size, blob_size = HEADER.unpack_from(mapped)
    text_at = HEADER.size + summary_size
    blobs_at = _aligned(text_at + text_size)
    if blobs_at + blob_size != len(mapped):
        raise BadEntry("is cut short" if blobs_at + blob_size > len(mapped) else "is damaged")
    contents = np.frombuffer(mapped, np.uint8)
    if xxh3_128(contents[CHECKED_FROM:].data).digest() != checksum:
        raise BadEntry("is damaged")
    return mapped[text_at : text_at + text_size], contents[blobs_at:]


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
