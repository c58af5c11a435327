"""A path or bytes to a Graph, whose weights stay where they are until something reads them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from ortpy._kernels.dtypes import name_of
from ortpy._kernels.io.wire import WireError, decode
from ortpy.compiler.graph.ir import Graph, Value
from ortpy.compiler.graph.proto import Message, ModelProto, TensorProto
from ortpy.compiler.graph.reader import Context, GraphReader, Scope, read_opsets
from ortpy.compiler.graph.tensors import TYPED_FIELDS, read_sparse_tensor, read_tensor
from ortpy.errors import Fail, InvalidArgument, InvalidGraph, InvalidProtobuf
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.model_files import ModelSource, Store

MAX_MESSAGES = 10_000_000  # each may be two bytes of the file, but takes hundreds in memory


class Model(NamedTuple):
    graph: Graph
    defaults: dict[str, Constant]  # of the inputs that a feed may override
    names: dict[str, Value]  # of the top-level graph, as the file has them


class ModelFile:
    """A parsed model. Its constants are to be read before its source is closed."""

    def __init__(self, source: ModelSource) -> None:
        self.store, self.external = source.store, source.external
        self.proto = _parse(self.store)

    def read(self, supplied: Mapping[str, Constant] | None = None) -> Model:
        """`supplied` constants take the place of the initializers of the same names."""
        proto, constants = self.proto, self.initializers(supplied or {})
        # Before IR version 4 every initializer had to be listed as an input.
        overridable = [info.name for info in proto.graph.input] if proto.ir_version >= 4 else []
        defaults = {name: constants.pop(name) for name in overridable if name in constants}
        context = Context(read_opsets(proto.opset_import))
        reader, scope = GraphReader(proto.functions, self.locate), Scope()
        return Model(reader.graph(proto.graph, context, constants, scope), defaults, scope.values)

    def initializers(self, supplied: Mapping[str, Constant]) -> dict[str, Constant]:
        constants = {}
        for tensor in self.proto.graph.initializer:
            constant = supplied.get(tensor.name) or read_tensor(tensor, self.locate)
            if (constant.dtype, constant.shape) != (tensor.data_type, tuple(tensor.dims)):
                raise InvalidArgument(
                    f"initializer '{tensor.name}' is {_type_of(tensor)}, but was given "
                    f"{name_of(constant.dtype)}{list(constant.shape)}"
                )
            constants[tensor.name] = constant
        for sparse in self.proto.graph.sparse_initializer:
            constants[sparse.values.name] = read_sparse_tensor(sparse, self.locate)
        return constants

    def locate(self, tensor: Message, size: int) -> Callable[[], Array]:
        if isinstance(tensor, TensorProto) and tensor.span and not tensor.stated_location:
            store, (field, offset, length) = self.store, tensor.span
            typed = TYPED_FIELDS.get(tensor.data_type)
            if field.name not in ("raw_data", typed and typed[0]):  # floats in an integer tensor
                length = 0
        else:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            try:
                store = self.external.find(entries.get("location", ""))
                offset = _count(entries.get("offset", "0"))
                length = _count(entries.get("length", "0")) or size
            except Fail as error:
                raise type(error)(f"external data of tensor '{tensor.name}': {error}") from None
        if length != size:
            raise InvalidGraph(
                f"tensor '{tensor.name}' is {_type_of(tensor)}, which takes {size} bytes, "
                f"but holds {length}"
            )
        if offset + size > store.size:
            is_pointer = store.read(0, min(store.size, 23)) == b"version https://git-lfs"
            raise InvalidGraph(
                f"external data {store.name} is too short: it has {store.size:,} bytes, but tensor "
                f"'{tensor.name}' ends at byte {offset + size:,}"
                + (". It is a Git LFS pointer: run `git lfs pull`" if is_pointer else "")
            )
        return lambda: store.read_array(offset, size)


@contextmanager
def open_model(*source: Any) -> Iterator[ModelFile]:
    """Takes the arguments of ModelSource."""
    with ModelSource(*source) as opened:
        yield ModelFile(opened)


def _type_of(tensor: Message) -> str:
    return f"{name_of(tensor.data_type)}{list(tensor.dims)}"


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise InvalidGraph(f"{text[:40]!r} is no offset or length")
    return int(text)


def _parse(store: Store) -> Message:
    needed_size = 0
    try:
        proto = decode(ModelProto, store.read, store.size, MAX_MESSAGES)
    except WireError as error:
        needed_size = max(error.args, default=0)
    else:
        if proto.HasField("graph") and proto.opset_import:
            return proto
        if proto.HasField("graph"):
            raise InvalidProtobuf(f"{store.name} imports no opset: it may be cut short")
    from ortpy.compiler.graph.wrong_file import explain_wrong_file

    raise InvalidProtobuf(explain_wrong_file(store, needed_size))
