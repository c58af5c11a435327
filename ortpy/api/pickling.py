"""The stored form of sessions and options: dicts of built-in types, with a format number.

Every later release must read these records. A new key needs a default when it is absent, and any
other change a new FORMAT, with the old ones still read. tests/api/fixtures/ holds one of each.
"""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np

from ortpy._kernels import dtypes
from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Array
from ortpy.runtime.settings import CustomOperator
from ortpy.version import VERSION

FORMAT = 1

Record = dict[str, Any]


def options_record(options: Any, **properties: Any) -> Record:
    """Only the attributes that were set are stored, so the others follow the reader's defaults."""
    settings = {
        name: value.value if isinstance(value, Enum) else value
        for name, value in (vars(options) | properties).items()
        if not name.startswith("_")
    }
    return _record(settings=settings, config=dict(options._config))


def session_options_record(options: Any) -> Record:
    return options_record(options) | {
        "sizes_by_name": dict(options._sizes_by_name),
        "sizes_by_denotation": dict(options._sizes_by_denotation),
        "initializers": {name: _store(x) for name, x in options._initializers.items()},
        "files": dict(options._files),
        "operators": {name: tuple(entry) for name, entry in options._operators.items()},
    }


def restore_options(options: Any, record: Record) -> None:
    _check_format(record)
    for name, value in record["settings"].items():
        if not hasattr(type(options), name):
            raise InvalidArgument(
                f"the pickle sets the option '{name}', which ortpy {VERSION} lacks: "
                f"it was written by ortpy {record['written_by']}"
            )
        setattr(options, name, value)
    options._config.update(record["config"])


def restore_session_options(options: Any, record: Record) -> None:
    vars(options).pop("precision", None)  # the reader's environment must not change the answers
    restore_options(options, record)
    options._sizes_by_name.update(record["sizes_by_name"])
    options._sizes_by_denotation.update(record["sizes_by_denotation"])
    options._initializers.update({k: _restore(*v) for k, v in record["initializers"].items()})
    options._files.update(record["files"])
    options._operators.update({k: CustomOperator(*v) for k, v in record["operators"].items()})


def session_record(model: bytes, options: Any, attributes: Record) -> Record:
    record = session_options_record(options)
    record["settings"].pop("optimized_model_filepath", None)  # unpickling should write no model
    return _record(model=model, options=record, attributes=dict(attributes))


def read_session_record(record: Record, options: Any) -> tuple[bytes, Record]:
    """Fills in the options, and returns the model and the session's own attributes."""
    _check_format(record)
    restore_session_options(options, record["options"])
    return record["model"], record["attributes"]


def _record(**fields: Any) -> Record:
    return {"format": FORMAT, "written_by": VERSION, **fields}


def _check_format(record: Record) -> None:
    if record["format"] > FORMAT:
        raise InvalidArgument(
            f"this pickle was written by ortpy {record['written_by']} in a newer format than "
            f"ortpy {VERSION} reads: upgrade ortpy"
        )


def _store(array: Array) -> tuple[int, tuple[int, ...], Any]:
    """Not numpy's own pickle, whose form changes between its versions."""
    content = array.ravel().tolist() if array.dtype.hasobject else array.tobytes()
    return dtypes.code_of(array.dtype), array.shape, content


def _restore(code: int, shape: tuple[int, ...], content: Any) -> Array:
    dtype = dtypes.numpy_type(code)
    flat = np.array(content, dtype) if dtype.hasobject else np.frombuffer(content, dtype)
    return flat.reshape(shape)
