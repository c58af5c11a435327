"""The `ortpy` command. Each subcommand is a module with `configure(parser)` and `main(args)`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from ortpy._kernels.errors import printable
from ortpy.api.environment import get_build_info
from ortpy.errors import Fail
from ortpy.runtime.labels import raise_if_strict

COMMANDS = {
    "inspect": "show a model's inputs, outputs and operators, and whether ortpy can run it",
    "run": "run a model once, and print or save its outputs",
    "chat": "talk to a language model, with its folder's tokenizer and chat template",
    "perf": "measure latency and throughput, with onnxruntime_perf_test's flags",
    "test": "check models against stored outputs, in the model zoo's layout",
    "profile": "show where a model's time goes",
    "tune": "try each precision on your inputs, and show its speed and its error",
    "debug": "trace a failure, a NaN or an infinity back to where it arose",
    "cache": "list, fill or clear the cache of compiled models",
    "exec": "run a Python program with ortpy in onnxruntime's place",
    "stand-in": "write a wheel named onnxruntime that answers that import with ortpy",
    "demo": "classify handwritten digits with a small built-in model",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see `{self.prog} --help`)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    name = _command_name(arguments)
    parser = Parser(prog=f"ortpy {name}", description=COMMANDS[name])
    if name == "exec":  # the arguments, the exceptions and the exit status are the program's own
        return int(_module_of(name).main(parser, arguments[1:]))
    try:
        return _run(_module_of(name), parser, arguments[1:])
    except BrokenPipeError:
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        print(f"{parser.prog}: {_message(error)}", file=sys.stderr)
        return 1


def _module_of(name: str) -> ModuleType:
    return importlib.import_module(f"ortpy.cli.{name.replace('-', '_')}")


def _run(command: ModuleType, parser: Parser, arguments: list[str]) -> int:
    if sys.stdout is None:
        raise Fail("standard output is closed")
    command.configure(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    try:
        return int(command.main(parser.parse_intermixed_args(arguments)))
    finally:
        _flush()


def _flush() -> None:
    try:
        sys.stdout.flush()
    except OSError:  # Python would try again as it exits, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _message(error: Exception) -> str:
    if isinstance(error, Fail):
        return str(error)
    if isinstance(error, OSError):
        return printable(f"'{error.filename}': {error.strerror}" if error.filename else error)
    if isinstance(error, MemoryError):
        return printable(error) or "out of memory"
    raise_if_strict(error)
    return printable(
        f"{type(error).__name__}: {error}. This is a fault of ortpy's own: please report it, with "
        "the traceback that ORTPY_STRICT=1 shows"
    )


def _command_name(arguments: list[str]) -> str:
    listing = "\n".join(f"  {name:8} {summary}" for name, summary in COMMANDS.items())
    parser = Parser(
        prog="ortpy",
        usage="ortpy COMMAND ...",
        description=f"Runs ONNX models on the CPU.\n\ncommands:\n{listing}",
        epilog="`ortpy COMMAND --help` describes each command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=get_build_info())
    parser.add_argument("COMMAND", choices=COMMANDS, help=argparse.SUPPRESS)
    return str(parser.parse_args(arguments[:1] or ["--help"]).COMMAND)
