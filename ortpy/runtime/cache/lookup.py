"""Finds one model's entry, or adds it. Whatever goes wrong with the cache costs only a log line.

An entry is named after the model's key and the digest of its external data. Entries of one key
differ only in that data, so any of them tells which files to digest.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from ortpy.errors import Fail
from ortpy.runtime.cache.encoding import LowerAgain, NotData, decode, encode
from ortpy.runtime.cache.entry import BadEntry, pieces_of, read_entry, read_summary
from ortpy.runtime.cache.folder import ENTRY, Folder
from ortpy.runtime.cache.keys import build_digest, contents_digest, digest_of, model_key
from ortpy.runtime.interface import Interface
from ortpy.runtime.log import INFO, WARNING
from ortpy.runtime.model_files import FileStore, ModelSource
from ortpy.runtime.plan import Plan
from ortpy.runtime.settings import Settings
from ortpy.runtime.weights import WeightStore
from ortpy.version import VERSION

Compiled = tuple[Plan, Interface, WeightStore]


class Lookup:
    def __init__(
        self,
        folder: Folder,
        source: ModelSource,
        settings: Settings,
        lower_again: LowerAgain,
        log: Callable[[int, str], None],
    ) -> None:
        self.folder, self.source, self.lower_again, self.log = folder, source, lower_again, log
        self.key = model_key(source.store, settings, folder)
        self.name = ""  # of the entry that the session maps, once there is one

    def find(self) -> Compiled | None:
        if found := self._read(self._name_for([])):
            return found
        try:
            others = [name for name in self.folder.names(ENTRY) if name.startswith(self.key)]
        except (OSError, ValueError):
            return None
        for other in others:
            if (name := self._name_like(other)) and (found := self._read(name)):
                return found
            self.source.external.forget()  # a damaged entry may have named files of its own
            if name:
                break
        return None

    def add(self, compiled: Compiled) -> Compiled | None:
        """Returns the same from the mapped entry, whose pages other processes will share."""
        locations, store = list(self.source.external.locations), self.source.store
        name = self._name_for(locations)
        self.source.check_unchanged()  # or the name could be that of other weights
        # Another process has been quicker, or `find` could not tell whose a damaged entry was.
        if os.path.lexists(self.folder.path_of(name)) and (found := self._read(name)):
            return found
        summary = {
            "name": name,
            "model": store.stamp.path if isinstance(store, FileStore) else "",
            "data": locations,
            "version": VERSION,
            "build": build_digest(),
        }
        try:
            pieces = pieces_of(summary, *encode(*compiled))
            if (size := sum(map(len, pieces))) > self.folder.limit:
                raise OSError(f"it takes {size:,} bytes, and the limit is {self.folder.limit:,}")
            self.folder.make_room(size, spared=name)
            self.folder.add(name, pieces)
            self.folder.make_room(0, spared=name)  # others may have added theirs meanwhile
        except (NotData, RecursionError):
            self.log(INFO, "the model is not cached, because Python code of its own runs in it")
            return None
        except (OSError, ValueError, MemoryError) as error:
            self.log(WARNING, f"cannot cache the model in {self.folder.path!r}: {_cause(error)}")
            return None
        return self._read(name)

    def _name_for(self, locations: list[str]) -> str:
        stores = map(self.source.external.find, locations)
        data = digest_of(locations, *(contents_digest(store, self.folder) for store in stores))
        return f"{self.key}-{data}{ENTRY}"

    def _name_like(self, other: str) -> str | None:
        """This model's name, if its external data is where the other entry says."""
        try:
            with self.folder.open(other) as file:
                return self._name_for(read_summary(file)["data"])
        except BadEntry as error:
            self._discard(other, error)
        except (LookupError, TypeError, AttributeError):
            self._discard(other, "is damaged")
        except (OSError, Fail):  # if the model's data is missing, an ordinary load will say so
            pass
        return None

    def _read(self, name: str) -> Compiled | None:
        try:
            with self.folder.open(name) as file:
                compiled = decode(*read_entry(file, name), self.lower_again)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except BadEntry as error:
            # The traceback keeps the file mapped, and Windows could then not remove it.
            self._discard(name, error.with_traceback(None))
            return None
        except (OSError, ValueError) as error:
            self.log(WARNING, f"cannot read {self.folder.path_of(name)!r}: {_cause(error)}")
            return None
        self.name = name
        self.folder.mark_used(name)
        return compiled

    def _discard(self, name: str, fault: object) -> None:
        self.log(WARNING, f"the cache entry {self.folder.path_of(name)!r} {fault}, and is not used")
        with suppress(OSError):
            self.folder.remove(name)


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or "out of memory"
