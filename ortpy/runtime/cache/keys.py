"""Digests of all that a plan depends on: the model's bytes, the settings, the CPU and the build."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from ortpy._kernels.runtime.core import TARGET
from ortpy.runtime.cache.folder import DIGEST, Folder
from ortpy.runtime.constant import Array
from ortpy.runtime.model_files import FileStore, MemoryStore, Store
from ortpy.runtime.settings import Settings
from ortpy.version import VERSION

PIECE_BYTES = 1 << 18  # stays in the L2 cache between being read and being hashed
MIN_REMEMBERED_BYTES = 4 << 20
# A file's times are coarse, and miss writes to pages that are mapped and already dirty.
SETTLED_NANOSECONDS = 60 * 10**9


def digest_of(*values: Any) -> str:
    return xxh3_128_hexdigest(ascii(values).encode())


def model_key(model: Store, settings: Settings, folder: Folder) -> str:
    """Covers everything but external data, whose locations only the model's contents tell."""
    described = settings._replace(
        sizes_by_name=dict(sorted(settings.sizes_by_name.items())),
        sizes_by_denotation=dict(sorted(settings.sizes_by_denotation.items())),
        initializers={k: _of_array(v) for k, v in sorted(settings.initializers.items())},
        operators={},
    )
    custom = sorted(settings.operators)  # only their names: a plan that calls one is not stored
    return digest_of(contents_digest(model, folder), described, custom, TARGET, build_digest())


def _of_array(array: Array) -> Any:
    data = ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return array.dtype.name, array.shape, xxh3_128_hexdigest(data)


def contents_digest(store: Store, folder: Folder) -> str:
    """The folder remembers that of a large file, for as long as the system says it is untouched."""
    if isinstance(store, MemoryStore):
        return xxh3_128_hexdigest(store.data)
    if not isinstance(store, FileStore) or (identity := _identity(store)) is None:
        return _read_digest(store)
    with suppress(OSError, ValueError), folder.open(identity + DIGEST) as file:
        digest, check = file.read(100).decode().split()
        if check == digest_of(identity, digest):
            folder.mark_used(identity + DIGEST)
            return digest
    digest = _read_digest(store)
    with suppress(OSError):
        if _identity(store) == identity:
            folder.remove(identity + DIGEST)
            folder.add(identity + DIGEST, [f"{digest} {digest_of(identity, digest)}".encode()])
    return digest


def _identity(store: FileStore) -> str | None:
    """No program can set a file's change time, but on Windows it is the time of creation."""
    if store.size < MIN_REMEMBERED_BYTES or os.name == "nt":
        return None
    try:
        status = store.status()
    except OSError:  # reading it will say what is wrong
        return None
    if time.time_ns() - max(status.st_ctime_ns, status.st_mtime_ns) < SETTLED_NANOSECONDS:
        return None
    return digest_of(store.stamp, status.st_dev, status.st_ino, status.st_ctime_ns)


def _read_digest(store: Store) -> str:
    digest, piece = xxh3_128(), memoryview(bytearray(min(PIECE_BYTES, store.size)))
    for offset in range(0, store.size, PIECE_BYTES):
        store.read_into(piece := piece[: store.size - offset], offset)
        digest.update(piece)
    return digest.hexdigest()


@functools.cache
def build_digest() -> str:
    """A wheel carries a digest of its sources. In a checkout, any file may have been edited."""
    package = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    try:
        with open(os.path.join(package, "build_digest.txt")) as file:
            sources: Any = file.read()
    except FileNotFoundError:
        sources = sorted(_stamps(package))
    return digest_of(VERSION, sources, np.__version__)  # numpy folds some constants


def _stamps(folder: str) -> Iterator[tuple[str, int, int]]:
    for file in os.scandir(folder):
        if not file.is_dir():
            yield file.path, file.stat().st_size, file.stat().st_mtime_ns
        elif file.name != "__pycache__":
            yield from _stamps(file.path)
