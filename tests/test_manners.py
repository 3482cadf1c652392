"""The tensor among NumPy's functions and Python's operators. The oracle is the decoded array."""

import operator
import pickle
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest

import tilequant as tq
from double_support import doubles, scattered
from support import assert_close, assert_same, gaussian, quantized
from tilequant.manners import decoding

SIZES = {"b": 2, "c": 3, "n": 19, "k": 40, "j": 40, "m": 4, "1": 1, "Z": 5}


@pytest.fixture
def stays_packed(monkeypatch):
    """Bands are a few rows, and any NumPy function that decodes a whole tensor fails."""
    monkeypatch.setattr(decoding, "_BAND_VALUES", 200)
    monkeypatch.setattr(decoding, "QUIET_BYTES", 0)
    with warnings.catch_warnings(action="error"):
        yield


def assert_as_decoded(function, *operands, **options):
    decoded = [np.asarray(one) if isinstance(one, tq.QuantizedTensor) else one for one in operands]
    got, expected = function(*operands, **options), function(*decoded, **options)
    assert (type(got), got.shape, got.dtype) == (type(expected), expected.shape, expected.dtype)
    tolerance = 1e-13 if np.finfo(got.dtype).bits == 64 else 1e-5
    assert np.linalg.norm(got - expected) <= tolerance * np.linalg.norm(expected)


def test_dtype_and_size():
    w = quantized("int8", 2, 3, 40).T
    assert (w.dtype, w.size, np.result_type(w, np.float16)) == (np.float32, 240, np.float32)


def test_sizes_decode_nothing(stays_packed):
    w = quantized("int8", 2, 3, 40).T
    assert (np.size(w), np.size(w, 0), np.shape(w), np.ndim(w)) == (240, 40, (40, 3, 2), 3)


@pytest.mark.parametrize("name", ["q4_0", "nvfp4", "u2-zero-tile"])
def test_reshape_rounds_nothing(name):
    w = quantized(name, 2, 12, 64)
    for shape in (24, 64), (-1, 64), (3, 1, 8, -1), (2, 12, 64):
        for got in (
            w.reshape(shape),
            w.reshape(*shape),
            pickle.loads(pickle.dumps(w.reshape(shape))),
        ):
            assert_same(got.dequantize(), w.dequantize().reshape(shape))
            assert_same(tq.from_parts(got.format, **got.parts()._asdict()), got)


def test_reshaped_tensors_multiply_and_attend_by_their_own_shape():
    w, x = quantized("q4_0", 2, 12, 64), gaussian(4, 1, 64)
    for shape in (2, 12, 64), (4, 6, 64):
        got, fresh = w.reshape(shape), tq.frombuffer(w.tobytes(), "q4_0", shape)
        assert_same(x[0] @ got.mT, x[0] @ fresh.mT)
        assert_same(tq.attention(x, got, got), tq.attention(x, fresh, fresh))


def test_reshape_shares_memory_but_outlives_a_buffers_rows():
    w = quantized("int8", 4096, 256)
    tracemalloc.start()
    try:
        w.reshape(2, -1, 256)
        assert tracemalloc.get_traced_memory()[1] < w.nbytes / 10
    finally:
        tracemalloc.stop()
    buffer = tq.Buffer("int8", (2, 40, 48))
    buffer.append(gaussian(2, 7, 48))
    flat, expected = buffer.tensor.reshape(14, 48), np.asarray(buffer.tensor).reshape(14, 48)
    buffer.truncate(0)
    buffer.append(gaussian(2, 7, 48, seed=1))
    assert_same(flat, expected)


def test_reshape_keeps_the_last_axis_but_numpys_decodes():
    w = quantized("int8", 6, 40)
    for shape in (-1,), (12, 20), (6, 40, 1):
        with pytest.raises(ValueError, match="keep its 6 rows of 40"):
            w.reshape(shape)
        assert_as_decoded(np.reshape, w, shape)
    assert_as_decoded(np.reshape, w, (2, 3, 40))
    with pytest.raises(ValueError, match="transposed"):
        w.T.reshape(6, 40)
    with pytest.raises(ValueError, match="cannot reshape"):
        w.reshape(7, 40)


def operands_for(subscripts, dtype="f8"):
    """The first is quantized. A 1 is the label before it, on an axis that broadcasts."""
    shapes = [[SIZES[label] for label in term] for term in subscripts.split("->")[0].split(",")]
    scale = 9 + 3j if "c" in dtype else 9
    return quantized("int8", *shapes[0]), *(
        (scale * doubles(*one)).astype(dtype) for one in shapes[1:]
    )


@pytest.mark.parametrize(
    "subscripts",
    [
        "nk,k->n", "nk,mk", "nk,Zk", "nk,mk->mn", "nk,n->k", "nk,cnm->mkc", "k,k", "k,mk",
        "bnk,bmk->bmn", "bnk,bn->kb", "bnk,nb->k", "bcnk,bk->bnc", "bnk,nk->bn", "bnk,n->bk",
        "nk,nk->n", "nk,nk->", "nk,k->", "nk,mk->n", "nk,kk->n", "nk->k", "bnk->b", "nk,k,n",
        "nk,kj,nj->n", "bnk,mk->nmb", "nk,->n",
    ],
)  # fmt: skip
def test_einsum(subscripts, stays_packed):
    assert_as_decoded(np.einsum, subscripts, *operands_for(subscripts))
    w, *others = operands_for(subscripts, "f4")
    transposed = subscripts[: w.ndim][::-1] + subscripts[w.ndim :]
    assert_as_decoded(np.einsum, transposed, w.T, *others, optimize=True)


@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", "i8", "?", "c8", "c16", "g"])
def test_contractions_promote_as_numpy_does(dtype, stays_packed):
    w, x = operands_for("nk,mk", dtype)
    for function, *operands in (
        (np.einsum, "nk,mk", w, x),
        (np.einsum, "nk,mk->n", w, x),
        (np.inner, x, w),
        (np.tensordot, w, x.T, 1),
        (np.vecdot, x[:, None], w),
    ):
        got, expected = (
            function(*operands),
            function(*[np.asarray(w) if one is w else one for one in operands]),
        )
        assert got.dtype == expected.dtype
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_einsums_other_spellings(stays_packed):
    w, x = operands_for("bnk,cbmk")
    assert_as_decoded(np.einsum, "...nk, ...mk -> ...mn", w, x)
    assert_as_decoded(np.einsum, "...k,...k", w, x[:, :1, :1])
    assert_as_decoded(np.einsum, "bnk,bnk->n", w[:1], doubles(2, 1, 40))
    assert_as_decoded(np.einsum, x, [..., 30, 0], w, [..., 1, 0])
    assert_as_decoded(np.einsum, w, [0, 1, 2], x[0, 0, 0].tolist(), [2], [1, 0])
    assert_as_decoded(np.einsum, "bnk,k", w, gaussian(40), dtype=float)
    with pytest.raises(ValueError, match="subscripts"):
        np.einsum(w)
    assert np.einsum("bnk,mk->nmb", w, x[0, 0], order="C").flags.c_contiguous
    out = np.empty((2, 19))
    assert np.einsum("bnk,k", w, gaussian(40), out=out) is out
    assert_close(out, np.asarray(w, float) @ gaussian(40), 1e-13)


def test_two_tensors_with_the_same_rows_both_stay_packed(stays_packed):
    w, other = quantized("int8", 19, 40), quantized("int8", 19, 48, seed=1)
    assert_as_decoded(np.einsum, "nk,nk->n", w, w)
    assert_as_decoded(np.einsum, "nk,jn->kj", w, other.T)


def test_what_cannot_stay_packed_is_still_right():
    w = quantized("int8", 40, 40)
    assert_as_decoded(np.einsum, "ii", w)
    assert_as_decoded(np.einsum, "ij->ji", w)
    assert_as_decoded(np.einsum, "ij,ji->i", w, w)
    assert_as_decoded(np.einsum, "ij,j", w[:0], gaussian(40))
    assert_as_decoded(np.inner, w, w[:3])
    assert_as_decoded(np.inner, w, 2)
    assert_as_decoded(np.tensordot, w, gaussian(2), 0)
    assert_as_decoded(np.linalg.norm, w, "nuc")
    assert_as_decoded(np.linalg.norm, w, 1, 0)


def test_tensordot_and_inner(stays_packed):
    w, x = operands_for("bnk,nkm")
    assert_as_decoded(np.tensordot, w, x)
    assert_as_decoded(np.tensordot, x, w, (1, -1))
    assert_as_decoded(np.tensordot, w.T, x, axes=([1, 0], [0, 1]))
    assert_as_decoded(np.linalg.tensordot, w, x[0], axes=1)
    assert_as_decoded(np.tensordot, w[0, 0], x[0, :, 0], 1)
    assert_as_decoded(np.linalg.vecdot, w, x[0, :, 0])
    assert_as_decoded(np.inner, w, x.mT)
    assert_as_decoded(np.inner, x[0, :, 0], w[0, 0])


@pytest.mark.skipif(not hasattr(np, "matvec"), reason="new in NumPy 2.2")
@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_matvec_and_vecmat(dtype, stays_packed):
    w, x, grad = operands_for("bnk,cbk,bn", dtype)
    assert_as_decoded(np.matvec, w, x)
    assert_as_decoded(np.matvec, w[0].T, grad)
    assert_as_decoded(np.matvec, x, w[0, 0])
    assert_as_decoded(np.vecmat, grad, w)
    assert_as_decoded(np.vecmat, x, w[0].T)
    out = np.empty(19, dtype)
    assert np.matvec(w[0], x[0, 0], out=out) is out
    assert_same(out.real, np.matvec(w[0], x[0, 0]).real)


def test_shapes_that_do_not_match_are_refused(stays_packed):
    w = quantized("int8", 19, 40)
    for x in np.ones(1), np.ones(19):
        for function in np.inner, np.vecdot, lambda a, b: np.tensordot(a, b, 1):
            with pytest.raises(ValueError, match="differ in the axes"):
                function(w, x)
    with pytest.raises(ValueError, match="do not match"):
        np.einsum("nk,k", w, np.ones(19))
    with pytest.raises(ValueError, match="subscripts"):
        np.einsum("nkj,k", w, np.ones(40))


@pytest.mark.parametrize("keepdims", [False, True])
def test_norms(keepdims, stays_packed):
    w = quantized("int8", 2, 19, 40)
    for ord in None, 2, 1, np.inf, 0:
        for tensor, axis in (w, -1), (w.T, 0), (w[0], (1,)), (w[0, 0], None):
            assert_as_decoded(np.linalg.norm, tensor, ord, axis, keepdims)
    for axis in None, 0, (2, 1):
        assert_as_decoded(np.linalg.norm, w, axis=axis, keepdims=keepdims)
    for axis in None, 2, (0, 1):
        assert_as_decoded(np.linalg.vector_norm, w, axis=axis, keepdims=keepdims)


def test_bands_follow_scattered_columns_and_a_buffers_gaps(stays_packed):
    buffer = tq.Buffer("int8", (2, 40, 48))
    buffer.append(gaussian(2, 7, 48))
    for w in scattered(quantized("int8", 2, 7, 48)), buffer.tensor:
        assert_as_decoded(np.einsum, "bnk,bnk->bk", w, doubles(2, 7, 48))
        assert_as_decoded(np.inner, w, doubles(48))


def test_a_large_tensor_is_decoded_only_with_a_warning():
    w = quantized("int8", 16, 1024)[np.arange(16_000) % 16]
    with warnings.catch_warnings(action="error"):
        tracemalloc.start()
        try:
            np.linalg.norm(w, axis=1), np.einsum("ij,ij->i", w, w), np.inner(w, doubles(1024))
            assert tracemalloc.get_traced_memory()[1] < 2 * w.nbytes
        finally:
            tracemalloc.stop()
        np.asarray(w), np.ravel(w[:15_000])
    for call in (
        lambda: np.ravel(w),
        lambda: np.reshape(w, -1),
        lambda: np.vstack([w[:8000]] * 3),
        lambda: np.einsum("ij->ji", w),
    ):
        with pytest.warns(UserWarning, match=r"np\.\w+ cannot .* decodes 66 MB") as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("call", "culprit"),
    [
        (lambda w: w.T @ w, "two tensors"),
        (lambda w: np.dot(w.T, w), r"np\.dot"),
        (lambda w: np.r_[w, w[:1]], "numpy's"),
        (lambda w: pytest.importorskip("scipy.linalg").norm(w, axis=1), "scipy's norm"),
    ],
)
def test_so_is_one_that_a_library_or_a_product_converts(call, culprit, monkeypatch):
    monkeypatch.setattr(decoding, "QUIET_BYTES", 1000)
    with pytest.warns(UserWarning, match=f"{culprit}.* cannot .* decodes") as caught:
        call(quantized("int8", 16, 64))
    assert [warning.filename for warning in caught] == [__file__]


def test_other_spellings_of_a_product():
    w, x, out = quantized("int8", 6, 40), doubles(40), np.empty(6, np.float32)
    assert np.dot(w, x, out) is out
    np.testing.assert_array_equal(np.dot(w, b=x), out)
    assert_as_decoded(np.vecdot, w, w, axis=1)
    assert np.inner(x.astype(object), w[0]) == pytest.approx(x @ w[0].dequantize())
    assert np.einsum("k,k", x.astype(object), w[0]) == pytest.approx(x @ w[0].dequantize())
    with pytest.raises(TypeError, match=r"tq\.quantize"):
        np.ones(3, like=w)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "imul", "lt", "ge"])
def test_arithmetic_says_what_to_do(name):
    w = quantized("int8", 3, 40)
    for operands in (w, 2), (2.0, w), (w, w), (w, np.ones(40)), (np.float32(2), w):
        with pytest.raises(TypeError, match=r"dequantize\(\)"):
            getattr(operator, name)(*operands)


def test_other_refusals_say_what_to_do():
    w = quantized("int8", 3, 40)
    for change in lambda: operator.setitem(w, 1, np.ones(40)), lambda: operator.delitem(w, 1):
        with pytest.raises(TypeError, match=r"immutable.*concatenate"):
            change()
    for function in operator.neg, abs:
        with pytest.raises(TypeError, match=r"dequantize\(\)"):
            function(w)
    rows = []
    rows += w
    assert len(rows) == 3


def test_equality_is_identity_and_warns_of_numbers():
    w, twin = quantized("int8", 3, 40), quantized("int8", 3, 40)
    with warnings.catch_warnings(action="error"):
        assert (w == w, w != w, w == twin, w != twin) == (True, False, False, True)
        assert [None, "w", twin, w].index(w) == 3
        assert weakref.WeakKeyDictionary({w: 1, twin: 2})[w] == {0: 0, w: 1}[w] == 1
    for compare in lambda: w == 0, lambda: 0.0 == w, lambda: not w != 0, lambda: w not in [0, w]:  # noqa: SIM202, SIM300
        with pytest.warns(UserWarning, match="identity.*dequantize"):
            assert not compare()


def test_a_packed_parameter_keeps_torchs_names_and_operators():
    torch, tqt = pytest.importorskip("torch"), pytest.importorskip("tilequant.torch")
    layer = torch.nn.Sequential(torch.nn.Linear(64, 6))
    tqt.quantize_(layer, "q4_0")
    w = layer[0].weight
    values = torch.from_numpy(np.asarray(w))
    assert (w.dtype, w.size(), w.size(1), np.size(w)) == (torch.float32, (6, 64), 64, 384)
    for use in lambda a: a.reshape(-1), lambda a: 1 - a * 2, lambda a: a == 0, lambda a: -a < a:
        assert torch.equal(use(w), use(values))
    assert {w: 1}[w] == 1
    assert_as_decoded(np.inner, w, doubles(64))
    assert_as_decoded(np.linalg.norm, w.T, axis=0)
