"""Writes the tables by which a load imports only the operators and kernels that it needs.

Run `make index` after adding or moving either; a test fails until then.
"""

import ast
import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
OPERATORS = "ortpy.compiler.ops"

KERNEL_INDEX = '''"""Each kernel class's module. Written by tools/write_indexes.py"""

import functools
import importlib
from typing import Any


@functools.cache
def kernel_class(name: str) -> Any:
    return getattr(importlib.import_module(f"ortpy._kernels.{{MODULES[name]}}"), name)


# The subclasses of Packed.
PACKED = {{
{packed}}}

MODULES = {{
{modules}}}
'''

OPERATOR_INDEX = '''"""Each operator's families. Written by tools/write_indexes.py"""

FAMILIES = {{
{families}}}
'''


def kernel_index() -> str:
    modules, bases = dict[str, str](), dict[str, list[str]]()
    for stub in ROOT.glob("kernels/*/*.pyi"):
        for entry in ast.parse(stub.read_text()).body:
            if isinstance(entry, ast.ClassDef):
                if entry.name in modules:
                    raise SystemExit(f"two classes of the kernels are called {entry.name}")
                modules[entry.name] = f"{stub.parent.name}.{stub.stem}"
                bases[entry.name] = [ast.unparse(base) for base in entry.bases]

    def is_packed(name: str) -> bool:
        return name == "Packed" or any(map(is_packed, bases.get(name, ())))

    return KERNEL_INDEX.format(
        packed="".join(f'    "{name}",\n' for name in sorted(filter(is_packed, modules))),
        modules="".join(f'    "{name}": "{module}",\n' for name, module in sorted(modules.items())),
    )


def operator_index() -> str:
    from ortpy.compiler.opdef import registry

    for module in pkgutil.walk_packages(
        importlib.import_module(OPERATORS).__path__, f"{OPERATORS}."
    ):
        importlib.import_module(module.name)
    lines = []
    for op, versions in sorted(registry.OPERATORS.items()):
        families = sorted({version.module.removeprefix(f"{OPERATORS}.") for version in versions})
        lines.append(f'    "{op}": "{" ".join(families)}",\n')
    return OPERATOR_INDEX.format(families="".join(lines))


def indexes() -> Iterator[tuple[Path, str]]:
    """In this order, because importing the operators may need the first."""
    yield ROOT / "ortpy/runtime/kernel_index.py", kernel_index()
    yield ROOT / "ortpy/compiler/opdef/operator_index.py", operator_index()


if __name__ == "__main__":
    for path, text in indexes():
        path.write_text(text)
