"""The model as it was given, which a session keeps within reach so that it can be pickled.

Files are simply read again. Bytes would be a second copy of the weights in memory, so large ones
are moved to a temporary file that has no name, and goes with the session.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping

from ortpy.errors import Fail
from ortpy.runtime.model_files import MemoryStore, ModelSource, Store

MAX_BYTES_IN_MEMORY = 1 << 20


class Spill:
    """Bytes in a temporary file."""

    def __init__(self, pieces: list[bytes]) -> None:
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
    def __init__(self, source: ModelSource) -> None:
        given = source.external.in_memory
        stores = [source.store, *(MemoryStore(data, name) for name, data in given.items())]
        self._model, *rest = _moved_to_disk(stores)
        self._given = dict(zip(given, rest, strict=True))
        self._found = {os.path.normpath(name): file for name, file in source.external.files.items()}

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


def _moved_to_disk(stores: list[Store]) -> list[Store]:
    pieces = [store.data for store in stores if isinstance(store, MemoryStore)]
    if sum(map(len, pieces)) <= MAX_BYTES_IN_MEMORY:
        return stores
    try:
        spill = Spill(pieces)
    except OSError:  # no folder to write in, or no room there
        return stores
    moved, start = list[Store](), 0
    for store in stores:
        is_spilled = isinstance(store, MemoryStore)
        moved.append(SpilledStore(spill, start, store.size) if is_spilled else store)
        start += store.size * is_spilled
    return moved
