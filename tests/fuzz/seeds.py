"""Valid models with their feeds: the standard's cases, and whatever the other tests run.

As a pytest plugin, `-p fuzz.seeds --record-seeds FILE` saves the former, and a model of each kind
that tests run. Those reach the fusions, and the operators for which the standard has no case.
"""

import pickle
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import ortpy

MAX_BYTES = 200_000
MAX_NODES = 80


class Seed(NamedTuple):
    model: bytes
    feeds: dict


def kind_of(model):
    """Models of one kind differ only in sizes and values."""
    nodes = {(n.op_type, len(n.input), *sorted(a.name for a in n.attribute)) for n in model.node}
    return frozenset(nodes), tuple(info.type.tensor_type.elem_type for info in model.input)


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def is_small(model, feeds):
    size = model.ByteSize() + sum(getattr(value, "nbytes", 0) for value in feeds.values())
    return size <= MAX_BYTES and len(model.graph.node) <= MAX_NODES


def standard_seeds():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    for case in cases:
        names = [info.name for info in case.model.graph.input]
        feeds = dict(zip(names, plain(case.data_sets[0][0]), strict=False))
        if is_small(case.model, feeds):
            yield Seed(case.model.SerializeToString(), feeds)


def read_seeds(recorded=None):
    """Seeds in groups by the operators in them, so that rare operators get their share."""
    groups = {}
    for seed in pickle.loads(recorded.read_bytes()) if recorded else standard_seeds():
        operators = frozenset(n.op_type for n in onnx.load_from_string(seed.model).graph.node)
        groups.setdefault(operators, []).append(seed)
    return list(groups.values())


def pytest_addoption(parser):
    parser.addoption("--record-seeds", type=Path)


def pytest_configure(config):
    kinds, run = {}, ortpy.InferenceSession.run

    def recording_run(session, names, feeds, *rest, **options):
        results = run(session, names, feeds, *rest, **options)
        data = getattr(session._original._model, "data", None)
        if data and all(isinstance(value, np.ndarray | list | dict) for value in feeds.values()):
            model = onnx.load_from_string(data)
            if is_small(model, feeds):
                kinds.setdefault(kind_of(model.graph), Seed(data, dict(feeds)))
        return results

    ortpy.InferenceSession.run = recording_run
    path = config.getoption("record_seeds")
    config.add_cleanup(lambda: path.write_bytes(pickle.dumps([*standard_seeds(), *kinds.values()])))
