"""ortpy beside the installed onnxruntime, and in its place."""

import inspect
import subprocess
import sys
from enum import EnumType

import numpy as np
import onnx
import pytest
from support import build, i64, load, rand

import ortpy
from ortpy.dropin import names, omissions

onnxruntime = pytest.importorskip("onnxruntime")  # after support, which turns its telemetry off

# Removing a name from this list breaks users' code.
PUBLIC = """
    Decoder ExecutionMode ExecutionOrder Fail GraphOptimizationLevel IOBinding InferenceSession
    InvalidArgument InvalidGraph InvalidProtobuf ModelMetadata NoSuchFile NodeArg OrtAllocatorType
    OrtArenaCfg OrtDevice OrtDeviceMemoryType OrtMemType OrtMemoryInfo OrtMemoryInfoDeviceType
    OrtValue RunOptions RuntimeException SessionOptions create_and_register_allocator
    disable_telemetry_events enable_telemetry_events get_all_providers get_available_providers
    get_build_info get_device get_version_string map_dask preload_dlls replace_onnxruntime
    set_default_logger_severity set_default_logger_verbosity set_global_thread_pool_sizes set_seed
"""
OWN_MEMBERS = {
    "add_custom_operator",
    "enable_winograd",
    "memory_limit",
    "precision",
    "skip_padding",
}
OWN_MEMBERS |= {"cache_dir", "cache_limit"}
CLASSES = ["InferenceSession", "SessionOptions", "RunOptions", "OrtValue", "IOBinding", "NodeArg"]
X = rand(2, 3)


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_the_public_names():
    assert ortpy.__all__ == PUBLIC.split()
    theirs = public(onnxruntime) | public(onnxruntime.capi.onnxruntime_pybind11_state)
    assert set(ortpy.__all__) - theirs == set(names.OWN_NAMES) - set(ortpy.errors.__all__)


@pytest.mark.parametrize("name", CLASSES)
def test_members_and_their_parameters_are_onnxruntimes(name):
    ours, theirs = getattr(ortpy, name), getattr(onnxruntime, name)
    assert public(ours) - public(theirs) <= OWN_MEMBERS
    assert public(theirs) - public(ours) == set(omissions.ABSENT_METHODS.get(name, "").split())
    for member in public(ours) - OWN_MEMBERS:
        if inspect.isfunction(method := getattr(theirs, member)):
            parameters = inspect.signature(getattr(ours, member)).parameters
            assert list(parameters) == list(inspect.signature(method).parameters), member


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_defaults(name):
    ours, theirs = getattr(ortpy, name)(), getattr(onnxruntime, name)()
    for option in public(theirs) & public(ours):
        if not callable(default := getattr(theirs, option)):
            assert getattr(ours, option) == getattr(default, "value", default), option


@pytest.mark.parametrize("name", [n for n in ortpy.__all__ if type(getattr(ortpy, n)) is EnumType])
def test_enumerations(name):
    def described(runtime):
        members = getattr(runtime, name).__members__
        return {key: (int(x), str(x), f"{x}", bool(x)) for key, x in members.items()}

    assert described(ortpy) == described(onnxruntime)


def test_the_cpu_is_described_as_onnxruntime_does():
    def described(r):
        device = r.OrtDevice.make("cpu", 0)
        info = r.OrtMemoryInfo("Cpu", r.OrtAllocatorType(1), 0, r.OrtMemType.DEFAULT)
        session = load(build("y = Relu(x)", {"x": X}), runtime=r)
        infos = [info, *session.get_input_memory_infos(), *session.get_output_memory_infos()]
        fields = sorted(public(onnxruntime.OrtMemoryInfo) - {"create_v2"})
        methods = sorted(public(onnxruntime.OrtDevice) - {"make"})
        facts = [getattr(device, method)() for method in methods]
        return facts + [str(getattr(info, field)) for info in infos for field in fields]

    assert described(ortpy) == described(onnxruntime)
    with pytest.raises(ortpy.InvalidArgument, match="ortpy has only the device 'cpu'"):
        ortpy.OrtDevice.make("cuda", 0)
    with pytest.raises(ortpy.InvalidArgument, match="ortpy has only the device 'cpu'"):
        ortpy.OrtMemoryInfo("Cuda", ortpy.OrtAllocatorType(1), 0, ortpy.OrtMemType.DEFAULT)


def test_a_seed_repeats_the_random_operators_that_have_none(monkeypatch):
    monkeypatch.setattr("ortpy._kernels.seeds._seed", None)
    model = build("a = RandomNormalLike(x)  b = RandomNormalLike(x)", {"x": X}, "ab")

    def draws():
        session = load(model)
        return [y.tolist() for _ in range(2) for y in session.run(None, {"x": X})]

    assert draws() != draws()
    ortpy.set_seed(7)
    first = draws()
    assert draws() == first
    assert len(set(map(str, first))) == 4
    ortpy.set_seed(8)
    assert draws() != first


def test_the_global_number_of_threads(monkeypatch):
    monkeypatch.setattr("ortpy.api.environment._global_threads", 0)
    model, options = build("y = Relu(x)", {"x": X}), ortpy.SessionOptions()
    ortpy.set_global_thread_pool_sizes(5, 1)
    assert ortpy.InferenceSession(model, options)._threads == 5
    options.intra_op_num_threads = 3
    assert ortpy.InferenceSession(model, options)._threads == 3
    options.use_per_session_threads = False
    assert ortpy.InferenceSession(model, options)._threads == 5


def test_descriptions():
    model = build("y = Relu(x)  n = Shape(x)", {"x": rand(2, 3, 4)}, ("y", "n"), dynamic=True)
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[1].dim_value, dims[2].dim_value = -1, 4
    model.metadata_props.add(key="labels", value="a b")
    ours, theirs = load(model), load(model, runtime=onnxruntime)
    for method in ("get_inputs", "get_outputs"):
        assert [*map(str, getattr(ours, method)())] == [*map(str, getattr(theirs, method)())]
    for field in public(onnxruntime.ModelMetadata):
        assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)


def run(runtime, body, declared, fed=None, terminate=False):
    options = runtime.RunOptions()
    options.terminate, options.log_severity_level = terminate, 4
    session = load(build(body, declared, dynamic=True), runtime=runtime)
    session.run(None, declared if fed is None else fed, options)


def run_bound(runtime, input_name="x", output_name="y", x=X):
    session = load(build("y = Relu(x)", {"x": X}), runtime=runtime)
    binding = session.io_binding()
    binding.bind_cpu_input(input_name, x)
    binding.bind_output(output_name)
    session.run_with_iobinding(binding)


MISTAKES = {
    "bound input": lambda r: run_bound(r, input_name="z"),
    "bound output": lambda r: run_bound(r, output_name="z"),
    "bound shape": lambda r: run_bound(r, x=X[:1]),
    "device": lambda r: r.OrtValue.ortvalue_from_numpy(X, "cuda"),
    "no file": lambda r: r.InferenceSession("absent.onnx"),
    "no model": lambda r: r.InferenceSession(b"not a model"),
    "no path": lambda r: r.InferenceSession(3),
    "unknown attribute": lambda r: run(r, "y = Relu<size = 1>(x)", {"x": X}),
    "missing input": lambda r: run(r, "y = Relu(x)", {"x": X}, {}),
    "extra input": lambda r: run(r, "y = Relu(x)", {"x": X}, {"x": X, "z": X}),
    "type": lambda r: run(r, "y = Relu(x)", {"x": X}, {"x": X.astype(np.float64)}),
    "rank": lambda r: run(r, "y = Relu(x)", {"x": X}, {"x": X[0]}),
    "broadcast": lambda r: run(r, "y = Add(x, z)", {"x": X, "z": X.T}),
    "Gather": lambda r: run(r, "y = Gather(x, i)", {"x": X, "i": i64([9])}),
    "GatherElements": lambda r: run(r, "y = GatherElements(x, i)", {"x": X, "i": i64([[9]])}),
    "terminated": lambda r: run(r, "y = Relu(x)", {"x": X}, terminate=True),
    "config": lambda r: r.SessionOptions().get_session_config_entry("absent"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_except_clauses_written_for_onnxruntime_still_catch(mistake):
    with pytest.raises(Exception, match=r".") as theirs:
        MISTAKES[mistake](onnxruntime)
    with pytest.raises(getattr(ortpy, theirs.type.__name__, theirs.type)):
        MISTAKES[mistake](ortpy)


def test_replace_onnxruntime():
    result = python("""
import importlib.metadata, importlib.util, numpy, ortpy
ortpy.replace_onnxruntime()
assert importlib.util.find_spec("onnxruntime")
import onnxruntime
ortpy.replace_onnxruntime()
assert onnxruntime.InferenceSession is ortpy.InferenceSession
assert onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument is ortpy.InvalidArgument
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__ == "1.32.0"
from onnxruntime.capi.onnxruntime_inference_collection import OrtValue
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert TypeHelper.ort_type_to_numpy_type("tensor(double)") is numpy.float64
assert importlib.util.find_spec("onnxruntime.training") is None
""")
    assert result.returncode == 0, result.stderr


def test_replacing_too_late_says_so():
    assert "too late" in python("import onnxruntime, ortpy; ortpy.replace_onnxruntime()").stderr


def test_the_offline_tools_pass_through_and_calibrate_on_ortpy(tmp_path):
    w = rand(64, 32)
    model = build("y = MatMul(x, w)", {"x": rand(4, 64)}, consts={"w": w}, opset=17)
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "float.onnx")
    result = python(f"""
import os, sys, numpy, ortpy
ortpy.replace_onnxruntime()
os.chdir({str(tmp_path)!r})
import onnxruntime
from onnxruntime import quantization
from onnxruntime.datasets import get_example
from onnxruntime.tools import make_dynamic_shape_fixed
feed = dict(x=numpy.linspace(-1, 1, 256, dtype="float32").reshape(4, 64))
class Samples(quantization.CalibrationDataReader):
    rest = [None, feed]
    def get_next(self): return self.rest.pop()
quantization.quantize_static("float.onnx", "static.onnx", Samples())
assert not any(name.startswith("_real_onnxruntime") for name in sys.modules)
want, got = (ortpy.InferenceSession(f"{{n}}.onnx").run(None, feed)[0] for n in ("float", "static"))
assert 0 < abs(got - want).max() < 0.03 * abs(want).max()
assert ortpy.InferenceSession(get_example("sigmoid.onnx"))
from onnxruntime.capi._pybind_state import InferenceSession, quantize_matmul_4bits
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
assert callable(quantize_matmul_4bits)
assert (InferenceSession, Fail) == (ortpy.InferenceSession, ortpy.Fail)
""")
    assert result.returncode == 0, result.stderr
