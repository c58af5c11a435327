"""Runtimes, each in a process of its own, taking turns at one case."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from racing.answers import FLOAT_TOLERANCE, distance
from racing.workloads import Workload

OURS, REFERENCE, OPTIONAL = "ortpy", "onnxruntime", "openvino"
# A slow case stops early, once it has run for this many times its planned length.
PATIENCE = 2


class Case(NamedTuple):
    name: str
    model: Path
    workload: Workload
    tolerance: float = FLOAT_TOLERANCE
    settings: Mapping[str, Any] = {}  # of ortpy's SessionOptions
    is_quantised: bool = False


class Fault(Exception):
    """A runtime raised an error, died, or gave a wrong answer."""


class Runner:
    """Calls the methods of a `Host` in another process, which starts on first use."""

    def __init__(self, runtime: str, threads: int) -> None:
        self.runtime, self.threads = runtime, threads
        self.process: subprocess.Popen[bytes] | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        if self.process is None:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "racing.host", self.runtime, str(self.threads)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=Path(__file__).parents[1],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        try:
            pickle.dump((method, arguments), self.process.stdin)
            self.process.stdin.flush()
            reply = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            self.stop()
            raise Fault(f"{self.runtime}: the process died") from None
        if isinstance(reply, RuntimeError):
            raise Fault(f"{self.runtime}: {reply}")
        return reply

    def stop(self) -> None:
        if self.process is not None:
            with suppress(BrokenPipeError), self.process:
                self.process.kill()
            self.process = None


def lower_quartile(samples: Sequence[float]) -> float:
    """Noise only ever adds time, so this is steadier than the median."""
    return sorted(samples)[len(samples) // 4]


class Race:
    """One case. OpenVINO drops out if it cannot run it; any other fault is raised."""

    def __init__(self, case: Case, runners: Sequence[Runner]) -> None:
        self.case = case
        self.runners = {runner.runtime: runner for runner in runners}
        self.remarks: dict[str, str] = {}
        self.error = 0.0  # of ortpy's answer
        self.exact_answers: tuple[Any, Any] = (None, None)  # after the warm-up, and the last leg

    def load(self) -> dict[str, float]:
        """Loads the model everywhere and checks the answers. Returns the seconds to each."""
        case = self.case
        if case.is_quantised:
            oracle = self.runners[REFERENCE]
            self.exact_answers = oracle.call("exact_answers", case.model, case.workload)
        seconds = self.ask_all("load", case.model, case.workload, dict(case.settings))
        self.check_answers(self.exact_answers[0])
        return {runtime: seconds[runtime] for runtime in self.runners}

    def ask_all(self, method: str, *arguments: Any, first: int = 0) -> dict[str, Any]:
        replies, runners = {}, list(self.runners.values())
        first %= len(runners)
        for runner in runners[first:] + runners[:first]:
            with self._may_drop_out(runner.runtime):
                replies[runner.runtime] = runner.call(method, *arguments)
        return replies

    def check_answers(self, exact: Any) -> None:
        """Given an exact answer, a peer that strays from it is timed all the same."""
        answers = self.ask_all("answer")
        want = answers[REFERENCE] if exact is None else exact
        errors = {runtime: distance(got, want) for runtime, got in answers.items()}
        self.error = errors[OURS]
        for runtime, error in errors.items():
            if error <= self.case.tolerance:
                continue
            if exact is not None and runtime != OURS:
                self.remarks[runtime] = f"{runtime}: off by {error:.2g}"
                continue
            with self._may_drop_out(runtime):
                raise Fault(f"{runtime}: wrong answer, relative error {error:.2g}")

    def run(self, rounds: int, turn: float) -> dict[str, list[list[float]]]:
        """The seconds that each runtime took, by round and leg."""
        legs = self.case.workload.legs
        deadline = time.perf_counter() + PATIENCE * rounds * turn * len(self.runners)
        times: dict[str, list[list[float]]] = {runtime: [] for runtime in self.runners}
        for number in range(rounds):
            if number * legs >= 3 and time.perf_counter() > deadline:
                break
            turns = [self.ask_all("time_leg", leg, turn, first=number + leg) for leg in range(legs)]
            for runtime in self.runners:
                times[runtime].append([seconds[runtime] for seconds in turns])
        self.check_answers(self.exact_answers[1])  # a used session must still be right
        return {runtime: times[runtime] for runtime in self.runners}

    def share_of_peak(self, flops: int, rounds: int, turn: float) -> float:
        """ortpy's best rate over the core's best rate of bare multiply-adds, measured in turns."""
        ours, rate, peak = self.runners[OURS], 0.0, 0.0
        for _ in range(4 * rounds):
            rate = max(rate, flops / ours.call("time_leg", 0, turn / 4) / 1e9)
            peak = max(peak, ours.call("peak_gflops", turn / 4))
        return rate / peak

    @contextmanager
    def _may_drop_out(self, runtime: str) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            if runtime != OPTIONAL:
                raise
            self.remarks[runtime] = str(fault)[:160]
            self.runners.pop(runtime).stop()
