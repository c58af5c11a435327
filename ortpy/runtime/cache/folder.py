"""The cache's folder. Files appear whole, never change, and leave when least recently used.

Only names of the patterns here are ever read or removed, so the folder may hold other files.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

ENTRY, DIGEST, PARTIAL = ".ortpy-plan", ".ortpy-digest", ".ortpy-partial"
ABANDONED_SECONDS = 3600  # after which a partial file's writer is taken to have died
BLOCK_BYTES = 4096  # what the smallest file takes of a disk
DEFAULT_LIMIT = 10_000_000_000


class CacheFile(NamedTuple):
    used: float  # seconds since the epoch
    name: str
    size: int


class Folder:
    """Methods raise OSError."""

    def __init__(self, path: str, limit: int = DEFAULT_LIMIT) -> None:
        self.path, self.limit = os.path.expanduser(path), limit

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    def open(self, name: str) -> BinaryIO:
        if not stat.S_ISREG(os.stat(self.path_of(name)).st_mode):  # opening a pipe would block
            raise OSError("it is not a file")
        return open(self.path_of(name), "rb")

    def names(self, *suffixes: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.path) if name.endswith(suffixes))
        except FileNotFoundError:
            return []

    def files(self, *suffixes: str) -> list[CacheFile]:
        """The least recently used first."""
        found = []
        for name in self.names(*suffixes):
            with suppress(FileNotFoundError):  # another process has removed it
                status = os.lstat(self.path_of(name))
                found.append(CacheFile(status.st_mtime, name, status.st_size))
        return sorted(found)

    def mark_used(self, name: str) -> None:
        with suppress(OSError):  # a read-only cache serves all the same
            os.utime(self.path_of(name))

    def add(self, name: str, pieces: Iterable[Any]) -> None:
        """A file of that name stays, so that processes that start together map the same one."""
        os.makedirs(self.path, exist_ok=True)
        partial = self.path_of(os.urandom(8).hex() + PARTIAL)
        try:
            with open(partial, "xb") as file:  # no fsync: a checksum finds what a crash has torn
                file.writelines(pieces)
            if not os.path.lexists(self.path_of(name)):
                os.replace(partial, self.path_of(name))
        finally:
            with suppress(OSError):
                os.unlink(partial)

    def remove(self, name: str) -> None:
        """Sessions that have mapped the file keep its pages."""
        with suppress(FileNotFoundError):
            os.unlink(self.path_of(name))

    def make_room(self, size: int, spared: str = "") -> None:
        """Removes files until that many more bytes fit within the limit."""
        for file in self.files(PARTIAL):
            if file.used < time.time() - ABANDONED_SECONDS:
                with suppress(OSError):
                    self.remove(file.name)
        files = self.files(ENTRY, DIGEST)
        size += sum(max(file.size, BLOCK_BYTES) for file in files)
        for file in files:
            if size > self.limit and file.name != spared:
                with suppress(OSError):  # on Windows, a mapped file cannot be removed
                    self.remove(file.name)
                    size -= max(file.size, BLOCK_BYTES)
