"""The wheel named onnxruntime: what pip makes of it, and what programs get from it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from support import build, f32

from ortpy.cli import main

# As if the real package were not installed, so that nothing passes through.
PRELUDE = """
from ortpy.dropin import real_package
real_package.folder = lambda: None
"""


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check"]
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder in which pip has installed the stand-in, for a library that pins onnxruntime."""
    pytest.importorskip("pip")
    wheels, site = tmp_path_factory.mktemp("wheels"), tmp_path_factory.mktemp("site")
    assert main(["stand-in", str(wheels), "--version", "1.20.1"]) == 0
    done = pip("install", "--no-index", "-f", wheels, "--target", site, "onnxruntime<1.21")
    assert done.returncode == 0, done.stderr
    return site


def python(site, script, *flags):
    paths = [str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths[:1] if flags else paths)}
    command = [sys.executable, *flags, "-c", script]
    return subprocess.run(command, cwd=site, env=env, capture_output=True, text=True)


def test_a_program_needs_no_call(site, tmp_path):
    onnx.save(build("y = Neg(x)", {"x": f32([1])}), tmp_path / "model.onnx")
    script = f"""
import sys
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
import onnxruntime, ortpy
assert not {{"onnx", "ortpy.api.binding", "ortpy.generation"}} & sys.modules.keys()
import importlib.metadata as metadata, importlib.util
ortpy.replace_onnxruntime()
assert onnxruntime.InferenceSession is ortpy.InferenceSession
assert InvalidArgument is ortpy.InvalidArgument
assert onnxruntime.__version__ == onnxruntime.get_version_string() == "1.20.1"
assert metadata.version("onnxruntime") == "1.20.1" and not metadata.requires("onnxruntime")
assert importlib.util.find_spec("onnxruntime") and "OrtValue" in dir(onnxruntime)
from onnxruntime import *
import onnxruntime.backend as backend
path = {str(tmp_path / "model.onnx")!r}
for model in (path, InferenceSession(path), backend.prepare(path, "CPU", intra_op_num_threads=1)):
    answer = backend.run(model, [[2.0]])
    assert type(answer) is list and answer[0] == -2
assert backend.supports_device("CPU") and not backend.is_compatible(path, "CUDA")
"""
    done = python(site, script)
    assert done.returncode == 0, done.stderr


OMISSIONS = {
    "import onnxruntime.training.api": ("ModuleNotFoundError", "only runs models"),
    "from onnxruntime.quantization import quantize_dynamic": ("ModuleNotFoundError", "ortpy exec"),
    "import onnxruntime.transformers.optimizer": ("ModuleNotFoundError", "ortpy exec"),
    "from onnxruntime import LoraAdapter": ("ModuleNotFoundError", "Merge"),
    "from onnxruntime.capi._pybind_state import quantize_matmul_4bits": (
        "ModuleNotFoundError",
        "real package",
    ),
    "onnxruntime.get_ep_devices()": ("AttributeError", "CPU alone"),
    "onnxruntime.SessionOptions().add_provider": ("AttributeError", "CPU alone"),
    "onnxruntime.OrtValue.ort_value_from_sparse_tensor": ("AttributeError", "dense"),
    "onnxruntime.what_a_later_release_adds": ("AttributeError", "onnxruntime itself"),
    "from onnxruntime.datasets import get_example; get_example('a')": (
        "FileNotFoundError",
        "real package",
    ),
}


def test_what_is_not_provided_names_ortpy_and_says_what_to_do(site):
    script = f"""{PRELUDE}
import importlib.util, json, onnxruntime
assert importlib.util.find_spec("onnxruntime.training") is None
assert not hasattr(onnxruntime, "SparseTensor")
assert not hasattr(onnxruntime.RunOptions(), "add_active_adapter")
for statement in {list(OMISSIONS)}:
    try:
        exec(statement)
    except Exception as error:
        print(json.dumps([type(error).__name__, str(error)]))
"""
    done = python(site, script)
    assert done.returncode == 0, done.stderr
    for line, (kind, advice) in zip(done.stdout.splitlines(), OMISSIONS.values(), strict=True):
        found, message = json.loads(line)
        assert (found, message[:5], advice in message) == (kind, "ortpy", True), message


def test_without_ortpy_it_says_what_to_install(site):
    message = python(site, "import onnxruntime", "-S").stderr.splitlines()[-1]
    assert "stand-in for ortpy, which is not installed. Install ortpy from its checkout" in message


def test_the_same_bytes_are_written_each_time(tmp_path, capsys):
    for folder in "ab":
        main(["stand-in", str(tmp_path / folder), "--json"])
    first, second = (
        Path(json.loads(line)["wheel"]) for line in capsys.readouterr().out.splitlines()
    )
    assert first.name == "onnxruntime-1.32.0-py3-none-any.whl"
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize("version", ["", "v1", "1.0\n", '1");import os#', "../1", "1.02"])
def test_what_is_no_version_is_refused(tmp_path, version):
    with pytest.raises(SystemExit, match="2"):
        main(["stand-in", str(tmp_path), f"--version={version}"])
    assert not list(tmp_path.iterdir())
