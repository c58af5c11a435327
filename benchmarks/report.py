"""Prints Markdown tables, and draws a chart, from results saved with `--results`."""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from racing.answers import PRECISION_TOLERANCES
from racing.results import COLUMNS, PEERS, TITLES, Result, load

GROUPS = {
    "float32": "Float32 models",
    "quantised": "Quantised models",
    "int16": "int16 (the peers stay in float32)",
    "bfloat16": "bfloat16 (onnxruntime stays in float32)",
    "int8": "int8 (the peers stay in float32)",
    "classical": "Classical machine learning",
    "batch": "Batch sizes",
    "padded": "Padded batches",
    "changing-shapes": "A new shape on every call",
    "generation": "128 tokens after a 512-token prompt",
    "decoder": "Decoder on SmolLM2-360M in 4 bits",
    "matmul": "MatMul",
    "conv": "Stacks of convolutions",
    "gather-elements": "GatherElements",
    "cold-start": "Cold start",
    "cached-start": "Start from the cache",
    "memory": "Peak memory",
    "workers": "Memory of four workers, with the cache",
}
CHARTED = ("float32", "quantised")
COLOURS = ("#2563a8", "#e69f3c")


def select(results: Iterable[Result], groups: Iterable[str], threads: int) -> dict[str, Result]:
    """The results by their short names. Of two for one case, the later counts."""
    return {
        result.case.partition("/")[2]: result
        for result in results
        if result.case.partition("/")[0] in groups and result.threads == threads
    }


def thread_text(threads: int) -> str:
    return "1 thread" if threads == 1 else f"{threads} threads"


def table(group: str, by_threads: dict[int, dict[str, Result]]) -> Iterator[str]:
    """For each thread count, ortpy's cost and its ratio to each peer's."""
    names = list(dict.fromkeys(name for chosen in by_threads.values() for name in chosen))
    columns = [["Case", *names]]
    for threads, chosen in by_threads.items():
        titles = [f"ortpy, {thread_text(threads)}", *COLUMNS[-len(PEERS) :], "Of FMA peak", "Error"]
        absent = ["-"] * len(titles)
        rows = [row_of(group, chosen[name]) if name in chosen else absent for name in names]
        columns += [list(cells) for cells in zip(titles, *rows, strict=True)]
    columns = [cells for cells in columns if set(cells[1:]) != {"-"}]
    header, *body = zip(*columns, strict=True)
    for row in (header, ["---"] + ["---:"] * (len(columns) - 1), *body):
        yield f"| {' | '.join(row)} |"


def row_of(group: str, result: Result) -> list[str]:
    cost, *others = result.cells()
    share = f"{result.share_of_peak:.1%}" if result.share_of_peak else "-"
    error = f"{result.error:.2g}" if group in PRECISION_TOLERANCES else "-"
    return [cost, *others[-len(PEERS) :], share, error]


def means(results: Iterable[Result]) -> str:
    ratios = [result.ratios for result in results]
    by_peer = {TITLES[peer]: [one[peer] for one in ratios if peer in one] for peer in PEERS}
    if sum(map(bool, by_peer.values())) == 2:
        by_peer["the better of the two"] = [min(one.values()) for one in ratios]
    parts = [f"{geometric_mean(found):.2f} vs {peer}" for peer, found in by_peer.items() if found]
    return ", ".join(parts)


def markdown(machine: dict[str, Any], results: list[Result]) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    yield f"{machine['cpu']}; {machine['cores']} cores, {machine['isa']}, {machine['system']}."
    yield f"{versions}."
    yield "A ratio is the peer's cost over ortpy's: above 1, ortpy wins."
    for group, title in GROUPS.items():
        by_threads = {n: chosen for n in (1, 2) if (chosen := select(results, [group], n))}
        if by_threads:
            yield from ("", f"### {title}", "", *table(group, by_threads))
        if any(len(chosen) > 1 for chosen in by_threads.values()):
            yield ""
            for threads, chosen in by_threads.items():
                yield f"- Geometric mean, {thread_text(threads)}: {means(chosen.values())}."


def draw_chart(path: Path, machine: dict[str, Any], results: list[Result]) -> None:
    """A pair of bars for each model, rising from a ratio of 1 so that a loss points left."""
    import matplotlib
    from matplotlib.figure import Figure

    panels = {n: chosen for n in (1, 2) if (chosen := select(results, CHARTED, n))}
    if not panels:
        raise SystemExit(f"nothing to chart: the results have no {' or '.join(CHARTED)} model")
    speeds = {
        name: min(one.ratios.values()) for n in (2, 1) for name, one in panels.get(n, {}).items()
    }
    names = sorted(speeds, key=speeds.__getitem__)
    ratios = [
        r for chosen in panels.values() for one in chosen.values() for r in one.ratios.values()
    ]

    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "ortpy"})
    figure = Figure((9, 1.3 + 0.32 * len(names)), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (threads, chosen) in zip(all_axes, panels.items(), strict=True):
        for peer, colour, offset in zip(PEERS[:2], COLOURS, (0.2, -0.2), strict=True):
            bars = {
                names.index(name) + offset: result.ratios[peer]
                for name, result in chosen.items()
                if peer in result.ratios
            }
            if bars:
                lengths = [ratio - 1 for ratio in bars.values()]
                label = f"vs {TITLES[peer]}"
                drawn = axes.barh(list(bars), lengths, 0.38, left=1, color=colour, label=label)
                axes.bar_label(drawn, [f"{r:.2f}" for r in bars.values()], padding=2, fontsize=7)
        axes.axvline(1, color="#333333", linewidth=0.8)
        axes.set_xscale("log")
        axes.set_xticks([], minor=True)
        ticks = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8)
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.set_xlim(min(1, *ratios) / 1.15, max(1, *ratios) * 1.15)
        axes.set_ylim(-0.6, len(names) - 0.4)
        axes.set_yticks(range(len(names)), names)
        axes.set_title(thread_text(threads))
        axes.tick_params(left=False)
        axes.spines[["left", "top", "right"]].set_visible(False)
    figure.legend(
        *all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.suptitle(f"ortpy's speed over each peer's ({machine['cpu']}, {machine['isa']})")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="a later file overrides an earlier")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="where to draw the chart")
    arguments = parser.parse_args()
    machines, runs = zip(*map(load, arguments.files), strict=True)
    if len({(machine["cpu"], machine["isa"]) for machine in machines}) > 1:
        parser.error("the files come from different CPUs or instruction sets")
    results = [result for run in runs for result in run]
    print(*markdown(machines[-1], results), sep="\n")
    if arguments.chart:
        draw_chart(arguments.chart, machines[-1], results)


if __name__ == "__main__":
    main()
