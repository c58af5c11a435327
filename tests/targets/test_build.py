"""What the build promises: detection, old compilers, sanitizers and room for a plan."""

import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from native_build import DEBUG_FLAGS, Compiler, instruction_sets
from targets.toolchain import HOST, ROOT, TESTS, Toolchain

from ortpy._kernels.runtime.core import ISA, TARGET

LISTER = TESTS.parent / "runnable_sets.c"
on_x86 = pytest.mark.skipif(HOST != "x86_64", reason="these instruction sets are x86-64's")


def test_the_target_describes_this_cpu():
    assert ISA in TARGET.instruction_sets
    assert TARGET.lanes == {"avx512": 16, "avx2": 8}.get(ISA, 4)
    assert 4096 <= TARGET.l1_bytes < TARGET.l2_bytes


@on_x86
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_avx2_needs_every_feature_that_it_is_compiled_with(tmp_path):
    host = Toolchain()
    program = host.link(tmp_path / "sets", [LISTER])
    host.emulator = ["qemu-x86_64"]
    assert host.run(program, [], "-cpu", "Haswell") == ["portable", "avx2"]
    with chdir(ROOT):
        flags = instruction_sets(HOST)[1].flags
    for feature in ["xsave", *(flag.removeprefix("-m") for flag in flags)]:
        assert host.run(program, [], "-cpu", f"Haswell,-{feature}") == ["portable"], feature


@on_x86
def test_an_old_compiler_leaves_out_what_it_lacks(tmp_path):
    old = tmp_path / "old-cc"
    old.write_text('#!/bin/sh\ncase "$*" in *-mavx512*|*-mavxvnni*) exit 1;; esac\nexec cc "$@"\n')
    old.chmod(0o755)
    host = Toolchain(compiler=str(old))
    host.compiler.folder = tmp_path
    assert host.sets("integer_gemm") == ["portable", "avx2"]
    assert set(host.run(host.link(tmp_path / "sets", [LISTER]), [])) <= {"portable", "avx2"}
    program = host.link(tmp_path / "test", [TESTS / "nonzero.c", TESTS / "harness.c"], ["nonzero"])
    assert host.run(program, ["portable", "avx512"]) == ["portable"]


def test_the_debug_build_sees_signed_overflow(tmp_path):
    source, program = tmp_path / "overflow.c", tmp_path / "overflow"
    source.write_text(
        "int main(int n, char **_) { volatile int sum = n + 2147483647; return !sum; }"
    )
    compiler = Compiler(["cc"], HOST, tmp_path, DEBUG_FLAGS)
    with chdir(ROOT):
        compiler.run([*map(compiler.compile, compiler.units(source)), *DEBUG_FLAGS, "-o", program])
    done = subprocess.run([program], capture_output=True, text=True)
    assert "signed integer overflow" in done.stderr


COMPILE_AS_SETUP_DOES = """
import pathlib, subprocess, sys, setup
source = pathlib.Path(sys.argv[1])
declarations, generated = setup.stage_declarations(), source.with_suffix(".c")
subprocess.run([sys.executable, "-m", "cython", "-3", f"-I{declarations}", source], check=True)
generated.write_text(setup.finished(generated))
subprocess.run(["cc", "-fsyntax-only", "-Ikernels/native", *setup.python_flags(), generated])
"""


def test_a_plan_that_does_not_fit_does_not_compile(tmp_path):
    pytest.importorskip("Cython")
    source = tmp_path / "greedy.pyx"
    source.write_text(
        "from ortpy._kernels.runtime.core cimport Call\n"
        "cdef struct Small:\n    char text[4096]\n"
        "cdef struct Large:\n    char text[4097]\n"
        "cdef char read(Call *call):\n"
        "    return (<Small *>call.plan).text[0] + (<const Large *>call.plan).text[0]\n"
    )
    # In a process of its own, since setuptools cannot be imported after pip.
    command = [sys.executable, "-c", COMPILE_AS_SETUP_DOES, source]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert len(re.findall("error: .*too large for call.plan", done.stderr)) == 1
    assert "Large" in done.stderr


def test_only_the_system_layer_names_posix():
    posix = re.compile(
        r"\bos\.(pread|register_at_fork|sched_|sysconf|O_NONBLOCK)|import (fcntl|resource)\b"
        r"|from posix|#include <(unistd|pthread|sched|windows|sys/\w+)\.h>"
    )
    patterns = ["ortpy/**/*.py", "kernels/*/*.pyx", "kernels/*/*.pxd", "kernels/native/**/*.[ch]"]
    files = [file for pattern in patterns for file in Path(ROOT).glob(pattern)]
    naming = {file.stem for file in files if posix.search(file.read_text("utf-8"))}
    assert naming == {"system", "system_posix", "system_windows"}
