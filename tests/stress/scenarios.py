"""Programs that could crash, hang or leak. Usage: python scenarios.py NAME WORKING_FOLDER."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from support import assert_same, build, i64, load, rand
from support.messages import assert_mentions, error_of

import ortpy

CHILD_LIMIT_S = 30
W = rand(256, 256) / 16
KEPT = {}


def dense(w=W):
    x = rand(1, len(w))
    return build("t = MatMul(x, w)  y = Relu(t)", {"x": x}, consts={"w": w}, dynamic=True)


def verify(session, rows=128, seed=0):
    x = rand(rows, 256, seed=seed)
    # einsum keeps the threads of numpy's BLAS out of the fork and exit scenarios.
    assert_same(session.run(None, {"x": x})[0], np.maximum(np.einsum("ij,jk->ik", x, W), 0))


def resident_mb():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def integer_mod_by_zero():
    feeds = {"a": i64([7, 8, 9]), "b": i64([2, 0, 4])}
    session = load(build("[bucket] y = Mod(a, b)", feeds))
    assert_mentions(error_of(lambda: session.run(None, feeds)), "bucket", "zero")


def session_outlives_options_and_model_bytes():
    options, data = ortpy.SessionOptions(), dense().SerializeToString()
    session, size = ortpy.InferenceSession(data, options), len(data)
    del options, data
    gc.collect()
    KEPT["filler"] = [b"\x7f" * size for _ in range(32)]
    verify(session)


def results_outlive_the_session():
    x, session = rand(64, 256), load(dense())
    (y,) = session.run(None, {"x": x})
    del session
    gc.collect()
    for seed in range(3):
        verify(load(dense()), 64, seed + 1)
    assert_same(y, np.maximum(x @ W, 0))


def session_in_a_reference_cycle_at_exit():
    class Voice:
        shared = load(dense(), threads=2)

        def __init__(self):
            self.session = load(dense(), threads=2)
            self.callback = self.speak

        def speak(self):
            verify(self.session)
            verify(self.shared)

    KEPT["voice"] = Voice()
    KEPT["voice"].callback()


def daemon_thread_running_at_exit():
    session, feeds, started = load(dense(), threads=2), {"x": rand(128, 256)}, threading.Event()
    verify(session)

    def serve():
        while True:
            session.run(None, feeds)
            started.set()

    threading.Thread(target=serve, daemon=True).start()
    assert started.wait(CHILD_LIMIT_S)


def threads_share_a_session():
    session = load(dense(), threads=2)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda job: verify(session, 1 + job % 23, job), range(240)))


def pickle_round_trip():
    session = load(dense())
    verify(pickle.loads(pickle.dumps(session)))
    verify(session)


def forked_child_runs_and_exits():
    session = load(dense(), threads=4)
    verify(session)
    pid = os.fork()
    if pid == 0:
        signal.alarm(CHILD_LIMIT_S)
        verify(session, seed=1)
        sys.exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status == 0, f"the child ended with status {status}"
    verify(session, seed=2)


def pool_job(seed):
    verify(KEPT["session"], seed=seed)
    return seed


def fork_pool_uses_parent_session():
    KEPT["session"] = load(dense(), threads=2)
    verify(KEPT["session"])
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(pool_job, range(6)).get(CHILD_LIMIT_S) == list(range(6))


def memory_with_changing_shapes():
    session, x = load(dense(), threads=1), rand(900, 256)
    for _ in range(3):
        verify(session, 900)
    before = resident_mb()
    for rows in range(400, 900):
        assert session.run(None, {"x": x[:rows]})[0].shape == (rows, 256)
    growth = resident_mb() - before
    assert growth < 48, f"grew by {growth:.0f} MB over 500 input shapes"


def memory_with_many_sessions():
    model, feeds = dense(rand(1024, 1024)), {"x": rand(2, 1024)}

    def cycle(times):
        for _ in range(times):
            assert load(model, threads=2).run(None, feeds)[0].shape == (2, 1024)
            gc.collect()

    cycle(5)
    before = resident_mb()
    cycle(30)
    growth = resident_mb() - before
    assert growth < 48, f"grew by {growth:.0f} MB over 30 discarded sessions of 4 MB each"


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    globals()[sys.argv[1]]()
    print("scenario finished", flush=True)
