"""Runs a model, and holds what the passes believed of each value against the real one."""

import numpy as np

from ortpy._kernels.dtypes import code_of
from ortpy._kernels.runtime.program import StepFailure
from ortpy.compiler.graph.load import open_model
from ortpy.compiler.lower import lower
from ortpy.compiler.passes.pipeline import optimise
from ortpy.runtime.build import build
from ortpy.runtime.labels import explain


def check_facts(model, feeds, tuning):
    with open_model(model.SerializeToString(), "", {}) as file:
        graph = file.read({}).graph
        optimise(graph, tuning)
        program = build(lower(graph))
    nodes = dict(nodes_by_label(graph, program))
    arguments, sizes = [feeds[value.name] for value in graph.inputs], {}
    for value, array in zip(graph.inputs, arguments, strict=True):
        check_value(value, array, sizes)
    inner = {id(node) for node in graph.walk()} - {id(node) for node in graph.nodes}

    def observe(label, kernel, start, end, inputs, outputs):
        if (node := nodes.get(id(label))) is not None:
            # A symbol that is made in a loop's body may have another size in each iteration.
            known = dict(sizes) if id(node) in inner else sizes
            for value, array in zip(node.outputs, outputs, strict=True):
                check_value(value, array, known)

    try:
        return program.run(arguments, observer=observe)
    except StepFailure as failure:
        raise explain(failure) from None


def nodes_by_label(graph, program):
    for node, label in zip(graph.nodes, program.labels, strict=True):
        yield id(label), node
        for body in node.graphs:
            yield from nodes_by_label(body, body.plan)


def check_value(value, array, sizes):
    if not isinstance(array, np.ndarray):
        return
    context = f"{value.producer!r} gave {array.dtype}{list(array.shape)}"
    assert value.dtype == code_of(array.dtype), context
    for believed, real in ((value.shape, array.shape), (value.items, array.ravel())):
        if believed is not None:
            assert len(believed) == len(real), context
            for dim, size in zip(believed, real, strict=True):
                if dim is not None:
                    expected = dim if isinstance(dim, int) else sizes.setdefault(dim, size)
                    assert expected == size, context
