import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import assert_same, build, f32, i64, rand

from ortpy.cli import COMMANDS, main
from ortpy.cli.profile_page import render_page

X, W = rand(2, 3), rand(3, 4)
HOSTILE = "<script>\x1b[2J"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = build("y = MatMul(x, w)", {"x": X}, consts={"w": W})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model.graph.node[0].name = model.producer_name = HOSTILE
    onnx.save(model, "model.onnx")


@pytest.fixture
def ortpy(capsys):
    """Runs a command; gives its JSON, its text, or for a refusal its message."""

    def run(line, status=0):
        try:
            found = main(line.split())
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        assert "\x1b" not in out + err
        return json.loads(out) if "--json" in line else out or err

    return run


def save_data_set(folder, x, y):
    Path(folder).mkdir()
    for name, array in (("input_0", x), ("output_0", y)):
        onnx.save_tensor(numpy_helper.from_array(array), f"{folder}/{name}.pb")


@pytest.mark.parametrize("command", COMMANDS)
def test_help(ortpy, command):
    assert command in ortpy("")
    assert ortpy(f"{command} --help").startswith(f"usage: ortpy {command}")


@pytest.mark.parametrize(
    ("line", "status", "fault"),
    [
        ("inspct model.onnx", 2, "invalid choice"),
        ("inspect absent.onnx", 1, "'absent.onnx' does not exist"),
        ("run", 2, "MODEL"),
        ("run model.onnx", 1, "no value for 'x'"),
        ("run model.onnx z=1", 1, "no input 'z'"),
        ("run model.onnx x=[1,", 1, "not valid JSON"),
        ("run model.onnx x=[1,2]", 1, "rank 1, not 2"),
        ("run model.onnx x.npy", 1, "'x.npy' does not exist"),
        ("run model.onnx model.onnx", 1, "not a .npz"),
        ("run model.onnx -I --save y.csv", 1, "--save takes"),
        ("run model.onnx -I --save absent/y.npy", 1, "cannot write"),
        ("run model.onnx -I --output z", 1, "no output 'z'"),
        ("run model.onnx -I -f bacth:2", 1, "no free dimension 'bacth'"),
        ("perf model.onnx -I -r 0", 2, "above 0"),
        ("perf model.onnx -I -f batch", 2, "NAME:SIZE"),
        ("test .", 1, "no .onnx file with"),
        ("exec", 2, "PROGRAM"),
        ("run model.onnx x=" + "[" * 600 + "]" * 600, 1, "nest too deeply"),
        ("run model.onnx x=null", 1, "no value for 'x'"),
        ("run model.onnx -I -f batch:999999999999999999", 1, "cannot make up"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_gets_one_line(ortpy, line, status, fault):
    (message,) = ortpy(line, status).splitlines()
    assert fault in message


def test_inspect(ortpy):
    report = ortpy("inspect model.onnx --json")
    assert report["inputs"] == [{"name": "x", "type": "tensor(float)", "shape": ["batch", 3]}]
    assert (report["operators"], report["parameters"]) == ({"MatMul": 1}, 12)
    assert "ortpy can run this model" in ortpy("inspect model.onnx")
    onnx.save(build("y = Frobnicate(x)", {"x": X}), "odd.onnx")
    assert "not supported" in ortpy("inspect odd.onnx", 1)


@pytest.mark.parametrize(
    "feed", ["x.npy", "x=x.npy", "x.npz", "x.json", "wide.json", "set", "set/input_0.pb", "x={}"]
)
def test_run_reads_every_kind_of_feed(ortpy, feed):
    np.save("x.npy", X)
    np.savez("x.npz", x=X)
    Path("x.json").write_text(json.dumps({"x": X.tolist()}), "utf-8-sig")
    Path("wide.json").write_text(json.dumps(X.tolist()), "utf-16")
    save_data_set("set", X, X @ W)
    feed = feed.format(str(X.tolist()).replace(" ", ""))
    assert_same(f32(ortpy(f"run model.onnx --json {feed}")["y"]), X @ W)


def test_run_saves_whole_files_or_nothing(ortpy):
    np.save("x.npy", X)
    assert "y: float32[2, 4]" in ortpy("run model.onnx x.npy --save y.npz")
    assert_same(np.load("y.npz")["y"], X @ W)
    onnx.save(build("y = SequenceConstruct(x)", {"x": X}), "list.onnx")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "save it as .json" in ortpy("run list.onnx x.npy --save y.npz", 1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_json_is_strict_and_reads_back(ortpy):
    onnx.save(build("x = Identity(y)", {"y": X[0]}, ["x"]), "echo.onnx")
    assert ortpy('run echo.onnx y=[NaN,"-inf",1] --json') == {"x": ["nan", "-inf", 1]}
    Path("twice.json").write_text('{"y": [1, 2, 3], "y": [4, 5, 6]}')
    assert "appears twice" in ortpy("run echo.onnx twice.json", 1)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("\ufeff\r\n", "is empty"),
        ('```json\n{"x": [[1, 2, 3]]}\n```', "line 1, column 1, at '```json'"),
        ('{\r\n  // three\r\n  "x": [[1, 2, 3]]}', "line 2, column 3, at '// three'"),
        ('{"x": [[1, 2, 3]],}', "trailing commas"),
        ('{"x": [[1, "N/A", 3]]}', "the text 'N/A' at [0, 1]"),
        ('{"x": [[1, 2, null]]}', "None at [0, 2]"),
    ],
)
def test_json_as_people_write_it_gets_the_place_of_the_fault(ortpy, text, fault):
    Path("x.json").write_bytes(text.encode())
    assert fault in ortpy("run model.onnx x.json", 1)


def test_a_float_takes_a_json_number_however_it_is_spelt(ortpy):
    onnx.save(build("y = Identity(x)", {"x": rand(5)}), "echo.onnx")
    answer = ortpy(f'run echo.onnx x=[{10**20},-{2**64},1E+2,-0,"Infinity"] --json')["y"]
    assert answer == [float(f32(1e20)), -(2.0**64), 100, 0, "inf"]


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "set/input_0.pb"])
def test_a_damaged_feed_gets_an_answer_or_one_line(name, capsys):
    np.save("x.npy", X)
    np.savez_compressed("x.npz", x=X)
    save_data_set("set", X, X @ W)
    whole, refusals = Path(name).read_bytes(), 0
    for place in range(0, len(whole), 3):
        for damaged in (whole[:place], whole[:place] + b"(" + whole[place + 1 :]):
            Path(name).write_bytes(damaged)
            status = main(["run", "model.onnx", name])
            assert len(capsys.readouterr().err.splitlines()) == status
            refusals += status
    assert refusals >= len(whole) // 3


def test_a_bug_gets_one_line_too(ortpy, monkeypatch):
    monkeypatch.setattr("ortpy.cli.run.gather_feeds", None)
    monkeypatch.delenv("ORTPY_STRICT")
    (message,) = ortpy("run model.onnx -I", 1).splitlines()
    assert "fault of ortpy's own" in message


def decoder(body, **shapes):
    """Of two heads of size 8, where `q` is the embedded tokens."""
    model = build(f"q = Gather(table, input_ids)  {body}", {}, consts={"table": rand(5, 16)})
    for name, shape in shapes.items():
        kind = onnx.TensorProto.FLOAT if name.startswith("past") else onnx.TensorProto.INT64
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    onnx.save(model, "decoder.onnx")


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ("", [1, 2, 16]),
        ("-f s0:3 -f s1:4 -f s5:10", [3, 14, 16]),
        ("-f s1:4 -f s3:4", [1, 4, 16]),
        ("input_ids=[[1,2,3],[4,3,2]]", [2, 4, 16]),
        ("attention_mask=[[1,1,1,1,1]]", [1, 5, 16]),
    ],
)
def test_made_up_feeds_of_a_decoder_agree_whatever_their_sizes_are_called(ortpy, options, shape):
    body = """k = Concat<axis = 1>(past_key, q)  v = Concat<axis = 1>(past_value, q)  kv = Add(k, v)
        m = Cast<to = 1>(attention_mask)  y = Einsum<equation = "btd,bt->btd">(kv, m)
        """
    inputs = {"input_ids": ["s0", "s1"], "attention_mask": ["s2", "s3"], "position_ids": [None] * 2}
    decoder(body, **inputs, past_key=["s4", "s5", 16], past_value=["s6", "s7", 16])
    assert list(np.shape(ortpy(f"run decoder.onnx -I {options} --json")["y"])) == shape


def test_made_up_caches_get_the_head_size_that_the_model_does_not_declare(ortpy):
    body = """one = Constant<value_ints = [1]>()
        sums = ReduceSum<keepdims = 0>(attention_mask, one)
        last = Sub(sums, one)  ends = Cast<to = 6>(last)
        most = ReduceMax<keepdims = 0>(sums)  total = Cast<to = 6>(most)
        out, y, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
            q, q, q, past_key, past_value, ends, total)"""
    cache = ["batch", 2, "past", "kv_cache_dim"]
    inputs = {"input_ids": ["batch", "new"], "attention_mask": ["batch", "total"]}
    decoder(body, **inputs, past_key=cache, past_value=cache)
    assert np.shape(ortpy("run decoder.onnx -I -f past:6 --json")["y"]) == (1, 2, 7, 8)


def test_perf(ortpy):
    assert "P999" in ortpy("perf -v -m times -r 1 -I model.onnx")
    assert ortpy("perf -m duration -t 0 -I model.onnx --json")["ortpy"]["inferences"] == 1
    report = ortpy("perf model.onnx -I -r 9 -c 2 -x 1 -o 1 -f batch:5 -p trace --compare --json")
    assert report["ortpy"]["inferences"] == report["onnxruntime"]["inferences"] == 9
    assert report["largest_difference"]["y"] < 1e-5
    assert '{"float": [5, 4]}' in Path(report["profile"]).read_text()


def test_test(ortpy):
    save_data_set("test_data_set_0", X, X @ W)
    assert "1 of 1 models passed" in ortpy("test .")
    assert_same(f32(ortpy("run model.onnx --json")["y"]), X @ W)
    save_data_set("test_data_set_1", X, X @ W + f32([0, 0, 0.5, 0]))
    assert "test_data_set_1: output 'y' differs in 2 of 8 values" in ortpy("test .", 1)
    assert ortpy("test . --atol 0.6 --json")["passed"] == 1


def test_profile(ortpy):
    (node,) = ortpy("profile model.onnx -I -f batch:2 --json")["nodes"]
    assert node["nodes"] == [HOSTILE]
    assert node["gflops"] * node["ms"] * 1e6 == pytest.approx(2 * 2 * 3 * 4)
    assert "GFLOP/s" in ortpy("profile model.onnx -I --html page.html")
    page = Path("page.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_the_bars_of_the_chart_are_shares_of_the_total():
    page = render_page("m", "", [(("Operator", "%"), [("Conv", "60.0"), ("Add", "15.0")])])
    assert re.findall(r'<div style="width: ([\d.]+)%', page) == ["60.0", "15.0"]


DURATIONS = """
    noisy = Mul(x, gain)  [grow] length = Exp(noisy)  total = ReduceSum<keepdims = 0>(length)
    count = Cast<to = 7>(total)  kept = Max(count, zero)  ticks = Range(zero, kept, one)
    [fold] y = Reshape(ticks, target)
"""


def test_debug_follows_a_failure_through_integers_to_the_feed(ortpy):
    consts = {"zero": i64(0), "one": i64(1), "target": i64([3])}
    onnx.save(build(DURATIONS, {"x": X[0], "gain": f32(0)}, consts=consts), "speech.onnx")
    assert "No node fails" in ortpy("debug speech.onnx x=[1,2,3] gain=0")
    assert "Look at feed 'gain'" in ortpy("debug speech.onnx x=[1,2,3] gain=NaN", 1)
    report = ortpy("debug speech.onnx x=[1,2,3] gain=100 --json", 1)
    assert (report["origin"]["source"], report["suspect"]["name"]) == ("Exp 'grow'", "gain")


def test_debug_passes_over_a_harmless_infinity_and_into_subgraphs(ortpy):
    body = """mask = Log(m)  p = Softmax(mask)  y = If(flag) <
        then_branch = a () => (float[3] r) { [root] s = Sqrt(x)  r = Add(p, s) },
        else_branch = b () => (float[3] q) { q = Identity(p) }>"""
    onnx.save(build(body, {"m": X[0], "x": X[0], "flag": np.array(True)}), "masked.onnx")
    assert "No node fails" in ortpy("debug masked.onnx m=[1,1,0] x=[1,2,3] flag=true")
    report = ortpy("debug masked.onnx m=[1,1,0] x=[1,-2,3] flag=true --json", 1)
    assert (report["origin"]["source"], report["feeds_involved"]) == ("Sqrt 'root'", ["x"])


def test_debug_lists_a_node_once(ortpy):
    body = """[grow] big = Mul(x, x)
        y = Loop(count, "", big) <body = step (int64 i, bool go, v) => (on, w) {
        on = Identity(go)  [soft] s = Softsign(v)  [square] w = Mul(s, s) }>"""
    onnx.save(build(body, {"x": X[0], "count": i64(0)}), "loop.onnx")
    report = ortpy("debug loop.onnx x=[1,2,1e30] count=5 --json", 1)
    sources = [entry["source"] for entry in report["trail"]]
    assert sources == ["Loop 'y'", "Mul 'square'", "Softsign 'soft'", "Mul 'grow'"]
    assert [entry["source"] for entry in report["origin"]["inputs"]] == ["feed 'x'"]


def test_debug_warns_of_float16_values_that_do_not_fit(ortpy):
    body = "[square] s = Mul(x, x)  root = Sqrt(s)  y = Tanh(root)"
    onnx.save(build(body, {"x": np.float16([0])}), "half.onnx")
    assert "65,504" not in ortpy("debug half.onnx x=[255]")
    assert "pass 65,504" in ortpy("debug half.onnx x=[300]")
    warned = ortpy("debug half.onnx x=[300] --json")["past_float16"]
    assert warned == [{"source": "Mul 'square'", "largest": 90_000}]


PROGRAM = """
import subprocess, sys, onnxruntime
print(onnxruntime.InferenceSession.__module__, sys.argv[1:], __name__, flush=True)
subprocess.run([sys.executable, "-c", "import onnxruntime; print(onnxruntime.NodeArg.__module__)"])
sys.exit(7)
"""


@pytest.mark.parametrize(
    "target",
    [["program.py"], ["-m", "program"], ["-c", PROGRAM], ["serve"], ["python", "program.py"]],
    ids=lambda target: target[0],
)
def test_exec_reaches_the_program_and_its_children(target, monkeypatch):
    Path("program.py").write_text(PROGRAM)
    Path("site/serve-1.dist-info").mkdir(parents=True)
    Path("site/serve-1.dist-info/METADATA").write_text("Name: serve\nVersion: 1\n")
    Path("site/serve-1.dist-info/entry_points.txt").write_text("[console_scripts]\nserve = app:go")
    Path("site/app.py").write_text(f"def go(): exec({PROGRAM!r}, {{'__name__': '__main__'}})")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), prepend=os.pathsep)
    command = [sys.executable, "-m", "ortpy", "exec", *target, "--help", "--", "-m"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "ortpy ['--help', '--', '-m'] __main__\nortpy\n", result.stderr
    assert result.returncode == 7


@pytest.mark.parametrize("target", [["absent.py"], ["-m", "absent.module"], ["-m", ".relative"]])
def test_exec_names_a_program_that_is_not_there(target):
    command = [sys.executable, "-m", "ortpy", "exec", *target]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("ortpy exec: there is no")


def test_a_wrong_setting_that_stops_the_import_gets_one_line(monkeypatch):
    monkeypatch.setenv("ORTPY_ISA", "sse9")
    result = subprocess.run([sys.executable, "-m", "ortpy", "demo"], capture_output=True, text=True)
    (message,) = result.stderr.splitlines()
    assert message.startswith("ortpy: ORTPY_ISA is 'sse9'")


def test_demo(ortpy):
    assert "Instruction set" in ortpy("demo")
    report = ortpy("demo --json")
    assert np.equal(report["predictions"], report["labels"]).mean() > 0.95
