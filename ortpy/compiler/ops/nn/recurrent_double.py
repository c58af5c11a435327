"""RNN, GRU and LSTM in double precision."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Array

if TYPE_CHECKING:
    from ortpy.compiler.ops.nn.recurrent import Activation, Options

FUNCTIONS: dict[str, Callable[[Array, float, float], Any]] = {
    "sigmoid": lambda x, _, __: 1 / (1 + np.exp(-x)),
    "tanh": lambda x, _, __: np.tanh(x),
    "relu": lambda x, _, __: np.maximum(x, 0),
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "leakyrelu": lambda x, alpha, _: np.where(x < 0, alpha * x, x),
    "thresholdedrelu": lambda x, alpha, _: np.where(x <= alpha, 0, x),
    "scaledtanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "hardsigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "elu": lambda x, alpha, _: np.where(x < 0, alpha * np.expm1(x), x),
    "softsign": lambda x, _, __: x / (1 + np.abs(x)),
    "softplus": lambda x, _, __: np.logaddexp(x, 0),
}


class Cell:
    """One direction's weights and activations."""

    def __init__(
        self, weights: list[Array], activations: list[Activation], options: Options
    ) -> None:
        self.w, self.r, self.bias, self.peepholes = weights
        self.activations, self.options = activations, options

    def activate(self, index: int, x: Array) -> Any:
        name, alpha, beta = self.activations[index]
        clipped = np.clip(x, -self.options.clip, self.options.clip) if index < 2 else x
        return FUNCTIONS[name](clipped, alpha, beta)

    def step(self, gates: int, x: Array, h: Array, c: Array) -> tuple[Array, Array]:
        input_bias, state_bias = np.split(self.bias, 2)
        fed = np.split(x @ self.w.T + input_bias, gates, axis=1)
        recalled = np.split(h @ self.r.T + state_bias, gates, axis=1)
        sums = [a + b for a, b in zip(fed, recalled, strict=True)]
        if gates == 1:
            return self.activate(0, sums[0]), c
        if gates == 3:
            update, reset = self.activate(0, sums[0]), self.activate(0, sums[1])
            memory = reset * recalled[2]
            if self.options.resets_first:
                memory = (reset * h) @ np.split(self.r, 3)[2].T + np.split(state_bias, 3)[2]
            return update * h + (1 - update) * self.activate(1, fed[2] + memory), c
        peep = np.split(self.peepholes, 3)
        admit = self.activate(0, sums[0] + peep[0] * c)
        forget = 1 - admit if self.options.input_forget else self.activate(0, sums[2] + peep[2] * c)
        c = forget * c + admit * self.activate(1, sums[3])
        return self.activate(0, sums[1] + peep[1] * c) * self.activate(2, c), c


def layer_in_double(
    gates: int, activations: list[list[Activation]], options: Options
) -> Callable[..., tuple[Array, ...]]:
    def swap(array: Array) -> Array:
        return array.swapaxes(0, 1) if options.batch_first else array

    def layer(x: Array, w: Array, r: Array, *rest: Array | None) -> tuple[Array, ...]:
        bias, lengths, *initial, peepholes = list(rest) + [None] * (5 - len(rest))
        x, directions, hidden = swap(x), len(activations), r.shape[-1]
        steps, batch, _ = x.shape
        if lengths is not None and not np.all((lengths >= 0) & (lengths <= steps)):
            raise InvalidArgument(f"sequence_lens is {lengths}, but X has {steps} steps")
        bias = np.zeros((directions, 2 * gates * hidden)) if bias is None else bias
        peepholes = np.zeros((directions, 3 * hidden)) if peepholes is None else peepholes
        states = np.zeros((2, directions, batch, hidden))
        for state, given in zip(states, initial, strict=True):
            state[...] = 0 if given is None else swap(given)
        ends = np.full((batch, 1), steps + 1) if lengths is None else lengths.reshape(batch, 1)
        y = np.zeros((steps, directions, batch, hidden))
        for d, functions in enumerate(activations):
            cell = Cell([w[d], r[d], bias[d], peepholes[d]], functions, options)
            for time in range(steps)[:: -1 if options.reverse or d else 1]:
                stepped = cell.step(gates, x[time], *states[:, d])
                states[:, d] = np.where(time < ends, stepped, states[:, d])
                y[time, d] = np.where(time < ends, stepped[0], 0)
        finals = map(swap, np.where(ends > 0, states, 0))
        return (y.transpose(2, 0, 1, 3) if options.batch_first else y, *finals)

    return layer
