"""The instruction set is chosen at import, so each one needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ortpy._kernels.runtime.core import ISA, available_isas

TESTS = Path(__file__).parents[1]
ISAS = ["portable", "avx2", "avx512", "neon"]
INTEGER_TESTS = [
    *(f"ops/quantised/test_{name}.py" for name in ("n_bits", "integer", "quantise", "precision")),
    "passes/test_quantised.py",
]
KERNEL_TESTS = [
    "ops/attention/test_attention.py",
    *(f"ops/nn/test_{name}.py" for name in ("conv", "norm", "pooling", "recurrent", "resize")),
    *(f"ops/tensor/test_{name}.py" for name in ("elementwise", "inner_product", "matmul")),
    *(f"ops/tensor/test_{name}.py" for name in ("indexing", "movement", "reduce", "sampling")),
    "ops/text/test_searches.py",
    *(f"passes/test_{name}.py" for name in ("chains", "layout", "linear", "staging")),
    *INTEGER_TESTS,
]


def python(*arguments, isa, extensions="1"):
    settings = {**os.environ, "ORTPY_ISA": isa, "ORTPY_ISA_EXTENSIONS": extensions}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=TESTS, env=settings, capture_output=True, text=True)


def rerun(files, isa, **settings):
    if isa not in available_isas():
        pytest.skip(f"this CPU cannot run {isa}")
    done = python("-m", "pytest", "-qx", "-p", "no:cacheprovider", *files, isa=isa, **settings)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]


def choose(isa):
    return python("-c", "from ortpy._kernels.runtime.core import ISA; print(ISA)", isa=isa)


@pytest.mark.parametrize("isa", [isa for isa in ISAS if isa != ISA])
def test_operators_on_the_other_instruction_sets(isa):
    rerun(KERNEL_TESTS, isa=isa)


@pytest.mark.parametrize("isa", ISAS[1:])
def test_integer_operators_without_dot_products(isa):
    rerun(INTEGER_TESTS, isa=isa, extensions="0")


@pytest.mark.parametrize("isa", [*ISAS, ""])
def test_the_setting_is_followed_if_the_cpu_allows(isa):
    want = isa if isa in available_isas() else available_isas()[-1]
    assert choose(isa).stdout.strip() == want


def test_case_and_spaces_do_not_matter():
    assert choose(" Portable ").stdout.strip() == "portable"


def test_an_unknown_setting_lists_the_known_ones():
    done = choose("sse9")
    assert done.returncode != 0
    assert "ORTPY_ISA is 'sse9', but must be one of portable, avx2, avx512, neon" in done.stderr
