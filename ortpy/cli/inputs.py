"""Feeds from files and from the command line."""

from __future__ import annotations

import json
import re
import sys
from argparse import Namespace
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from ortpy._kernels import dtypes
from ortpy.api.feeds import convert
from ortpy.api.metadata import NodeArg
from ortpy.compiler.graph.load import open_model
from ortpy.compiler.graph.tensors import read_tensor
from ortpy.compiler.interface import read_type
from ortpy.errors import InvalidArgument, NoSuchFile
from ortpy.options import SessionOptions
from ortpy.runtime.interface import ValueType, no_such_name
from ortpy.session import InferenceSession

SUFFIXES = (".npz", ".npy", ".pb", ".json")
# As `--json` writes them, and as protobuf's JSON and JavaScript do.
NOT_FINITE = {text: float(text) for text in ("nan", "inf", "-inf", "infinity", "-infinity")}


def open_session(args: Namespace, options: SessionOptions) -> InferenceSession:
    if args.dimension:  # a session passes over a name that its model lacks, as onnxruntime's does
        with open_model(args.model) as file:
            shapes = [read_type(info.type).shape or () for info in file.proto.graph.input]
        names = sorted({size for shape in shapes for size in shape if isinstance(size, str)})
        for name, _ in args.dimension:
            if name not in names:
                raise InvalidArgument(no_such_name("free dimension", name, names))
    return InferenceSession(args.model, options)


def gather_feeds(session: InferenceSession, args: Namespace) -> dict[str, Any]:
    """Later arguments override earlier ones. With none, the model's first test data set serves."""
    feeds: dict[str, Any] = {}
    for source in args.feeds or _stored_sources(args)[:1]:
        feeds |= _read_next(session, source, feeds)
    return _completed(session, feeds, args)


def gather_samples(session: InferenceSession, args: Namespace) -> list[dict[str, Any]]:
    """Several sets of feeds: a file that repeats an input starts the next.

    NAME=... arguments hold for every set. With no arguments, each test data set is one.
    """
    sources, common = args.feeds or _stored_sources(args), dict[str, Any]()
    for source in filter(_is_named, sources):
        common |= _read_next(session, source, common)
    samples: list[dict[str, Any]] = [{}]
    for source in filterfalse(_is_named, sources):
        is_full = all(x.name in samples[-1] or x.name in common for x in session.get_inputs())
        feeds = _read_next(session, source, common if is_full else common | samples[-1])
        if not feeds.keys().isdisjoint(samples[-1]):
            samples.append({})
        samples[-1] |= feeds
    return [_completed(session, feeds | common, args) for feeds in samples]


def _stored_sources(args: Namespace) -> list[str]:
    return [] if args.generate else list(map(str, data_sets(Path(args.model).parent)))


def _is_named(source: str) -> bool:
    return "=" in source and not _exists(Path(source))


def _input_types(session: InferenceSession) -> dict[str, ValueType]:
    return {x.name: x._type for x in session.get_inputs() + session.get_overridable_initializers()}


def _read_next(session: InferenceSession, source: str, given: dict[str, Any]) -> dict[str, Any]:
    next_name = next((x.name for x in session.get_inputs() if x.name not in given), None)
    try:
        return _read_source(source, next_name, _input_types(session))
    except RecursionError:
        raise InvalidArgument(f"the lists in '{source[:60]}' nest too deeply") from None


def _completed(session: InferenceSession, feeds: dict[str, Any], args: Namespace) -> dict[str, Any]:
    inputs, types = session.get_inputs(), _input_types(session)
    feeds = {name: value for name, value in feeds.items() if value is not None}  # JSON's null
    for name in feeds.keys() - types.keys():
        raise InvalidArgument(no_such_name("input", name, types))
    missing = [x for x in inputs if x.name not in feeds and x._type.kind != "optional"]
    if missing and not args.generate:
        wanted = ", ".join(f"'{x.name}' ({x.type} {x.shape})" for x in missing[:4])
        more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
        raise InvalidArgument(f"no value for {wanted}{more}: give feeds, or -I to make them up")
    feeds = _converted(feeds, types)
    if missing:
        from ortpy.cli.made_up import make_up

        wanted_types = {entry.name: entry._type for entry in missing}
        feeds |= _converted(make_up(args.model, wanted_types, feeds, dict(args.dimension)), types)
    return feeds


def _converted(feeds: dict[str, Any], types: dict[str, ValueType]) -> dict[str, Any]:
    return {name: convert(value, types[name], f"input '{name}'") for name, value in feeds.items()}


def _read_source(source: str, next_name: str | None, types: dict[str, ValueType]) -> dict[str, Any]:
    name, path = None, Path(source)
    if _is_named(source):
        name = next((n for n in types if source.startswith(f"{n}=")), source.partition("=")[0])
        if name not in types:
            raise InvalidArgument(no_such_name("input", name, types))
        source = source[len(name) + 1 :]
        path = Path(source)
        if not source or not (_exists(path) or path.suffix in SUFFIXES):
            if types[name].dtype == dtypes.STRING and not source.startswith(("[", '"', "{")):
                return {name: source}
            return {name: _numbers(_parse_json(source, f"the value of '{name}'"), types[name])}
    if path.is_dir():
        return read_data_set(path, "input", [NodeArg(*entry) for entry in types.items()])
    target = name or next_name
    content = _read_file(source, types.get(target or "", ValueType("")))
    if isinstance(content, tuple):  # a .pb file, which may know its name
        stored_name, content = content
        target = name or (stored_name if stored_name in types else next_name)
    elif isinstance(content, dict) and not (name and types[name].kind == "map"):
        if name is None:
            return {key: _numbers(value, types.get(key)) for key, value in content.items()}
        if name not in content and len(content) != 1:
            raise InvalidArgument(f"'{source}' holds {list(content)}, but no '{name}'")
        content = content[name if name in content else next(iter(content))]
    if target is None:
        raise InvalidArgument(f"no input is left for '{source}': name one, as in NAME={source}")
    return {target: _numbers(content, types[target])}


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # a long JSON value is no file's name
        return False


def _read_file(source: str, value_type: ValueType) -> Any:
    if source == "-":
        if sys.stdin is None:
            raise InvalidArgument("standard input is closed")
        return _parse_json(sys.stdin.buffer.read(), "standard input")
    path = Path(source)
    if not _exists(path):
        raise NoSuchFile(f"'{source}' does not exist")
    if path.suffix.lower() == ".pb":
        return read_pb(path, value_type)
    with path.open("rb") as file:
        is_numpy = file.peek(6).startswith((b"\x93NUMPY", b"PK"))
        if not is_numpy and path.suffix.lower() in (".json", ".txt", ""):
            return _parse_json(file.read(), f"'{source}'")
        if not is_numpy:
            raise InvalidArgument(f"'{source}' is not a .npz, .npy, .pb or .json file")
        try:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
        except Exception as error:  # numpy passes on whatever its parsers and zipfile raise
            reason = "it holds pickled objects" if "allow_pickle" in str(error) else error
            raise InvalidArgument(f"cannot read '{source}': {reason}") from None


def _parse_json(text: str | bytes, where: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"the key {key!r} appears twice")
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except UnicodeDecodeError:
        raise InvalidArgument(f"{where} is not UTF-8 text: save it in that encoding") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise InvalidArgument(f"{where} is empty") from None
        found = error.doc[error.pos :][:20].splitlines()
        raise InvalidArgument(
            f"{where} is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno}, "
            f"at {repr(found[0]) if found else 'the end'}). JSON has no comments, trailing commas "
            "or single quotes"
        ) from None
    except ValueError as error:
        raise InvalidArgument(f"{where} is not valid JSON: {error}") from None


def _numbers(value: Any, value_type: ValueType | None) -> Any:
    """Reads the numbers that JSON has to spell as strings."""
    if value_type is None:
        return value
    if value_type.kind == "map" and isinstance(value, dict):
        items = {key: _numbers(item, value_type.content) for key, item in value.items()}
        if value_type.dtype == dtypes.STRING:
            return items
        return {int(k) if re.fullmatch(r"-?\d{1,20}", str(k)) else k: x for k, x in items.items()}
    if value_type.kind in ("seq", "optional"):
        return _numbers(value, value_type.content)
    if "float" not in dtypes.name_of(value_type.dtype):
        return value
    if isinstance(value, list):
        return [_numbers(item, value_type) for item in value]
    return NOT_FINITE.get(value.lower(), value) if isinstance(value, str) else value


def data_sets(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("test_data_set_*") if path.is_dir()), key=_numbered)


def _numbered(path: Path) -> tuple[int, str]:
    return len(path.name), path.name


def read_data_set(folder: Path, role: str, described: list[NodeArg]) -> dict[str, Any]:
    """The values in `input_0.pb`... or `output_0.pb`..., by their own names or else by position."""
    paths, values = sorted(folder.glob(f"{role}_*.pb"), key=_numbered), {}
    if len(paths) > len(described) or (described and not paths and role == "output"):
        raise InvalidArgument(
            f"'{folder}' has {len(paths)} {role}_N.pb files, and the model {len(described)} {role}s"
        )
    names = {entry.name for entry in described}
    for path, entry in zip(paths, described, strict=False):
        name, value = read_pb(path, entry._type)
        values[name if name in names else entry.name] = value
    if len(values) < len(paths):
        raise InvalidArgument(f"two {role} files in '{folder}' have the same name inside")
    return values


def read_pb(path: Path, value_type: ValueType) -> tuple[str, Any]:
    """A serialised tensor, sequence, map or optional, and the name that it carries."""
    import onnx
    from google.protobuf.message import DecodeError
    from onnx import numpy_helper

    try:
        if value_type.content is None:
            tensor = onnx.TensorProto.FromString(path.read_bytes())
            if not tensor.data_type:
                raise ValueError("it has no element type")
            return tensor.name, read_tensor(tensor).array()
        containers: dict[str, Any] = {
            "seq": (onnx.SequenceProto, numpy_helper.to_list),
            "map": (onnx.MapProto, numpy_helper.to_dict),
            "optional": (onnx.OptionalProto, numpy_helper.to_optional),
        }
        message_class, unpack = containers[value_type.kind]
        message = message_class.FromString(path.read_bytes())
        return message.name, unpack(message)
    except (DecodeError, LookupError, TypeError, ValueError) as error:
        raise InvalidArgument(f"'{path}' is not a serialised ONNX value: {error}") from None
