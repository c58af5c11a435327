"""Runs what could crash, hang or leak in an interpreter of its own."""

import os
import signal
import subprocess
import sys

import pytest

TIME_LIMIT_S = 120

# A bug in the compiler is raised as it is, here and in child processes, and not as an ortpy.Fail.
os.environ["ORTPY_STRICT"] = "1"


@pytest.fixture
def scenario(request, tmp_path):
    """Runs a function of the scenarios.py beside the test; it must finish and exit cleanly."""

    def run(name):
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        if "daemon" in name:  # a thread that is ended in the middle of a call frees nothing
            env["LSAN_OPTIONS"] = "detect_leaks=0"
        with subprocess.Popen(
            [sys.executable, str(request.path.with_name("scenarios.py")), name, str(tmp_path)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=env,
            start_new_session=True,
        ) as child:
            try:
                out, err = child.communicate(timeout=TIME_LIMIT_S)
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)
                pytest.fail(f"{name} still running after {TIME_LIMIT_S} s")
        assert child.returncode == 0, f"exit status {child.returncode}\n{err[-2000:]}"
        assert "scenario finished" in out, err[-2000:]
        assert "Traceback" not in err, err[-2000:]

    return run
