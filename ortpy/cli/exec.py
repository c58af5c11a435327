"""ortpy exec"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from argparse import ArgumentParser
from types import ModuleType

from ortpy import dropin
from ortpy.cli.arguments import add_precision

# A child process starts afresh, and finds a module named onnxruntime by this path.
FOR_CHILDREN = os.path.join(dropin.__path__[0], "path")


def main(parser: ArgumentParser, arguments: list[str]) -> int:
    """All that follows the program's name is the program's own, `--` and `--help` too."""
    parser.usage = "ortpy exec [OPTION ...] (PROGRAM | -m MODULE | -c CODE) [ARGUMENT ...]"
    target = parser.add_mutually_exclusive_group(required=True)
    program_help = "a Python file, or an installed command such as gunicorn"
    target.add_argument("program", metavar="PROGRAM", nargs="?", help=program_help)
    target.add_argument("-m", dest="module", help="a module, as for `python -m`")
    target.add_argument("-c", dest="code", help="statements, as for `python -c`")
    add_precision(parser)
    padding_help = "let encoders give zeros for padded positions, as ORTPY_SKIP_PADDING=1 does"
    parser.add_argument("--skip-padding", action="store_true", help=padding_help)
    own = 0
    while arguments[own:] and arguments[own].partition("=")[0] in ("--precision", "--skip-padding"):
        own += 2 if arguments[own] == "--precision" else 1
    own += 2 if arguments[own : own + 1] in (["-m"], ["-c"]) else 1
    args, rest = parser.parse_args(arguments[:own]), arguments[own:]
    if args.precision:
        os.environ["ORTPY_PRECISION"] = args.precision
    if args.skip_padding:
        os.environ["ORTPY_SKIP_PADDING"] = "1"

    dropin.replace_onnxruntime()
    paths = [FOR_CHILDREN, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    if args.code is not None:
        _begin(["-c", *rest], "")
        sys.modules["__main__"] = module = ModuleType("__main__")
        exec(args.code, vars(module))
    elif args.module is not None:
        _begin([args.module, *rest], os.getcwd())
        if not _is_module(args.module):
            parser.error(f"there is no module named {args.module!r} to run")
        runpy.run_module(args.module, run_name="__main__", alter_sys=True)
    elif os.path.isfile(args.program):
        if not os.access(args.program, os.R_OK):
            parser.error(f"the file {args.program!r} cannot be read")
        _begin([args.program, *rest], os.path.dirname(os.path.realpath(args.program)))
        runpy.run_path(args.program, run_name="__main__")
    else:
        return _run_command(parser, args.program, rest)
    return 0


def _begin(argv: list[str], folder: str) -> None:
    """Sets what Python would have set, had it been started on the program."""
    sys.argv = argv
    sys.path[: 0 if sys.flags.safe_path else 1] = [folder, FOR_CHILDREN]


def _run_command(parser: ArgumentParser, name: str, arguments: list[str]) -> int:
    """A console script of this environment runs in this process, and any other in a new one."""
    scripts = sysconfig.get_path("scripts")
    path = shutil.which(name, path=scripts) or shutil.which(name)
    for entry in importlib.metadata.entry_points(group="console_scripts", name=name):
        _begin([path or name, *arguments], scripts)
        sys.exit(entry.load()())
    if path is None:
        parser.error(f"there is no file or command {name!r}")
    try:
        if os.name == "posix":  # so that signals reach it
            os.execv(path, [path, *arguments])  # Python finds its environment by that first word
        return subprocess.call([path, *arguments])
    except OSError as error:
        parser.error(f"cannot start {path!r}: {error.strerror}")


def _is_module(name: str) -> bool:
    if not all(name.split(".")):
        return False
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # a fault of the program's own
        return False
    if spec is not None and spec.submodule_search_locations is not None:
        return _is_module(f"{name}.__main__")
    return spec is not None
