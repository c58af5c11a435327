"""Runs the C tests in micro/ on this CPU's instruction sets, and on Arm's under an emulator."""

import os
import shutil
from functools import cache, partial

import pytest
from targets.toolchain import HOST, NATIVE, ROOT, TESTS, Toolchain

from ortpy._kernels.runtime.core import available_isas

CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
FAMILIES = sorted(source.stem for source in (ROOT / NATIVE).glob("micro/*.c"))
ALSO_LINKED = {
    "attention_balanced": ["attention"],
    "attention_int16": ["attention"],
    "gemm_bfloat16": ["gemm"],
    "inner_product": ["gemm"],
}
# Each set runs on a CPU that lacks the later ones, so it cannot lean on them unnoticed.
ARM_CPUS = {
    "portable": "cortex-a53",
    "neon": "cortex-a53",
    "neondot": "neoverse-n1",
    "neoni8mm": "max",
    "neonbf16": "max",
}
ON_HOST = Toolchain()


@pytest.fixture(scope="module")
def arm():
    if HOST == "aarch64":
        pytest.skip("NEON runs natively here")
    if missing := [tool for tool in (CROSS_COMPILER, EMULATOR) if not shutil.which(tool)]:
        refuse = pytest.fail if os.environ.get("ORTPY_REQUIRE_NEON") else pytest.skip
        refuse(f"no {missing[0]}: install gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, qemu-user")
    # Nobody reads a cross-compiler's warnings otherwise.
    return Toolchain("aarch64", f"{CROSS_COMPILER} -Werror", [EMULATOR])


def linked(toolchain, family, folder):
    sources = [TESTS / f"{family}.c", TESTS / "harness.c"]
    return toolchain.link(folder / family, sources, [family, *ALSO_LINKED.get(family, [])])


@pytest.fixture(scope="module")
def host_program(tmp_path_factory):
    return cache(partial(linked, ON_HOST, folder=tmp_path_factory.mktemp("micro")))


@pytest.mark.parametrize(
    ("family", "name"), [(family, name) for family in FAMILIES for name in ON_HOST.sets(family)]
)
def test_on_this_cpu(family, name, host_program):
    if ON_HOST.run(host_program(family), [name]) != [name]:
        assert name not in available_isas()
        pytest.skip(f"this CPU cannot run {name}")


@pytest.mark.parametrize("family", FAMILIES)
def test_neon_under_emulation(family, arm, tmp_path):
    program = linked(arm, family, tmp_path)
    for name in arm.sets(family):
        assert arm.run(program, [name], "-cpu", ARM_CPUS[name]) == [name]
