"""Builds each kernels/*/*.pyx as a module of ortpy._kernels.

A module names its C files in a `# distutils: sources = ...` line. Those under native/micro/ are
compiled once for each instruction set; everything else is baseline code, so the wheel is portable.
ORTPY_DEBUG=1 builds with checks and sanitizers, in folders of its own: see `make test-debug`.
"""

import os
import platform
import re
import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("kernels")
NATIVE = KERNELS / "native"
DEBUG = os.environ.get("ORTPY_DEBUG") == "1"
BUILD = Path("build/debug" if DEBUG else "build")
MACHINE = platform.machine().replace("arm64", "aarch64")

AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
TARGETS = {
    "x86_64": {"avx2": AVX2, "avx512": AVX512},
    "aarch64": {"neon": []},
}
# Built only for the micro-kernels that list them in a `// Also built for:` line.
EXTENDED_TARGETS = {
    "x86_64": {
        "avxvnni": [*AVX2, "-mavxvnni"],
        "avx512vnni": [*AVX512, "-mavx512vnni"],
        "avx512bf16": [*AVX512, "-mavx512vnni", "-mavx512bf16"],
    },
    "aarch64": {"neondot": ["-march=armv8.2-a+dotprod"]},
}

# Contraction is off so that a vector body and its scalar tail round alike.
COMMON_FLAGS = ["-g0", "-fno-math-errno", "-ffp-contract=off", "-fvisibility=hidden"]
SANITIZERS = ["-fsanitize=address,undefined"] if DEBUG else []
# These come last, and so override the others. -Og unrolls nothing, which saves most of the time.
DEBUG_FLAGS = ["-Og", "-g1", "-UNDEBUG", "-fno-sanitize-recover=all", *SANITIZERS] if DEBUG else []
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": DEBUG,
    "wraparound": False,
    "initializedcheck": DEBUG,
    "cdivision": True,
    "auto_pickle": False,
    "binding": False,
}


def targets_of(source: Path, machine: str = MACHINE) -> dict[str, list[str]]:
    listed = re.search(r"^// Also built for: (.*)$", source.read_text(), re.MULTILINE)
    extended = EXTENDED_TARGETS.get(machine, {})
    return {
        "portable": ["-DTARGET_PORTABLE"],
        **TARGETS.get(machine, {}),
        **{name: extended[name] for name in extended if listed and name in listed[1].split()},
    }


def headers_of(source: Path) -> set[Path]:
    """The project's headers that a C file includes, directly or not."""
    found, pending = set(), [source]
    while pending:
        file = pending.pop()
        for name in re.findall(r'^\s*#include "(.+)"', file.read_text(errors="replace"), re.M):
            for header in (Path(os.path.normpath(base / name)) for base in (file.parent, NATIVE)):
                if header.is_file() and header not in found:
                    found.add(header)
                    pending.append(header)
    return found


class BuildPerTarget(build_ext):
    def run(self) -> None:
        if self.editable_mode:  # pip's folders are temporary; these let a later build carry on
            tag = f"{self.plat_name}-{sys.implementation.cache_tag}"
            self.build_temp, self.build_lib = str(BUILD / f"temp.{tag}"), str(BUILD / f"lib.{tag}")
        super().run()

    def build_extension(self, ext: Extension) -> None:
        sources = [Path(source) for source in ext.sources]
        micro = [source for source in sources if source.parent == NATIVE / "micro"]
        ext.sources = [str(source) for source in sources if source not in micro]
        ext.extra_objects = [
            self.compile_for(source, target, flags)
            for source in micro
            for target, flags in targets_of(source).items()
        ]
        headers = {str(header) for source in sources for header in headers_of(source)}
        ext.depends = [*ext.extra_objects, *sorted(headers)]
        super().build_extension(ext)
        ext.sources = [str(source) for source in sources]

    def compile_for(self, source: Path, target: str, flags: list[str]) -> str:
        folder = os.path.join(self.build_temp, target)
        (built,) = self.compiler.object_filenames([str(source)], output_dir=folder)
        changed = max(file.stat().st_mtime for file in {source, *headers_of(source)})
        if self.force or not os.path.exists(built) or os.path.getmtime(built) < changed:
            flags = ["-O3", *COMMON_FLAGS, *DEBUG_FLAGS, f"-DTARGET={target}", *flags]
            self.compiler.compile([str(source)], folder, None, [str(NATIVE)], extra_postargs=flags)
        return str(built)


def stage_declarations() -> Path:
    """Cython finds `ortpy._kernels.x` only in folders of that name, which package_dir is not."""
    package = BUILD / "pxd" / "ortpy" / "_kernels"
    wanted = {package / f.relative_to(KERNELS): f.read_text() for f in KERNELS.glob("*/*.pxd")}
    folders = {package, package.parent, *(path.parent for path in wanted)}
    wanted |= {folder / "__init__.pxd": "" for folder in folders}
    for path, text in wanted.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
    return BUILD / "pxd"


def extensions() -> list[Extension]:
    modules = [
        Extension(
            f"ortpy._kernels.{source.parent.name}.{source.stem}",
            [str(source)],
            include_dirs=[str(NATIVE), numpy.get_include()],
            define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
            extra_compile_args=["-O2", *COMMON_FLAGS, *DEBUG_FLAGS],
            extra_link_args=SANITIZERS,
        )
        for source in sorted(KERNELS.glob("*/*.pyx"))
    ]
    return cythonize(
        modules,
        build_dir=str(BUILD / "cython"),
        include_path=[str(stage_declarations())],
        compiler_directives=DIRECTIVES,
        cache="CYTHON_CACHE_DIR" in os.environ,
    )


if __name__ == "__main__":
    if sys.platform == "darwin":  # a universal Python would ask for two architectures at once
        os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
    setup(
        packages=[
            *find_packages(include=["ortpy*"], exclude=["*._kernels*"]),
            "ortpy._kernels",
            *(f"ortpy._kernels.{name}" for name in find_packages(KERNELS)),
        ],
        package_dir={"ortpy._kernels": "kernels"},
        package_data={
            "ortpy": ["py.typed"],
            "": ["*.pyi"],
            "ortpy.cli": ["demo_data/*"],
            "ortpy.dropin": ["path/*.py"],
        },
        include_package_data=False,
        ext_modules=extensions(),
        cmdclass={"build_ext": BuildPerTarget},
        options={"build": {"build_base": str(BUILD)}, "build_ext": {"parallel": os.cpu_count()}},
    )
