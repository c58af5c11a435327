"""Options of sessions and of calls. docs/moving-from-onnxruntime.md says which of them act."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Sequence
from enum import Enum, IntEnum
from typing import Any

from ortpy._kernels.dtypes import UNKNOWN
from ortpy._kernels.runtime.program import Flag
from ortpy.api.feeds import convert
from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Array
from ortpy.runtime.interface import ValueType
from ortpy.runtime.settings import PRECISIONS, CustomOperator


class Choice(IntEnum):
    """As onnxruntime's enumerations, it prints its name, and is true even if its number is 0."""

    __str__ = Enum.__str__

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else str(self)

    def __bool__(self) -> bool:
        return True


class GraphOptimizationLevel(Choice):
    __module__ = "ortpy"
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(Choice):
    __module__ = "ortpy"
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(Choice):
    __module__ = "ortpy"
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class Options:
    """Attributes keep the type of their defaults, and a misspelt one is an error."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not isinstance(getattr(type(self), name, 0), property):
            if not hasattr(type(self), name):
                raise AttributeError(f"{type(self).__name__} has no option '{name}'")
            value = _like(getattr(type(self), name), value, name)
        super().__setattr__(name, value)


def _like(default: Any, value: Any, name: str) -> Any:
    try:
        if isinstance(default, str):
            value = os.fsdecode(value)
        elif isinstance(default, bool):
            value = bool(value)
        else:
            value = type(default)(operator.index(value))
    except (TypeError, ValueError):
        raise TypeError(f"{name} takes a {type(default).__name__}, not {value!r}") from None
    if name == "precision":
        _check_precision(value, name)
    if name in ("memory_limit", "cache_limit") and not 0 <= value < 1 << 63:
        raise InvalidArgument(f"{name} must be a number of bytes, or 0 by default, not {value}")
    return value


def _check_precision(value: str, origin: str) -> None:
    if value not in PRECISIONS:
        raise InvalidArgument(f"{origin} must be one of {', '.join(PRECISIONS)}, not {value!r}")


def _is_switched_on(variable: str) -> bool:
    word = os.environ.get(variable, "").strip().lower()
    if word not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise InvalidArgument(f"{variable} must be 0 or 1, not {word!r}")
    return word in ("1", "true", "yes", "on")


class SessionOptions(Options):
    """How a session is made. The session keeps a copy, so later changes do not reach it."""

    __module__ = "ortpy"

    intra_op_num_threads: int = 0
    use_per_session_threads: bool = True  # if not, `set_global_thread_pool_sizes` decides
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    log_severity_level: int = -1
    logid: str = ""
    use_deterministic_compute: bool = False

    # ortpy's own
    memory_limit: int = 0  # bytes of intermediate tensors in one call; 0 is the machine's memory
    precision: str = "float32"  # or $ORTPY_PRECISION
    enable_winograd: bool = True
    skip_padding: bool = False  # unless $ORTPY_SKIP_PADDING is 1
    cache_dir: str = ""  # where compiled models are kept; "" is $ORTPY_CACHE_DIR, or no cache
    cache_limit: int = 0  # bytes in that folder; 0 is $ORTPY_CACHE_LIMIT_MB, or 10 GB

    # Accepted without effect
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_verbosity_level: int = 0

    def __init__(self) -> None:
        self._config: dict[str, str] = {}
        self._sizes_by_name: dict[str, int] = {}
        self._sizes_by_denotation: dict[str, int] = {}
        self._initializers: dict[str, Array] = {}
        self._files: dict[str, bytes] = {}
        self._operators: dict[str, CustomOperator] = {}
        if _is_switched_on("ORTPY_SKIP_PADDING"):
            self.skip_padding = True
        if precision := os.environ.get("ORTPY_PRECISION", "").strip():
            _check_precision(precision, "ORTPY_PRECISION")
            self.precision = precision

    def __copy__(self) -> SessionOptions:
        copy = SessionOptions.__new__(SessionOptions)
        vars(copy).update({k: dict(v) if type(v) is dict else v for k, v in vars(self).items()})
        return copy

    def __getstate__(self) -> dict[str, Any]:
        from ortpy.api.pickling import session_options_record

        return session_options_record(self)

    def __setstate__(self, record: dict[str, Any]) -> None:
        from ortpy.api.pickling import restore_session_options

        SessionOptions.__init__(self)
        restore_session_options(self, record)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._config[str(key)] = str(value)

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._config:
            raise RuntimeError(f"SessionOptions has no config entry '{key}'")
        return self._config[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes every input dimension of this name, so that passes may rely on its size."""
        self._sizes_by_name[name] = _checked_size(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = _checked_size(denotation, size)

    def add_initializer(self, name: str, value: Any) -> None:
        """Replaces the model's initializer of this name by a copy of an OrtValue or an array."""
        array = convert(value, ValueType("tensor", UNKNOWN), f"initializer '{name}'")
        self._initializers[name] = array.astype(array.dtype.newbyteorder("="), order="C")

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """As `add_initializer`. The files that the model names for these need not exist."""
        if len(names) != len(values):
            raise InvalidArgument(f"{len(names)} names for {len(values)} initializers")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Gives the contents of the external data files of these names."""
        if not len(names) == len(buffers) == len(lengths):
            raise InvalidArgument("names, buffers and lengths must be equally many")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[os.path.normpath(name)] = bytes(buffer)[:length]

    def add_custom_operator(
        self,
        domain: str,
        name: str,
        function: Callable[..., Any],
        output_types: Sequence[Any] = (),
    ) -> None:
        """Runs `function(*inputs, **attributes)` for the nodes of this domain and name.

        It gets read-only arrays, and returns an array or a tuple of them. Each output has the numpy
        type in `output_types`, or else the one that the model declares, or else the first input's.
        """
        from ortpy.api.values import element_code

        if not callable(function):
            raise InvalidArgument(f"the custom operator {name} needs a function, not {function!r}")
        op = name if domain in ("", "ai.onnx") else f"{domain}.{name}"
        self._operators[op] = CustomOperator(function, tuple(map(element_code, output_types)))

    def register_custom_ops_library(self, path: str) -> None:
        from ortpy import errors

        raise errors.NotImplemented(
            f"ortpy cannot load '{path}', a library built for onnxruntime: give its operators as "
            "numpy functions to add_custom_operator"
        )


def _checked_size(name: str, size: int) -> int:
    if not 0 <= operator.index(size) < 1 << 63:
        raise InvalidArgument(f"dimension '{name}' cannot have the size {size}")
    return int(size)


class RunOptions(Options):
    """Options of calls. One object may serve many, and `terminate` then stops them all."""

    __module__ = "ortpy"

    # Accepted without effect
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    def __init__(self) -> None:
        self._config: dict[str, str] = {}
        self._stop = Flag()

    def __getstate__(self) -> dict[str, Any]:
        from ortpy.api.pickling import options_record

        return options_record(self, terminate=self.terminate)

    def __setstate__(self, record: dict[str, Any]) -> None:
        from ortpy.api.pickling import restore_options

        RunOptions.__init__(self)
        restore_options(self, record)

    @property
    def terminate(self) -> bool:
        """Set from any thread, it makes running and later calls with these options raise Fail."""
        return self._stop.value

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._stop.value = value

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._config[str(key)] = str(value)

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._config:
            raise RuntimeError(f"RunOptions has no config entry '{key}'")
        return self._config[key]
