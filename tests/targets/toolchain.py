"""Builds the C tests with the instruction sets and flags that the package gets."""

import os
import platform
import shlex
import subprocess
import sysconfig
from contextlib import chdir, contextmanager
from pathlib import Path

from native_build import COMMON_FLAGS, NATIVE, RELEASE_FLAGS, Compiler

ROOT = Path(__file__).parents[2]
TESTS = Path(__file__).parent / "micro"
HOST = platform.machine().replace("arm64", "aarch64")


@contextmanager
def in_root():
    with chdir(ROOT):
        yield


class Toolchain:
    """`emulator` is the command that runs this machine's programs, if it is not the host."""

    def __init__(self, machine=HOST, compiler=None, emulator=()):
        command = shlex.split(compiler or os.environ.get("CC", "cc"))
        # In the folders of the package's own builds, whose objects then serve here too.
        system = f"linux-{machine}" if emulator else sysconfig.get_platform()
        self.compiler = Compiler(command, machine, Path("build/objects", system), RELEASE_FLAGS)
        self.emulator = list(emulator)

    @in_root()
    def sets(self, family):
        return [set_.name for set_ in self.compiler.sets_for(NATIVE / "micro" / f"{family}.c")]

    @in_root()
    def link(self, program, sources, families=()):
        native = [NATIVE / "target.c", *(NATIVE / "micro" / f"{name}.c" for name in families)]
        units = [unit for source in native for unit in self.compiler.units(source)]
        flags = [*COMMON_FLAGS, "-O1", "-fno-strict-aliasing", f"-I{NATIVE}", "-pthread"]
        flags += ["-static"] if self.emulator else []
        objects = map(self.compiler.compile, units)
        self.compiler.run([*flags, *sources, *objects, "-lm", "-o", program])
        return program

    def run(self, program, arguments, *emulator_options):
        command = [*self.emulator, *emulator_options, program, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()
