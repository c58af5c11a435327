"""The bytes of a model and of its external data, read on demand.

Files are read, never mapped: a mapped file that is replaced or cut short kills the process.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from ortpy.errors import Fail, InvalidGraph, InvalidProtobuf, NoSuchFile
from ortpy.runtime.constant import Array
from ortpy.runtime.system import open_for_reading, read_at

ALIGNMENT = 64


class Stamp(NamedTuple):
    """Tells whether a file is still the one that was loaded."""

    path: str
    size: int
    modified: int

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> Stamp:
        return cls(path, status.st_size, status.st_mtime_ns)


class Store:
    name: str  # for messages
    size: int

    def read(self, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def read_array(self, offset: int, size: int) -> Array:
        padded = np.empty(size + ALIGNMENT, np.uint8)
        start = -padded.__array_interface__["data"][0] % ALIGNMENT
        array = padded[start : start + size]
        self.read_into(array.data, offset)
        return array

    def read_into(self, buffer: memoryview, offset: int) -> None:
        raise NotImplementedError


class MemoryStore(Store):
    def __init__(self, data: bytes, name: str) -> None:
        self.data, self.name, self.size = data, name, len(data)

    def read(self, offset: int, size: int) -> bytes:
        return self.data[offset : offset + size]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = memoryview(self.data)[offset : offset + len(buffer)]


class FileStore(Store):
    """After `close`, each read opens the file anew, and refuses if it has changed."""

    def __init__(self, path: str) -> None:
        self.name = f"'{path}'"
        self.descriptor: int | None
        self.descriptor, self.stamp = _open(path)
        self.size, self.first_status = self.stamp.size, self.status()

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None

    def status(self) -> os.stat_result:
        """Always of the open file: given a path, Windows means another time by `st_ctime`."""
        if self.descriptor is not None:
            return os.fstat(self.descriptor)
        descriptor = open_for_reading(self.stamp.path)
        try:
            return os.fstat(descriptor)
        finally:
            os.close(descriptor)

    def check_unchanged(self) -> None:
        """A copy may restore the time of modification, but never that of the last change."""
        self.read_into(memoryview(b""), 0)
        first, now = self.first_status, self.status()
        # Deleting or replacing an open file counts as a change too, and leaves its contents alone.
        if now.st_ctime_ns != first.st_ctime_ns and now.st_nlink == first.st_nlink:
            raise Fail(f"{self.name} has changed since the model was opened")

    def read_into(self, buffer: memoryview, offset: int) -> None:
        descriptor = _open(self.stamp.path)[0] if self.descriptor is None else self.descriptor
        try:
            is_whole = read_at(descriptor, buffer, offset)
            stamp = Stamp.of(self.stamp.path, os.fstat(descriptor))
        except OSError as error:
            raise Fail(f"cannot read {self.name}: {error.strerror}") from None
        finally:
            if self.descriptor is None:
                os.close(descriptor)
        if not is_whole or stamp != self.stamp:
            raise Fail(f"{self.name} has changed since the model was opened")


def _open(path: str) -> tuple[int, Stamp]:
    try:
        descriptor = open_for_reading(path)
    except (FileNotFoundError, NotADirectoryError):
        kind = "is a link to a file that does not exist" if os.path.islink(path) else ""
        raise NoSuchFile(f"'{path}' {kind or 'does not exist'}") from None
    except OSError as error:
        if os.path.isdir(path) and os.access(path, os.R_OK):  # Windows opens no folder
            raise _not_a_file(path) from None
        raise Fail(f"cannot open '{path[:300]}': {error.strerror}") from None
    except ValueError:
        raise NoSuchFile(f"{path[:60]!r} is not a file's name") from None
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise _not_a_file(path)
    return descriptor, Stamp.of(os.path.realpath(path), status)


def _not_a_file(path: str) -> InvalidProtobuf:
    if not os.path.isdir(path):
        return InvalidProtobuf(f"'{path}' is a pipe or a device, not a file")
    models = sorted(name for name in os.listdir(path) if name.endswith(".onnx"))
    hint = f"; it holds {', '.join(models[:5])}" if models else ""
    return InvalidProtobuf(f"'{path}' is a folder, not a file{hint}")


def _is_within(path: str, folder: str) -> bool:
    path, folder = (os.path.join(os.path.normcase(name), "") for name in (path, folder))
    return path.startswith(folder)


class ModelSource:
    """A model's bytes and its external data. The file is open until the `with` block ends.

    `folder` has the external data, if that is not beside the model; `files` stand in for such data.
    """

    def __init__(
        self, source: str | bytes, folder: str = "", files: Mapping[str, bytes] | None = None
    ) -> None:
        self.store: Store
        if isinstance(source, bytes):
            self.store, path = MemoryStore(source, "the data given as the model"), ""
        else:
            self.store, path, folder = FileStore(source), source, folder or os.path.dirname(source)
        self.external = ExternalData(folder, path, files or {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if isinstance(self.store, FileStore):
            self.store.close()

    def check_unchanged(self) -> None:
        """A file that is overwritten in place while it is read would give a mix of two models."""
        for store in (self.store, *self.external.files.values()):
            if isinstance(store, FileStore):
                store.check_unchanged()


class ExternalData:
    """Finds the files that tensors name. A model may read nothing outside its own folder."""

    def __init__(self, folder: str, model_path: str, in_memory: Mapping[str, bytes]) -> None:
        self.folder, self.model_path, self.in_memory = folder, model_path, in_memory
        self.files: dict[str, FileStore] = {}
        self.locations: dict[str, None] = {}  # all that were asked for, in memory too

    def find(self, location: str) -> Store:
        self.locations[location] = None
        for name in (location, os.path.normpath(location)):
            if name in self.in_memory:
                return MemoryStore(self.in_memory[name], f"'{location}'")
        if location not in self.files:
            self.files[location] = FileStore(self._checked_path(location))
            self.files[location].close()  # some models have a file for each of thousands of tensors
        return self.files[location]

    def forget(self) -> None:
        """As if no file had been asked for."""
        self.files.clear()
        self.locations.clear()

    def _checked_path(self, location: str) -> str:
        if not location or "\0" in location:
            raise InvalidGraph(f"{location!r} is not a file's name")
        if os.path.isabs(location) or ".." in location.split("/"):
            raise InvalidGraph(f"'{location}' is not a path within the model's folder")
        path = os.path.join(self.folder, location)
        target = os.path.realpath(path)
        if not any(_is_within(target, root) for root in self._roots()):
            raise InvalidGraph(f"'{path}' links to '{target}', outside the model's folder")
        return path

    def _roots(self) -> list[str]:
        """Download caches link a model and its data into one store, which counts as its folder."""
        roots = [os.path.realpath(self.folder)]
        if os.path.islink(self.model_path):
            store = os.path.dirname(os.path.realpath(self.model_path))
            parent, shard = os.path.split(store)
            is_sharded = len(shard) == 2 and os.path.basename(parent) == "blobs"
            roots.append(parent if is_sharded else store)
        return roots
