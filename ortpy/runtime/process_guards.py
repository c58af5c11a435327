"""What loading a model does to the process: it pauses the collector, and makes a fork wait."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ortpy.runtime.system import around_fork

FORK_PATIENCE_S = 10  # in case the load is itself waiting for the thread that forks

_gate = threading.RLock()
_loads: set[threading.RLock] = set()  # each is held by a load that is under way


@contextmanager
def collector_paused() -> Iterator[None]:
    """The graph is a web of cycles that the collector would search again and again as it grows.

    Paused, it leaves the whole graph in its youngest generation, which one quick collection frees.
    """
    # A load that finds it off leaves it alone: the load that turned it off may end at any moment.
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
        gc.collect(0)
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def forks_delayed() -> Iterator[None]:
    """A child forked during a load would inherit the paused collector and half-imported modules."""
    with (load := threading.RLock()):
        with _gate:
            _loads.add(load)
        try:
            yield
        finally:
            _loads.discard(load)


def _await_loads() -> None:
    _gate.acquire()
    for load in list(_loads):
        if load.acquire(timeout=FORK_PATIENCE_S):
            load.release()


def _forget_loads() -> None:
    _loads.clear()
    _gate.release()


around_fork(before=_await_loads, in_parent=_gate.release, in_child=_forget_loads)
