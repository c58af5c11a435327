"""Compiles and links the kernels' C, for this machine or another. setup.py and the C tests use it.

It runs GCC or clang itself, with the same flags on every system. Python's own flags are left out:
they are MSVC's on Windows, and elsewhere they hide signed overflow from the sanitizers.
"""

import functools
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

NATIVE = Path("kernels/native")
SYSTEM_LAYER = [NATIVE / "system_posix.c", NATIVE / "system_windows.c"]

# Contraction is off so that a vector body and its scalar tail round alike.
COMMON_FLAGS = ["-Wall", "-fPIC", "-fno-math-errno", "-ffp-contract=off", "-fvisibility=hidden"]
RELEASE_FLAGS = ["-g0", "-DNDEBUG", "-fwrapv"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
DEBUG_FLAGS = ["-Og", "-g1", *SANITIZERS]  # -Og unrolls nothing, which saves most of the time


class BuildError(Exception):
    pass


class InstructionSet(NamedTuple):
    name: str
    is_extension: bool
    flags: list[str]
    instruction: str
    base: str  # the value of ORTPY_ISA under which it runs


def instruction_sets(machine: str) -> list[InstructionSet]:
    """The machine's rows of instruction_sets.h, after portable C."""
    table = (NATIVE / "instruction_sets.h").read_text(encoding="utf-8")
    rows = table.partition(f"#define {machine.upper()}_SETS(X)")[2].partition("\n\n")[0]
    sets, flags, bases = [], {"portable": list[str]()}, dict[str, str]()
    for name, parent, traits, own, instruction in re.findall(
        r'X\((\w+), (\w+), \d+, ([^,]+), "(.*?)", "(.*?)"', rows
    ):
        flags[name] = [*flags[parent], *own.split()]
        is_extension = "EXTENSION" in traits
        bases[name] = bases[parent] if is_extension else name
        sets.append(InstructionSet(name, is_extension, flags[name], instruction, bases[name]))
    # Few x86-64 CPUs run portable C, and on Arm only tests do: it is not worth half the build.
    effort = {"x86_64": ["-O1", "-ftree-vectorize"], "aarch64": ["-Og"]}.get(machine, [])
    portable = ["-DTARGET_PORTABLE", *effort]
    return [InstructionSet("portable", False, portable, "", "portable"), *sets]


def headers_of(source: Path) -> set[Path]:
    """The project's headers that a C file includes, directly or not."""
    found, pending = set(), [source]
    while pending:
        file = pending.pop()
        text = file.read_text(encoding="utf-8", errors="replace")
        for name in re.findall(r'^[ \t]*#include "(.+)"', text, re.MULTILINE):
            for header in (Path(os.path.normpath(base / name)) for base in (file.parent, NATIVE)):
                if header.is_file() and header not in found:
                    found.add(header)
                    pending.append(header)
    return found


class Unit(NamedTuple):
    """One run of the compiler."""

    source: Path
    built: Path
    flags: tuple[str, ...]


class Compiler:
    """Paths are relative to the checkout. `last_flags` override all others."""

    def __init__(
        self, command: Sequence[str], machine: str, folder: Path, last_flags: Sequence[str]
    ) -> None:
        self.command, self.machine, self.folder = list(command), machine, folder
        self.last_flags = list(last_flags)
        self.stand_ins: dict[str, Compiler] = {}  # by instruction set: what compiles its kernels

    @functools.cached_property
    def sets(self) -> list[InstructionSet]:
        """Those that this compiler and its assembler know. Old ones lack some."""
        portable, *others = instruction_sets(self.machine)
        return [portable, *filter(self._knows, map(self._in_own_spelling, others))]

    def _in_own_spelling(self, set_: InstructionSet) -> InstructionSet:
        """Zig names Arm's extensions after a CPU, not after an architecture."""
        if not any("zig" in Path(word).name for word in self.command):
            return set_
        flags = [flag.replace("-march=armv8.2-a", "-mcpu=generic+v8_2a") for flag in set_.flags]
        return set_._replace(flags=flags)

    def _knows(self, set_: InstructionSet) -> bool:
        probe = self.folder / "probes" / f"{set_.name}.c"
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_text(f'void probe(void) {{ __asm__("{set_.instruction}"); }}\n', "utf-8")
        try:
            self.run([*set_.flags, "-c", probe, "-o", probe.with_suffix(".o")])
        except BuildError:
            print(f"{' '.join(self.command)} lacks {set_.name}: ortpy is built without it")
            return False
        return True

    def sets_for(self, family: Path) -> list[InstructionSet]:
        listed = re.search(r"^// Also built for: (.*)$", family.read_text("utf-8"), re.MULTILINE)
        extensions = listed[1].split() if listed else []
        return [set_ for set_ in self.sets if not set_.is_extension or set_.name in extensions]

    def units(self, source: Path, flags: Sequence[str] = ()) -> list[Unit]:
        """What a C file needs compiled. `flags` are for plain files: a family has its own."""
        if source.parent == NATIVE / "micro":
            return self._family_units(source)
        if source == NATIVE / "target.c":
            lacking = {set_.name for set_ in instruction_sets(self.machine)}
            lacking -= {set_.name for set_ in self.sets}
            left_out = "".join(f"|SET_BIT({name})" for name in sorted(lacking))
            layer = [self._unit(file, "plain", ["-O2"]) for file in SYSTEM_LAYER]
            return [self._unit(source, "plain", ["-O1", f"-DLEFT_OUT=0{left_out}"]), *layer]
        return [self._unit(source, "plain", ["-O2", *flags])]

    def _family_units(self, family: Path) -> list[Unit]:
        sets = self.sets_for(family)
        best_first = "".join(f"X({set_.name})" for set_ in reversed(sets))
        listing = [f"-DFAMILY={family.stem}", f"-DBUILT_FOR={best_first}"]
        return [
            *(self.stand_ins.get(set_.name, self)._variant(family, set_) for set_ in sets),
            self._unit(NATIVE / "variants.c", f"variants/{family.stem}", listing),
        ]

    def _variant(self, family: Path, set_: InstructionSet) -> Unit:
        return self._unit(family, set_.name, ["-O3", f"-DTARGET={set_.name}", *set_.flags])

    def _unit(self, source: Path, variant: str, flags: Sequence[str]) -> Unit:
        built = self.folder / variant / source.parent.name / f"{source.stem}.o"
        return Unit(source, built, (*COMMON_FLAGS, f"-I{NATIVE}", *flags, *self.last_flags))

    def compile(self, unit: Unit) -> Path:
        """Does nothing if the source, its headers and the flags are as they were."""
        record, flags = unit.built.with_suffix(".flags"), " ".join(unit.flags)
        has_same_flags = record.exists() and record.read_text("utf-8") == flags
        if not (has_same_flags and is_newer(unit.built, [unit.source, *headers_of(unit.source)])):
            unit.built.parent.mkdir(parents=True, exist_ok=True)
            unit.built.unlink(missing_ok=True)
            self.run([*unit.flags, "-c", unit.source, "-o", unit.built])
            record.write_text(flags, "utf-8")
        return unit.built

    def run(self, arguments: Sequence[str | Path]) -> None:
        command = [*self.command, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise BuildError(f"{' '.join(command)}\n{done.stdout}{done.stderr}")
        # Zig warns about a flag that it has itself given to clang.
        print(re.sub(r"zig: warning: argument unused.*\n", "", done.stderr), end="")


def is_newer(built: Path, inputs: Sequence[Path]) -> bool:
    return built.exists() and all(f.stat().st_mtime <= built.stat().st_mtime for f in inputs)
