"""Takes a model and its options to a program: from the cache, or through the compiler."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ortpy._kernels.runtime.program import Program
from ortpy.errors import InvalidArgument
from ortpy.options import GraphOptimizationLevel, SessionOptions
from ortpy.runtime.build import build
from ortpy.runtime.interface import Interface
from ortpy.runtime.labels import as_model_errors
from ortpy.runtime.log import WARNING, log
from ortpy.runtime.model_files import ModelSource
from ortpy.runtime.plan import NodeRecord, Plan, Recipe
from ortpy.runtime.process_guards import collector_paused, forks_delayed
from ortpy.runtime.settings import DECODER_KEY, Settings, Tuning
from ortpy.runtime.weights import WeightStore

if TYPE_CHECKING:
    from ortpy.runtime.cache.folder import Folder
    from ortpy.runtime.cache.lookup import Lookup

EXTERNAL_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
DATA_FILE_KEY = "session.optimized_model_external_initializers_file_name"


class Loaded(NamedTuple):
    program: Program
    interface: Interface
    weight_bytes: int
    source: ModelSource  # closed
    cache_entry: str  # the name of the one that is mapped, or ""


def load(
    model: str | bytes,
    options: SessionOptions,
    threads: int,
    overridden: tuple[str, ...] | None = (),
) -> Loaded:
    with forks_delayed(), collector_paused(), as_model_errors():
        return _load(model, settings_of(options)._replace(overridden=overridden), options, threads)


def _load(model: str | bytes, settings: Settings, options: SessionOptions, threads: int) -> Loaded:
    with source_of(model, options) as source:
        lookup = _cache_lookup(source, settings, options)
        compiled = lookup.find() if lookup and not options.optimized_model_filepath else None
        if compiled is None:
            compiled = _compile(source, settings, options, threads)
            if lookup:
                build(compiled[0], compiled[2])  # what cannot be built must not be stored
                compiled = lookup.add(compiled) or compiled
        plan, interface, weights = compiled
        entry = lookup.name if lookup else ""
        return Loaded(build(plan, weights), interface, weights.size, source, entry)


def cache_folder(options: SessionOptions) -> Folder | None:
    if not (path := options.cache_dir or os.environ.get("ORTPY_CACHE_DIR")):
        return None
    from ortpy.runtime.cache.folder import DEFAULT_LIMIT, Folder

    megabytes = os.environ.get("ORTPY_CACHE_LIMIT_MB", "").strip()
    if megabytes and not (megabytes.isdecimal() and len(megabytes) < 19):
        raise InvalidArgument(f"ORTPY_CACHE_LIMIT_MB must be a whole number, not {megabytes!r}")
    return Folder(path, options.cache_limit or int(megabytes or 0) * 1_000_000 or DEFAULT_LIMIT)


def _cache_lookup(
    source: ModelSource, settings: Settings, options: SessionOptions
) -> Lookup | None:
    if (folder := cache_folder(options)) is None:
        return None
    from ortpy.runtime.cache.lookup import Lookup

    return Lookup(folder, source, settings, _lower_again, partial(_log, options))


def _lower_again(record: NodeRecord) -> Recipe:
    from ortpy.compiler.lower import lower_again

    return lower_again(record)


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
    precision = wider = options.precision
    if precision != "float32":
        from ortpy.runtime.precisions import runnable_precision

        precision, wider = runnable_precision(precision), runnable_precision("int16")
    if precision != options.precision:
        message = f"the model runs in {precision}: this CPU gains nothing from {options.precision}"
        _log(options, WARNING, message)
    if precision != "float32" and level < GraphOptimizationLevel.ORT_ENABLE_EXTENDED:
        message = f"the model runs in float32: {precision} needs ORT_ENABLE_EXTENDED or above"
        _log(options, WARNING, message)
    return Tuning(
        simplify=level >= GraphOptimizationLevel.ORT_ENABLE_BASIC,
        fuse=level >= GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
        winograd=options.enable_winograd,
        precision=precision,
        wider_precision="float32" if precision == "float32" else wider,
        deterministic=options.use_deterministic_compute,
        skip_padding=options.skip_padding,
        decoder=options._config.get(DECODER_KEY, ""),
    )


def _log(options: SessionOptions, severity: int, message: str) -> None:
    log(severity, message, options.log_severity_level, options.logid)
