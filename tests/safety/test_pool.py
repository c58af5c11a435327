"""The thread pool and the arena under ThreadSanitizer."""

import os
import shlex
import subprocess
from pathlib import Path

NATIVE = Path(__file__).parents[2] / "kernels" / "native"
SOURCES = [
    Path(__file__).with_name("pool_harness.c"),
    *(NATIVE / f"{name}.c" for name in ("threads", "arena", "system_posix")),
]


def run_harness(folder, *flags):
    # Under `make test-debug` AddressSanitizer is preloaded, and the two exclude each other.
    env = {"PATH": os.environ["PATH"], "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"}
    compiler, program = shlex.split(os.environ.get("CC", "cc"))[-1], folder / "harness"
    flags = ["-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{NATIVE}", *flags]
    subprocess.run([compiler, *flags, *SOURCES, "-o", program], env=env, check=True)
    return subprocess.run([program], env=env, capture_output=True, text=True, timeout=300)


def test_no_race(tmp_path):
    done = run_harness(tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "finished\n", "")


def test_a_race_would_be_seen(tmp_path):
    assert "data race" in run_harness(tmp_path, "-DPLANT_A_RACE").stderr
