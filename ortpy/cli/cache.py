"""ortpy cache"""

from __future__ import annotations

import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

from ortpy.api.loader import cache_folder
from ortpy.cli.arguments import (
    add_dimensions,
    add_optimisation_level,
    add_session_options,
    count,
    session_options,
)
from ortpy.cli.terminal import byte_size, say, say_table, to_json
from ortpy.errors import Fail, InvalidArgument
from ortpy.options import SessionOptions
from ortpy.runtime.cache.entry import BadEntry, read_summary
from ortpy.runtime.cache.folder import DIGEST, ENTRY, PARTIAL, CacheFile, Folder
from ortpy.runtime.cache.keys import build_digest
from ortpy.session import InferenceSession


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=("list", "fill", "clear"), default="list")
    add("models", metavar="MODEL", nargs="*", default=[], help="the .onnx files to fill it with")
    add("--dir", metavar="FOLDER", default="", help="default: $ORTPY_CACHE_DIR")
    add("--limit", metavar="MB", type=count, default=0, help="default: $ORTPY_CACHE_LIMIT_MB")
    add_dimensions(parser, "fix a free dimension, as the program will")
    add_optimisation_level(parser)
    add_session_options(parser)


def main(args: Namespace) -> int:
    options = session_options(args)
    options.cache_dir, options.cache_limit = args.dir, args.limit * 1_000_000
    if (folder := cache_folder(options)) is None:
        raise InvalidArgument("name the cache's folder, with --dir or ORTPY_CACHE_DIR")
    if bool(args.models) != (args.action == "fill"):
        raise InvalidArgument("`fill` needs one or more models, and `list` and `clear` take none")
    for model in args.models:
        _fill(model, options)
    removed = _clear(folder) if args.action == "clear" else 0
    entries = [_described(folder, file) for file in reversed(folder.files(ENTRY))]
    report = {"folder": folder.path, "limit": folder.limit, "removed": removed, "entries": entries}
    if args.json:
        print(to_json(report))
    else:
        _show(report)
    return 0


def _fill(model: str, options: SessionOptions) -> None:
    if not InferenceSession(model, options)._cache_entry:
        raise Fail(f"'{model}' loads, but could not be cached")


def _clear(folder: Folder) -> int:
    entries = len(folder.names(ENTRY))
    for name in folder.names(ENTRY, DIGEST, PARTIAL):
        folder.remove(name)
    return entries


def _described(folder: Folder, file: CacheFile) -> dict[str, Any]:
    model, state = "", "damaged"
    with suppress(OSError, BadEntry, KeyError), folder.open(file.name) as opened:
        summary = read_summary(opened)
        model = str(summary["model"])
        state = "this build" if summary["build"] == build_digest() else "another build"
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(file.used))
    return {"file": file.name, "model": model, "bytes": file.size, "used": used, "made_by": state}


def _show(report: dict[str, Any]) -> None:
    entries = report["entries"]
    rows = [
        (it["model"] or "(no path)", byte_size(it["bytes"]), it["used"], it["made_by"])
        for it in entries
    ]
    say_table(rows, ("Model", "Size", "Last used", "Made by"))
    if report["removed"]:
        say(f"Entries removed: {report['removed']}")
    size = byte_size(sum(it["bytes"] for it in entries))
    say(f"{report['folder']} holds {size} of at most {byte_size(report['limit'])}")
