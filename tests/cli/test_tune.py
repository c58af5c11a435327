import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import build, f32, i64, rand

from ortpy._kernels.gemm import float_gemm, scaled_gemm
from ortpy.cli import main
from ortpy.cli.accuracy import accuracy

HOSTILE = "<script>\x1b[2J"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scaled_gemm, "GAINFUL_BITS", frozenset({8, 16}))
    monkeypatch.setattr(float_gemm, "HAS_BFLOAT16", False)
    feeds = {"x": rand(30, 256), "scale": f32([2])}
    model = build("p = MatMul(x, w)  y = Mul(p, scale)", feeds, consts={"w": rand(256, 64)})
    model.graph.node[-1].output[0] = model.graph.output[0].name = HOSTILE
    onnx.save(model, "model.onnx")
    for seed in range(3):
        np.save(f"x{seed}.npy", rand(30, 256, seed=seed))
        np.savez(f"all{seed}.npz", x=rand(30, 256, seed=seed), scale=f32([2]))


def tune(capsys, line, status=0):
    assert main(f"tune model.onnx -t 0 {line}".split()) == status
    out, err = capsys.readouterr()
    assert "\x1b" not in out + err
    return json.loads(out) if "--json" in line else out or err


@pytest.mark.parametrize("feeds", ["all0.npz all1.npz all2.npz", "x0.npy x1.npy x2.npy scale=[2]"])
def test_each_precision_is_measured_on_each_sample(capsys, feeds):
    report = tune(capsys, f"{feeds} --json")
    assert (report["samples"], report["best"]) == (3, None)
    assert report["runs_as"]["bfloat16"] == "int16"
    floats, int16, int8 = report["precisions"].values()
    assert floats["outputs"][HOSTILE] == {"relative_error": 0, "cosine": 1, "agreement": 1}
    assert 0 < int16["outputs"][HOSTILE]["relative_error"] < 1e-3
    assert 1e-3 < int8["outputs"][HOSTILE]["relative_error"] < 0.05
    assert floats["weight_bytes"] > 1.8 * int16["weight_bytes"] > 3 * int8["weight_bytes"]
    assert int8["speed"] == floats["milliseconds"] / int8["milliseconds"]


@pytest.mark.parametrize(("tolerance", "passing"), [(0, 1), (1e-3, 2), (0.5, 3)])
def test_the_fastest_within_the_tolerance_is_named(capsys, tolerance, passing):
    report = tune(capsys, f"all0.npz --tolerance {tolerance} --json")
    times = {name: entry["milliseconds"] for name, entry in report["precisions"].items()}
    assert report["best"] == min(list(times)[:passing], key=times.get)


def test_the_text_and_the_page(capsys):
    out = tune(capsys, "all0.npz --tolerance 0 --html page.html")
    assert "The fastest within a relative error of 0 is float32." in out
    assert "gains nothing from bfloat16, which runs as int16" in out
    page = Path("page.html").read_text(encoding="utf-8")
    assert page.count("<circle") == 3 and "tolerance 0" in page
    assert "<script" not in page and "&lt;script&gt;" in page


def test_a_random_model_is_pointed_out(capsys):
    onnx.save(build("y = RandomNormalLike(x)", {"x": rand(30, 256)}), "model.onnx")
    out = tune(capsys, "x0.npy --tolerance 0.1", status=1)
    assert "even two float32 runs differ" in out and "No precision is within" in out


def test_a_missing_feed_is_named(capsys):
    assert "no value for 'scale'" in tune(capsys, "x0.npy", status=1)


@pytest.mark.parametrize(
    ("got", "expected", "want"),
    [
        (f32([[3, 0], [0, 4]]), f32([[3, 0], [4, 0]]), (32**0.5 / 5, 9 / 25, 0.5)),
        (f32([np.nan, 2]), f32([np.nan, 1]), (1, 1, 1)),
        (f32([np.inf]), f32([1]), (math.inf, 0, None)),
        (f32([1, 2]), f32([1]), (math.inf, None, None)),
        (i64([1, 2, 3, 4]), i64([1, 2, 3, 5]), (0.25, None, 0.75)),
        ([{"a": 0.0, "b": 1.0}], [{"a": 1.0, "b": 0.0}], (2**0.5, 0, 0)),
        (f32([]), f32([]), (0, None, None)),
    ],
)
def test_accuracy(got, expected, want):
    assert accuracy([got], [expected]) == pytest.approx(want)


@pytest.mark.parametrize("flag", [["--precision", "int8"], ["--precision=int8"]])
def test_exec_sets_the_default_of_the_program(flag):
    code = "import sys, onnxruntime as o; print(o.SessionOptions().precision, *sys.argv[1:])"
    command = [sys.executable, "-m", "ortpy", "exec", *flag, "-c", code, "--precision", "own"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["int8", "--precision", "own"]
