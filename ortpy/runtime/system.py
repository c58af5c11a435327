"""All that ortpy's Python asks of the operating system beyond what is the same everywhere.

kernels/native/system.h is its counterpart in C.
"""

from __future__ import annotations

import math
import os
import sys
from _thread import allocate_lock
from collections.abc import Callable, Iterator, Sequence

from ortpy._kernels.runtime import core
from ortpy._kernels.runtime.core import peak_memory as peak_memory
from ortpy._kernels.runtime.program import adopt_main_thread

CGROUP_ROOT, MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"
CPU_ROOT = "/sys/devices/system/cpu"
LONGEST_READ = 1 << 30  # systems read at most 2 GB in one call

Hook = Callable[[], object]


# Files and processes

if sys.platform == "win32":
    _seeking = allocate_lock()

    def open_for_reading(path: str) -> int:
        return os.open(path, os.O_RDONLY | os.O_BINARY)

    def _read_some(descriptor: int, buffer: memoryview, offset: int) -> int:
        with _seeking, open(descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer) or 0

    def after_fork(in_child: Hook) -> None:
        """Windows starts processes afresh."""

    def around_fork(before: Hook, in_parent: Hook, in_child: Hook) -> None:
        pass

else:

    def open_for_reading(path: str) -> int:
        """A descriptor, at once even for a pipe that nobody writes to."""
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def _read_some(descriptor: int, buffer: memoryview, offset: int) -> int:
        return os.preadv(descriptor, [buffer], offset)

    def after_fork(in_child: Hook) -> None:
        os.register_at_fork(after_in_child=in_child)

    def around_fork(before: Hook, in_parent: Hook, in_child: Hook) -> None:
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> bool:
    """Fills a buffer of bytes, or returns False if the file ends first. Safe across threads."""
    while buffer and (count := _read_some(descriptor, buffer[:LONGEST_READ], offset)):
        buffer, offset = buffer[count:], offset + count
    return not buffer


after_fork(adopt_main_thread)


# What this process may use


def default_threads() -> int:
    """The physical cores that it may run on, or fewer if a container would throttle that many."""
    if sys.platform == "linux":
        cores = count_cores(os.sched_getaffinity(0))
    else:
        cores = core.physical_cores() or os.cpu_count() or 1
    quota = cpu_quota() if cores > 1 else math.inf
    return max(1, int(min(cores, quota + 0.5)))


def threads_for(requested: int) -> int:
    """A session's threads. The pool learns how many cores all sessions have between them."""
    if requested == 1:
        return 1
    core.share_cores(cores := default_threads())
    return requested if requested > 0 else cores


def count_cores(cpus: set[int], root: str = CPU_ROOT) -> int:
    """Two hardware threads of a core share its multipliers, so a second thread only costs."""
    lists = (_read(f"{root}/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus)
    return len(set(lists))


def usable_memory() -> int:
    """Bytes: the machine's, or fewer if a container would kill a process that took that many."""
    return int(min(core.physical_memory(), memory_quota()))


def cpu_quota(root: str = CGROUP_ROOT, membership: str = MEMBERSHIP) -> float:
    """The tightest limit, in CPUs, of this process's control groups and those above them."""
    limits = _limits("cpu", ("max",), ("cfs_quota_us", "cfs_period_us"), root, membership)
    return min((pair[0] / pair[1] for pair in limits if len(pair) == 2), default=math.inf)


def memory_quota(root: str = CGROUP_ROOT, membership: str = MEMBERSHIP) -> float:
    limits = _limits("memory", ("max",), ("limit_in_bytes",), root, membership)
    return min((numbers[0] for numbers in limits), default=math.inf)


def _limits(
    controller: str, files: Sequence[str], v1_files: Sequence[str], root: str, membership: str
) -> Iterator[list[int]]:
    """The numbers in a controller's files, for each group in which they set a limit."""
    for line in _read(membership).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        names = [name for name in group.split("/") if name]
        # A version 1 mount may list its controllers in another order than the process does.
        mounts = {controllers, ",".join(reversed(controllers.split(","))), controller}
        for mount in mounts if controllers else [""]:
            for depth in range(len(names) + 1):
                stem = os.path.join(root, mount, *names[:depth], controller)
                texts = [_read(f"{stem}.{file}") for file in (v1_files if controllers else files)]
                words = " ".join(texts).split()
                if words and all(word.isdigit() and int(word) for word in words):
                    yield [int(word) for word in words]


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
