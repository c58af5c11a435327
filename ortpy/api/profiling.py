"""Records every step that a session runs, and writes them as a Chrome trace."""

from __future__ import annotations

import itertools
import json
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ortpy._kernels.dtypes import code_of
from ortpy.api.environment import CPU_PROVIDER
from ortpy.errors import Fail
from ortpy.runtime.files import replacing
from ortpy.runtime.interface import element_name
from ortpy.runtime.labels import Label
from ortpy.runtime.log import WARNING, log

MAX_EVENTS = 1_000_000

Described = list[tuple[np.dtype[Any], tuple[int, ...]]]
# Start, end, thread, and either a name or a step's label, kernel, inputs and outputs.
Event = tuple[int, int, int, str | tuple[Label, str, Described, Described]]

_serial_numbers = itertools.count()


class Profiler:
    """A profile that is never finished is written when its session goes, or at exit."""

    def __init__(self, prefix: str, started: int) -> None:
        now = time.perf_counter_ns()
        self.epoch_ns = time.time_ns() - (now - started)
        self.events: list[Event] = [
            (started, now, threading.get_native_id(), "session_initialization")
        ]
        stamp = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.getpid()}_{next(_serial_numbers)}"
        self.name = f"{prefix}_{stamp}.json"
        self.path = os.path.abspath(self.name)
        self.finalizer = weakref.finalize(self, _write_unasked, self.path, self.events, os.getpid())

    @contextmanager
    def recording_run(self) -> Iterator[Callable[..., None]]:
        events, thread, started = self.events, threading.get_native_id(), time.perf_counter_ns()

        def observe(label: Label, kernel: Any, start: int, end: int, *operands: list[Any]) -> None:
            if len(events) < MAX_EVENTS:
                inputs, outputs = map(_describe, operands)
                events.append((start, end, thread, (label, type(kernel).__name__, inputs, outputs)))

        try:
            yield observe
        finally:
            if len(events) < MAX_EVENTS:
                events.append((started, time.perf_counter_ns(), thread, "model_run"))

    def finish(self) -> str:
        """If this fails, the profile is kept for another attempt."""
        _write(self.path, self.events)
        self.finalizer.detach()
        return self.name


def _describe(values: list[Any]) -> Described:
    return [(value.dtype, value.shape) for value in values if isinstance(value, np.ndarray)]


def _write_unasked(path: str, events: list[Event], owner: int) -> None:
    try:
        if os.getpid() == owner:  # a forked child would overwrite its parent's
            _write(path, events)
    except Fail as error:
        log(WARNING, f"the profile is lost: {error}")


def _write(path: str, events: list[Event]) -> None:
    if len(events) >= MAX_EVENTS:
        log(WARNING, f"the profile holds only the first {MAX_EVENTS:,} events")
    with replacing(path) as file:
        for index, event in enumerate(list(events)):
            file.write(b",\n" if index else b"[\n")
            file.write(json.dumps(_trace_event(event, origin=events[0][0])).encode())
        file.write(b"\n]\n")


def _trace_event(event: Event, origin: int) -> dict[str, Any]:
    start, end, thread, subject = event
    timing = {"ts": (start - origin) / 1000, "dur": (end - start) / 1000}
    common = {"ph": "X", "pid": os.getpid(), "tid": thread, **timing}
    if isinstance(subject, str):
        return {"cat": "Session", "name": subject, **common, "args": {}}
    label, kernel, inputs, outputs = subject
    name = label.origins[0].name if label.origins else label.op
    args = {
        "op_name": label.op.rpartition(".")[2],
        "provider": CPU_PROVIDER,
        "kernel": kernel,
        "nodes": [node.name for node in label.origins],
        "input_type_shape": [{element_name(code_of(t)): shape} for t, shape in inputs],
        "output_type_shape": [{element_name(code_of(t)): shape} for t, shape in outputs],
    }
    return {"cat": "Node", "name": f"{name}_kernel_time", **common, "args": args}
