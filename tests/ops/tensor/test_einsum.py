"""Einsum, and the other operators of linear algebra and signal processing."""

import numpy as np
import pytest
from support import assert_same, build, check, f32, i64, load, rand, reference_answer, steps

from ortpy import errors

CASES = {
    "ij,jk": [(3, 4), (4, 5)],
    "i, j -> i j": [(3,), (4,)],
    "i,i": [(5,), (5,)],
    "ij,j": [(3, 4), (4,)],
    "i,ij": [(3,), (3, 4)],
    "bA": [(2, 3)],
    "ii": [(4, 4)],
    "iji->ji": [(3, 2, 3)],
    "iii->i": [(3, 3, 3)],
    "...ii->...i": [(2, 3, 3)],
    "bhid,bhjd->bhij": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "bnhd,hdo->bno": [(2, 3, 4, 5), (4, 5, 6)],
    "bhwc,hkc->bhwk": [(2, 3, 4, 5), (3, 6, 5)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "a...b,b...->...a": [(2, 3, 4), (4, 3)],
    "ab,bc,cd,e->da": [(2, 3), (3, 4), (4, 5), (2,)],
    "ab,cd,bc->ad": [(2, 3), (4, 5), (3, 4)],
    "abc,bc->a": [(2, 1, 4), (3, 1)],
    ",ab->ba": [(), (2, 3)],
    "abc,cde->ebad": [(2, 0, 3), (3, 2, 2)],
}


@pytest.mark.parametrize("equation", CASES)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i1"])
def test_einsum(equation, dtype):
    shapes = enumerate(CASES[equation])
    feeds = {f"x{i}": np.asarray(rand(*shape, seed=i) * 2, dtype) for i, shape in shapes}
    body = f'y = Einsum<equation="{equation}">({", ".join(feeds)})'
    session = check(body, feeds, np.asarray(np.einsum(equation, *feeds.values()), dtype))
    assert "ortpy.Einsum" not in steps(session)


@pytest.mark.parametrize("equation", ["ij->k", "ij->ii", "i.j", "ij,jk", "ijk"])
def test_einsum_refuses_an_equation_that_does_not_fit(equation):
    with pytest.raises(errors.InvalidGraph, match="Einsum"):
        load(build(f'y = Einsum<equation="{equation}">(x)', {"x": rand(2, 2)}))


def parts(z):
    return f32(np.stack([z.real, z.imag], -1))


@pytest.mark.parametrize("length", [1, 2, 8, 12, 35, 37, 62, 400, 1009])
def test_dft_of_any_length(length):
    x, consts = rand(2, 40, 3, 2), {"n": i64(length), "axis": i64(1)}
    z = x[..., 0] + 1j * x[..., 1].astype("f8")
    for attrs, given, want in [
        ("inverse=0", x, parts(np.fft.fft(z, length, 1))),
        ("inverse=1", x, parts(np.fft.ifft(z, length, 1))),
        ("onesided=1", x[..., :1].copy(), parts(np.fft.rfft(z.real, length, 1))),
        ("onesided=1, inverse=1", x, f32(np.fft.irfft(z, length, 1))[..., None]),
    ]:
        check(f"y = DFT<{attrs}>(x, n, axis)", {"x": given}, want, consts, tol=1e-6)


@pytest.mark.parametrize("shape", [(2, 300, 1), (2, 300)])
def test_stft_with_a_hann_window(shape):
    x, consts = rand(*shape), {"step": i64(17), "size": i64(50)}
    frames = np.lib.stride_tricks.sliding_window_view(x.reshape(2, 300), 50, 1)[:, ::17]
    want = parts(np.fft.rfft(frames * np.hanning(51)[:-1]))
    check("w = HannWindow(size)  y = STFT(x, step, w)", {"x": x}, want, consts)


@pytest.mark.parametrize(
    ("body", "n", "message"),
    [
        ("y = DFT(x, n)", 0, "length must be positive"),
        ("y = DFT<onesided=1, inverse=1>(x, n)", 4, "needs complex input"),
        ("y = STFT(x, n)", 0, "cannot cut 8 samples"),
    ],
)
def test_transforms_refuse_bad_operands(body, n, message):
    feeds = {"x": rand(1, 8, 1), "n": i64(n)}
    with pytest.raises(errors.InvalidArgument, match=message):
        load(build(body, feeds)).run(None, feeds)


@pytest.mark.parametrize(("filters", "length"), [(8, 16), (40, 512)])
def test_mel_filters(filters, length):
    feeds = {"m": i64(filters), "n": i64(length), "rate": i64(16000)}
    consts = {"low": f32(20), "high": f32(8000)}
    check("y = MelWeightMatrix(m, n, rate, low, high)", feeds, reference_answer, consts)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_cdist(metric):
    check(f'y = com.microsoft.CDist<metric="{metric}">(a, b)', {"a": rand(5, 7), "b": rand(3, 7)})


def test_unique_rows_of_strings_in_order_of_appearance():
    feeds = {"x": np.array([["b", "a"], ["a", "c"], ["b", "a"]], object)}
    model = build("y, i, j, n = Unique<axis=0, sorted=0>(x)", feeds, "yijn")
    wanted = [feeds["x"][:2], i64([0, 1]), i64([0, 1, 0]), i64([2, 1])]
    for got, want in zip(load(model).run(None, feeds), wanted, strict=True):
        assert_same(got, want)


@pytest.mark.parametrize(("shape", "counts"), [((2**31, 0), []), ((0, 3), [3])], ids=str)
def test_unique_slices_of_an_empty_tensor(shape, counts):
    feeds = {"x": np.empty(shape, np.float32)}
    y, _, _, n = load(build("y, i, j, n = Unique<axis=1>(x)", feeds, "yijn")).run(None, feeds)
    assert (y.shape, n.tolist()) == ((shape[0], len(counts)), counts)


def test_a_loss_refuses_a_class_that_does_not_exist():
    feeds = {"x": rand(2, 3), "t": i64([0, -1])}
    with pytest.raises(errors.InvalidArgument, match="a target is -1, but there are 3 classes"):
        load(build("y = SoftmaxCrossEntropyLoss(x, t)", feeds)).run(None, feeds)
