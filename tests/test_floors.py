"""The benchmarks keep a table of floors for each machine."""

import pytest

from racing.floors import Floors
from racing.results import Result


def floors_on(cpu, path):
    return Floors(path, {"cpu": cpu, "isa": "avx2", "isa_capped": False})


def result(case, ratio):
    return Result(case, 1, {"ortpy": 1.0, "onnxruntime": ratio})


def test_recording_keeps_other_machines_and_other_cases(tmp_path):
    path = tmp_path / "floors.toml"
    path.write_text("")
    floors_on('Slow "2.0"', path).record([result("a", 1), result("b", 4)])
    floors_on("Fast", path).record([result("a", 2)])
    floors_on("Fast", path).record([result("c", 3)])

    def floor(cpu, case):
        return floors_on(cpu, path).floor(result(case, 1), "onnxruntime")

    assert [floor('Slow "2.0"', case) for case in "ab"] == [0.85, 3.4]
    assert floor("Fast", "a") == 1.7
    assert floor("Fast", "b") == pytest.approx(0.7)
    assert floor("Unknown", "a") == pytest.approx(0.85 * 0.7)
    assert floor("Unknown", "d") == 0
