"""The loss functions."""

from __future__ import annotations

import numpy as np

from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import composite, operator
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe


def _loss_facts(node: Node) -> Fact:
    shape = node.inputs[1].shape if node.attrs["reduction"] == "none" else ()
    return Fact(node.inputs[0].dtype, shape)


@operator(facts=_loss_facts)
def negative_log_likelihood_loss(
    input: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Recipe:
    if reduction not in ("none", "sum", "mean"):
        raise InvalidGraph(f"reduction is {reduction!r}, not one of none, sum, mean")

    def compute(scores: Array, labels: Array, weights: Array | None = None) -> Array:
        if scores.ndim < 2 or labels.shape != (scores.shape[0], *scores.shape[2:]):
            raise InvalidArgument("the targets must have the input's shape without its axis 1")
        classes, counted = scores.shape[1], np.asarray(labels != ignore_index)
        labels = np.where(counted, labels, 0)
        if (wrong := labels[(labels < 0) | (labels >= classes)]).size:
            raise InvalidArgument(f"a target is {wrong[0]}, but there are {classes} classes")
        if weights is not None and weights.shape != (classes,):
            raise InvalidArgument(f"there must be one weight for each of {classes} classes")
        shares = counted * (1.0 if weights is None else weights[labels])
        picked = np.take_along_axis(scores, labels[:, None], axis=1)[:, 0]
        losses = np.where(counted, -picked * shares, 0)
        if reduction != "none":
            losses = losses.sum() / (shares.sum() if reduction == "mean" else 1)
        return np.asarray(losses, scores.dtype)

    return kernels.NumpyKernel(compute)


@composite()
def softmax_cross_entropy_loss(
    g: Builder,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Value]:
    log_probabilities = g.LogSoftmax(scores, axis=1)
    loss = g.NegativeLogLikelihoodLoss(
        log_probabilities, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return [loss, log_probabilities]
