"""RNN, GRU and LSTM."""

from __future__ import annotations

import math
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from ortpy._kernels.dtypes import FLOAT32, FLOAT64
from ortpy._kernels.gemm.recurrent import ACTIVATIONS
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.registry import Lowered, operator
from ortpy.compiler.opdef.signature import Floats, Strings
from ortpy.compiler.ops.tensor.matmul import float_weights
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Constant
from ortpy.runtime.plan import Recipe

Activation = tuple[str, float, float]  # name, alpha, beta

DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
USUAL_ACTIVATIONS = ("sigmoid", "tanh", "tanh")
# The activations that take each parameter, and its default.
ALPHAS = {
    "affine": 1.0,
    "leakyrelu": 0.01,
    "thresholdedrelu": 1.0,
    "scaledtanh": 1.0,
    "hardsigmoid": 0.2,
    "elu": 1.0,
}
BETAS = {"affine": 0.0, "scaledtanh": 1.0, "hardsigmoid": 0.5}


class Options(NamedTuple):
    reverse: bool
    batch_first: bool
    clip: float
    input_forget: bool
    resets_first: bool


def _activations(attrs: dict[str, Any], defaults: Strings) -> list[list[Activation]]:
    """(f, g, h) for each direction."""
    directions, count = DIRECTIONS[attrs["direction"]], len(defaults)
    names = [name.lower() for name in attrs["activations"] or defaults * directions]
    if len(names) not in (count * directions, count * 2) or not set(names) <= set(ACTIVATIONS):
        raise InvalidGraph(
            f"activations must be {count * directions} of {', '.join(ACTIVATIONS)}, not {names}"
        )
    alphas, betas = iter(attrs["activation_alpha"] or ()), iter(attrs["activation_beta"] or ())
    given = [
        (
            name,
            next(alphas, ALPHAS[name]) if name in ALPHAS else 0.0,
            next(betas, BETAS[name]) if name in BETAS else 0.0,
        )
        for name in names
    ]
    unused = [(name, 0.0, 0.0) for name in USUAL_ACTIVATIONS[count:]]
    return [given[index * count :][:count] + unused for index in range(directions)]


def _pack(w: Constant, r: Constant, resets_first: bool) -> tuple[Recipe, ...]:
    """Matrices for the input, and for the state: in two parts if the reset gate comes first."""
    (directions, width, depth), hidden = w.shape, r.shape[2]

    def inputs() -> Constant:
        shape = depth, directions * width
        return w.rearranged(lambda array: array.reshape(shape[::-1]).T, shape)

    def state(begin: int, end: int) -> Constant:
        shape = directions, hidden, end - begin
        return r.rearranged(lambda array: array[:, begin:end].transpose(0, 2, 1), shape)

    cuts = (0, 2 * hidden, width) if resets_first else (0, width)
    parts = [r.shared(("cell state", cut), partial(state, *cut)) for cut in pairwise(cuts)]
    return tuple(map(float_weights, [w.shared("cell inputs", inputs), *parts]))


def cell_settings(
    attrs: dict[str, Any], defaults: Strings
) -> tuple[list[list[Activation]], Options]:
    if attrs["direction"] not in DIRECTIONS:
        raise InvalidGraph(f"direction is {attrs['direction']!r}, not one of {list(DIRECTIONS)}")
    options = Options(
        reverse=attrs["direction"] == "reverse",
        batch_first=bool(attrs["layout"]),
        clip=math.inf if attrs["clip"] is None else attrs["clip"],
        input_forget=bool(attrs.get("input_forget")),
        resets_first=attrs.get("linear_before_reset") == 0,
    )
    if not options.clip > 0:
        raise InvalidGraph(f"clip must be positive, but is {options.clip}")
    return _activations(attrs, defaults), options


def _layer(node: Node, gates: int, default_activations: Strings) -> Lowered:
    (x, w, r, *rest), hidden = node.inputs, node.attrs["hidden_size"] or 0
    activations, options = cell_settings(node.attrs, default_activations)
    if x.dtype == FLOAT64:
        from ortpy.compiler.ops.nn.recurrent_double import layer_in_double

        return Lowered(
            kernels.NumpyKernel(layer_in_double(gates, activations, options)), node.inputs
        )

    packed: tuple[Recipe, ...] = ()
    if all(m.constant and m.dtype == FLOAT32 and m.rank == 3 for m in (w, r)):
        hidden = hidden or r.shape[2]
        leading = (len(activations), gates * hidden)
        if w.shape[:2] == leading and r.shape == (*leading, hidden):  # or the kernel will say so
            packed = _pack(w.constant, r.constant, options.resets_first)
    kernel = kernels.Recurrent(gates, hidden, activations, packed=packed, **options._asdict())
    return Lowered(kernel, [x, None, None, *rest] if packed else node.inputs)


def recurrent_facts(node: Node) -> list[Fact]:
    x, r = node.inputs[0], node.inputs[2]
    directions = DIRECTIONS.get(node.attrs["direction"])
    hidden = node.attrs["hidden_size"] or (r.shape[-1] if r.shape else None)
    first, second = x.shape[:2] if x.rank == 3 else (None, None)
    if node.attrs["layout"]:
        y, state = (first, second, directions, hidden), (first, directions, hidden)
    else:
        y, state = (first, directions, second, hidden), (directions, second, hidden)
    return [Fact(x.dtype, y), Fact(x.dtype, state), Fact(x.dtype, state)]


@operator("RNN", since=7, facts=recurrent_facts)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    activations: Strings = ("Tanh", "Tanh"),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    node: Node,
) -> Lowered:
    return _layer(node, 1, ("tanh",))


@operator("GRU", since=7, facts=recurrent_facts)
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    activations: Strings | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
    node: Node,
) -> Lowered:
    return _layer(node, 3, USUAL_ACTIVATIONS[:2])


@operator("LSTM", since=7, facts=recurrent_facts)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    activations: Strings | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    node: Node,
) -> Lowered:
    return _layer(node, 4, USUAL_ACTIVATIONS)
