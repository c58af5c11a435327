"""A program that a plain `pyinstaller app.py` has frozen."""

import os
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import onnx
import pytest
from support import build, f32

import ortpy

pytest.importorskip("PyInstaller")
if not any(distributions(name="ortpy")):
    pytest.skip("PyInstaller finds hooks in installed packages only", allow_module_level=True)

APP = """
import sys
import ortpy

options = ortpy.SessionOptions()
options.cache_dir = sys.argv[2]
for _ in range(2):
    session = ortpy.InferenceSession(sys.argv[1], options)
    print(session.run(None, {"x": [[[[1, 2], [3, 4]]]]})[0].item())
"""


def test_operators_and_kernels_that_are_imported_by_name_come_along(tmp_path):
    body = "c = Conv(x, w)  h = Cast<to = 16>(c)  f = Cast<to = 1>(h)  y = Det(f)"
    x = f32([[[[0, 0], [0, 0]]]])
    onnx.save(build(body, {"x": x}, consts={"w": f32([[[[2]]]])}), tmp_path / "model.onnx")
    (tmp_path / "app.py").write_text(APP)
    # PyInstaller cannot follow an editable install by itself.
    command = [sys.executable, "-m", "PyInstaller", "-p", Path(ortpy.__file__).parents[1], "app.py"]
    env = {**os.environ, "PYINSTALLER_CONFIG_DIR": str(tmp_path / "config")}
    frozen = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert frozen.returncode == 0, frozen.stderr
    program = [tmp_path / "dist" / "app" / "app", tmp_path / "model.onnx", tmp_path / "cache"]
    done = subprocess.run(program, env={}, capture_output=True, text=True)
    assert list((tmp_path / "cache").iterdir()), done.stderr
    assert done.stdout.split() == ["-8.0", "-8.0"], done.stderr
