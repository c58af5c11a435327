"""Values, nodes and graphs.

A graph is closed: what a subgraph reads from outer scopes is passed as its last inputs, and stands
last among the inputs of the node that holds it. Passes therefore never look across scopes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ortpy._kernels.dtypes import BOOL, INT32, INT64, UNKNOWN, name_of
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.labels import Origin

NEWEST = 1 << 30  # the version of nodes made by passes: each operator's latest meaning
MAX_ITEMS = 32
MAX_SEARCHED_INPUTS = 16
ITEM_TYPES = frozenset({INT64, INT32, BOOL})


class Symbol:
    """A size that is not known until run time. Two are known to be equal only if identical."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"s{id(self) // 16 % 997}"


Dim = int | Symbol
Shape = tuple[Dim, ...]


class Fact(NamedTuple):
    """What a rule knows of an output. None is an unknown shape, or an unknown dimension."""

    dtype: int
    shape: Sequence[Dim | None] | None = None
    container: bool = False


class Value:
    __slots__ = ("constant", "container", "dtype", "items", "name", "producer", "shape", "uses")

    def __init__(self, name: str = "", dtype: int = UNKNOWN, shape: Shape | None = None) -> None:
        self.name = name
        self.producer: Node | None = None
        self.uses: dict[Node, None] = {}  # an ordered set
        self.constant: Constant | None = None
        self.dtype = dtype  # of the elements, if a container
        self.container = False  # a sequence, a map or an optional
        self.shape = shape
        # The elements of a small integer or boolean scalar or vector; None for an unknown one.
        self.items: tuple[Dim | None, ...] | None = None

    @classmethod
    def of(cls, constant: Constant, name: str = "") -> Value:
        value = cls(name)
        value.become(constant)
        return value

    def become(self, constant: Constant) -> None:
        self.constant, self.dtype, self.shape = constant, constant.dtype, constant.shape
        if self.dtype in ITEM_TYPES and len(self.shape) <= 1 and constant.size <= MAX_ITEMS:
            self.items = tuple(constant.array().ravel().tolist())

    def copy_facts(self, source: Value) -> None:
        self.dtype, self.shape, self.items = source.dtype, source.shape, source.items
        self.container, self.constant = source.container, source.constant

    def stand_in(self) -> Value:
        """An input through which a subgraph can read this value."""
        value = Value(self.name)
        value.copy_facts(self)
        return value

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def sole_use(self) -> Node | None:
        return next(iter(self.uses)) if len(self.uses) == 1 else None

    def made_by(self, op: str) -> Node | None:
        return self.producer if self.producer is not None and self.producer.op == op else None

    def array(self) -> Array | None:
        return None if self.constant is None else self.constant.array()

    def scalar(self) -> Any:
        """The Python value of a one-element constant, otherwise None."""
        constant = self.constant
        return constant.array().item() if constant is not None and constant.size == 1 else None

    def integers(self) -> list[int] | None:
        """The elements of an integer constant, otherwise None."""
        if self.constant is None or self.dtype not in ITEM_TYPES:
            return None
        values: list[int] = self.constant.array().ravel().tolist()
        return values

    def redirect(self, successor: Value) -> None:
        """Makes every reader of this value read `successor`."""
        for node in self.uses:
            node.substitute(self, successor)
            successor.uses[node] = None
        self.uses = {}

    def __repr__(self) -> str:
        shape = "" if self.shape is None else list(self.shape)
        return f"{self.name or ('const' if self.constant else '_')}:{name_of(self.dtype)}{shape}"


class Node:
    """`op` is the operator's name, with its domain in front unless that is ai.onnx."""

    __slots__ = (
        *("attrs", "captured", "fallback", "graphs", "inputs", "op", "origins", "outputs"),
        *("removed", "version", "_places"),
    )

    def __init__(
        self,
        op: str,
        inputs: list[Any],
        outputs: list[Value],
        attrs: dict[str, Any],
        origins: tuple[Origin, ...] = (),
        version: int = NEWEST,
    ) -> None:
        self.op, self.outputs, self.attrs, self.version = op, outputs, attrs, version
        self.inputs = inputs  # Values, and None for an omitted one
        self.origins = origins  # the first is the one that errors name
        self.graphs: Sequence[Graph] = ()  # those among the attributes
        self.captured = 0  # how many of the last inputs are there for the subgraphs
        # Runs on the same inputs if the kernel finds at run time that it does not apply.
        self.fallback: Graph | None = None
        self.removed = False
        self._places: tuple[list[Any], dict[Value, list[int]]] | None = None
        for value in outputs:
            value.producer = self
        self.attach()

    def attach(self) -> None:
        for value in self.inputs:
            if value is not None:
                value.uses[self] = None

    def detach(self) -> None:
        for value in self.inputs:
            if value is not None:
                value.uses.pop(self, None)

    def remove(self) -> None:
        """Also breaks its cycles, so that it is freed at once and the collector has less to do."""
        self.removed = True
        self.detach()
        for value in self.outputs:
            if value.producer is self:
                value.producer = None

    def set_inputs(self, inputs: list[Any]) -> None:
        self.detach()
        self.inputs = inputs
        self.attach()

    def substitute(self, old: Value, new: Value) -> None:
        """A wide node notes where its inputs stand, so that replacing all takes linear time."""
        if len(self.inputs) <= MAX_SEARCHED_INPUTS:
            self.inputs = [new if value is old else value for value in self.inputs]
            return
        if self._places is None or self._places[0] is not self.inputs:
            self.inputs = list(self.inputs)
            self._places = self.inputs, {}
            for index, value in enumerate(self.inputs):
                self._places[1].setdefault(value, []).append(index)
        moved = self._places[1].pop(old, [])
        self._places[1].setdefault(new, []).extend(moved)
        for index in moved:
            self.inputs[index] = new

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) - self.captured else None

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def is_unused(self) -> bool:
        outputs = self.outputs
        return not (outputs[0].uses if len(outputs) == 1 else any(x.uses for x in outputs))

    def __str__(self) -> str:
        return str(self.origins[0]) if self.origins else self.op

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.op}({self.inputs}, {self.attrs})"


class Graph:
    """Nodes are in an order in which they can run."""

    __slots__ = ("inputs", "nodes", "plan", "sink")

    def __init__(self, inputs: list[Value], nodes: list[Node], outputs: Sequence[Value]) -> None:
        self.inputs, self.nodes = inputs, nodes
        self.sink = Node("Return", list(outputs), [], {})  # so that being an output is a use
        self.plan: Any = None  # of a subgraph, set just before its node is lowered

    @property
    def outputs(self) -> list[Value]:
        return self.sink.inputs

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs too."""
        for node in self.nodes:
            yield node
            for graph in node.graphs:
                yield from graph.walk()

    def dismantle(self) -> None:
        """Frees the nodes in a third of the time that the collector would take."""
        for node in (*self.nodes, self.sink):
            for graph in (*node.graphs, *filter(None, [node.fallback])):
                graph.dismantle()
            if node.op == "ortpy.Fused":
                node.attrs["producer"].remove()
            node.remove()

    def __repr__(self) -> str:
        return "\n".join([f"graph{self.inputs}", *map(repr, self.nodes), f"return {self.outputs}"])


def scalar_operand(node: Node, value: Value) -> float | None:
    """The number in a one-element constant, unless broadcasting it may raise the result's rank."""
    number = value.scalar()
    if not isinstance(number, int | float):
        return None
    ranks = [other.rank or 0 for other in node.inputs if other is not None and other is not value]
    return number if (value.rank or 0) <= max(ranks, default=0) else None
