"""The model as it was given, which a session keeps within reach to pickle or recompile it.

Files are simply read again. Bytes would be a second copy of the weights in memory, so large ones
are moved to a temporary file that has no name, and goes with the session. So are the files of a
model that may have to be compiled again, since the user is free to delete those.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from ortpy.errors import Fail
from ortpy.runtime.model_files import MemoryStore, ModelSource, Store

MAX_BYTES_IN_MEMORY = 1 << 20


class Spill:
    """Bytes in a temporary file."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        import tempfile

        # Where /tmp is in memory, /var/tmp is still a disk.
        on_disk = "/var/tmp" if os.access("/var/tmp", os.W_OK) else None
        folder = None if "TMPDIR" in os.environ else on_disk
        self.file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                rest = rest[self.file.write(rest) :]

    def read(self, offset: int, size: int) -> bytes:
        import mmap  # unlike a seek, this disturbs no other thread or forked child

        with mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return mapped[offset : offset + size]


class SpilledStore(Store):
    def __init__(self, spill: Spill, start: int, size: int) -> None:
        self.spill, self.start, self.size = spill, start, size

    def read(self, offset: int, size: int) -> bytes:
        return self.spill.read(self.start + offset, size)


class Original:
    def __init__(self, source: ModelSource, *, copies_files: bool) -> None:
        given, found = source.external.in_memory, source.external.files
        stores = [source.store, *(MemoryStore(data, name) for name, data in given.items())]
        self._model, *rest = _set_aside([*stores, *found.values()], copies_files)
        self._given = dict(zip(given, rest, strict=False))
        self._found = dict(zip(map(os.path.normpath, found), rest[len(given) :], strict=True))

    def given_files(self) -> dict[str, bytes]:
        """The external data that came with the options."""
        return _contents(self._given)

    def read(self) -> tuple[bytes, dict[str, bytes]]:
        """The model, and all its external data by location."""
        try:
            return self._model.read(0, self._model.size), _contents(self._given | self._found)
        except Fail as error:
            raise Fail(
                f"cannot pickle the session, which rereads its files to do so: {error}"
            ) from None


def _contents(stores: Mapping[str, Store]) -> dict[str, bytes]:
    return {name: store.read(0, store.size) for name, store in stores.items()}


def _set_aside(stores: list[Store], copies_files: bool) -> list[Store]:
    moved = [store for store in stores if copies_files or isinstance(store, MemoryStore)]
    copies: dict[Store, Store] = {}
    if sum(store.size for store in moved) > MAX_BYTES_IN_MEMORY:
        with suppress(OSError):  # no folder to write in, or no room there
            spill, start = Spill(_pieces(moved)), 0
            for store in moved:
                copies[store], start = SpilledStore(spill, start, store.size), start + store.size
    for store in () if copies else moved:
        copies[store] = MemoryStore(store.read(0, store.size), store.name)
    return [copies.get(store, store) for store in stores]


def _pieces(stores: list[Store]) -> Iterator[bytes]:
    for store in stores:
        step = store.size or 1 if isinstance(store, MemoryStore) else MAX_BYTES_IN_MEMORY
        for offset in range(0, store.size, step):
            yield store.read(offset, min(step, store.size - offset))
