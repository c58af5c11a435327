"""Builds ortpy's wheel for another system on Linux x86-64, and tests it under an emulator.

    python tools/cross.py windows|arm|macos [--quick] [-- PYTEST ARGUMENTS]

It installs what it lacks: Debian's packages with apt-get, and the other system's Python from
conda-forge into build/cross/. Emulators check answers, and say nothing of speed.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTHON_VERSION = "3.12"  # not the oldest, so that the stable ABI is put to use
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")


def run(*command: str | Path, **settings: str) -> None:
    print("+", shlex.join(map(str, command)), flush=True)
    if subprocess.run(command, cwd=ROOT, env={**os.environ, **settings}).returncode:
        raise SystemExit(f"{command[0]} failed")


def zig(target: str) -> list[str]:
    spec = find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise SystemExit("the compiler is missing: pip install ziglang")
    return [str(Path(spec.origin).with_name("zig")), "cc", "-target", target]


def install_debian_packages(names: list[str]) -> None:
    def is_installed(name: str) -> bool:
        query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", name]
        return subprocess.run(query, capture_output=True, text=True).stdout == "installed"

    if missing := [name for name in names if not is_installed(name)]:
        apt = [*(["sudo"] if os.geteuid() else []), "apt-get", "-qq", "-y"]
        run(*apt, "update")
        run(*apt, "install", "--no-install-recommends", *missing, DEBIAN_FRONTEND="noninteractive")


class System:
    platform: str  # as sysconfig names it
    conda_platform: str
    wheel_platforms: tuple[str, ...]
    conda_options: tuple[str, ...] = ()
    debian_packages: tuple[str, ...] = ()
    test_requirements: tuple[str, ...] = ("pytest", "pillow")
    # A quick build leaves Cython's modules unoptimised. These flags do that for micro-kernels too.
    quick_flags = "-O0 -fno-sanitize=all"  # at -O0, Zig would add checks
    headers = f"include/python{PYTHON_VERSION}"
    packages = f"lib/python{PYTHON_VERSION}/site-packages"

    def __init__(self) -> None:
        self.folder = ROOT / "build" / "cross" / self.platform
        self.prefix = self.folder / "python"
        self.site = self.prefix / self.packages

    def compiler(self) -> list[str]:
        raise NotImplementedError

    def link_flags(self) -> list[str]:
        return []

    def python(self) -> Path | None:
        """A program that runs the system's Python here, if there can be one."""
        return None

    def write_launcher(self, path: Path, script: str) -> Path:
        path.write_text(f"#!/bin/sh\n{script}\n", "utf-8")
        path.chmod(0o755)
        return path

    def install_python(self) -> None:
        install_debian_packages(list(self.debian_packages))
        project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
        requirements = [*project["dependencies"], *self.test_requirements]
        record = self.folder / "requirements.txt"
        if record.exists() and record.read_text("utf-8").splitlines() == requirements:
            return
        if not shutil.which("micromamba"):
            raise SystemExit("micromamba fetches the other system's Python: please install it")
        shutil.rmtree(self.prefix, ignore_errors=True)
        run(
            *("micromamba", "create", "--quiet", "--yes", "--prefix", self.prefix),
            *("--channel", "conda-forge", "--platform", self.conda_platform, *self.conda_options),
            f"python={PYTHON_VERSION}",
            CONDA_OVERRIDE_GLIBC="2.36",
            CONDA_OVERRIDE_OSX="13.0",
            MAMBA_ADD_PIP_AS_PYTHON_DEPENDENCY="false",
        )
        self.pip_install(*requirements)
        record.write_text("\n".join(requirements), "utf-8")

    def pip_install(self, *arguments: str | Path) -> None:
        run(
            *(sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"),
            *("--target", self.site, "--upgrade", "--no-compile", "--only-binary", ":all:"),
            *("--python-version", PYTHON_VERSION),
            *(f"--platform={name}" for name in self.wheel_platforms),
            *arguments,
        )

    def build_wheel(self, is_quick: bool) -> Path:
        wheels = self.folder / "dist"
        for stale in (wheels, *ROOT.glob(f"build/lib.{self.platform}-*")):
            shutil.rmtree(stale, ignore_errors=True)
        headers = [self.prefix / self.headers, self.site / "numpy/_core/include"]
        run(
            sys.executable,
            "-c",
            "import sys, setuptools.build_meta as backend\n"
            "backend.build_wheel(sys.argv[1], {'--global-option': sys.argv[2:]})",
            wheels,
            *("--quiet", "egg_info", "--egg-base", self.folder),  # so that builds may run together
            _PYTHON_HOST_PLATFORM=self.platform,
            CC=shlex.join(self.compiler()),
            CFLAGS=self.quick_flags if is_quick else "",
            CPPFLAGS=shlex.join([*(f"-I{folder}" for folder in headers), *["-O0"] * is_quick]),
            LDFLAGS=shlex.join(self.link_flags()),
        )
        (wheel,) = wheels.glob("*.whl")
        return wheel


class Windows(System):
    platform, conda_platform, wheel_platforms = "win-amd64", "win-64", ("win_amd64",)
    debian_packages = ("wine", "wine64")
    test_requirements = (*System.test_requirements, "colorama")  # pytest needs it there
    headers, packages = "include", "Lib/site-packages"

    def compiler(self) -> list[str]:
        return zig("x86_64-windows-gnu")

    def link_flags(self) -> list[str]:
        return [str(self.prefix / "libs" / "python3.lib")]

    def python(self) -> Path:
        # numpy calls functions that wine's own C library lacks, so Python's copy takes its place.
        # Left out are what would wait for a user, and WMI, in which `platform` would crash.
        settings = {
            "WINEPREFIX": str(self.folder / "wine"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,wbemprox,winedbg.exe=",
            "WINEPATH": str(self.prefix / "Library" / "bin"),
            "LC_ALL": "C.UTF-8",
        }
        if not (self.folder / "wine").exists():
            run("wine", "winecfg", "-v", "win10", **settings)
        command = ["env", *map("=".join, settings.items()), "wine", str(self.prefix / "python.exe")]
        # Python under wine cannot start with a file as its standard stream, so they are pipes.
        script = f'set -o pipefail; : | {shlex.join(command)} "$@" 2>&1 | cat'
        return self.write_launcher(
            self.folder / "run", f'exec bash -c {shlex.quote(script)} - "$@"'
        )


class Arm(System):
    platform = conda_platform = "linux-aarch64"
    wheel_platforms = ("manylinux_2_28_aarch64", "manylinux2014_aarch64", "linux_aarch64")
    debian_packages = (
        *("gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "libstdc++6-arm64-cross", "qemu-user"),
    )
    quick_flags = ""  # `make test-targets` has compiled them already

    def compiler(self) -> list[str]:
        return ["aarch64-linux-gnu-gcc"]

    def python(self) -> Path:
        # Python takes the launcher for itself, and so starts its children under the emulator too.
        # The CPU has every extension but those that are slow to emulate and that ortpy never uses.
        python = shlex.quote(str(self.prefix / "bin" / f"python{PYTHON_VERSION}"))
        emulator = f"qemu-aarch64 -L {ARM_LIBRARIES} -cpu max,pauth=off,sve=off,sme=off"
        script = f'exec {emulator} -0 "$0" {python} "$@"'
        return self.write_launcher(self.prefix / "bin" / "emulated-python", script)


class MacOS(System):
    platform, conda_platform = "macosx-13.0-arm64", "osx-arm64"
    wheel_platforms = ("macosx_13_0_arm64",)
    conda_options = ("--no-deps",)  # only its headers are of use
    test_requirements = ()

    def compiler(self) -> list[str]:
        return zig("aarch64-macos.13.0")


def test(system: System, python: Path, wheel: Path, selection: list[str]) -> None:
    """The installed wheel, and not the checkout, whose folder a safe path leaves out."""
    system.pip_install("--no-deps", wheel)
    answers = system.folder.relative_to(ROOT) / "answers"
    run(sys.executable, "tests/targets/real_model.py", answers, PYTHONPATH="benchmarks")
    run(
        *(python, "-m", "pytest", "-p", "no:cacheprovider", "-p", "targets.without_peers"),
        *selection,
        ORTPY_REAL_MODEL=str(answers),
        PYTHONPATH="",
        PYTHONSAFEPATH="1",
        PYTHONDONTWRITEBYTECODE="",
    )


def main() -> None:
    systems = {"windows": Windows, "arm": Arm, "macos": MacOS}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("system", choices=systems)
    parser.add_argument("--quick", action="store_true", help="optimise less and test less")
    parser.add_argument("tests", nargs="*", help="pytest's arguments, in place of the selection")
    args = parser.parse_intermixed_args()
    system = systems[args.system]()
    system.install_python()
    wheel = system.build_wheel(args.quick)
    if python := system.python():
        listed = f"@tests/targets/selections/{'quick' if args.quick else args.system}.txt"
        test(system, python, wheel, args.tests or [listed])
    if not args.quick:
        (ROOT / "dist").mkdir(exist_ok=True)
        print("wrote", shutil.copy(wheel, ROOT / "dist"))


if __name__ == "__main__":
    main()
