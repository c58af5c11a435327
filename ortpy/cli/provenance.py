"""Notes, for each tensor of a run, what is odd about it and which input made it so."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ortpy.cli.terminal import describe
from ortpy.compiler.graph.ir import Graph, Node, Value

SHOWN_VALUES = 8
LARGE = 10.0
LARGEST_FLOAT16 = 65504.0
SHAPE_READERS = frozenset({"Shape", "Size"})


class Sighting:
    """A value as one execution of its node left it. Without a node, it is a feed or a constant."""

    def __init__(
        self, value: Any, source: str, node: Node | None = None, inputs: Sequence[Sighting] = ()
    ) -> None:
        self.source, self.node, self.inputs = source, node, inputs
        self.feed = ""
        self.type, self.values = describe(value), ""
        self.nans = self.infinities = 0
        self.peak = 0.0  # the largest finite magnitude
        self.is_empty = isinstance(value, np.ndarray) and value.size == 0
        self.is_float = False
        self.cause: Sighting | None = None
        # Finite itself, but computed from a NaN or an infinity that became an integer.
        self.is_tainted = False
        for array in value if isinstance(value, list) else [value]:
            if isinstance(array, np.ndarray) and array.size and not array.dtype.hasobject:
                self._survey(array)
        if isinstance(value, np.ndarray) and 0 < value.size <= SHOWN_VALUES:
            items = value.ravel().tolist()
            self.values = (
                f"[{', '.join(f'{x:.6g}' if type(x) is float else repr(x) for x in items)}]"
            )

    def _survey(self, array: Any) -> None:
        self.is_float = "float" in array.dtype.name or array.dtype.kind == "c"
        sizes = np.abs(array if array.dtype.kind in "fc" else array.astype(np.float64)).ravel()
        if not np.isfinite(peak := sizes.max()):
            self.nans += int(np.isnan(sizes).sum())
            self.infinities += int(np.isinf(sizes).sum())
            peak = sizes[np.isfinite(sizes)].max(initial=0)
        self.peak = max(self.peak, float(peak))

    @property
    def is_finite(self) -> bool:
        return not (self.nans or self.infinities)

    @property
    def oddity(self) -> str:
        counts = (("NaN", self.nans), ("infinite", self.infinities))
        return "empty" if self.is_empty else ", ".join(f"{n} {what}" for what, n in counts if n)


def blame(inputs: Sequence[Sighting], *, empty_too: bool) -> Sighting | None:
    """The input that is likeliest to be at fault. Models use infinite constants on purpose."""
    suspects = [x for x in inputs if x.nans] + [x for x in inputs if x.is_tainted]
    suspects += [x for x in inputs if x.infinities and (x.node or x.feed)]
    suspects += [x for x in inputs if x.infinities or (empty_too and x.is_empty)]
    return suspects[0] if suspects else None


class Provenance:
    def __init__(self, graph: Graph, arguments: list[Any], float16: Collection[Value]) -> None:
        self.float16 = float16
        self.past_float16: dict[str, float] = {}  # by node, the largest magnitude that it gave
        self.latest: dict[Value, Sighting] = {}
        for value, argument in zip(graph.inputs, arguments, strict=True):
            self.latest[value] = Sighting(argument, f"feed '{value.name}'")
            self.latest[value].feed = value.name
        # What the inputs of subgraphs stand for.
        self.captured: dict[Value, Value] = {}
        self.carried: dict[Value, list[Value]] = {}
        for node in graph.walk():
            for body in node.graphs:
                own, first = len(body.inputs) - node.captured, len(node.inputs) - node.captured
                self.captured.update(zip(body.inputs[own:], node.inputs[first:], strict=True))
                self.carried.update(
                    dict.fromkeys(body.inputs[:own], node.inputs[:first] + body.outputs)
                )

    def sightings(self, values: Sequence[Value | None], *, deep: bool = True) -> Iterator[Sighting]:
        for value in filter(None, values):
            while value in self.captured:
                value = self.captured[value]
            if value.constant is not None and value not in self.latest:
                self.latest[value] = Sighting(value.constant.array(), f"constant '{value.name}'")
            if value in self.latest:
                yield self.latest[value]
            elif deep and value in self.carried:
                yield from self.sightings(self.carried[value], deep=False)

    def watch(self, node: Node, outputs: list[Any]) -> None:
        results = [value for body in node.graphs for value in body.outputs]
        inputs = list(self.sightings(results + node.inputs))
        for value, output in zip(node.outputs, outputs, strict=True):
            seen = self.latest[value] = Sighting(output, str(node), node, inputs)
            peak = max(x.peak for x in (seen, *inputs)) if node.op == "Cast" else seen.peak
            if value in self.float16 and peak > self.past_float16.get(str(node), LARGEST_FLOAT16):
                self.past_float16[str(node)] = peak
            if not seen.is_finite:
                seen.cause = blame(inputs, empty_too=False)
                continue
            # An infinity that vanishes, as a mask's does in Softmax, has done no harm.
            carriers = [x for x in inputs if x.is_tainted]
            if not seen.is_float and not seen.is_empty and node.op not in SHAPE_READERS:
                carriers += [x for x in inputs if x.nans or (x.infinities and node.op == "Cast")]
            seen.is_tainted = bool(carriers)
            carriers.sort(key=lambda x: not (seen.is_empty and x.is_empty))
            carriers += [x for x in inputs if seen.is_empty and x.is_empty and (x.node or x.feed)]
            seen.cause = carriers[0] if carriers else None


def trail_from(start: Sighting | None) -> list[Sighting]:
    """The sighting, its cause, and so on to where the oddity arose."""
    trail = []
    while start is not None:
        trail.append(start)
        start = start.cause
    return trail


def once_each(trail: Iterable[Sighting]) -> list[Sighting]:
    """One node of the model may run as several steps, and in a loop many times."""
    firsts: dict[str, Sighting] = {}
    for seen in trail:
        firsts.setdefault(seen.source, seen)
    return list(firsts.values())


def operands(source: str, inputs: Sequence[Sighting]) -> list[Sighting]:
    """What the model's node reads, given the inputs of one of the steps that it runs as."""
    queue, visited = list(inputs), set(inputs)
    for seen in queue:
        fresh = [x for x in seen.inputs if seen.source == source and x not in visited]
        visited.update(fresh)
        queue += fresh
    # The numbers that an expansion brings in have no names.
    return once_each(x for x in queue if x.source not in (source, "constant ''"))


def large_values_behind(inputs: Sequence[Sighting]) -> list[Sighting]:
    """Follows the largest input back for as long as it is large: an overflow starts somewhere."""
    trail = []
    while candidates := [x for x in inputs if (x.node or x.feed) and x.peak >= LARGE]:
        trail.append(max(candidates, key=lambda x: (x.is_float, x.peak)))
        if trail[-1].node and trail[-1].node.op in SHAPE_READERS:
            break
        inputs = trail[-1].inputs
    return trail


def feeds_behind(starts: Sequence[Sighting]) -> list[Sighting]:
    """The nearest first."""
    queue, visited = list(starts), set(starts)
    for seen in queue:
        fresh = [x for x in dict.fromkeys(seen.inputs) if x not in visited]
        visited.update(fresh)
        queue += fresh
    return [seen for seen in dict.fromkeys(queue) if seen.feed]
