"""ortpy perf"""

from __future__ import annotations

import importlib
import os
import sys
import threading
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any

import numpy as np

from ortpy._kernels.runtime.core import ISA
from ortpy.api.environment import CPU_PROVIDER
from ortpy.cli import arguments
from ortpy.cli.difference import difference
from ortpy.cli.inputs import gather_feeds, open_session
from ortpy.cli.terminal import Progress, byte_size, say, say_table, to_json
from ortpy.dropin import real_package
from ortpy.errors import Fail, InvalidArgument
from ortpy.runtime.system import peak_memory

MAX_CONCURRENT = 1024
PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "p999": 99.9}
TITLES = {
    "session_creation_ms": "Session creation (ms)",
    "first_inference_ms": "First inference (ms)",
    "inferences": "Inferences",
    "total_seconds": "Total time (s)",
    "average_ms": "Average (ms)",
    "inferences_per_second": "Inferences per second",
    "cpu_percent": "CPU use (% of one CPU)",
    "min_ms": "Min (ms)",
    **{f"{name}_ms": f"{name.upper()} (ms)" for name in PERCENTILES},
    "max_ms": "Max (ms)",
}


def configure(parser: ArgumentParser) -> None:
    arguments.add_model_and_feeds(parser)
    arguments.add_optimisation_level(parser)
    add, positive = parser.add_argument, arguments.positive_count
    add("-m", "--mode", choices=("times", "duration"), help="default: duration, or times with -r")
    add("-r", "--repeats", metavar="N", type=positive, help="runs in times mode (default 1000)")
    add("-t", "--seconds", metavar="S", type=arguments.amount, default=10, help="default: 10")
    add("-c", "--concurrent", metavar="N", type=positive, default=1, help="calls at once")
    add("-p", "--profile", metavar="PREFIX", help="write a Chrome trace, which slows the runs")
    add("-v", "--verbose", action="store_true", help="log the loading, and each run's time")
    add("-e", "--provider", choices=("cpu",), help="accepted without effect")
    add("-s", "--statistics", action="store_true", help="accepted without effect")
    add("--compare", action="store_true", help="measure onnxruntime too, and compare the outputs")


def main(args: Namespace) -> int:
    if args.concurrent > MAX_CONCURRENT:
        raise InvalidArgument(f"-c takes at most {MAX_CONCURRENT} calls at once")
    if args.compare and real_package.folder() is None:
        raise Fail("--compare needs the real onnxruntime, which is not installed")
    options = arguments.session_options(args)
    options.log_severity_level = 1 if args.verbose else -1
    if args.profile:
        options.enable_profiling, options.profile_file_prefix = True, args.profile
    session, creation = _timed(lambda: open_session(args, options))
    feeds = gather_feeds(session, args)
    outputs, figures = _measure("ortpy", session, creation, feeds, args)
    report = {
        "threads": session._threads,
        "instruction_set": ISA,
        "peak_memory_bytes": peak_memory(),
        "profile": session.end_profiling() or None,
        "ortpy": figures,
    }
    if args.compare:
        expected, report["onnxruntime"] = _measure_onnxruntime(session._threads, feeds, args)
        report["largest_difference"] = {
            output.name: difference(got, wanted, 0, 0).largest
            for output, got, wanted in zip(session.get_outputs(), outputs, expected, strict=True)
        }
    if args.json:
        print(to_json(report))
    else:
        _show(report)
    return 0


def _timed(action: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return action(), time.perf_counter() - started


def _measure_onnxruntime(threads: int, feeds: Any, args: Namespace) -> tuple[Any, dict[str, Any]]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        peer = importlib.import_module("onnxruntime")
        options = peer.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.graph_optimization_level = peer.GraphOptimizationLevel(args.optimization_level)
        for name, size in args.dimension:
            options.add_free_dimension_override_by_name(name, size)
        session, creation = _timed(
            lambda: peer.InferenceSession(args.model, options, [CPU_PROVIDER])
        )
        return _measure("onnxruntime", session, creation, feeds, args)
    except Exception as error:
        raise Fail(f"onnxruntime cannot run the model: {' '.join(str(error).split())}") from None


def _measure(
    runtime: str, session: Any, creation: float, feeds: Any, args: Namespace
) -> tuple[Any, dict[str, Any]]:
    outputs, first = _timed(lambda: session.run(None, feeds))
    cpu_before = time.process_time()
    times, elapsed = _timed(lambda: _repeat(runtime, lambda: session.run(None, feeds), args))
    cpu = time.process_time() - cpu_before
    milliseconds = np.array(times) * 1000
    if args.verbose:
        for index, duration in enumerate(milliseconds, 1):
            print(f"{runtime}: run {index} took {duration:.3f} ms", file=sys.stderr)
    return outputs, {
        "session_creation_ms": creation * 1000,
        "first_inference_ms": first * 1000,
        "inferences": len(times),
        "total_seconds": elapsed,
        "average_ms": milliseconds.mean(),
        "inferences_per_second": len(times) / elapsed,
        "cpu_percent": 100 * cpu / elapsed,
        "min_ms": milliseconds.min(),
        "max_ms": milliseconds.max(),
        **{f"{name}_ms": np.percentile(milliseconds, q) for name, q in PERCENTILES.items()},
    }


def _repeat(runtime: str, call: Callable[[], Any], args: Namespace) -> list[float]:
    is_counted = args.mode == "times" or (args.mode is None and args.repeats is not None)
    total = (args.repeats or 1000) if is_counted else args.seconds
    times: list[float] = []
    tickets, stop, started = count(), threading.Event(), time.perf_counter()

    def work(progress: Progress | None = None) -> None:
        while not stop.is_set():
            ticket, before = next(tickets), time.perf_counter()
            done = ticket if is_counted else before - started
            if ticket and done >= total:
                return
            call()
            times.append(time.perf_counter() - before)
            if progress and total:
                progress.update(runtime, done, total)

    with ThreadPoolExecutor(args.concurrent) as pool, Progress() as progress:
        try:
            helpers = [pool.submit(work) for _ in range(args.concurrent - 1)]
            work(progress)
            for helper in helpers:
                helper.result()
        finally:
            stop.set()
    return times


def _show(report: dict[str, Any]) -> None:
    runtimes = [name for name in ("ortpy", "onnxruntime") if name in report]
    rows = [
        (title, *(_figure(key, report[name][key]) for name in runtimes))
        for key, title in TITLES.items()
    ]
    say_table(rows, ("", *runtimes))
    memory = byte_size(report["peak_memory_bytes"])
    say("", f"Threads: {report['threads']}. Instruction set: {report['instruction_set']}.")
    say(f"Peak memory with ortpy: {memory}")
    if report["profile"]:
        say(f"Profile: {report['profile']}")
    if "onnxruntime" in report:
        ratio = report["onnxruntime"]["p50_ms"] / report["ortpy"]["p50_ms"]
        say(f"By the median, ortpy runs at {ratio:.2f} times onnxruntime's speed.", "")
        gaps = [(name, f"{gap:.3g}") for name, gap in report["largest_difference"].items()]
        say_table(gaps, ("Output", "Largest difference"))


def _figure(key: str, value: float) -> str:
    digits = {"inferences": 0, "cpu_percent": 0, "inferences_per_second": 1}.get(key, 3)
    return f"{value:,.{digits}f}"
