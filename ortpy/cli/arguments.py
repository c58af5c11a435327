"""The arguments that several commands share."""

from __future__ import annotations

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from ortpy.options import GraphOptimizationLevel, SessionOptions
from ortpy.runtime.settings import PRECISIONS

FEED_HELP = (
    "a .npz or .json file of inputs by name, a .npy or .pb file of one input, a test_data_set "
    "folder, NAME=FILE, or NAME=JSON such as scales=[0.6,1,0.8]"
)


def count(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def positive_count(text: str) -> int:
    if count(text) == 0:
        raise ArgumentTypeError("expected a number above 0")
    return int(text)


def amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected a number of at least 0, not {text!r}")


def dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition(":")
    if not name or not size.isdecimal():
        raise ArgumentTypeError(f"expected NAME:SIZE, such as batch:8, not {text!r}")
    return name, count(size)


def add_model_and_feeds(parser: ArgumentParser, with_precision: bool = True) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an .onnx file")
    add("feeds", metavar="FEED", nargs="*", default=[], help=FEED_HELP)
    add("-I", "--generate", action="store_true", help="make up the inputs that are not given")
    add_dimensions(parser, "fix a free dimension; -I makes the others 1")
    add_session_options(parser, with_precision)


def add_dimensions(parser: ArgumentParser, help: str) -> None:
    parser.add_argument(
        "-f",
        "--dimension",
        metavar="NAME:SIZE",
        type=dimension,
        action="append",
        default=[],
        help=help,
    )


def add_precision(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="of products, convolutions and attention (default: $ORTPY_PRECISION, or float32)",
    )


def add_session_options(parser: ArgumentParser, with_precision: bool = True) -> None:
    add = parser.add_argument
    add("-x", "--threads", metavar="N", type=count, default=0, help="default: all usable CPUs")
    if with_precision:
        add_precision(parser)
    add("--memory-limit", metavar="MB", type=count, default=0, help="for one call's tensors")


def add_optimisation_level(parser: ArgumentParser) -> None:
    parser.add_argument(
        *("-o", "--optimization-level"),
        type=int,
        choices=[level.value for level in GraphOptimizationLevel],
        default=99,
        help="0 none, 1 simplify, 2 and above (the default) fuse too",
    )


def session_options(args: Namespace) -> SessionOptions:
    options = SessionOptions()
    options.intra_op_num_threads = args.threads
    options.precision = getattr(args, "precision", None) or options.precision
    options.memory_limit = args.memory_limit * 1_000_000
    level: Any = getattr(args, "optimization_level", 99)
    options.graph_optimization_level = level
    for name, size in getattr(args, "dimension", ()):
        options.add_free_dimension_override_by_name(name, size)
    return options
