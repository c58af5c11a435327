"""Times single operators beside onnxruntime on one thread, and lists those over twice as slow.

The exit status is 1 if they are more than 2% of the cases, or if any answer differs.
"""

import argparse
import os
import re
import sys
import time
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import onnxruntime
from sweeping.case import Array, Case
from sweeping.families import FAMILIES

import ortpy

SLOW = 2.0
ALLOWED_SHARE = 0.02
TOLERANCES = {"float16": 1e-2, "float32": 2e-4, "float64": 1e-6}  # of the largest value


class Timing(NamedTuple):
    ours: float
    theirs: float
    agrees: bool


def open_session(runtime: Any, model: bytes) -> Any:
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return runtime.InferenceSession(model, options)


def best_time(session: Any, feeds: dict[str, Array], seconds: float) -> float:
    times: list[float] = []
    while len(times) < 2 or (sum(times) < seconds and len(times) < 50):
        start = time.process_time()
        session.run(None, feeds)
        times.append(time.process_time() - start)
    return min(times)


def agrees(got: Array, want: Array) -> bool:
    if got.shape != want.shape or got.dtype != want.dtype:
        return False
    if np.array_equal(got, want):
        return True
    share, got, want = TOLERANCES.get(want.dtype.name), got.astype(float), want.astype(float)
    if share is None:  # an integer that was rounded from a float may fall either way
        return bool(abs(got - want).max() <= 1)
    largest = abs(want[np.isfinite(want)]).max(initial=1e-3)
    return np.allclose(got, want, rtol=0, atol=share * largest, equal_nan=True)


def measure(case: Case, seconds: float) -> Timing | None:
    """None if onnxruntime cannot run the case."""
    feeds = case.feeds()
    for model in case.models():
        try:
            peer = open_session(onnxruntime, model)
            wanted = peer.run(None, feeds)
            break
        except Exception:  # its errors share no narrower base
            continue
    else:
        return None
    session = open_session(ortpy, model)
    same = all(map(agrees, session.run(None, feeds), wanted))
    ours, theirs = best_time(session, feeds, seconds), best_time(peer, feeds, seconds)
    if ours > theirs:  # worth a closer look
        ours = min(ours, best_time(session, feeds, 2 * seconds))
        theirs = min(theirs, best_time(peer, feeds, 2 * seconds))
    return Timing(ours, theirs, same)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"any of {', '.join(FAMILIES)}")
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases that match")
    parser.add_argument("--above", type=float, default=SLOW, help="the least ratio to list")
    parser.add_argument("--seconds", type=float, default=0.001, help="to time a runtime on a case")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)

    print(f"{'ratio':>6}{'ortpy us':>10}{'onnxruntime us':>16}  case")
    total = slow = wrong = 0
    for family in arguments.families or FAMILIES:
        ratios = []
        for case in FAMILIES[family]():
            if re.search(arguments.k, str(case)) and (timing := measure(case, arguments.seconds)):
                ratios.append(timing.ours / timing.theirs)
                wrong += not timing.agrees
                if ratios[-1] > arguments.above or not timing.agrees:
                    figures = (
                        f"{ratios[-1]:6.1f}{timing.ours * 1e6:10.0f}{timing.theirs * 1e6:16.0f}"
                    )
                    print(f"{figures}  {case}{'' if timing.agrees else ': other answer'}")
        if ratios:
            count = sum(ratio > SLOW for ratio in ratios)
            total, slow = total + len(ratios), slow + count
            print(
                f"{family}: {count} of {len(ratios)} slow, median {np.median(ratios):.2f}",
                flush=True,
            )
    print(f"{slow} of {total} cases take over twice onnxruntime's time; {wrong} answers differ")
    return int(slow > ALLOWED_SHARE * total or wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
