"""Takes a model and its options to a program: from the cache, or through the compiler."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ortpy._kernels.runtime.program import Program
from ortpy.options import GraphOptimizationLevel, SessionOptions
from ortpy.runtime.build import build
from ortpy.runtime.interface import Interface
from ortpy.runtime.labels import as_model_errors
from ortpy.runtime.log import WARNING, log
from ortpy.runtime.model_files import ModelSource
from ortpy.runtime.plan import Plan
from ortpy.runtime.process_guards import collector_paused, forks_delayed
from ortpy.runtime.settings import Settings, Tuning
from ortpy.runtime.weights import WeightStore

EXTERNAL_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
DATA_FILE_KEY = "session.optimized_model_external_initializers_file_name"


class Loaded(NamedTuple):
    program: Program
    interface: Interface
    weight_bytes: int
    source: ModelSource  # closed


def load(model: str | bytes, options: SessionOptions, threads: int) -> Loaded:
    with forks_delayed(), collector_paused(), as_model_errors():
        return _load(model, options, threads)


def _load(model: str | bytes, options: SessionOptions, threads: int) -> Loaded:
    with source_of(model, options) as source:
        plan, interface, weights = _compile(source, settings_of(options), options, threads)
        return Loaded(build(plan, weights), interface, weights.size, source)


def _compile(
    source: ModelSource, settings: Settings, options: SessionOptions, threads: int
) -> tuple[Plan, Interface, WeightStore]:
    from ortpy.compiler.graph.load import ModelFile
    from ortpy.compiler.model import compile_model, unused_initializers

    file, weights = ModelFile(source), WeightStore()
    for warning in unused_initializers(file, settings) if settings.initializers else ():
        _log(options, WARNING, warning)
    plan, interface = compile_model(file, settings)
    weights.load(plan, threads)
    source.check_unchanged()
    if path := options.optimized_model_filepath:
        from ortpy.compiler.export import save_optimised

        save_optimised(file, settings, path, options._config.get(DATA_FILE_KEY, ""))
    return plan, interface, weights


def source_of(model: str | bytes, options: SessionOptions) -> ModelSource:
    return ModelSource(model, options._config.get(EXTERNAL_FOLDER_KEY, ""), options._files)


def settings_of(options: SessionOptions) -> Settings:
    operators = {}
    for op, entry in options._operators.items():
        from ortpy.api.custom_operators import call_checked

        operators[op] = entry._replace(function=partial(call_checked, entry.function))
    sizes = options._sizes_by_name, options._sizes_by_denotation
    return Settings(_tuning(options), *sizes, options._initializers, operators)


def _tuning(options: SessionOptions) -> Tuning:
    level = options.graph_optimization_level
    bfloat16 = options.precision == "bfloat16"
    if bfloat16:
        from ortpy._kernels.gemm.float_gemm import HAS_BFLOAT16

        if not HAS_BFLOAT16:
            _log(
                options,
                WARNING,
                "this CPU has no bfloat16 instructions, so the model runs in float32",
            )
            bfloat16 = False
    return Tuning(
        simplify=level >= GraphOptimizationLevel.ORT_ENABLE_BASIC,
        fuse=level >= GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
        winograd=options.enable_winograd,
        bfloat16=bfloat16,
    )


def _log(options: SessionOptions, severity: int, message: str) -> None:
    log(severity, message, options.log_severity_level, options.logid)
