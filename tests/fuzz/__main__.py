"""Runs mutants in child processes. Each must give a result or an ortpy exception."""

import argparse
import faulthandler
import gc
import mmap
import os
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np

import ortpy
from fuzz.entries import load_past_a_damaged_entry
from fuzz.mutations import DATA_FILE, Mutant
from fuzz.seeds import read_seeds
from ortpy.compiler.opdef.registry import import_all_operators

IS_SANITIZED = "ASAN_OPTIONS" in os.environ
MEMORY_LIMIT = 16 << 20
ADDRESS_SPACE = 1 << 30  # beyond what the process has when it starts to fuzz
PATIENCE_S = 0.1  # of CPU time, before a run is told to terminate: a mutant may loop for ever
HANG_S = 60 if IS_SANITIZED else 10  # of CPU time
DEADLOCK_S = 300
OUTCOMES = ("answered", "refused at load", "refused in the run", "findings")
NEXT = len(OUTCOMES)  # a worker's counters are followed by the index of its next mutant


def attempt(mutant, folder):
    options, stop = ortpy.SessionOptions(), ortpy.RunOptions()
    options.memory_limit, options.log_severity_level = MEMORY_LIMIT, 4
    options.intra_op_num_threads = mutant.pick([1] * 15 + [3])
    options.graph_optimization_level = ortpy.GraphOptimizationLevel(mutant.pick([0, 99, 99, 99]))
    options.precision = mutant.pick(["float32"] * 12 + ["bfloat16", "int16", "int8"])
    options.use_deterministic_compute = mutant.rng.random() < 0.1
    options.skip_padding = mutant.rng.random() < 0.3
    source = mutant.data
    if mutant.external_data is not None:
        (folder / DATA_FILE).write_bytes(mutant.external_data)
        (source := folder / "model.onnx").write_bytes(mutant.data)
    try:
        session = ortpy.InferenceSession(source, options)
    except ortpy.Fail:
        return "refused at load"
    if mutant.rng.random() < 0.1:
        session = load_past_a_damaged_entry(mutant, source, options, folder / "cache")
    signal.signal(signal.SIGVTALRM, lambda *_: setattr(stop, "terminate", True))
    signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE_S)
    try:
        session.run(None, mutant.feeds, stop)
    except ortpy.Fail:
        return "refused in the run"
    return "answered"


def report(groups, args, index, fault):
    mutant = Mutant(groups, f"{args.seed}/{index}")
    operators = " ".join(dict.fromkeys(str(node.op_type) for node in mutant.model.graph.node))
    print(f"mutant {index} ({operators[:100]}; {', '.join(mutant.history)}): {fault}", flush=True)


def cap_memory():
    if sys.platform == "linux" and not IS_SANITIZED:  # the sanitizer reserves terabytes
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (mapped + ADDRESS_SPACE,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def work(groups, args, counters, folder):
    cap_memory()
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    while (index := int(counters[NEXT])) < args.first + args.count:
        signal.setitimer(signal.ITIMER_PROF, HANG_S)
        signal.alarm(DEADLOCK_S)
        mutant = Mutant(groups, f"{args.seed}/{index}")
        if args.show:
            print(mutant.model, mutant.feeds, flush=True)
        try:
            outcome = attempt(mutant, folder)
        except Exception:
            report(groups, args, index, traceback.format_exc(limit=-2, chain=False))
            outcome = "findings"
        counters[OUTCOMES.index(outcome)] += 1
        counters[NEXT] += args.jobs
    for timer in (signal.ITIMER_PROF, signal.ITIMER_VIRTUAL, signal.ITIMER_REAL):
        signal.setitimer(timer, 0)


def supervise(groups, args, root):
    """A worker that dies is replaced by one that carries on after the mutant that killed it."""
    shared = mmap.mmap(-1, args.jobs * (NEXT + 1) * 8)
    counters = np.frombuffer(shared, np.int64).reshape(args.jobs, -1)
    counters[:, NEXT] = args.first + np.arange(args.jobs)
    running, waiting = {}, list(range(args.jobs))
    while running or waiting:
        while waiting:
            job = waiting.pop()
            if (pid := os.fork()) == 0:
                work(groups, args, counters[job], Path(tempfile.mkdtemp(dir=root)))
                return None
            running[pid] = job
        pid, status = os.wait()
        job, code = running.pop(pid), os.waitstatus_to_exitcode(status)
        if code:
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            report(groups, args, counters[job, NEXT], cause.replace("SIGPROF", "hang"))
            counters[job, OUTCOMES.index("findings")] += 1
            counters[job, NEXT] += args.jobs
            if counters[job, NEXT] < args.first + args.count:
                waiting.append(job)
    return dict(zip(OUTCOMES, counters.sum(0).tolist(), strict=False))


def main():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=200_000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first mutant")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--recorded", type=Path, help="a file of seeds: see seeds.py")
    parser.add_argument("--show", action="store_true", help="print each mutant")
    args = parser.parse_args()

    warnings.simplefilter("ignore")
    groups = read_seeds(args.recorded)
    import_all_operators()
    gc.freeze()
    root = tempfile.mkdtemp()
    if (totals := supervise(groups, args, root)) is None:
        return 0  # a worker, which leaves by the ordinary way so that leaks are looked for
    shutil.rmtree(root)
    print(", ".join(f"{count:,} {outcome}" for outcome, count in totals.items()))
    return int(totals["findings"] > 0)


if __name__ == "__main__":
    sys.exit(main())
