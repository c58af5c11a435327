"""A model and options to a program, and to the little else that a session keeps of the model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ortpy import errors
from ortpy._kernels.runtime.program import Program
from ortpy.api.feeds import Input, no_such_name
from ortpy.api.metadata import ModelMetadata, NodeArg, read_type, with_facts
from ortpy.compiler.graph.constant import Constant
from ortpy.compiler.graph.load import Model, ModelFile
from ortpy.compiler.graph.proto import Message
from ortpy.compiler.graph.storage import FileStore, Store
from ortpy.compiler.lower import lower
from ortpy.compiler.opdef.infer import MALFORMED
from ortpy.compiler.passes.pipeline import Tuning, optimise
from ortpy.compiler.process_guards import collector_paused, forks_delayed
from ortpy.options import GraphOptimizationLevel, SessionOptions
from ortpy.runtime.log import WARNING, log

EXTERNAL_FOLDER_KEY = "session.model_external_initializers_file_folder_path"


class Compiled(NamedTuple):
    program: Program
    arguments: list[Input]
    inputs: list[NodeArg]
    overridable: list[NodeArg]
    outputs: list[NodeArg]
    metadata: ModelMetadata
    # For pickling: the model, and its external data by location. The files are closed.
    source: Store
    data_files: dict[str, FileStore]


def compile_model(source: str | bytes, options: SessionOptions) -> Compiled:
    with forks_delayed(), collector_paused(), as_model_errors():
        return _compile(source, options)


@contextmanager
def as_model_errors() -> Iterator[None]:
    try:
        yield
    except errors.Fail:
        raise
    except MemoryError as error:
        raise errors.RuntimeException(f"out of memory while loading the model: {error}") from None
    except (*MALFORMED, RecursionError) as error:
        raise errors.InvalidGraph(f"the model is malformed: {error}") from error


def open_model(source: str | bytes, options: SessionOptions) -> ModelFile:
    return ModelFile(source, options._config.get(EXTERNAL_FOLDER_KEY, ""), options._files)


def read_model(file: ModelFile, options: SessionOptions) -> Model:
    """The graph, with the sizes, initializers and operators that the options give."""
    if options._sizes_by_name or options._sizes_by_denotation:
        fix_dimensions(file.proto.graph, options)
    if options._initializers:
        names = {tensor.name for tensor in file.proto.graph.initializer}
        for name in sorted(options._initializers.keys() - names):
            _warn(options, f"{no_such_name('initializer', name, names)}: its value is not used")
    model = file.read({name: Constant.of(array) for name, array in options._initializers.items()})
    if options._operators:
        from ortpy.compiler.custom import attach_custom_operators

        attach_custom_operators(model.graph, options._operators)
    return model


def _compile(source: str | bytes, options: SessionOptions) -> Compiled:
    with open_model(source, options) as file:
        graph, defaults, _ = read_model(file, options)
        types = {info.name: read_type(info.type) for info in file.proto.graph.input}
        arguments = [
            Input(v.name, types[v.name], defaults[v.name].array() if v.name in defaults else None)
            for v in graph.inputs
        ]
        for entry in arguments:
            if entry.name in defaults:  # passes rely on the declared type, whoever gives the value
                entry.default = entry.convert(entry.default)
        size_names = {
            dim: name
            for value in graph.inputs
            for dim, name in zip(value.shape or (), types[value.name].shape or (), strict=False)
        }
        optimise(graph, _tuning(options))
        outputs = [
            NodeArg(info.name, with_facts(read_type(info.type), value, size_names))
            for info, value in zip(file.proto.graph.output, graph.outputs, strict=True)
        ]
        program = lower(graph)
        if options.optimized_model_filepath:
            from ortpy.compiler.export import save_optimised  # which builds on this module

            save_optimised(file, options)
        return Compiled(
            program,
            arguments,
            [NodeArg(a.name, a.type) for a in arguments if a.name not in defaults],
            [NodeArg(a.name, a.type) for a in arguments if a.name in defaults],
            outputs,
            ModelMetadata(file.proto),
            file.store,
            file.external.files,
        )


def fix_dimensions(graph: Message, options: SessionOptions) -> None:
    for info in (*graph.input, *graph.output):
        for dim in info.type.tensor_type.shape.dim:
            size = options._sizes_by_denotation.get(dim.denotation.lower())
            size = options._sizes_by_name.get(dim.dim_param, size)
            if size is None:
                continue
            if dim.HasField("dim_value") and dim.dim_value not in (size, -1):
                raise errors.InvalidArgument(
                    f"dimension {dim.denotation} of '{info.name}' is fixed at {dim.dim_value}, "
                    f"and cannot be {size}"
                )
            dim.dim_value = size


def _tuning(options: SessionOptions) -> Tuning:
    level = options.graph_optimization_level
    bfloat16 = options.precision == "bfloat16"
    if bfloat16:
        from ortpy._kernels.gemm.float_gemm import HAS_BFLOAT16

        if not HAS_BFLOAT16:
            _warn(options, "this CPU has no bfloat16 instructions, so the model runs in float32")
            bfloat16 = False
    return Tuning(
        simplify=level >= GraphOptimizationLevel.ORT_ENABLE_BASIC,
        fuse=level >= GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
        winograd=options.enable_winograd,
        bfloat16=bfloat16,
    )


def _warn(options: SessionOptions, message: str) -> None:
    log(WARNING, message, options.log_severity_level, options.logid)
