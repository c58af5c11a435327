"""The stored form of sessions and options: dicts of built-in types, with a format number.

Every later release must read these records. A new key needs a default when it is absent, and any
other change a new FORMAT, with the old ones still read. tests/api/fixtures/ holds one of each.
"""

from __future__ import annotations

import os
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from ortpy._kernels import dtypes
from ortpy.compiler.graph.constant import Array
from ortpy.compiler.graph.storage import MemoryStore, Store
from ortpy.errors import Fail, InvalidArgument
from ortpy.options import CustomOperator, Options, RunOptions, SessionOptions
from ortpy.version import VERSION

if TYPE_CHECKING:
    from ortpy.compiler.model import Compiled

FORMAT = 1

Record = dict[str, Any]


def options_record(options: Options) -> Record:
    """Only the attributes that were set are stored, so the others follow the reader's defaults."""
    settings = {
        name: value.value if isinstance(value, Enum) else value
        for name, value in vars(options).items()
        if not name.startswith("_")
    }
    record: Record = {"format": FORMAT, "written_by": VERSION, "settings": settings}
    if isinstance(options, RunOptions):
        settings["terminate"] = options.terminate
        record["config"] = dict(options._config)
    elif isinstance(options, SessionOptions):
        record |= {
            "config": dict(options._config),
            "sizes_by_name": dict(options._sizes_by_name),
            "sizes_by_denotation": dict(options._sizes_by_denotation),
            "initializers": {name: _store(x) for name, x in options._initializers.items()},
            "files": dict(options._files),
            "operators": {name: tuple(entry) for name, entry in options._operators.items()},
        }
    return record


def restore_options(options: Any, record: Record) -> None:
    _check_format(record)
    (RunOptions if isinstance(options, RunOptions) else SessionOptions).__init__(options)
    for name, value in record["settings"].items():
        if not hasattr(type(options), name):
            raise InvalidArgument(
                f"the pickle sets the option '{name}', which ortpy {VERSION} lacks: "
                f"it was written by ortpy {record['written_by']}"
            )
        setattr(options, name, value)
    options._config.update(record["config"])
    if isinstance(options, SessionOptions):
        options._sizes_by_name.update(record["sizes_by_name"])
        options._sizes_by_denotation.update(record["sizes_by_denotation"])
        options._initializers.update({k: _restore(*v) for k, v in record["initializers"].items()})
        options._files.update(record["files"])
        options._operators.update({k: CustomOperator(*v) for k, v in record["operators"].items()})


def session_record(compiled: Compiled, options: SessionOptions, attributes: Record) -> Record:
    options = options.__copy__()
    vars(options).pop("optimized_model_filepath", None)  # unpickling should write no model
    try:
        model = _contents(compiled.source)
        for location, store in compiled.data_files.items():
            options._files[os.path.normpath(location)] = _contents(store)
    except Fail as error:
        raise Fail(
            f"cannot pickle the session, which rereads its files to do so: {error}"
        ) from None
    return {
        "format": FORMAT,
        "written_by": VERSION,
        "model": model,
        "options": options_record(options),
        "attributes": dict(attributes),
    }


def read_session_record(record: Record) -> tuple[bytes, SessionOptions, Record]:
    _check_format(record)
    restore_options(options := SessionOptions(), record["options"])
    return record["model"], options, record["attributes"]


def _check_format(record: Record) -> None:
    if record["format"] > FORMAT:
        raise InvalidArgument(
            f"this pickle was written by ortpy {record['written_by']} in a newer format than "
            f"ortpy {VERSION} reads: upgrade ortpy"
        )


def _contents(store: Store) -> bytes:
    return store.data if isinstance(store, MemoryStore) else store.read(0, store.size)


def _store(array: Array) -> tuple[int, tuple[int, ...], Any]:
    """Not numpy's own pickle, whose form changes between its versions."""
    content = array.ravel().tolist() if array.dtype.hasobject else array.tobytes()
    return dtypes.code_of(array.dtype), array.shape, content


def _restore(code: int, shape: tuple[int, ...], content: Any) -> Array:
    dtype = dtypes.numpy_type(code)
    flat = np.array(content, dtype) if dtype.hasobject else np.frombuffer(content, dtype)
    return flat.reshape(shape)
