"""The system layer: cores, limits, positioned reads, and where the workers may run."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ortpy.runtime import system

PINNED_CALLER = """
import os, threading, numpy as np, ortpy
from support import build

x = np.ones(1 << 20, "f")
options = ortpy.SessionOptions()
options.intra_op_num_threads = 2
session = ortpy.InferenceSession(build("y = Exp(x)", {"x": x}), options)
everywhere, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))

def call_on(cpus):
    os.sched_setaffinity(0, cpus)
    session.run(None, {"x": x})
    workers = set(os.listdir("/proc/self/task")) - before - {str(threading.get_native_id())}
    return [os.sched_getaffinity(int(worker)) for worker in workers]

one = {min(everywhere)}
seen = []
if SIDE_THREAD:
    thread = threading.Thread(target=lambda: seen.extend(call_on(one)))
    thread.start()
    thread.join()
    assert seen == [everywhere], seen
else:
    assert call_on(one) == [one]
    assert call_on(everywhere) == [everywhere]
"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize("mount", ["cpu,cpuacct", "cpuacct,cpu", "cpu"])
@pytest.mark.parametrize("listed", ["cpu,cpuacct", "cpuacct,cpu"])
def test_a_version_1_quota_is_found_in_any_order(tmp_path, mount, listed):
    quota = {f"{mount}/a/cpu.cfs_quota_us": 300000, f"{mount}/a/cpu.cfs_period_us": 100000}
    write(tmp_path, {**quota, "cgroup": f"4:{listed}:/a"})
    assert system.cpu_quota(str(tmp_path), str(tmp_path / "cgroup")) == 3


def test_hardware_threads_of_a_core_count_once(tmp_path):
    siblings = {0: "0,2", 1: "1,3", 2: "0,2", 3: "1,3"}
    write(tmp_path, {f"cpu{n}/topology/thread_siblings_list": siblings[n] for n in siblings})
    counts = [system.count_cores(cpus, str(tmp_path)) for cpus in ({0, 1, 2, 3}, {0, 2}, {2, 3})]
    assert counts == [2, 1, 2]
    assert system.count_cores({8, 9, 10}, str(tmp_path)) == 3  # nothing is known of these


def test_the_machine_is_described():
    assert 1 <= system.default_threads() <= os.cpu_count()
    assert 1 << 20 < system.peak_memory() < system.usable_memory()


def test_threads_share_a_file(tmp_path):
    content = b"\r\n\x1a" + os.urandom(100_000)  # Windows's text mode would change these
    (tmp_path / "data").write_bytes(content)
    descriptor = system.open_for_reading(str(tmp_path / "data"))

    def read(offset):
        buffer = bytearray(1000)
        return system.read_at(descriptor, memoryview(buffer), offset) and buffer

    offsets = range(0, 99_000, 97)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, offsets)) == [content[at : at + 1000] for at in offsets]
    assert read(len(content) - 999) is False
    os.close(descriptor)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's threads inherit an affinity")
@pytest.mark.parametrize("side_thread", [True, False])
def test_workers_do_not_keep_the_first_callers_affinity(side_thread):
    script = PINNED_CALLER.replace("SIDE_THREAD", str(side_thread))
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
