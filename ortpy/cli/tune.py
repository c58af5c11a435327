"""ortpy tune"""

from __future__ import annotations

import statistics
import time
from argparse import ArgumentParser, Namespace
from typing import Any, NamedTuple

from ortpy.cli import arguments
from ortpy.cli.accuracy import Accuracy, accuracy
from ortpy.cli.inputs import gather_samples, open_session
from ortpy.cli.page import Table
from ortpy.cli.terminal import Progress, say, say_table, to_json
from ortpy.cli.tune_page import Point, render_page
from ortpy.runtime.files import replacing
from ortpy.runtime.precisions import runnable_precision
from ortpy.runtime.settings import PRECISIONS
from ortpy.session import InferenceSession

Samples = list[dict[str, Any]]


class Trial(NamedTuple):
    precision: str
    milliseconds: float  # for one sample
    weight_bytes: int
    outputs: dict[str, Accuracy]

    @property
    def error(self) -> float:
        return max((output.relative_error for output in self.outputs.values()), default=0)


def configure(parser: ArgumentParser) -> None:
    arguments.add_model_and_feeds(parser, with_precision=False)
    add = parser.add_argument
    add(
        "--tolerance",
        metavar="ERROR",
        type=arguments.amount,
        help="name the fastest precision whose relative error is at most this, such as 0.01",
    )
    add(
        *("-t", "--seconds"),
        metavar="S",
        type=arguments.amount,
        default=2,
        help="to time each precision for (default 2)",
    )
    add("--html", metavar="FILE", help="also write a self-contained page with a chart")


def main(args: Namespace) -> int:
    runs_as = {precision: runnable_precision(precision) for precision in PRECISIONS}
    with Progress() as progress:
        trials, samples = _try_each([p for p in PRECISIONS if runs_as[p] == p], args, progress)
    passing = [t for t in trials if args.tolerance is not None and t.error <= args.tolerance]
    best = min(passing, key=lambda trial: trial.milliseconds).precision if passing else None
    speeds = [trials[0].milliseconds / trial.milliseconds for trial in trials]
    tables, notes = _tables(trials, speeds), _notes(trials, runs_as, samples, best, args)
    if args.html:
        points = [Point(t.precision, t.error, s) for t, s in zip(trials, speeds, strict=True)]
        with replacing(args.html) as file:
            file.write(render_page(args.model, points, args.tolerance, tables, notes).encode())
    if args.json:
        measured = {
            trial.precision: {
                "milliseconds": trial.milliseconds,
                "speed": speed,
                "weight_bytes": trial.weight_bytes,
                "outputs": {name: output._asdict() for name, output in trial.outputs.items()},
            }
            for trial, speed in zip(trials, speeds, strict=True)
        }
        report = {"samples": samples, "precisions": measured, "runs_as": runs_as}
        print(to_json(report | {"tolerance": args.tolerance, "best": best}))
    else:
        for header, rows in tables:
            say_table(rows, header)
            say("")
        say(*notes, *([f"Saved to {args.html}"] if args.html else []))
    return int(args.tolerance is not None and best is None)


def _try_each(
    precisions: list[str], args: Namespace, progress: Progress
) -> tuple[list[Trial], int]:
    """One session at a time, float32 first. Also returns the number of samples."""
    trials: list[Trial] = []
    samples: Samples = []
    expected: list[Any] = []
    for index, precision in enumerate(precisions):
        progress.update(f"loading {precision}", index, len(precisions))
        options = arguments.session_options(args)
        options.precision = precision
        session = open_session(args, options)
        if index == 0:
            samples = gather_samples(session, args)
            expected = [session.run(None, feeds) for feeds in samples]

        def report(share: float, precision: str = precision, index: int = index) -> None:
            progress.update(f"running {precision}", index + share, len(precisions))

        got = []
        for done, feeds in enumerate(samples):
            report(done / len(samples) / 2)
            got.append(session.run(None, feeds))
        outputs = {
            output.name: accuracy([run[at] for run in got], [run[at] for run in expected])
            for at, output in enumerate(session.get_outputs())
        }
        seconds = _time(session, samples, args.seconds, lambda share: report((1 + share) / 2))
        trials.append(Trial(precision, seconds * 1000, session._weight_bytes, outputs))
        del session
    return trials, len(samples)


def _time(session: InferenceSession, samples: Samples, seconds: float, report: Any) -> float:
    """The mean over the samples of each one's median time."""
    times: list[list[float]] = [[] for _ in samples]
    started = time.perf_counter()
    while not times[-1] or time.perf_counter() - started < seconds:
        for feeds, taken in zip(samples, times, strict=True):
            before = time.perf_counter()
            session.run(None, feeds)
            taken.append(time.perf_counter() - before)
            report(min((before - started) / seconds, 1) if seconds else 1)
    return max(statistics.fmean(map(statistics.median, times)), 1e-9)


def _tables(trials: list[Trial], speeds: list[float]) -> list[Table]:
    overview = [
        (t.precision, f"{t.milliseconds:,.3f}", f"{speed:.2f}", f"{t.weight_bytes / 1e6:,.1f}")
        for t, speed in zip(trials, speeds, strict=True)
    ]
    errors = [
        (
            name,
            trial.precision,
            f"{output.relative_error:.1e}",
            "" if output.cosine is None else f"{output.cosine:.6f}",
            "" if output.agreement is None else f"{output.agreement:.1%}",
        )
        for name in trials[0].outputs
        for trial in trials
        if (output := trial.outputs[name]).relative_error or trial is not trials[0]
    ]
    return [
        (("Precision", "Time (ms)", "Speed", "Weights (MB)"), overview),
        (("Output", "Precision", "Relative error", "Cosine", "Same top class"), errors),
    ]


def _notes(
    trials: list[Trial], runs_as: dict[str, str], samples: int, best: str | None, args: Namespace
) -> list[str]:
    worst = "one sample" if samples == 1 else f"the worst of {samples} samples"
    notes = [f"Errors are against float32, for {worst}."]
    if args.generate:
        notes.append("Made-up inputs say little about errors: give real ones.")
    if trials[0].error:
        notes.append("The model draws random numbers, so even two float32 runs differ.")
    notes += [
        f"This CPU gains nothing from {asked}, which runs as {used}."
        for asked, used in runs_as.items()
        if asked != used
    ]
    if best is not None:
        notes.append(f"The fastest within a relative error of {args.tolerance:g} is {best}.")
    elif args.tolerance is not None:
        notes.append(f"No precision is within a relative error of {args.tolerance:g}.")
    return notes
