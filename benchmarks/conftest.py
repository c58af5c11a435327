"""The options, the fixtures that run a race and judge it, and the table at the end."""

import os
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest

from racing import results
from racing.floors import Floors
from racing.race import OPTIONAL, OURS, REFERENCE, Case, Race, Runner, lower_quartile
from racing.results import Result
from reference_models import Unavailable, obtain

RESULTS = pytest.StashKey[list[Result]]()
FLOORS = pytest.StashKey[Floors]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ortpy benchmarks").addoption
    add("--rounds", type=int, default=9, help="turns that each runtime takes at a case")
    add("--turn", type=float, default=0.03, metavar="SECONDS", help="least length of a turn")
    add("--no-openvino", action="store_true", help="race onnxruntime alone")
    add("--results", type=Path, metavar="FILE", help="save the results as JSON")
    add("--record-floors", action="store_true", help="rewrite floors.toml from this run")


class Replay:
    """A clock that shows pytest-benchmark the times that were taken in ortpy's process."""

    now = 0.0

    @classmethod
    def read(cls) -> float:
        return cls.now

    @classmethod
    def advance(cls, times: Iterator[float]) -> None:
        cls.now += next(times)


def pytest_itemcollected(item: pytest.Item) -> None:
    item.add_marker(pytest.mark.benchmark(timer=Replay.read))


@pytest.fixture(scope="session")
def runtimes(pytestconfig: pytest.Config) -> list[str]:
    with_openvino = find_spec(OPTIONAL) and not pytestconfig.option.no_openvino
    return [OURS, REFERENCE, OPTIONAL] if with_openvino else [OURS, REFERENCE]


@pytest.fixture(scope="session", params=[1, 2], ids=["one_thread", "two_threads"])
def runners(request: pytest.FixtureRequest, runtimes: list[str]) -> Iterator[list[Runner]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if request.param > (cores or 1):
        pytest.skip(f"needs {request.param} cores")
    runners = [Runner(runtime, request.param) for runtime in runtimes]
    yield runners
    for runner in runners:
        runner.stop()


@pytest.fixture(scope="session")
def floors(pytestconfig: pytest.Config) -> Floors:
    floors = Floors(Path(__file__).with_name("floors.toml"), results.describe_machine())
    pytestconfig.stash[FLOORS] = floors
    return floors


@pytest.fixture
def folder(name: str) -> Path:
    """The folder of the reference model that the test's `name` parameter names."""
    try:
        return obtain(name)
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture
def judge(benchmark: Any, floors: Floors, pytestconfig: pytest.Config) -> Callable[..., None]:
    """`judge(our_times, *results)` reports the results, and fails if one is below its floor."""

    def judge(our_times: Sequence[float], *outcomes: Result) -> None:
        pytestconfig.stash.setdefault(RESULTS, []).extend(outcomes)
        benchmark.group = outcomes[0].case.partition("/")[0]
        benchmark.extra_info.update({outcome.case: outcome.ratios for outcome in outcomes})
        benchmark.pedantic(Replay.advance, (iter(our_times),), rounds=len(our_times))
        breaches = [f"{one.case}: {text}" for one in outcomes for text in floors.breaches(one)]
        if breaches and not pytestconfig.option.record_floors:
            pytest.fail("\n".join(breaches), pytrace=False)

    return judge


@pytest.fixture
def race(
    runners: list[Runner], judge: Callable[..., None], pytestconfig: pytest.Config
) -> Iterator[Callable[..., None]]:
    """`race(case)` checks, times and judges it. Given `flops`, it is held to the FMA peak too."""
    rounds, turn = pytestconfig.option.rounds, pytestconfig.option.turn

    def run(case: Case, flops: int = 0) -> None:
        race = Race(case, runners)
        race.load()
        times = race.run(rounds, turn)
        costs = {
            runtime: sum(map(lower_quartile, zip(*by_round, strict=True)))
            for runtime, by_round in times.items()
        }
        threads = runners[0].threads
        result = Result(case.name, threads, costs, error=race.error, remarks=race.remarks)
        if flops and threads == 1:
            result.share_of_peak = race.share_of_peak(flops, rounds, turn)
        judge([sum(legs) for legs in times[OURS]], result)

    yield run
    for runner in runners:
        if runner.process is not None:
            runner.call("unload")


def pytest_sessionfinish(session: pytest.Session) -> None:
    config = session.config
    if outcomes := config.stash.get(RESULTS, []):
        if config.option.results:
            results.save(config.option.results, config.stash[FLOORS].machine, outcomes)
        if config.option.record_floors:
            config.stash[FLOORS].record(outcomes)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if not (outcomes := config.stash.get(RESULTS, [])):
        return
    floors = config.stash[FLOORS]
    rows, remarks = [["case", "threads", *results.COLUMNS]], [""]
    for result in sorted(outcomes, key=lambda result: (result.threads, result.case)):
        notes = [] if config.option.record_floors else floors.breaches(result)
        if result.share_of_peak is not None and not notes:
            notes.append(f"{result.share_of_peak:.1%} of the FMA peak")
        rows.append([result.case, str(result.threads), *result.cells()])
        remarks.append("; ".join([*notes, *(text[:50] for text in result.remarks.values())]))

    filled = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    rows = list(map(list, zip(*filled, strict=True)))
    terminalreporter.section(f"{floors.machine['cpu']}, {floors.machine['isa']}")
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for (name, *cells), remark in zip(rows, remarks, strict=True):
        line = "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths), remark])
        terminalreporter.line(line.rstrip())
    terminalreporter.line("A ratio is the peer's cost over ortpy's: above 1, ortpy wins.")
    if config.option.record_floors:
        terminalreporter.line(f"Recorded new floors in {floors.path}.")
    elif not floors.same_cpu:
        terminalreporter.line("The floors come from another CPU or instruction set: relaxed here.")
