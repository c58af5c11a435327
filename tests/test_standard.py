"""The standard's own cases: as they are, and with other things known at load."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from support import assert_same, build, f32
from support.facts import check_facts

import ortpy
from ortpy import backend
from ortpy.runtime.settings import Tuning

# The standard leaves the random stream open, so these cases' stored outputs bind no runtime.
RANDOM = ("test_bernoulli", "test_training_dropout", "test_random")
# See docs/operators.md.
CONTRADICTS_THE_SPECIFICATION = (
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)
# The standard defines these by a function of the rank. See docs/operators.md.
NEED_A_RANK = ("test_pack_uint32_axis", "test_unpack_uint32_axis")
TWO_ULPS = {"bfloat16": 2**-6, "float16": 2**-9}


def is_for_inference(model):
    return not any("training" in opset.domain for opset in model.opset_import)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = load_model_tests(kind="node")
    found = [case for case in found if case.name != CONTRADICTS_THE_SPECIFICATION]
    return [case for case in found if is_for_inference(case.model)]


def unexpanded(cases):
    """Without those that spell another case's operator out, which take most of the time."""
    return [case for case in cases if "_expanded" not in case.name]


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def assert_conforms(got, want, case):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_conforms(*pair, case)
    elif want.dtype.kind in "OUS":
        assert got.tolist() == want.tolist()
    elif want.dtype.kind in "iub":
        assert_same(got, want)
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if not case.name.startswith(RANDOM):
            wide = np.complex128 if want.dtype.kind == "c" else np.float64
            rtol, atol = max(case.rtol, TWO_ULPS.get(want.dtype.name, 0)), max(case.atol, 1e-6)
            np.testing.assert_allclose(got.astype(wide), want.astype(wide), rtol, atol)


def assert_all_conform(cases, run):
    failures = []
    for case in cases:
        for inputs, outputs in case.data_sets:
            feeds = dict(zip((x.name for x in case.model.graph.input), plain(inputs), strict=False))
            count = 1 if case.name.startswith(RANDOM) else len(outputs)
            try:
                assert_conforms(run(case.model, feeds)[:count], plain(outputs)[:count], case)
            except Exception as error:
                failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert len(cases) > 1000
    assert not failures, "\n".join(failures)


def loosened(model, feeds, manner):
    """The model with symbolic shapes, with no ranks, or with constants for all inputs but one."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    for index, info in reversed(list(enumerate(graph.input))):
        if not info.type.HasField("tensor_type"):
            continue
        if manner == "constants" and index and info.name in feeds:
            graph.initializer.append(numpy_helper.from_array(feeds[info.name], info.name))
            del graph.input[index]
        elif manner == "unranked":
            info.type.tensor_type.ClearField("shape")
        else:
            for dim in info.type.tensor_type.shape.dim:
                dim.dim_param = "any"
    return copy


def test_cases_pass_through_the_backend(cases):
    assert_all_conform(cases, backend.run_model)


def test_facts_hold_with_fixed_shapes(cases):
    assert_all_conform(
        unexpanded(cases), lambda model, feeds: check_facts(model, feeds, Tuning(simplify=False))
    )


@pytest.mark.parametrize("manner", ["symbolic", "constants", "unranked"])
def test_facts_hold_with_less_known(cases, manner):
    def run(model, feeds):
        return check_facts(loosened(model, feeds, manner), feeds, Tuning())

    chosen = cases if manner == "symbolic" else unexpanded(cases)
    if manner == "unranked":
        chosen = [case for case in chosen if case.name not in NEED_A_RANK]
    assert_all_conform(chosen, run)


@pytest.mark.parametrize("name", NEED_A_RANK)
def test_the_cases_that_need_a_rank_say_so(cases, name):
    (case,) = (case for case in cases if case.name == name)
    with pytest.raises(ortpy.InvalidGraph, match="ranks"):
        backend.prepare(loosened(case.model, {}, "unranked"))


def read_tensors(folder, kind):
    return [plain(onnx.load_tensor(path)) for path in sorted(folder.glob(f"{kind}_*.pb"))]


@pytest.mark.parametrize("case", load_model_tests(kind="simple"), ids=lambda case: case.name)
def test_small_whole_models(case):
    model = onnx.load(Path(case.model_dir, "model.onnx"))
    assert backend.is_compatible(model) == is_for_inference(model)
    for folder in Path(case.model_dir).glob("test_data_set_*") if is_for_inference(model) else ():
        results = backend.run_model(model, read_tensors(folder, "input"))
        assert_conforms(results, read_tensors(folder, "output"), case)


def test_backend_runs_one_node():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert_same(backend.run_node(node, [f32([1, 5]), f32(2)])["y"], f32([1, 2]))


def test_backend_refuses_other_devices_and_wrong_input_counts():
    model = build("y = Neg(x)", {"x": f32([1])})
    assert not backend.is_compatible(model, "CUDA:0")
    assert_same(backend.prepare(model).run(f32([1])).y, f32([-1]))
    with pytest.raises(ortpy.InvalidArgument, match="2 values"):
        backend.run_model(model, [f32([1]), f32([2])])
