"""What a run measured, on which machine, and its form as JSON and as table rows."""

import json
import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from racing.race import OPTIONAL, OURS, REFERENCE

LLAMA_CPP = "llama_cpp"  # a peer for Decoder alone
PEERS = (REFERENCE, OPTIONAL, LLAMA_CPP)
TITLES = {OURS: "ortpy", REFERENCE: "onnxruntime", OPTIONAL: "OpenVINO", LLAMA_CPP: "llama.cpp"}


@dataclass
class Result:
    case: str  # "group/name"
    threads: int
    costs: dict[str, float]  # by runtime
    unit: str = "seconds"  # or "bytes"
    error: float = 0  # relative L2 distance of ortpy's answer from onnxruntime's
    share_of_peak: float | None = None
    remarks: dict[str, str] = field(default_factory=dict)  # on peers that failed or strayed

    @property
    def ratios(self) -> dict[str, float]:
        """Each peer's cost over ortpy's: above 1, ortpy wins."""
        return {peer: self.costs[peer] / self.costs[OURS] for peer in PEERS if peer in self.costs}

    def cost_text(self, runtime: str) -> str:
        if (cost := self.costs.get(runtime)) is None:
            return "-"
        if self.unit == "bytes":
            return f"{cost / 2**20:.0f} MiB"
        return f"{cost:.2f} s" if cost >= 0.9995 else f"{cost * 1e3:#.3g}".rstrip(".") + " ms"

    def cells(self) -> list[str]:
        ratios = [f"{self.ratios[peer]:.2f}" if peer in self.costs else "-" for peer in PEERS]
        return [*map(self.cost_text, TITLES), *ratios]


COLUMNS = [*TITLES.values(), *(f"vs {TITLES[peer]}" for peer in PEERS)]


def describe_machine() -> dict[str, Any]:
    from cpuinfo import get_cpu_info

    import ortpy
    from ortpy._kernels.gemm import float_gemm as gemm
    from ortpy._kernels.runtime import core
    from ortpy.compiler.passes.cpu.inner_product import has_spare_adders

    versions = {"python": platform.python_version(), OURS: ortpy.__version__}
    for package in ("numpy", "onnx", REFERENCE, OPTIONAL, "llama-cpp-python"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    cpu = get_cpu_info()
    # Virtual machines give many generations of CPU one brand name; the numbers tell them apart.
    numbers = [f"{key} {cpu[key]}" for key in ("family", "model") if key in cpu]
    return {
        "cpu": ", ".join([cpu.get("brand_raw", platform.machine()), *numbers]),
        "cores": os.cpu_count(),
        "isa": core.ISA,
        "isa_capped": bool(os.environ.get("ORTPY_ISA")),
        "bfloat16": bool(gemm.HAS_BFLOAT16),
        "spare_adders": has_spare_adders(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def save(path: Path, machine: dict[str, Any], results: Iterable[Result]) -> None:
    document = {"machine": machine, "results": [asdict(result) for result in results]}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1) + "\n")


def load(path: Path) -> tuple[dict[str, Any], list[Result]]:
    document = json.loads(path.read_text())
    return document["machine"], [Result(**fields) for fields in document["results"]]
