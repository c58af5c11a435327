"""The weight store."""

import threading
import tracemalloc

import numpy as np
import onnx
import pytest
from support import assert_same, build, rand

import ortpy
from ortpy.compiler.opdef import kernels
from ortpy.runtime import weights
from ortpy.runtime.constant import Constant
from ortpy.runtime.plan import Plan, Step


def plan_of(*constants):
    steps = [Step(kernels.Packed(constant), [], [], [], None) for constant in constants]
    return Plan(steps, [f"step {i}" for i in range(len(steps))], [], 0, [], 0)


def test_equal_recipes_share_one_packing():
    constant, store = Constant.of(rand(50, 20)), weights.WeightStore()
    store.load(plan := plan_of(constant, constant, Constant.of(rand(10))))
    assert store[plan.steps[0].kernel] is store[plan.steps[1].kernel]
    assert store.size == 4 * (1000 + 10)


def test_packing_uses_the_threads_and_reports_a_failure(monkeypatch):
    monkeypatch.setattr(weights, "BYTES_FOR_A_THREAD", 1)
    both_reading = threading.Barrier(2, timeout=60)

    def read(fails=False):
        both_reading.wait()
        if fails:
            raise ortpy.Fail("the disk has gone")
        return rand(8)

    store = weights.WeightStore()
    store.load(plan_of(Constant(1, [8], read), Constant(1, [8], read)), threads=2)
    assert store.size == 64
    with pytest.raises(ortpy.Fail, match="the disk has gone"):
        store.load(plan_of(Constant(1, [8], read), Constant(1, [8], lambda: read(True))), 2)


def test_sixteen_bit_weights_are_never_widened(tmp_path):
    x, w = rand(1, 1024).astype(np.float16), (rand(1024, 1024) / 32).astype(np.float16)
    onnx.save(build("y = MatMul(x, w)", {"x": x}, consts={"w": w}), path := tmp_path / "model.onnx")
    ortpy.InferenceSession(path)  # imports all that it needs
    tracemalloc.start()
    session = ortpy.InferenceSession(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * w.nbytes
    assert_same(session.run(None, {"x": x})[0], np.float16(np.float32(x) @ np.float32(w)), 2e-3)
