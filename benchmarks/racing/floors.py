"""The least ratio that each case may show against each peer."""

import json
import math
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from racing.results import Result

MARGIN = 0.85  # a floor is this share of the ratio that was measured
OTHER_CPU_FACTOR = 0.7
PEAK_FLOORS = {"avx512": 0.9, "avx2": 0.88}
PEAK_FLOOR_WITH_ADDERS = 1.1  # Winograd's inner product needs fewer multiply-adds
HEADER = """\
# The least ratio of a peer's cost to ortpy's, by machine, peer, case and thread count.
# `make bench BENCH=--record-floors` rewrites the running machine's tables and keeps the others.
"""


class Floors:
    def __init__(self, path: Path, machine: dict[str, Any]) -> None:
        self.path, self.machine = path, machine
        self.tables = tomllib.loads(path.read_text(encoding="utf-8"))
        self.name = f"{machine['cpu']}, {machine['isa']}"

    @property
    def same_cpu(self) -> bool:
        return self.name in self.tables

    def floor(self, result: Result, peer: str) -> float:
        recorded = {
            name: floors[str(result.threads)]
            for name, peers in self.tables.items()
            if str(result.threads) in (floors := peers.get(peer, {}).get(result.case, {}))
        }
        if self.name in recorded:
            return recorded[self.name]
        if not recorded or self.machine["isa_capped"] or self.machine["isa"] == "portable":
            return 0  # the peers have wider vectors than ortpy may use
        return min(*recorded.values(), 1) * OTHER_CPU_FACTOR

    def breaches(self, result: Result) -> list[str]:
        breaches = [
            f"{ratio:.2f} against {peer} is below the floor of {floor:.2f}"
            for peer, ratio in result.ratios.items()
            if ratio < (floor := self.floor(result, peer))
        ]
        share, floor = result.share_of_peak, PEAK_FLOORS.get(self.machine["isa"], 0)
        if self.machine.get("spare_adders"):
            floor = PEAK_FLOOR_WITH_ADDERS
        if share is not None and share < floor:
            breaches.append(f"{share:.1%} of the FMA peak is below the floor of {floor:.0%}")
        return breaches

    def record(self, results: Iterable[Result]) -> None:
        """Other machines keep their floors, and so do the cases that were not run."""
        own = self.tables.setdefault(self.name, {})
        for result in results:
            for peer, ratio in result.ratios.items():
                floors = own.setdefault(peer, {}).setdefault(result.case, {})
                floors[str(result.threads)] = math.floor(100 * MARGIN * ratio) / 100
        lines = []
        for name, peers in sorted(self.tables.items()):
            for peer, table in sorted(peers.items()):
                lines += ["", f"[{json.dumps(name)}.{peer}]"]
                for case, floors in sorted(table.items()):
                    pairs = ", ".join(f"{count} = {floors[count]}" for count in sorted(floors))
                    lines.append(f'"{case}" = {{ {pairs} }}')
        self.path.write_text(HEADER + "\n".join(lines) + "\n", encoding="utf-8")
