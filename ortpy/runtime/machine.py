"""What this process may use of the machine."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence

CGROUP_ROOT, MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"


def default_threads() -> int:
    """The CPUs in the affinity mask, or fewer if a container's quota would throttle that many."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cpu_quota() if cpus > 1 else math.inf
    return max(1, int(min(cpus, quota + 0.5)))


def usable_memory() -> int:
    """Bytes: the machine's, or fewer if a container would kill a process that took that many."""
    return int(min(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), memory_quota()))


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
        for depth in range(len(names) + 1):
            stem = os.path.join(root, controllers, *names[:depth], controller)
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
