"""With a warm cache: the time to the first answer, and the memory of several workers."""

import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from racing.race import OURS, REFERENCE, Case, Race, Runner
from racing.results import Result
from racing.workloads import Calls
from reference_models import read_feed

WORKERS = 4


@pytest.mark.parametrize(
    "name", ["squeezenet", "resnet50", "minilm", "piper", "silero-vad", "smollm2"]
)
def test_cached_start_and_workers(
    judge: Callable[..., None], folder: Path, tmp_path: Path, name: str
) -> None:
    settings = {"cache_dir": str(tmp_path)}
    case = Case(name, folder / "model.onnx", Calls(read_feed(folder)), settings=settings)
    pairs = [[Runner(OURS, threads=1), Runner(REFERENCE, threads=1)] for _ in range(1 + WORKERS)]
    races = [Race(case, pair) for pair in pairs]
    try:
        races[0].load()  # fills the cache
        for runner in pairs[0]:
            runner.stop()
        starts = [race.load() for race in races[1:]]
        least = {runtime: min(start[runtime] for start in starts) for runtime in starts[0]}
        results = [Result(f"cached-start/{name}", 1, least, error=races[-1].error)]
        if sys.platform == "linux":
            shares = [race.ask_all("proportional_bytes") for race in races[1:]]
            held = {runtime: sum(share[runtime] for share in shares) for runtime in least}
            results.append(Result(f"workers/{name}", 1, held, "bytes", races[-1].error))
    finally:
        for runner in (runner for pair in pairs for runner in pair):
            runner.stop()
    judge([start[OURS] for start in starts], *results)
