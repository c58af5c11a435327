"""Tells PyInstaller what it cannot see: ortpy imports operators and kernels by name."""

from PyInstaller import isolated
from PyInstaller.utils.hooks import collect_data_files, collect_submodules


@isolated.decorate
def imported_by(modules: list[str]) -> list[str]:
    """PyInstaller cannot read the import statements of compiled modules."""
    import importlib
    import sys

    for name in modules:
        importlib.import_module(name)
    return [name for name in sys.modules if name in sys.stdlib_module_names]


kernels = collect_submodules("ortpy._kernels")
hiddenimports = [
    *collect_submodules("ortpy", lambda name: "pyinstaller" not in name),
    *imported_by(kernels),
]
datas = collect_data_files("ortpy", includes=["build_digest.txt", "cli/demo_data/*"])
# Optional and large. They are bundled if the program itself imports them.
excludedimports = ["cloudpickle", "dask", "pandas"]
