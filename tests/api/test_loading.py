import gc
import gzip
import io
import os
import pickle
import shutil
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import assert_same, build, load, rand

import ortpy
from ortpy.compiler.graph.load import ModelFile
from ortpy.runtime.constant import Constant
from ortpy.runtime.model_files import ModelSource

X, W = rand(2, 64), rand(64, 48)


def linear():
    return build("y = MatMul(x, w)", {"x": X}, consts={"w": W})


def assert_linear(session):
    assert_same(session.run(None, {"x": X})[0], X @ W)


def save_external(folder, location="weights.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    model = linear()
    (folder / "weights.bin").write_bytes(W.tobytes())
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize(
    "form", [str, lambda path: path, lambda path: path.read_bytes(), onnx.load]
)
def test_every_form_of_a_model(tmp_path, form):
    path = tmp_path / "模型 été.onnx"
    onnx.save(linear(), path)
    assert_linear(ortpy.InferenceSession(form(path)))


def test_large_payloads_stay_unread_wherever_they_lie():
    parts = [rand(3000, seed=seed) for seed in range(4)]

    def constant(name, index):
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(parts[index]))

    branch = helper.make_graph([constant("b", 0)], "branch", [], [onnx.ValueInfoProto(name="b")])
    nodes = [
        helper.make_node("If", ["flag"], ["a"], then_branch=branch, else_branch=branch),
        constant("c", 1),
        helper.make_node("Table", [], ["d"], domain="local"),
    ]
    feeds = {"flag": np.array(True)}
    model = build(nodes, feeds, ("a", "c", "d", "e"))
    model.graph.initializer.append(helper.make_tensor("e", 1, [3000], parts[3]))  # as float_data
    model.opset_import.add(domain="local", version=1)
    model.functions.append(
        helper.make_function("local", "Table", [], ["t"], [constant("t", 2)], [])
    )
    proto = ModelFile(ModelSource(model.SerializeToString())).proto
    holders = [
        proto.graph.node[0].attribute[0].g.node[0],
        proto.graph.node[1],
        *proto.functions[0].node,
    ]
    assert all(t.span for t in (*proto.graph.initializer, *(n.attribute[0].t for n in holders)))
    for got, want in zip(load(model).run(None, feeds), parts, strict=True):
        assert_same(got, want, 0)


def test_long_lists_of_single_values():
    words, numbers = np.array([f"word {i}" for i in range(2000)], object), rand(2000)
    node = helper.make_node("Constant", [], ["y"], value_floats=numbers.tolist())
    y, z = load(build([node], {}, ("y", "z"), {"z": words})).run(None, {})
    assert_same(y, numbers, 0)
    assert_same(z, words)


def test_payload_of_the_wrong_size_names_its_tensor():
    model = linear()
    model.graph.initializer[0].raw_data = W.tobytes()[:-4]
    with pytest.raises(ortpy.InvalidGraph, match=r"'w'.*12288 bytes, but holds 12284"):
        load(model)


def test_damaged_bytes_give_a_session_or_an_error():
    data, random, outcomes = linear().SerializeToString(), np.random.default_rng(0), set()
    structure = [*range(70), *range(len(data) - 70, len(data))]
    for _ in range(500):
        mutant = bytearray(data)
        for position in random.choice(structure, 2):
            mutant[position] = random.integers(256)
        try:
            outcomes.add(type(ortpy.InferenceSession(mutant)))
        except ortpy.Fail as error:
            outcomes.add(type(error))
    assert {ortpy.InvalidProtobuf, ortpy.InvalidGraph} <= outcomes


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"content")
    return buffer.getvalue()


WRONG_FILES = {
    "is empty": b"",
    "cut short: it has 700 of": linear().SerializeToString()[:700],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "HTML page": b"\n<!DOCTYPE html><html><body>Not found</body></html>",
    "PyTorch checkpoint": zipped("archive/data.pkl"),
    "zip archive": zipped("model.onnx"),
    "pickle": pickle.dumps({"weight": 1}, 2),
    r"\.ort file": b"\x14\0\0\0ORTM" + bytes(40),
    "gzip": gzip.compress(b"model", mtime=0),
    "safetensors": b'\x10\0\0\0\0\0\0\0{"a": {}}',
    "JSON": b'{"error": "sign in"}',
    "not an ONNX model": numpy_helper.from_array(X).SerializeToString(),
}


@pytest.mark.parametrize("kind", WRONG_FILES)
def test_the_wrong_file_is_named_for_what_it_is(tmp_path, kind):
    (path := tmp_path / "download.onnx").write_bytes(WRONG_FILES[kind])
    with pytest.raises(ortpy.InvalidProtobuf, match=rf"download\.onnx.*{kind}"):
        ortpy.InferenceSession(path)


def test_paths_that_are_no_files(tmp_path):
    save_external(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ortpy.InvalidProtobuf, match=r"folder.*holds model\.onnx"):
        ortpy.InferenceSession(tmp_path)
    with pytest.raises(ortpy.InvalidProtobuf, match="pipe or a device"):
        ortpy.InferenceSession(tmp_path / "pipe")
    with pytest.raises(ortpy.NoSuchFile, match=r"absent\.onnx"):
        ortpy.InferenceSession(tmp_path / "absent.onnx")


def test_external_data_that_is_short_or_missing(tmp_path):
    path = save_external(tmp_path)
    (tmp_path / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(ortpy.InvalidGraph, match=r"weights\.bin' is too short.*'w'"):
        ortpy.InferenceSession(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ortpy.NoSuchFile, match=r"'w'.*weights\.bin"):
        ortpy.InferenceSession(path)


def test_external_data_stays_within_the_folder(tmp_path):
    (outside := tmp_path / "outside.bin").write_bytes(W.tobytes())
    (folder := tmp_path / "model").mkdir()
    (folder / "link.bin").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    for location in ("../outside.bin", str(outside), "link.bin", "up/outside.bin"):
        with pytest.raises(ortpy.InvalidGraph, match="model's folder"):
            ortpy.InferenceSession(save_external(folder, location))


@pytest.mark.parametrize(
    "blobs", [("blobs/1f3a", "blobs/9c07"), ("blobs/1f/1f3a", "blobs/9c/9c07")]
)
def test_links_into_one_store_are_followed(tmp_path, blobs):
    path = save_external(tmp_path / "snapshot")
    for link, blob in zip((path, path.with_name("weights.bin")), blobs, strict=True):
        (tmp_path / blob).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(link.rename(tmp_path / blob))
    assert_linear(ortpy.InferenceSession(path))


def test_external_data_beyond_four_gigabytes_of_a_file(tmp_path):
    model, offset = onnx.load(save_external(tmp_path), load_external_data=False), 5 << 30
    model.graph.initializer[0].external_data.add(key="offset", value=str(offset))
    with open(tmp_path / "weights.bin", "wb") as file:  # sparse
        file.seek(offset)
        file.write(W.tobytes())
    options = ortpy.SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    assert_linear(ortpy.InferenceSession(model, options))


def test_a_session_keeps_nothing_of_its_files_or_its_graph(tmp_path):
    def census():
        return len(os.listdir("/dev/fd")), sum(type(x) is Constant for x in gc.get_objects())

    path = save_external(tmp_path / "download")
    ortpy.InferenceSession(path)
    gc.collect()
    before, session = census(), ortpy.InferenceSession(path)
    assert census() == before
    assert gc.isenabled()
    shutil.rmtree(tmp_path / "download")
    assert_linear(session)
