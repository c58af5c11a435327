import json

import onnx
import pytest
from support import build, rand

import ortpy
from ortpy.cli import main


@pytest.fixture
def cache(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORTPY_CACHE_DIR", "cache")
    onnx.save(build("y = MatMul(x, w)", {"x": rand(2, 3)}, consts={"w": rand(3, 4)}), "model.onnx")

    def run(line, status=0):
        assert main(["cache", *line.split()]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line else out or err

    return run


def test_fill_makes_the_entry_that_a_program_will_use(cache):
    assert cache("--json")["entries"] == []
    (entry,) = cache("fill model.onnx --json")["entries"]
    assert ortpy.InferenceSession("model.onnx")._cache_entry == entry["file"]
    assert "model.onnx" in cache("list")
    assert len(cache("fill model.onnx -o 0 --json")["entries"]) == 2


def test_clear_removes_only_its_own_files(cache, tmp_path):
    cache("fill model.onnx")
    (tmp_path / "cache" / "notes.txt").write_text("mine")
    (tmp_path / "cache" / "x.ortpy-plan").write_text("torn")
    assert "damaged" in cache("list")
    assert cache("clear --json")["removed"] == 2
    assert [file.name for file in (tmp_path / "cache").iterdir()] == ["notes.txt"]


def test_refusals_name_the_cause(cache, monkeypatch):
    assert "needs one or more models" in cache("fill", 1)
    assert "could not be cached" in cache("fill model.onnx --dir model.onnx/cache", 1)
    monkeypatch.delenv("ORTPY_CACHE_DIR")
    assert "ORTPY_CACHE_DIR" in cache("list", 1)
