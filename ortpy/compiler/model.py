"""The compiler's entry: a model's file and the settings, to a plan and an interface."""

from __future__ import annotations

from ortpy import errors
from ortpy.compiler.graph.ir import MAX_ITEMS, Graph, Symbol, Value
from ortpy.compiler.graph.load import Model, ModelFile
from ortpy.compiler.graph.proto import Message
from ortpy.compiler.interface import read_metadata, read_type, with_facts
from ortpy.compiler.lower import lower
from ortpy.compiler.passes.pipeline import optimise
from ortpy.runtime.constant import Constant
from ortpy.runtime.interface import Interface, no_such_name
from ortpy.runtime.plan import Plan
from ortpy.runtime.settings import Settings


def compile_model(file: ModelFile, settings: Settings) -> tuple[Plan, Interface]:
    """The plan's constants are to be read before the file is closed."""
    if settings.tuning.decoder:
        from ortpy.compiler.decoder.model import compile_decoder

        return compile_decoder(file, read_model(file, settings), settings.tuning)
    graph, defaults, _ = read_model(file, settings)
    types = {info.name: read_type(info.type) for info in file.proto.graph.input}
    inputs = [(value.name, types[value.name]) for value in graph.inputs]
    size_names = {
        dim: name
        for value in graph.inputs
        for dim, name in zip(value.shape or (), types[value.name].shape or (), strict=False)
    }
    fixed = {} if settings.overridden is None else _fix(graph, defaults, set(settings.overridden))
    try:
        optimise(graph, settings.tuning)
        plan = lower(graph)
    except errors.Fail:
        if not fixed:
            raise
        # A default may be a mere placeholder, with which the model makes no sense.
        return compile_model(file, settings._replace(overridden=None))
    results = graph.outputs
    if any(len(it.shape) <= 1 and it.size <= MAX_ITEMS for it in fixed.values()):
        results = [_without_sizes(value) for value in results]  # an override may change them
    outputs = [
        (info.name, with_facts(read_type(info.type), value, size_names))
        for info, value in zip(file.proto.graph.output, results, strict=True)
    ]
    graph.dismantle()
    arrays = {name: it.array() for name, it in defaults.items() if name not in fixed}
    return plan, Interface(inputs, arrays, outputs, read_metadata(file.proto), tuple(fixed))


def _fix(graph: Graph, defaults: dict[str, Constant], overridden: set[str]) -> dict[str, Constant]:
    """Turns inputs into their defaults. One of a free shape is meant to be fed, and stays."""
    fixed = {}
    for value in graph.inputs:
        default = None if value.name in overridden or value.container else defaults.get(value.name)
        if default and (default.dtype, default.shape) == (value.dtype, value.shape):
            value.become(default)
            fixed[value.name] = default
    graph.inputs = [value for value in graph.inputs if value.name not in fixed]
    return fixed


def _without_sizes(value: Value) -> Value:
    general = value.stand_in()
    general.shape = value.shape and tuple(
        Symbol() if isinstance(dim, int) else dim for dim in value.shape
    )
    return general


def read_model(file: ModelFile, settings: Settings) -> Model:
    """The graph, with the sizes, initializers and operators that the settings give."""
    if settings.sizes_by_name or settings.sizes_by_denotation:
        fix_dimensions(file.proto.graph, settings)
    model = file.read({name: Constant.of(array) for name, array in settings.initializers.items()})
    if settings.operators:
        from ortpy.compiler.custom import attach_custom_operators

        attach_custom_operators(model.graph, settings.operators)
    return model


def unused_initializers(file: ModelFile, settings: Settings) -> list[str]:
    """A warning for each initializer that the settings replace and the model lacks."""
    names = {tensor.name for tensor in file.proto.graph.initializer}
    return [
        f"{no_such_name('initializer', name, names)}: its value is not used"
        for name in sorted(settings.initializers.keys() - names)
    ]


def fix_dimensions(graph: Message, settings: Settings) -> None:
    for info in (*graph.input, *graph.output):
        for dim in info.type.tensor_type.shape.dim:
            size = settings.sizes_by_denotation.get(dim.denotation.lower())
            size = settings.sizes_by_name.get(dim.dim_param, size)
            if size is None:
                continue
            if dim.HasField("dim_value") and dim.dim_value not in (size, -1):
                raise errors.InvalidArgument(
                    f"dimension {dim.denotation} of '{info.name}' is fixed at {dim.dim_value}, "
                    f"and cannot be {size}"
                )
            dim.dim_value = size
