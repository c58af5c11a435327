"""Rewrites the tables of operators.md from the registry: `python docs/list_operators.py`.

With `--onnxruntime`, it also asks the installed onnxruntime which CPU operators it has.
"""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from onnx import defs

from ortpy._kernels.runtime.core import Kernel
from ortpy.compiler.graph.ir import NEWEST
from ortpy.compiler.opdef.registry import INTERNAL, OPERATORS, Operator, import_all_operators
from ortpy.compiler.passes.simplify.expand import NEWEST_OPSETS
from ortpy.runtime.kernel_index import MODULES, kernel_class

MARKER = "<!-- The rest is written by docs/list_operators.py. -->\n"
MISSING = "## Missing operators"
# onnxruntime's optimiser writes these for its own memory layouts, and for no other machine.
LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
PYTHON_KERNELS = {"NumpyKernel", "Driver"}


def names_in(code: CodeType) -> set[str]:
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)


def kernels_of(function: Callable[..., Any], seen: set[object]) -> set[str]:
    """The kernel classes that a function names, by itself or through ortpy's other functions."""
    seen.add(function)
    names = names_in(function.__code__)
    named = [function.__globals__.get(name) for name in names]
    named += [cell.cell_contents for cell in function.__closure__ or ()]
    modules = [item for item in named if ".compiler.ops." in getattr(item, "__name__", "")]
    named += [getattr(module, name, None) for module in modules for name in names]
    named = [getattr(item, "__wrapped__", item) for item in named]
    classes = names & MODULES.keys() if "kernels" in names else set()
    found = {name for name in classes if issubclass(kernel_class(name), Kernel)}
    for item in named:
        is_ours = isinstance(item, FunctionType) and ".compiler.op" in item.__module__
        if is_ours and item not in seen:
            found |= kernels_of(item, seen)
    return found - {"Filter"}


def way_of(operator: Operator) -> str:
    if operator.is_composite:
        return "composite"
    kernels = kernels_of(operator.function, set())
    if not kernels & PYTHON_KERNELS:
        return "native"
    return "native or numpy" if kernels - PYTHON_KERNELS else "numpy"


def row(domain: str, name: str, operators: list[Operator], first: int) -> str:
    spans: list[tuple[int, int, str]] = []
    for operator in sorted(operators, key=lambda operator: operator.since):
        since, way = max(operator.since, first), way_of(operator)
        if spans and spans[-1][1:] == (since - 1, way):
            since = spans.pop()[0]
        spans.append((since, operator.until, way))
    cells = []
    if spans[-1][0] == NEWEST:  # the composites before it only put nodes into its form
        spans = [(spans[0][0], NEWEST, spans[-1][2])]
    for since, until, way in spans:
        until = NEWEST_OPSETS.get(domain, since) if until == NEWEST else until
        cells.append((f"{since} to {until}" if since < until else str(since), way))
    versions, ways = ("; ".join(column) for column in zip(*cells, strict=True))
    return f"| {name} | {ways} |" if domain == INTERNAL else f"| {name} | {versions} | {ways} |"


def onnxruntime_operators() -> tuple[str, set[str]]:
    """The version, and the operators that have a CPU kernel."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    return onnxruntime.__version__, {
        f"{kernel.domain}.{kernel.op_name}".lstrip(".")
        for kernel in get_all_opkernel_def()
        if kernel.provider == "CPUExecutionProvider" and kernel.domain not in LAYOUT_DOMAINS
    }


def listed_operators(page: str) -> tuple[str, set[str]]:
    """The same, of those that the page lists. They differ between onnxruntime's builds."""
    section = page.partition(MISSING)[2]
    rows = re.findall(r"^\| `(.+)` \| (.+) \|$", section, re.MULTILINE)
    names = {f"{domain}.{name}" for domain, listed in rows for name in listed.split(", ")}
    version = re.findall(r"onnxruntime (\S+) has", section)[0]
    return version, {re.sub(r"^ai\.onnx\.(?=\w+$)", "", name) for name in names}


def missing_section(version: str, theirs: set[str]) -> list[str]:
    by_domain = defaultdict(list)
    for op in sorted(theirs - OPERATORS.keys() - {"Constant"}):
        domain, _, name = op.rpartition(".")
        by_domain[domain or "ai.onnx"].append(name)
    return [
        *("", MISSING, ""),
        f"onnxruntime {version} has CPU kernels for these, and ortpy has none. Those of its",
        "internal memory layouts are left out.",
        *("", "| Domain | Operators |", "|---|---|"),
        *(f"| `{domain}` | {', '.join(names)} |" for domain, names in sorted(by_domain.items())),
    ]


def updated(page: str, asks_onnxruntime: bool = False) -> str:
    import_all_operators()
    versions = defaultdict(list)
    for schema in defs.get_all_schemas_with_history():
        versions[schema.domain, schema.name].append(schema.since_version)
    rows = defaultdict(list)
    for op, operators in sorted(OPERATORS.items()):
        domain, _, name = op.rpartition(".")
        rows[domain].append(row(domain, name, operators, min(versions[domain, name], default=1)))
    lines = []
    for domain in sorted(rows):
        columns = ["Operator", *["Opsets"] * (domain != INTERNAL), "Runs as"]
        title = "Internal operators" if domain == INTERNAL else domain or "ai.onnx"
        lines += ["", f"## {title}", "", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
        lines += rows[domain]
    theirs = onnxruntime_operators() if asks_onnxruntime else listed_operators(page)
    lines += missing_section(*theirs)
    return page.partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"


if __name__ == "__main__":
    path = Path(__file__).with_name("operators.md")
    path.write_text(updated(path.read_text(), "--onnxruntime" in sys.argv))
