"""A model, not a measurement, of the speed-up that ortpy's split of the work allows on many cores.

    python benchmarks/scaling.py resnet50 vit-base --threads 8 16 64 --steps 5

A session is made for that many threads, and so cuts each step into the tasks that it would there.
The tasks run one after another on this core, and each is timed. The model deals them out as the
pool does, and adds what is outside any task, and a fixed cost for each job. It knows nothing of
memory bandwidth, of data in another core's cache, or of clocks that drop under load.
"""

import argparse
import heapq
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ortpy
from ortpy._kernels.runtime.core import time_tasks
from reference_models import obtain, read_feed

JOB_NANOSECONDS = 2000  # assumed, for handing a job out and seeing it finished


class Step(NamedTuple):
    name: str
    serial: int  # nanoseconds outside any task
    jobs: list[list[int]]  # the nanoseconds of each task

    def duration(self, threads: int) -> int:
        return self.serial + sum(makespan(job, threads) + JOB_NANOSECONDS for job in self.jobs)

    def work(self) -> int:
        return self.serial + sum(map(sum, self.jobs))


def makespan(tasks: Sequence[int], threads: int) -> int:
    """Each thread starts on a lane of its own, and then steals from the far end of others."""
    seats = min(threads, len(tasks))
    starts = [len(tasks) * seat // seats for seat in range(seats + 1)]
    lanes = [deque(tasks[starts[seat] : starts[seat + 1]]) for seat in range(seats)]
    free, end = [(0, seat) for seat in range(seats)], 0
    while free:
        end, seat = heapq.heappop(free)
        turns = (turn for turn in range(seats) if not seat or turn <= 4 or turn.bit_count() == 1)
        if lane := next(filter(None, (lanes[(seat + turn) % seats] for turn in turns)), None):
            heapq.heappush(
                free, (end + (lane.popleft() if lane is lanes[seat] else lane.pop()), seat)
            )
    return end


def timed_steps(session: ortpy.InferenceSession, feed: dict[str, Any]) -> list[Step]:
    steps, jobs = list[Step](), list[tuple[list[int], int]]()
    innermost_end = 0

    def observe(label: Any, kernel: Any, start: int, end: int, inputs: Any, outputs: Any) -> None:
        nonlocal innermost_end
        if start >= innermost_end:  # otherwise the steps of its subgraph have been counted
            shapes = " ".join(str(list(x.shape)) for x in outputs if isinstance(x, np.ndarray))
            serial = end - start - sum(elapsed for _, elapsed in jobs)
            steps.append(Step(f"{label.op} {shapes}", serial, [tasks for tasks, _ in jobs]))
        jobs.clear()
        innermost_end = end

    program, arguments = session._prepare(feed)
    time_tasks(jobs)
    try:
        program.run(arguments, session._threads, observer=observe)
    finally:
        time_tasks(None)
    return steps


def measure(model: Path | bytes, feed: dict[str, Any], threads: int, rounds: int = 5) -> list[Step]:
    """The least time that each task took in any round."""
    options = ortpy.SessionOptions()
    options.intra_op_num_threads = threads
    session = ortpy.InferenceSession(model, options)
    return [
        Step(
            runs[0].name,
            min(run.serial for run in runs),
            [np.min(job, axis=0).tolist() for job in zip(*(r.jobs for r in runs), strict=True)],
        )
        for runs in zip(*(timed_steps(session, feed) for _ in range(rounds)), strict=True)
    ]


def speed_up(alone: Sequence[Step], shared: Sequence[Step], threads: int) -> float:
    return sum(step.work() for step in alone) / sum(step.duration(threads) for step in shared)


def print_slowest(steps: Sequence[Step], threads: int, count: int) -> None:
    """The kinds of step that leave the threads idle for longest."""
    idle, total = Counter[str](), sum(step.duration(threads) for step in steps)
    for step in steps:
        idle[step.name] += step.duration(threads) - step.work() // threads
    for name, nanoseconds in idle.most_common(count):
        alike = [step for step in steps if step.name == name]
        worst = max(alike, key=lambda step: step.duration(threads))
        print(
            f"    {nanoseconds / total:4.0%} idle in {len(alike)} x {name}: at worst "
            f"{worst.duration(threads) / 1000:.0f} us, {worst.serial / 1000:.0f} us of it serial, "
            f"tasks {[len(job) for job in worst.jobs][:6]}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 16, 64])
    parser.add_argument("--steps", type=int, default=0, help="list this many that hold it back")
    args = parser.parse_args()
    for name in args.models:
        model, feed = obtain(name) / "model.onnx", read_feed(obtain(name))
        alone = measure(model, feed, 1)
        for threads in args.threads:
            shared = measure(model, feed, threads)
            more = sum(step.work() for step in shared) / sum(step.work() for step in alone)
            print(
                f"{name}, {threads} threads: {speed_up(alone, shared, threads):.1f}x modelled, "
                f"with {more:.2f} times the work"
            )
            print_slowest(shared, threads, args.steps)


if __name__ == "__main__":
    main()
