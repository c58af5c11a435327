"""Runs the C tests in micro/ on this CPU's targets, and on NEON under an emulator."""

import os
import platform
import shutil

import pytest
from targets.toolchain import NATIVE, Toolchain

from ortpy._kernels.runtime.core import available_isas

pytest.importorskip("Cython", reason="the flags come from setup.py, which needs Cython")

HOST = platform.machine().replace("arm64", "aarch64")
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
FAMILIES = sorted(source.stem for source in NATIVE.glob("micro/*.c"))
ALSO_LINKED = {
    "attention_int16": ["attention"],
    "gemm_bfloat16": ["gemm"],
    "inner_product": ["gemm"],
}


@pytest.fixture
def arm():
    if HOST == "aarch64":
        pytest.skip("NEON runs natively here")
    if missing := [tool for tool in (CROSS_COMPILER, EMULATOR) if not shutil.which(tool)]:
        refuse = pytest.fail if os.environ.get("ORTPY_REQUIRE_NEON") else pytest.skip
        refuse(f"no {missing[0]}: install gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, qemu-user")
    return Toolchain("aarch64", CROSS_COMPILER, [EMULATOR])


def linked(toolchain, family, folder):
    toolchain.link(folder / family, family, [family, *ALSO_LINKED.get(family, [])])
    return folder / family


@pytest.mark.parametrize("family", FAMILIES)
def test_on_this_cpu(family, tmp_path):
    host = Toolchain(HOST, os.environ.get("CC", "cc"))
    passed = host.run(linked(host, family, tmp_path), host.targets(family))
    assert set(available_isas()) <= set(passed)


@pytest.mark.parametrize("family", FAMILIES)
def test_neon_under_emulation(family, arm, tmp_path):
    program, targets = linked(arm, family, tmp_path), list(arm.targets(family))
    # The first of these CPUs lacks the dot product, so plain NEON cannot lean on it unnoticed.
    assert arm.run(program, targets, "-cpu", "cortex-a53") == ["portable", "neon"]
    assert arm.run(program, targets[2:], "-cpu", "neoverse-n1") == targets[2:]
