"""ortpy debug"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

from ortpy._kernels.errors import printable
from ortpy.cli.arguments import add_model_and_feeds, session_options
from ortpy.cli.inputs import gather_feeds, open_session
from ortpy.cli.provenance import (
    Provenance,
    Sighting,
    blame,
    feeds_behind,
    large_values_behind,
    once_each,
    operands,
    trail_from,
)
from ortpy.cli.stepper import open_stepper
from ortpy.cli.terminal import say, say_table, to_json
from ortpy.compiler.graph.ir import Value
from ortpy.options import SessionOptions
from ortpy.session import InferenceSession

SHOWN_AT_EACH_END = 4


def configure(parser: ArgumentParser) -> None:
    add_model_and_feeds(parser)
    parser.add_argument("--all", action="store_true", help="list every node on the way back")


def main(args: Namespace) -> int:
    options = session_options(args)
    session = open_session(args, options)
    report = _investigate(args.model, options, session, gather_feeds(session, args))
    if args.json:
        print(to_json(report))
    else:
        _show(report, args.all)
        _show_past_float16(report["past_float16"], args.all)
    return int(report["problem"] is not None)


def _investigate(
    path: str, options: SessionOptions, session: InferenceSession, feeds: dict[str, Any]
) -> dict[str, Any]:
    with open_stepper(path, options) as stepper:
        arguments = stepper.arguments(feeds)
        provenance = Provenance(stepper.graph, arguments, stepper.float16_values)
        failure = stepper.run(arguments, session._threads, provenance.watch)
        if failure:
            inputs = list(provenance.sightings(failure[0].inputs))
            report = _report(str(failure[1]), trail_from(blame(inputs, empty_too=True)), inputs)
        else:
            report = _check_outputs(session, provenance, stepper.graph.outputs)
    if report["problem"] is None:
        session.run(None, feeds)  # fused steps may still fail, for want of memory for instance
    overflows = provenance.past_float16.items()
    return report | {"past_float16": [{"source": node, "largest": x} for node, x in overflows]}


def _check_outputs(
    session: InferenceSession, provenance: Provenance, values: list[Value]
) -> dict[str, Any]:
    for output, value in zip(session.get_outputs(), values, strict=True):
        for seen in provenance.sightings([value]):
            if not seen.is_finite:
                problem = f"Output '{output.name}' is not finite: {seen.type}, {seen.oddity}"
                return _report(printable(problem), trail_from(seen), [])
    return _report(None, [], [])


def _report(problem: str | None, trail: list[Sighting], inputs: list[Sighting]) -> dict[str, Any]:
    """`inputs` are those of the node that failed."""
    origin = trail[-1] if trail else None
    large = large_values_behind(origin.inputs if origin else inputs)
    involved = feeds_behind([origin] if origin else inputs)
    ends = [seen for seen in (origin, *large[-1:]) if seen and seen.feed]
    suspects = ends or (involved if len(involved) == 1 else [])
    read = operands(origin.source, origin.inputs) if origin else []
    large = [seen for seen in once_each(large) if not origin or seen.source != origin.source]
    return {
        "problem": problem,
        "trail": [_entry(seen) for seen in once_each(trail)],
        "origin": origin and {**_entry(origin), "inputs": [_entry(seen) for seen in read]},
        "large_values": [_entry(seen) for seen in large],
        "feeds_involved": [seen.feed for seen in involved],
        "suspect": {**_entry(suspects[0]), "name": suspects[0].feed} if suspects else None,
    }


def _entry(seen: Sighting) -> dict[str, Any]:
    return {
        "source": seen.source,
        "type": seen.type,
        "oddity": seen.oddity,
        "largest": seen.peak,
        "values": seen.values,
    }


def _show(report: dict[str, Any], in_full: bool) -> None:
    if report["problem"] is None:
        say("No node fails, and every output is finite.")
        return
    say(*report["problem"].split("\n"))
    if origin := report["origin"]:
        _show_trail("Traced back:", report["trail"], in_full)
        if origin["inputs"]:
            _show_trail(f"It arose in {origin['source']}, from:", origin["inputs"], in_full)
    if report["large_values"]:
        _show_trail("The large values come from:", report["large_values"], in_full)
    say("", f"Feeds involved: {', '.join(report['feeds_involved']) or 'none'}")
    if suspect := report["suspect"]:
        say(f"Look at {suspect['source']}: {suspect['type']}, {_state(suspect)}")


def _show_past_float16(entries: list[dict[str, Any]], in_full: bool) -> None:
    if entries:
        title = "Warning: these values pass 65,504, and are infinite once rounded to float16:"
        blank = {"type": "float16", "values": "", "oddity": ""}
        _show_trail(title, [entry | blank for entry in entries], in_full)


def _show_trail(title: str, entries: list[dict[str, Any]], in_full: bool) -> None:
    rows = [("", entry["source"], entry["type"], _state(entry)) for entry in entries]
    hidden = len(rows) - 2 * SHOWN_AT_EACH_END
    if hidden > 1 and not in_full:
        rows[SHOWN_AT_EACH_END:-SHOWN_AT_EACH_END] = [("", f"({hidden} more: --all)", "", "")]
    say("", title)
    say_table(rows)


def _state(entry: dict[str, Any]) -> str:
    return str(entry["values"] or entry["oddity"] or f"magnitudes up to {entry['largest']:.3g}")
