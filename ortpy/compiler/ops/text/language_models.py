"""Feeds the subgraphs of GPT-2, T5 and Whisper models, and keeps their caches between steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ortpy._kernels.dtypes import numpy_type
from ortpy.compiler.graph.ir import Graph, Node, Shape
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.runtime.constant import Array

Invoke = Callable[[int, list[Any]], list[Any]]


class Parameter(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: Shape | None

    def checked(self, array: Array) -> Array:
        """The passes have relied on the type, the rank and the sizes that are numbers."""
        shape = array.shape if self.shape is None else self.shape
        sizes = zip(shape, array.shape, strict=False)
        if len(shape) != array.ndim or any(isinstance(a, int) and a != b for a, b in sizes):
            raise InvalidArgument(f"'{self.name}' cannot have the shape {list(array.shape)}")
        return array.astype(self.dtype, copy=False)

    def empty_cache(self, rows: int) -> Array:
        """Keys or values of no token: [rows, heads, 0, head size], or two of those stacked."""
        shape: Any = self.shape or ()
        if len(shape) < 4 or not all(isinstance(dim, int) for dim in shape[-3::2]):
            raise InvalidGraph(f"'{self.name}' must declare its number of heads and their size")
        return np.empty((2, rows, shape[-3], 0, shape[-1])[-len(shape) :], self.dtype)


class Subgraph:
    def __init__(self, graph: Graph, node: Node) -> None:
        self.index, self.output_count = node.graphs.index(graph), len(graph.outputs)
        own = graph.inputs[: len(graph.inputs) - node.captured]
        self.parameters = [Parameter(v.name, numpy_type(v.dtype), v.shape) for v in own]

    def run(self, invoke: Invoke, arguments: list[Array]) -> list[Array]:
        if len(arguments) != len(self.parameters):
            names = ", ".join(parameter.name for parameter in self.parameters)
            raise InvalidGraph(f"the search has {len(arguments)} values for the inputs {names}")
        return invoke(self.index, list(map(Parameter.checked, self.parameters, arguments)))


class LanguageModel(Protocol):
    """One call's state. Logits are [rows, tokens, vocabulary]."""

    start: Array  # what the sequences begin with, one row for each member of the batch

    def first_logits(self) -> Array: ...

    def next_logits(self, sequences: Array, parents: Array | None) -> Array:
        """Row i of `sequences` is row `parents[i]` of the last step, with one more token."""


class Gpt:
    """Subgraphs take ids, positions, a mask and the past, and give logits and the present."""

    def __init__(
        self, invoke: Invoke, first: Subgraph, later: Subgraph, ids: Array, mask: Any, pad: int
    ) -> None:
        self.invoke, self.first, self.later, self.start = invoke, first, later, ids
        self.is_token = ids != pad
        self.mask = self.is_token.astype(np.int32) if mask is None else mask
        self.positions = self.is_token.sum(1, keepdims=True)
        self.cache: list[Array] = []

    def first_logits(self) -> Array:
        positions = (self.is_token.cumsum(1) - 1) * self.is_token
        past = [parameter.empty_cache(len(self.start)) for parameter in self.first.parameters[3:]]
        logits, *self.cache = self.first.run(self.invoke, [self.start, positions, self.mask, *past])
        return logits

    def next_logits(self, sequences: Array, parents: Array | None) -> Array:
        if parents is not None:
            self.cache = [layer.take(parents, axis=1) for layer in self.cache]
            if len(parents) != len(self.mask):  # later, beams of one input share these
                self.mask, self.positions = self.mask[parents], self.positions[parents]
        self.mask = np.concatenate([self.mask, np.ones_like(self.mask[:, :1])], axis=1)
        arguments = [sequences[:, -1:], self.positions, self.mask, *self.cache]
        logits, *self.cache = self.later.run(self.invoke, arguments)
        self.positions = self.positions + 1
        return logits


class EncoderDecoder:
    """The encoder gives the cross-attention's keys and values. In the older of the two layouts, it
    also runs the decoder's first step, and gives logits, its own states and self-attention's cache.
    """

    def __init__(
        self,
        invoke: Invoke,
        encoder: Subgraph,
        decoder: Subgraph,
        source: list[Array],
        start: Array,
        *,
        takes_whole_sequences: bool,
    ) -> None:
        """`source` is T5's ids and mask, or Whisper's features."""
        self.invoke, self.encoder, self.decoder = invoke, encoder, decoder
        self.source, self.start, self.takes_whole_sequences = source, start, takes_whole_sequences
        self.names = [parameter.name for parameter in decoder.parameters]
        self.cache: list[Array] = []
        self.encoded: list[Array] = []  # what the decoder takes before its cache
        self.crossed: list[Array] = []  # and after it
        self.rows, self.seen = len(start), 0

    def first_logits(self) -> Array:
        self.encoded = self.source[0 if "encoder_input_ids" in self.names else 1 :]
        arguments = [*self.source, self.start][: len(self.encoder.parameters)]
        results = self.encoder.run(self.invoke, arguments)
        cached = self.decoder.output_count - 1
        if len(results) == cached:
            past = self.decoder.parameters[1 + len(self.encoded) :][:cached]
            self.cache, self.crossed = [p.empty_cache(self.rows) for p in past], results
            return self._decode(self.start)
        if "encoder_hidden_states" in self.names:
            self.encoded.append(results[1])
        self.cache, self.crossed = results[2 : 2 + cached], results[2 + cached :]
        self.seen = self.start.shape[1]
        return results[0]

    def next_logits(self, sequences: Array, parents: Array | None) -> Array:
        if parents is not None:
            self.cache = [layer[parents] for layer in self.cache]
            if len(parents) != self.rows:  # later, beams of one input share these
                self.encoded = [array[parents] for array in self.encoded]
                self.crossed = [array[parents] for array in self.crossed]
                self.rows = len(parents)
        return self._decode(sequences if self.takes_whole_sequences else sequences[:, -1:])

    def _decode(self, ids: Array) -> Array:
        extras = []
        if "past_sequence_length" in self.names:
            # The caches are buffers, which need room. They are reordered here, so each beam reads
            # its own.
            room = ((0, 0), (0, 0), (0, ids.shape[1]), (0, 0))
            self.cache = [np.pad(layer[:, :, : self.seen], room) for layer in self.cache]
            extras = [np.array([self.seen])]
            if "cache_indirection" in self.names:
                width, length = self.rows // len(self.start), self.seen + ids.shape[1]
                own = np.tile(np.arange(width)[:, None], (len(self.start), 1, length))
                extras += [np.array([width]), own]
        arguments = [ids, *self.encoded, *self.cache, *self.crossed, *extras]
        logits, *self.cache = self.decoder.run(self.invoke, arguments)
        self.seen += ids.shape[1]
        return logits
