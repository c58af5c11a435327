"""Padded positions are left out wherever no answer depends on them, or where the user allows it."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import assert_same, build, f32, i64, load, onnxruntime_answer, rand, steps
from support.encoders import ATTENTIONS, CONSTANTS, ENDINGS, MASKINGS, WIDTH, batch, encoder
from support.observing import shapes_made_by

import ortpy

RIGHT = batch("xxx......", "xxxxxxxxx", "x........")
BATCHES = [
    RIGHT,
    batch("......xxx", "..xxxxxxx"),
    batch("x.x..xx..", ".x.xxx.x.", "xxxx....x"),
    batch("xxxx..", "......", "xx...."),
    batch("....."),
    batch("xxxxx", "xxxxx"),
    batch("x"),
    batch("x" * 70 + "." * 5 + "x" * 70 + "." * 5, "x" * 3 + "." * 147, "." * 15 + "x" * 135),
]


def model_of(body, feeds=RIGHT, dynamic=True, outputs=("y",), consts=CONSTANTS):
    return build(body, feeds, outputs, consts, opset=23, dynamic=dynamic)


def skipping(model, **settings):
    options = ortpy.SessionOptions()
    for name, value in {"skip_padding": True, "intra_op_num_threads": 2, **settings}.items():
        setattr(options, name, value)
    return ortpy.InferenceSession(model.SerializeToString(), options)


def rows_computed(session, feeds):
    """By the first product."""
    return np.prod(shapes_made_by("ortpy.Linear", session, feeds)[0][:-1])


def check_encoder(model, batches=BATCHES):
    session, plain = load(model), load(model, optimise=False)
    assert_same(session.run(None, RIGHT)[0], onnxruntime_answer(model, RIGHT)[0])
    for feeds in batches:
        assert_same(session.run(None, feeds)[0], plain.run(None, feeds)[0], tol=2e-3)
    return session


@pytest.mark.parametrize("ending", ["first token", "mean"])
@pytest.mark.parametrize("masking", MASKINGS)
def test_every_spelling_of_the_mask_is_skipped(masking, ending):
    session = check_encoder(model_of(encoder(ending, masking)))
    first_sees_only_itself = (masking, ending) == ("causal", "first token")
    assert rows_computed(session, RIGHT) == (3 if first_sees_only_itself else 13)


@pytest.mark.parametrize("ending", ["first token", "mean"])
@pytest.mark.parametrize("attention", ATTENTIONS)
def test_every_spelling_of_attention_is_packed(attention, ending):
    session = check_encoder(model_of(encoder(ending, "lowest", attention)))
    assert rows_computed(session, RIGHT) == RIGHT["mask"].sum()


@pytest.mark.parametrize("ending", ENDINGS)
def test_padding_is_computed_only_if_an_output_depends_on_it(ending):
    session = check_encoder(model_of(encoder(ending)))
    is_visible = ending in ("states", "plain mean")
    assert rows_computed(session, RIGHT) == (27 if is_visible else 13)


@pytest.mark.parametrize("attention", ["plain", "sized by the mask", "folded"])
@pytest.mark.parametrize("feeds", [RIGHT, batch(".xx..x..")], ids=["three", "one"])
def test_fixed_shapes(attention, feeds):
    model = model_of(encoder("mean", "lowest", attention), feeds, dynamic=False)
    session = load(model)
    assert_same(session.run(None, feeds)[0], onnxruntime_answer(model, feeds)[0])
    assert rows_computed(session, feeds) == feeds["mask"].sum()


def test_a_long_text_is_classified_in_parts():
    feeds = batch("x" * 530 + "." * 20 + "x" * 50, "x" * 9 + "." * 591, "x" * 600)
    check_encoder(model_of(encoder("first token")), [feeds])


def test_a_padded_position_that_is_read_is_computed():
    feeds = batch("....xx", ".xxx..")
    session = check_encoder(model_of(encoder("first token")), [feeds])
    assert rows_computed(session, feeds) == 5 + 2


def test_a_mask_that_only_lowers_scores_hides_nothing():
    model = model_of(encoder("first token", "mild"), consts=CONSTANTS | {"mild": f32(-3)})
    assert rows_computed(check_encoder(model), RIGHT) == 27


@pytest.mark.parametrize("attention", ["plain", "folded"])
def test_one_mask_may_serve_many_texts(attention):
    feeds = RIGHT | {"mask": RIGHT["mask"][:1]}
    check_encoder(model_of(encoder("mean", "lowest", attention)), [feeds])


def test_one_text_may_meet_many_masks():
    check_encoder(model_of(encoder("mean")), [RIGHT | {"ids": RIGHT["ids"][:1]}])


@pytest.mark.parametrize("attention", ["plain", "sized by the mask"])
def test_a_mask_of_another_length_is_refused(attention):
    session = load(model_of(encoder("mean", "lowest", attention)))
    with pytest.raises(ortpy.InvalidArgument):
        session.run(None, RIGHT | {"mask": RIGHT["mask"][:, :5]})
    assert session.run(None, RIGHT)[0].shape == (3, WIDTH)


def test_packed_texts_in_int16():
    """The layers are too small for integers, but attention over the long texts is not."""
    model = model_of(encoder(ending="mean"))
    session, plain = skipping(model, precision="int16"), load(model, optimise=False)
    for feeds in BATCHES:
        assert_same(session.run(None, feeds)[0], plain.run(None, feeds)[0], tol=2e-3)


def test_an_empty_batch():
    feeds = {name: array[:0] for name, array in RIGHT.items()}
    assert load(model_of(encoder("mean"))).run(None, feeds)[0].shape == (0, WIDTH)


def test_a_text_that_is_not_finite_spoils_no_other():
    words = CONSTANTS["words"].copy()
    words[RIGHT["ids"][2, 0]] = np.nan
    feeds = RIGHT | {"ids": np.where(RIGHT["ids"] == RIGHT["ids"][2, 0], 0, RIGHT["ids"])}
    feeds["ids"][2, 0] = RIGHT["ids"][2, 0]
    (y,) = load(model_of(encoder("mean"), consts=CONSTANTS | {"words": words})).run(None, feeds)
    assert np.isfinite(y).all(axis=1).tolist() == [True, True, False]


def test_a_decoder_projects_only_the_memory_that_it_attends_to():
    body = """
        flags = Cast<to = 9>(mask) keys = Unsqueeze(flags, l12)
        q = MatMul(x, wq0) k = MatMul(memory, wk0) v = MatMul(memory, wv0)
        y = Attention<q_num_heads = 2, kv_num_heads = 2>(q, k, v, keys)
    """
    for mask in (feeds["mask"] for feeds in BATCHES):
        feeds = {"x": rand(len(mask), 3, WIDTH), "memory": rand(*mask.shape, WIDTH), "mask": mask}
        model = model_of(body, feeds)
        session = load(model)
        assert_same(session.run(None, feeds)[0], load(model, optimise=False).run(None, feeds)[0])
    assert (1, mask.sum(), 2 * WIDTH) in shapes_made_by("ortpy.Linear", session, feeds)


@pytest.mark.parametrize("masking", ["lowest", "guarded", "outer", "causal", "biased"])
def test_skipped_states_are_zeros(masking):
    model = model_of(encoder("states", masking) + " z = Gather<axis = 1>(h, i0)", outputs="yz")
    session, plain = skipping(model), load(model, optimise=False)
    for feeds in BATCHES:
        (states, first), want = session.run(None, feeds), plain.run(None, feeds)
        assert_same(states, np.where(feeds["mask"][..., None], want[0], f32(0)), tol=2e-3)
        assert_same(first, want[1], tol=2e-3)
    assert rows_computed(session, RIGHT) == 13


def test_the_option_leaves_a_mean_over_all_positions_alone():
    model = model_of(encoder("plain mean"))
    assert_same(skipping(model).run(None, RIGHT)[0], onnxruntime_answer(model, RIGHT)[0])


def quantised(body, form):
    """The encoder with int8 weights in its feed-forward products."""
    products = {
        "dynamic": """
            u#, scale#, point# = DynamicQuantizeLinear(n#) sums# = MatMulInteger(u#, w8, point#)
            floats# = Cast<to = 1>(sums#) factor# = Mul(scale#, step) f# = Mul(floats#, factor#)""",
        "static": """
            u# = QuantizeLinear(n#, coarse, point) d# = DequantizeLinear(u#, coarse, point)
            w# = DequantizeLinear(w8, step) f# = MatMul(d#, w#)""",
    }
    for layer in "01":
        product = products[form].replace("#", layer)
        body = body.replace(f"f{layer} = MatMul(n{layer}, wf{layer})", product)
    w8 = np.random.default_rng(0).integers(-60, 60, (WIDTH, WIDTH), np.int8)
    extra = {"w8": w8, "step": f32(0.004), "coarse": f32(0.05), "point": np.uint8(128)}
    return model_of(body, consts=CONSTANTS | extra)


def test_static_quantisation_is_packed_by_default():
    model = quantised(encoder("mean"), "static")
    session = load(model)
    assert_same(session.run(None, RIGHT)[0], onnxruntime_answer(model, RIGHT)[0], tol=0.02)
    assert shapes_made_by("ortpy.IntegerProduct", session, RIGHT) == [(1, 13, WIDTH)] * 2


def test_dynamic_quantisation_sees_the_padding_unless_told_otherwise():
    model, text = quantised(encoder("mean"), "dynamic"), batch("xxxx.....")
    assert "ortpy.PackRows" not in steps(load(model))
    alone = {name: array[:, :4] for name, array in text.items()}
    assert_same(skipping(model).run(None, text)[0], load(model).run(None, alone)[0])


def with_quantised_attention(ending, form):
    """Both operands of each of attention's two products are quantised."""

    def product(y, a, b):
        if form == "static":
            pairs = (
                f"{x}u = QuantizeLinear({x}, {step}, point)"
                for x, step in ((a, "fine"), (b, "coarse"))
            )
            return f"""{" ".join(pairs)} {a}d = DequantizeLinear({a}u, fine, point)
                {b}d = DequantizeLinear({b}u, coarse, point) {y} = MatMul({a}d, {b}d)"""
        return f"""
            {a}u, {a}s, {a}z = DynamicQuantizeLinear({a})
            {b}u, {b}s, {b}z = DynamicQuantizeLinear({b})
            {y}i = MatMulInteger({a}u, {b}u, {a}z, {b}z) {y}f = Cast<to = 1>({y}i)
            {y}s = Mul({a}s, {b}s) {y} = Mul({y}f, {y}s)"""

    body = encoder(ending)
    for layer in "01":
        for names in (("scores", "qh", "kt"), ("mixed", "p", "vh")):
            y, a, b = (name + layer for name in names)
            body = body.replace(f"{y} = MatMul({a}, {b})", product(y, a, b))
    steps = {"fine": f32(1 / 64), "coarse": f32(1 / 16), "point": np.uint8(128)}
    return model_of(body, consts=CONSTANTS | steps)


@pytest.mark.parametrize("ending", ["first token", "mean"])
def test_rows_around_statically_quantised_attention_are_packed(ending):
    model = with_quantised_attention(ending, "static")
    session, plain = load(model), load(model, optimise=False)
    for feeds in BATCHES[:-1]:
        assert_same(session.run(None, feeds)[0], plain.run(None, feeds)[0], tol=2e-3)
    assert rows_computed(session, RIGHT) == 13


def test_rows_around_dynamically_quantised_attention_are_packed_on_request():
    model = with_quantised_attention("mean", "dynamic")
    sessions = skipping(model), load(model)
    assert [rows_computed(session, RIGHT) for session in sessions] == [13, 27]
    (exact,) = onnxruntime_answer(model_of(encoder("mean")), RIGHT)
    skipped, whole = (np.linalg.norm(session.run(None, RIGHT)[0] - exact) for session in sessions)
    assert skipped < 2 * whole  # the ranges differ, but the quantisation is no coarser


def is_skipping(session):
    return not session.run(None, RIGHT)[0][0, -1].any()


def test_the_environment_sets_the_default(monkeypatch):
    model = model_of(encoder())
    assert not is_skipping(load(model))
    monkeypatch.setenv("ORTPY_SKIP_PADDING", "1")
    assert ortpy.SessionOptions().skip_padding
    assert not is_skipping(skipping(model, skip_padding=False))
    pickled = pickle.dumps(ortpy.InferenceSession(model.SerializeToString()))
    monkeypatch.setenv("ORTPY_SKIP_PADDING", "0")
    assert not is_skipping(load(model))
    assert is_skipping(pickle.loads(pickled))
    monkeypatch.setenv("ORTPY_SKIP_PADDING", "maybe")
    with pytest.raises(ortpy.InvalidArgument, match="ORTPY_SKIP_PADDING"):
        ortpy.SessionOptions()


def test_exec_sets_the_default():
    code = "import onnxruntime; print(onnxruntime.SessionOptions().skip_padding)"
    command = [sys.executable, "-m", "ortpy", "exec", "--skip-padding", "-c", code]
    assert subprocess.check_output(command, text=True, timeout=120).strip() == "True"


def test_the_cache_tells_the_two_settings_apart(tmp_path):
    model = model_of(encoder())
    for skips in (True, False, True, False):
        assert is_skipping(skipping(model, skip_padding=skips, cache_dir=tmp_path)) == skips


def test_a_saved_model_computes_every_row(tmp_path):
    model, path = model_of(encoder()), tmp_path / "saved.onnx"
    skipping(model, optimized_model_filepath=path)
    assert_same(onnxruntime_answer(onnx.load(path), RIGHT)[0], onnxruntime_answer(model, RIGHT)[0])


def test_an_index_out_of_range_is_refused():
    model = model_of(encoder("first token"), consts=CONSTANTS | {"i9": i64(9)})
    model.graph.node[-1].input[1] = "i9"
    with pytest.raises(ortpy.InvalidArgument, match="9"):
        load(model).run(None, RIGHT)
