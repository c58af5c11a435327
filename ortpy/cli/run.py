"""ortpy run"""

from __future__ import annotations

import os
import zipfile
from argparse import ArgumentParser, Namespace
from typing import Any, BinaryIO

import numpy as np

from ortpy.cli.arguments import add_model_and_feeds, session_options
from ortpy.cli.inputs import gather_feeds, open_session
from ortpy.cli.terminal import describe, say, to_json
from ortpy.errors import InvalidArgument
from ortpy.runtime.files import replacing

SHOWN_VALUES = 100
SHOWN_ITEMS = 10


def configure(parser: ArgumentParser) -> None:
    add_model_and_feeds(parser)
    parser.add_argument("--output", metavar="NAME", action="append", help="default: all outputs")
    parser.add_argument("--save", metavar="FILE", help="write a .npz, .json or (one output) .npy")


def main(args: Namespace) -> int:
    suffix = os.path.splitext(args.save or "")[1].lower()
    if args.save is not None and suffix not in (".npz", ".npy", ".json"):
        raise InvalidArgument(f"--save takes a .npz, .npy or .json file, not '{args.save}'")
    session = open_session(args, session_options(args))
    names = args.output or [output.name for output in session.get_outputs()]
    if suffix == ".npy" and len(names) > 1:
        raise InvalidArgument(f"a .npy file holds one output: choose it with --output from {names}")
    outputs = dict(zip(names, session.run(names, gather_feeds(session, args)), strict=True))
    if args.save:
        with replacing(args.save) as file:
            _save(file, suffix, outputs)
    if args.json:
        print(to_json(outputs))
        return 0
    for name, value in outputs.items():
        say(f"{name}: {describe(value)}", *([] if args.save else _preview(value)))
    if args.save:
        say(f"Saved to {args.save}")
    return 0


def _preview(value: Any) -> list[str]:
    if isinstance(value, list):
        lines = [line for item in value[:SHOWN_ITEMS] for line in _preview(item)]
        return lines + ["..."] * (len(value) > SHOWN_ITEMS)
    if isinstance(value, np.ndarray):
        return np.array2string(value, max_line_width=100, threshold=SHOWN_VALUES).split("\n")
    return [] if value is None else [str(value)]


def _save(file: BinaryIO, suffix: str, outputs: dict[str, Any]) -> None:
    if suffix == ".json":
        file.write(f"{to_json(outputs)}\n".encode())
    elif suffix == ".npy":
        np.save(file, _storable(*next(iter(outputs.items()))))
    else:  # not np.savez, which takes names as keywords and keeps some for itself
        with zipfile.ZipFile(file, "w") as archive:
            for name, value in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _storable(name, value))


def _storable(name: str, value: Any) -> Any:
    """numpy's files hold neither objects nor types such as bfloat16, which are widened."""
    if not isinstance(value, np.ndarray):
        raise InvalidArgument(f"output '{name}' is {describe(value)}: save it as .json")
    if value.dtype.hasobject:
        return value.astype(str)
    if value.dtype.isbuiltin == 2:  # numpy's mark for a type that another package defines
        return value.astype(np.float32 if "float" in value.dtype.name else np.int8)
    return value
