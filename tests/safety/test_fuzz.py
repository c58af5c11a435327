"""A short run of the fuzzer, and what it has found. `make fuzz` is the long one."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import build, i64, load, rand

import ortpy


def test_mutants_give_a_result_or_an_ortpy_exception():
    done = subprocess.run(
        [sys.executable, "-m", "fuzz", "--count=4000", "--jobs=2"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    answered, at_load, in_run, _ = map(int, re.findall(r"\d+", done.stdout.replace(",", "")))
    assert min(answered, at_load, in_run) > 400


@pytest.mark.parametrize("call", ["Slice(x, one, one)", "Tile(x, zero)", "Pad(x, crop)"])
def test_extra_output_beside_an_empty_one(call):
    feeds, consts = {"x": rand(4)}, {"zero": i64([0]), "one": i64([1]), "crop": i64([-4, 0])}
    with pytest.raises(ortpy.InvalidGraph, match="more outputs"):
        load(build(f"y, z = {call}", feeds, ["y", "z"], consts), optimise=False).run(None, feeds)


@pytest.mark.parametrize(
    "window", ["kernel_shape = [-9, -9]", "kernel_shape = [3, 3], strides = [1, -2]"]
)
def test_a_negative_window_is_not_split_for_ever(window):
    feeds = {"x": rand(1, 8, 9, 9)}
    with pytest.raises(ortpy.Fail, match=r"kernel_shape|strides"):
        load(build(f"y = MaxPool<{window}>(x)", feeds)).run(None, feeds)


@pytest.mark.parametrize("dtype", [complex, object])
def test_scales_that_are_no_real_numbers(dtype):
    feeds, consts = {"x": rand(1, 4)}, {"scales": np.array(["1", "2"]).astype(dtype)}
    with pytest.raises(ortpy.Fail, match="scales"):
        load(build('y = Resize(x, "", scales)', feeds, consts=consts)).run(None, feeds)


def test_a_fractional_axis_of_a_transform():
    feeds, consts = {"x": rand(1, 4, 2)}, {"axis": np.float32(1.5)}
    with pytest.raises(ortpy.Fail, match="axis"):
        load(build('y = DFT(x, "", axis)', feeds, consts=consts)).run(None, feeds)
