"""Builds each kernels/*/*.pyx as a module of ortpy._kernels.

A module names its C files in a `# distutils: sources = ...` line. Those under native/micro/ are
compiled once for each instruction set; everything else is baseline code, so the wheel is portable.
CC, CFLAGS and LDFLAGS are honoured. ORTPY_DEBUG=1 builds with checks and sanitizers, in folders of
its own: see `make test-debug`.
"""

import gc
import hashlib
import os
import platform
import re
import shlex
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).parent / "tools"))
from native_build import DEBUG_FLAGS, RELEASE_FLAGS, SANITIZERS, BuildError, Compiler, is_newer

KERNELS = Path("kernels")
DEBUG = os.environ.get("ORTPY_DEBUG") == "1"
BUILD = Path("build/debug" if DEBUG else "build")
PLATFORM = sysconfig.get_platform()  # a cross build sets it with _PYTHON_HOST_PLATFORM
WINDOWS, MACOS = PLATFORM.startswith("win"), PLATFORM.startswith("macos")
# One wheel serves every Python from 3.11. The free-threaded ones have no stable interface.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": DEBUG,
    "wraparound": False,
    "initializedcheck": DEBUG,
    "cdivision": True,
    "auto_pickle": False,
    "binding": False,
    "freethreading_compatible": True,
}
# In these, the helpers that Cython writes run in every call, or for every field of a model file.
BUSY_MODULES = {"core", "program", "wire", "control", "features"}


def machine() -> str:
    name = PLATFORM.rpartition("-")[2].replace("universal2", platform.machine())
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def words_of(variable: str) -> list[str]:
    words = shlex.split(os.environ.get(variable, ""), posix=os.name != "nt")
    return [word.strip('"') for word in words]


def compiler_command() -> list[str]:
    if sys.platform == "win32":  # Zig is a clang that pip can install, with headers for Windows
        default = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"]
    else:
        default = shlex.split(sysconfig.get_config_var("CC"))
    return words_of("CC") or default


def link_flags() -> list[str]:
    if MACOS:
        flags = ["-undefined", "dynamic_lookup"]
    elif sys.platform == "win32":
        version = "" if STABLE_ABI else f"{sys.version_info.minor}t"
        flags = [str(Path(sys.base_prefix, "libs", f"python3{version}.lib"))]
    else:
        flags = [] if WINDOWS else ["-pthread", "-lm"]
    return ["-shared", *flags, *(SANITIZERS if DEBUG else []), *words_of("LDFLAGS")]


def python_flags() -> list[str]:
    """CPPFLAGS come first, so that a cross build finds the other system's Python and numpy."""
    flags = [*words_of("CPPFLAGS"), "-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION"]
    flags += ["-DPy_LIMITED_API=0x030B0000" if STABLE_ABI else "-DPy_GIL_DISABLED=1"]
    flags += ["-DMS_WIN64="] if WINDOWS else []  # Python 3.11 defines it for MSVC alone
    headers = [
        sysconfig.get_path("include"),
        sysconfig.get_path("platinclude"),
        numpy.get_include(),
    ]
    return [*flags, *(f"-I{folder}" for folder in headers)]


def write_if_changed(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text("utf-8") != text:
        path.write_text(text, "utf-8")


def finished(generated: Path) -> str:
    """Cython's C, with two additions that Cython cannot express."""
    text = generated.read_text("utf-8")
    # What follows the module's own functions sets it up, parses arguments and raises errors. To
    # optimise that would take a third of the compiler's time.
    if generated.stem not in BUSY_MODULES:
        section = "/* #### Code section: module_exttypes ### */\n"
        pragmas = (
            '#if defined(__clang__)\n#pragma clang optimize off\n#else\n#pragma GCC optimize "O0"\n'
        )
        text = text.replace(section, f"{section}{pragmas}#endif\n", 1)
    for struct in sorted(set(re.findall(r"\(\(([\w ]+?) *\*\)\w+(?:->|\.)call_plan\b", text))):
        room = "sizeof(((struct __pyx_t_5ortpy_8_kernels_7runtime_4core_Call *)0)->call_plan)"
        text += f'_Static_assert(sizeof({struct}) <= {room}, "too large for call.plan");\n'
    return text


def compiler_for(folder: Path, flags: list[str]) -> Compiler:
    objects = folder / "objects" / PLATFORM
    return Compiler(compiler_command(), machine(), objects, [*flags, *words_of("CFLAGS")])


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        compiler = compiler_for(BUILD, DEBUG_FLAGS if DEBUG else RELEASE_FLAGS)
        if DEBUG and (isa := os.environ.get("ORTPY_ISA")):
            # Sanitizing the kernels that will not run would take half the time.
            release = compiler_for(Path("build"), RELEASE_FLAGS)
            compiler.stand_ins = {set_.name: release for set_ in compiler.sets if set_.base != isa}
        units = {}
        for extension in self.extensions:
            generated, *native = map(Path, extension.sources)
            module = BUILD / "modules" / generated.parent.name / generated.name
            write_if_changed(module, finished(generated))
            units[extension.name] = [
                *compiler.units(module, python_flags()),
                *(unit for source in native for unit in compiler.units(in_checkout(source))),
            ]

        def link(name: str) -> None:
            objects, module = (
                [unit.built for unit in units[name]],
                Path(self.get_ext_fullpath(name)),
            )
            if not is_newer(module, objects):
                module.parent.mkdir(parents=True, exist_ok=True)
                linked = objects[0].with_name(module.name)  # with whatever else a linker writes
                compiler.run([*objects, *link_flags(), "-o", linked])
                module.write_bytes(linked.read_bytes())

        try:
            with ThreadPoolExecutor(self.parallel or os.cpu_count()) as pool:
                every = dict.fromkeys(unit for listed in units.values() for unit in listed)
                list(pool.map(compiler.compile, every))
                list(pool.map(link, units))
        except BuildError as error:
            raise CompileError(str(error)) from None

    def get_ext_filename(self, name: str) -> str:
        if WINDOWS and STABLE_ABI:  # even when it is built on another system
            return os.path.join(*name.split(".")) + ".pyd"
        return super().get_ext_filename(name)

    def copy_extensions_to_source(self) -> None:
        """Python prefers a module built for its own version, so a stale one would hide the new."""
        for stale in KERNELS.glob(f"*/*{sysconfig.get_config_var('EXT_SUFFIX')}"):
            stale.unlink()
        super().copy_extensions_to_source()


class BuildWithDigest(build_py):
    """The cache's key has this digest of the sources, so that a build uses no other's entries."""

    def run(self) -> None:
        if self.editable_mode:
            return super().run()
        # What an earlier release left there would end up in the wheel.
        shutil.rmtree(Path(self.build_lib, "ortpy"), ignore_errors=True)
        super().run()
        digest = hashlib.sha256(repr([DEBUG, compiler_command(), words_of("CFLAGS")]).encode())
        for file in sorted([*Path("ortpy").rglob("*.py"), *KERNELS.rglob("*")]):
            if file.suffix in (".py", ".pyx", ".pxd", ".c", ".h"):
                digest.update(file.as_posix().encode() + file.read_bytes())
        write_if_changed(Path(self.build_lib, "ortpy", "build_digest.txt"), digest.hexdigest())


def in_checkout(source: Path) -> Path:
    """Cython lists its copy of each C file, under the build folder."""
    return Path(*source.parts[source.parts.index(KERNELS.name) :])


def stage_declarations() -> Path:
    """Cython finds `ortpy._kernels.x` only in folders of that name, which package_dir is not."""
    package = BUILD / "pxd" / "ortpy" / "_kernels"
    wanted = {
        package / file.relative_to(KERNELS): file.read_text("utf-8")
        for file in KERNELS.glob("*/*.pxd")
    }
    folders = {package, package.parent, *(path.parent for path in wanted)}
    wanted |= {folder / "__init__.pxd": "" for folder in folders}
    for path, text in wanted.items():
        write_if_changed(path, text)
    return BUILD / "pxd"


def extensions() -> list[Extension]:
    modules = [
        Extension(
            f"ortpy._kernels.{source.parent.name}.{source.stem}",
            [str(source)],
            py_limited_api=STABLE_ABI,
        )
        for source in sorted(KERNELS.glob("*/*.pyx"))
    ]
    gc.set_threshold(500_000)  # or the collector takes a third of Cython's time
    return cythonize(
        modules,
        build_dir=str(BUILD / "cython"),
        include_path=[str(stage_declarations())],
        compiler_directives=DIRECTIVES,
        cache="CYTHON_CACHE_DIR" in os.environ,
    )


if __name__ == "__main__":
    if MACOS:  # a universal Python would name the wheel for two architectures
        system = os.environ.get("MACOSX_DEPLOYMENT_TARGET", "13.0")
        own = f"macosx-{system}-{machine().replace('aarch64', 'arm64')}"
        os.environ.setdefault("MACOSX_DEPLOYMENT_TARGET", system)
        os.environ.setdefault("_PYTHON_HOST_PLATFORM", own)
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
        cmdclass={"build_ext": BuildKernels, "build_py": BuildWithDigest},
        options={
            "build": {"build_base": str(BUILD)},
            "bdist_wheel": {"py_limited_api": "cp311"} if STABLE_ABI else {},
        },
    )
