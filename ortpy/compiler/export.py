"""Saves the optimised model: the file's own nodes, less those that are dead or fold to constants.

Fusions and layouts are left out. They would tie the file to one runtime, one release and one CPU.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import PurePath
from typing import BinaryIO

import numpy as np
from onnx import ModelProto, TensorProto

from ortpy._kernels.dtypes import STRING, numpy_type
from ortpy.compiler.graph.load import Model, ModelFile
from ortpy.compiler.graph.proto import Message
from ortpy.compiler.graph.tensors import raw_bytes, read_tensor
from ortpy.compiler.model import fix_dimensions, read_model
from ortpy.compiler.passes.pipeline import SIMPLIFY
from ortpy.compiler.passes.rewrite import rewrite
from ortpy.compiler.passes.simplify import expand
from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Constant
from ortpy.runtime.files import replacing_together
from ortpy.runtime.settings import Settings

MAX_INLINE_BYTES = 1_800_000_000  # protobuf refuses 2 GB
MIN_EXTERNAL_BYTES = 1024
DATA_ALIGNMENT = 4096


def save_optimised(file: ModelFile, settings: Settings, path: str, data_name: str) -> None:
    """`data_name`, unless empty, is the file beside `path` that takes the weights."""
    if path.endswith(".ort"):
        raise InvalidArgument(f"cannot write '{path}': ortpy writes .onnx files, not .ort files")
    # Through protobuf, which keeps the fields that ortpy has no use for.
    proto = ModelProto.FromString(file.store.read(0, file.store.size))
    fix_dimensions(proto.graph, settings)
    sources = _data_files(proto, file.external.folder)
    model = read_model(file, settings)
    constants = _prune(proto, _constants(model, fold=settings.tuning.simplify))
    stored = [(tensor, read_tensor(tensor, file.locate)) for tensor in _external_tensors(proto)]
    stored += [(proto.graph.initializer.add(name=name), c) for name, c in constants.items()]

    if sum(c.size * numpy_type(c.dtype).itemsize for _, c in stored) > MAX_INLINE_BYTES:
        data_name = data_name or f"{os.path.basename(path)}.data"
    data_paths = [_data_path(path, data_name, file.external.model_path)] if data_name else []
    for target in (path, *data_paths):
        if _identity(target) in sources:
            raise InvalidArgument(
                f"cannot write '{target}': it holds the weights of the model that is being loaded. "
                "Choose another name or folder"
            )
    with replacing_together(path, *data_paths) as (model_file, *data_files):
        data_file = data_files[0] if data_files else None
        for tensor, constant in stored:
            tensor.CopyFrom(_tensor(tensor.name, constant, data_file, data_name))
        model_file.write(proto.SerializeToString())


def _identity(path: str) -> object:
    """Equal for all the names of one file: through links, or in another case where that is one."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return os.path.abspath(path)
    return status.st_dev, status.st_ino


def _data_files(proto: Message, folder: str) -> set[object]:
    """The existing files that the model names, whether or not this load reads them."""
    entries = (entry for tensor in _external_tensors(proto) for entry in tensor.external_data)
    paths = {os.path.join(folder, entry.value) for entry in entries if entry.key == "location"}
    return {_identity(path) for path in paths if os.path.exists(path)}


def _data_path(path: str, data_name: str, source_path: str) -> str:
    if os.path.isabs(data_name) or ".." in PurePath(data_name).parts:
        raise InvalidArgument(f"the data file '{data_name}' must lie within the model's folder")
    data_path = os.path.join(os.path.dirname(path), data_name)
    if _identity(data_path) in (_identity(path), _identity(source_path)):
        raise InvalidArgument(f"cannot write the weights to '{data_path}': that is a model's file")
    return data_path


def _constants(model: Model, *, fold: bool) -> dict[str, Constant]:
    """By name, the initializers and all that folds."""
    graph = model.graph
    graph.sink.set_inputs(list(model.names.values()))  # outputs are what one can follow by position
    if fold:
        expand.check(graph)
        rewrite(graph, SIMPLIFY, refresh_facts=True)
    pairs = zip(model.names, graph.outputs, strict=True)
    return {name: value.constant for name, value in pairs if value.constant} | model.defaults


def _prune(proto: Message, constants: dict[str, Constant]) -> dict[str, Constant]:
    """Removes the initializers and the needless nodes; returns the constants that the rest read."""
    graph = proto.graph
    if proto.ir_version < 4:  # in which each initializer had to be an input too
        proto.ir_version = 4
        _keep_only(graph.input, [info for info in graph.input if info.name not in constants])
    producers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    needed, order = {info.name for info in graph.input}, dict[int, None]()
    stack = [(info.name, False) for info in reversed(graph.output)]
    while stack:
        name, inputs_done = stack.pop()
        if inputs_done:
            order[producers[name]] = None
        elif name not in needed:
            needed.add(name)
            if name in producers and name not in constants:
                stack.append((name, True))
                stack += [(read, False) for read in _names_read(graph.node[producers[name]])]
    _keep_only(graph.node, [graph.node[index] for index in order])
    computed = {name for node in graph.node for name in node.output}
    _keep_only(graph.value_info, [info for info in graph.value_info if info.name in computed])
    graph.ClearField("initializer")
    graph.ClearField("sparse_initializer")
    return {name: c for name, c in constants.items() if name in needed and name not in computed}


def _keep_only(field: Message, kept: list[Message]) -> None:
    copies = [message.SerializeToString() for message in kept]
    del field[:]
    for copy in copies:
        field.add().ParseFromString(copy)


def _names_read(node: Message) -> Iterator[str]:
    """What the node and its subgraphs read from the scope around it."""
    yield from node.input
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {entry.name for entry in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        read = [name for inner in body.node for name in _names_read(inner)]
        yield from (name for name in (*read, *(o.name for o in body.output)) if name not in own)


def _external_tensors(message: Message) -> Iterator[Message]:
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _external_tensors(child)


def _tensor(name: str, constant: Constant, data_file: BinaryIO | None, location: str) -> Message:
    array = np.asarray(constant.array())
    if constant.dtype == STRING:
        strings = [text.encode(errors="surrogateescape") for text in array.flat]
        return TensorProto(name=name, data_type=STRING, dims=array.shape, string_data=strings)
    data = raw_bytes(array, constant.dtype)
    tensor = TensorProto(name=name, data_type=constant.dtype, dims=array.shape)
    if data_file is None or len(data) < MIN_EXTERNAL_BYTES:
        tensor.raw_data = data
        return tensor
    data_file.write(bytes(-data_file.tell() % DATA_ALIGNMENT))
    offset, length = data_file.tell(), data_file.write(data)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor
