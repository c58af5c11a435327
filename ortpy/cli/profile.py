"""ortpy profile"""

from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ortpy._kernels.dtypes import numpy_type
from ortpy.cli import arguments
from ortpy.cli.inputs import gather_feeds, open_session
from ortpy.cli.profile_page import render_page
from ortpy.cli.stepper import open_stepper
from ortpy.cli.terminal import Progress, describe, say, say_table, to_json
from ortpy.compiler.graph.ir import Node, Value
from ortpy.options import SessionOptions
from ortpy.runtime.files import replacing
from ortpy.runtime.labels import Label, Origin
from ortpy.session import InferenceSession

# These touch none of their input, and these only as much as they write.
VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"})
PICKERS = frozenset({"Gather", "GatherElements", "GatherND", "Slice"})
COLUMNS = ("ms", "%", "GFLOP/s", "GB/s")
MAX_NAME = 60


@dataclass
class Cost:
    """Of one step, over one call of the model."""

    label: Label
    output: str
    nanoseconds: float = 0
    bytes: int = 0
    flops: int = 0


def configure(parser: ArgumentParser) -> None:
    arguments.add_model_and_feeds(parser)
    arguments.add_optimisation_level(parser)
    add, positive = parser.add_argument, arguments.positive_count
    add("-r", "--repeats", metavar="N", type=positive, default=10, help="runs (default 10)")
    add("--top", metavar="N", type=positive, default=20, help="nodes to list (default 20)")
    add("--html", metavar="FILE", help="also write a self-contained page with a chart")


def main(args: Namespace) -> int:
    options = arguments.session_options(args)
    session = open_session(args, options)
    feeds = gather_feeds(session, args)
    session.run(None, feeds)
    costs = _least_costs(session, feeds, args.repeats)
    _add_arithmetic(costs, _arithmetic(args.model, options, feeds, session._threads))
    report = _report(costs) | {"model": args.model, "threads": session._threads}

    summary = (
        f"{len(costs)} steps take {report['total_ms']:.3f} ms, each at its quickest of "
        f"{args.repeats} runs. Threads: {session._threads}."
    )
    tables = _tables(report, args.top)
    if args.html:
        with replacing(args.html) as file:
            file.write(render_page(args.model, summary, tables).encode())
    if args.json:
        print(to_json(report))
        return 0
    for header, rows in tables:
        say_table(rows, header)
        say("")
    say(summary, *([f"Saved to {args.html}"] if args.html else []))
    return 0


def _least_costs(session: InferenceSession, feeds: dict[str, Any], repeats: int) -> list[Cost]:
    least: dict[int, Cost] = {}
    with Progress() as progress:
        for index in range(repeats):
            progress.update("profiling", index, repeats)
            for key, cost in _costs_of_one_run(session, feeds).items():
                least[key] = min(least.get(key, cost), cost, key=lambda c: c.nanoseconds)
    return list(least.values())


def _costs_of_one_run(session: InferenceSession, feeds: dict[str, Any]) -> dict[int, Cost]:
    costs: dict[int, Cost] = {}
    finished: list[tuple[int, int]] = []

    def observe(label: Label, _: Any, start: int, end: int, inputs: Any, outputs: Any) -> None:
        cost = costs.setdefault(id(label), Cost(label, describe(outputs[0])))
        cost.nanoseconds += end - start
        while finished and finished[-1][0] > start:  # a step of this one's subgraph
            cost.nanoseconds -= finished.pop()[1]
        finished.append((start, end - start))
        read, written = (sum(getattr(x, "nbytes", 0) for x in side) for side in (inputs, outputs))
        if label.op not in VIEWS:
            cost.bytes += written + (written if label.op in PICKERS else read)

    program, arguments = session._prepare(feeds)
    session._observe(arguments, None, observe, program)
    return costs


def _arithmetic(
    path: str, options: SessionOptions, feeds: dict[str, Any], threads: int
) -> dict[Origin, list[int]]:
    """The operations and weight bytes of each product and convolution, as the file writes them."""
    work: dict[Origin, list[int]] = defaultdict(lambda: [0, 0])
    shapes: dict[Value, Any] = {}

    def watch(node: Node, outputs: list[Any]) -> None:
        shapes.update(
            (v, getattr(x, "shape", ())) for v, x in zip(node.outputs, outputs, strict=True)
        )
        operands = [shapes.get(value, value.shape) or () for value in node.inputs if value]
        if flops := _flops(node.op, operands, shapes[node.output]):
            weights = [value.constant for value in node.inputs if value and value.constant]
            work[node.origins[0]][0] += flops
            work[node.origins[0]][1] += sum(w.size * numpy_type(w.dtype).itemsize for w in weights)

    with open_stepper(path, options) as stepper:
        values = stepper.arguments(feeds)
        shapes.update(
            (v, getattr(x, "shape", ())) for v, x in zip(stepper.graph.inputs, values, strict=True)
        )
        stepper.run(values, threads, watch)
    return work


def _flops(op: str, inputs: list[tuple[Any, ...]], output: tuple[int, ...]) -> int:
    if not inputs or not inputs[0] or not all(type(n) is int for shape in inputs for n in shape):
        return 0
    if "MatMul" in op or op.endswith(".Linear"):
        return int(2 * math.prod(output) * inputs[0][-1])
    weights = next((shape for shape in inputs[1:] if len(shape) > 2), None)
    if "Conv" not in op or weights is None:
        return 0
    return int(2 * math.prod(inputs[0] if "Transpose" in op else output) * math.prod(weights[1:]))


def _add_arithmetic(costs: list[Cost], work: dict[Origin, list[int]]) -> None:
    """A node that became several steps counts towards the slowest of them."""
    for cost in sorted(costs, key=lambda cost: -cost.nanoseconds):
        for origin in cost.label.origins:
            flops, weight_bytes = work.pop(origin, (0, 0))
            cost.flops, cost.bytes = cost.flops + flops, cost.bytes + weight_bytes


def _report(costs: list[Cost]) -> dict[str, Any]:
    total = sum(cost.nanoseconds for cost in costs)

    def figures(group: list[Cost]) -> dict[str, Any]:
        time = max(1, sum(cost.nanoseconds for cost in group))
        return {
            "operator": group[0].label.op.rpartition(".")[2],
            "ms": time / 1e6,
            "percent": 100 * time / max(time, total),
            "gflops": sum(cost.flops for cost in group) / time,
            "gb_per_second": sum(cost.bytes for cost in group) / time,
        }

    groups = defaultdict(list)
    for cost in costs:
        groups[cost.label.op.rpartition(".")[2]].append(cost)
    operators = [figures(group) | {"steps": len(group)} for group in groups.values()]
    nodes = [
        figures([cost]) | {"nodes": [o.name for o in cost.label.origins], "output": cost.output}
        for cost in costs
    ]
    return {
        "total_ms": total / 1e6,
        "operators": sorted(operators, key=lambda row: -row["ms"]),
        "nodes": sorted(nodes, key=lambda row: -row["ms"]),
    }


def _tables(
    report: dict[str, Any], top: int
) -> list[tuple[tuple[str, ...], list[tuple[str, ...]]]]:
    def cells(row: dict[str, Any]) -> tuple[str, ...]:
        rates = (f"{row[key]:.1f}" if row[key] else "" for key in ("gflops", "gb_per_second"))
        return (f"{row['ms']:.3f}", f"{row['percent']:.1f}", *rates)

    def name(nodes: list[str]) -> str:
        first = nodes[0] if nodes else ""
        first = first if len(first) <= MAX_NAME else f"...{first[3 - MAX_NAME :]}"
        return f"{first} +{len(nodes) - 1}" if len(nodes) > 1 else first

    operators = [(row["operator"], str(row["steps"]), *cells(row)) for row in report["operators"]]
    nodes = [
        (name(r["nodes"]), r["operator"], r["output"], *cells(r)) for r in report["nodes"][:top]
    ]
    return [
        (("Operator", "Steps", *COLUMNS), operators),
        (("Node", "Operator", "Output", *COLUMNS), nodes),
    ]
