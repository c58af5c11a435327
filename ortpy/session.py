"""InferenceSession: a loaded model."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ortpy._kernels.runtime.core import ISA
from ortpy._kernels.runtime.program import Program, StepFailure
from ortpy.api.environment import CPU_PROVIDER, Providers, thread_count, warn_of_other_providers
from ortpy.api.feeds import arguments_for, inputs_of
from ortpy.api.loader import load
from ortpy.api.original import Original
from ortpy.errors import InvalidArgument, RuntimeException
from ortpy.options import RunOptions, SessionOptions
from ortpy.runtime.interface import ValueType, no_such_name
from ortpy.runtime.labels import explain
from ortpy.runtime.log import INFO, log
from ortpy.runtime.system import usable_memory

if TYPE_CHECKING:
    from ortpy.api.binding import IOBinding
    from ortpy.api.devices import OrtMemoryInfo
    from ortpy.api.metadata import ModelMetadata, NodeArg
    from ortpy.api.overrides import Overrides
    from ortpy.api.profiling import Profiler
    from ortpy.api.values import OrtValue

MAX_THREADS = 1 << 16


class InferenceSession:
    """Loads a model from a path, bytes or an `onnx.ModelProto`. Any thread may call `run`."""

    __module__ = "ortpy"
    # What subclasses and callers add lands in __dict__, and is pickled as it is.
    __slots__ = (
        *("__dict__", "__weakref__", "_arguments", "_model_path", "_output_indices", "_profiler"),
        *("_program", "_provider_options", "_providers", "_sess_options", "_threads"),
        *("_cache_entry", "_interface", "_memory_limit", "_original", "_overrides"),
        "_deterministic",
        "_weight_bytes",
    )

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be a SessionOptions, not {sess_options!r}")
        warn_of_other_providers(providers)
        options = SessionOptions() if sess_options is None else sess_options.__copy__()
        self._load(_path_or_bytes(path_or_bytes), options)

    def _load(self, source: str | bytes, options: SessionOptions) -> None:
        started = time.perf_counter_ns()
        asked, is_per_session = options.intra_op_num_threads, options.use_per_session_threads
        self._threads = min(thread_count(asked, is_per_session=is_per_session), MAX_THREADS)
        loaded = load(source, options, self._threads)
        self._program, interface, self._weight_bytes, files, self._cache_entry = loaded
        self._interface = interface
        self._arguments = inputs_of(interface)
        self._output_indices = {name: i for i, (name, _) in enumerate(interface.outputs)}
        self._original = Original(files, copies_files=bool(interface.fixed))
        self._sess_options, options._files = options, {}
        self._overrides: Overrides | None = None
        if interface.fixed:
            from ortpy.api import overrides

            self._overrides = overrides.Overrides(
                interface.fixed, self._original, options, self._threads
            )
        self._deterministic = bool(options.use_deterministic_compute)
        self._memory_limit = options.memory_limit or usable_memory()
        # Libraries read these three from onnxruntime's sessions.
        self._model_path = source if isinstance(source, str) else None
        self._providers, self._provider_options = self.get_providers(), self.get_provider_options()
        self._profiler: Profiler | None = None
        if options.enable_profiling:
            from ortpy.api import profiling

            self._profiler = profiling.Profiler(options.profile_file_prefix, started)
        seconds = (time.perf_counter_ns() - started) / 1e9
        message = (
            f"loaded {self._model_path or 'a model'} in {seconds:.3f} s: "
            f"{len(self._program.kernels)} steps, {self._weight_bytes:,} bytes of weights, "
            f"{self._threads} threads, {ISA}{', from the cache' if self._cache_entry else ''}"
        )
        log(INFO, message, options.log_severity_level, options.logid)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs of these names, or all of them for None or an empty list."""
        indices = None if output_names is None else self._indices_of(output_names)
        program, arguments = self._prepare(input_feed)
        results = self._execute(arguments, run_options, program)
        if not indices:
            return results
        if len(indices) == 1 or len(set(indices)) == len(indices):
            return [results[index] for index in indices]
        from copy import deepcopy

        return [deepcopy(results[index]) for index in indices]

    def _indices_of(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str | Mapping) and names:
            raise InvalidArgument("the first argument must be a list of output names, or None")
        try:
            return [self._output_indices[name] for name in names]
        except KeyError as error:
            message = no_such_name("output", error.args[0], self._output_indices)
            raise InvalidArgument(message) from None

    def _prepare(self, feeds: Mapping[str, Any]) -> tuple[Program, list[Any]]:
        """The program that takes these feeds, and its arguments."""
        program, inputs, overrides = self._program, self._arguments, self._overrides
        if overrides and hasattr(feeds, "keys") and not overrides.fixed.isdisjoint(feeds.keys()):
            program, inputs = overrides.program_for(feeds.keys())
        return program, arguments_for(inputs, feeds)

    def _execute(
        self, arguments: list[Any], run_options: RunOptions | None, program: Program | None = None
    ) -> list[Any]:
        if (profiler := self._profiler) is None:
            return self._observe(arguments, run_options, None, program)
        with profiler.recording_run() as observer:
            return self._observe(arguments, run_options, observer, program)

    def _observe(
        self,
        arguments: list[Any],
        run_options: RunOptions | None,
        observer: Callable[..., None] | None,
        program: Program | None = None,
    ) -> list[Any]:
        if run_options is not None and not isinstance(run_options, RunOptions):
            raise TypeError(f"run_options must be a RunOptions, not {run_options!r}")
        stop = None if run_options is None else run_options._stop
        program = program or self._program
        try:
            return program.run(
                arguments, self._threads, stop, self._memory_limit, observer, self._deterministic
            )
        except StepFailure as failure:
            error = explain(failure)
        except MemoryError:
            error = RuntimeException("out of memory")
        try:
            raise error
        finally:
            del error  # or the traceback and this frame would hold each other, and the feeds

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        from ortpy.api.values import OrtValue

        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Returns at once. Another thread calls `callback(results, user_data, error_message)`."""
        names, feeds = list(output_names or ()), dict(input_feed)

        def work() -> None:
            try:
                results, message = self.run(names, feeds, run_options), ""
            except Exception as error:  # the caller waits for its callback, whatever happens
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work, name="ortpy.run_async").start()

    def io_binding(self) -> IOBinding:
        from ortpy.api.binding import IOBinding

        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(self, run_options)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no initializer."""
        overridable = {*self._interface.defaults, *self._interface.fixed}
        return _described(it for it in self._interface.inputs if it[0] not in overridable)

    def get_outputs(self) -> list[NodeArg]:
        return _described(self._interface.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        overridable = {*self._interface.defaults, *self._interface.fixed}
        return _described(it for it in self._interface.inputs if it[0] in overridable)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        from ortpy.api.devices import CPU_MEMORY

        return [CPU_MEMORY] * len(self.get_inputs())

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        from ortpy.api.devices import CPU_MEMORY

        return [CPU_MEMORY] * len(self._interface.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        from ortpy.api.metadata import ModelMetadata

        return ModelMetadata(self._interface.metadata)

    def get_session_options(self) -> SessionOptions:
        options = self._sess_options.__copy__()
        options._files = self._original.given_files()
        return options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
    ) -> None:
        """Warns of any provider but the CPU, and has no other effect."""
        warn_of_other_providers(providers)

    def disable_fallback(self) -> None:
        """Has no effect."""

    def enable_fallback(self) -> None:
        """Has no effect."""

    def end_profiling(self) -> str:
        """Writes the profile and returns its file's name, or '' if profiling is off.

        If the file cannot be written, profiling goes on, and a later call may succeed.
        """
        name = "" if (profiler := self._profiler) is None else profiler.finish()
        self._profiler = None
        return name

    def get_profiling_start_time_ns(self) -> int:
        return 0 if self._profiler is None else self._profiler.epoch_ns

    def __getstate__(self) -> dict[str, Any]:
        from ortpy.api.pickling import session_record

        options = self._sess_options.__copy__()
        model, options._files = self._original.read()
        return session_record(model, options, vars(self))

    def __setstate__(self, record: dict[str, Any]) -> None:
        from ortpy.api.pickling import read_session_record

        model, attributes = read_session_record(record, options := SessionOptions())
        self._load(model, options)
        vars(self).update(attributes)


def _described(values: Iterable[tuple[str, ValueType]]) -> list[NodeArg]:
    from ortpy.api.metadata import NodeArg

    return [NodeArg(*value) for value in values]


def _path_or_bytes(model: Any) -> str | bytes:
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model)
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if type(model).__name__ != "ModelProto":
        raise TypeError(f"a model is a path, bytes or a ModelProto, not a {type(model).__name__}")
    try:
        return bytes(model.SerializeToString())
    except Exception as error:  # the class depends on protobuf's version
        raise InvalidArgument(
            f"the ModelProto cannot be serialised ({error}): if it is over 2 GB, save it with "
            "external data and give the path"
        ) from None
