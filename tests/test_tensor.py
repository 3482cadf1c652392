"""`QuantizedTensor`: attributes, views, indexing and concatenation."""

import copy
import tracemalloc

import numpy as np
import pytest

import tilequant as tq
from support import (
    BF16,
    EVERY_FORMAT,
    IQ_TYPES,
    assert_same,
    contents,
    gaussian,
    quantized,
    weights,
)

# One for each way that scales are shared: by a block, a row, a tile or the tensor.
KINDS = [
    "q4_0",
    "q4_k",
    "int4",
    "int8",
    "nvfp4",
    "e4m3-tensor",
    "u2-zero-tile",
    "q4f-tile-two-levels",
]
every_kind = pytest.mark.parametrize("name", KINDS)
at = np.s_


def test_attributes_and_repr():
    w = quantized("q4_k", 2, 3, 512)
    assert (w.shape, w.ndim, len(w), w.device, w.nbytes) == ((2, 3, 512), 3, 2, "cpu", 12 * 144)
    assert (w.format, w.fact) == (tq.FORMATS["q4_k"], tq.layout.BlockQuantFact("q4_k", w.shape))
    assert repr(w) == "QuantizedTensor(q4_k, shape=(2, 3, 512), 4.5 bits per weight, device='cpu')"
    assert "4.5 bits" in repr(w[:0])


@pytest.mark.parametrize(
    ("name", "shape", "nbytes"),
    [
        ("int4", (3, 130), 3 * (65 + 4)),
        ("int8", (3, 10), 3 * (10 + 4)),
        ("nvfp4", (3, 32), 3 * (16 + 2) + 4),
        ("fp8_block", (130, 130), 130 * 130 + 16),
        ("u8-zero", (2, 128), 2 * (128 + 2 + 1)),
    ],
)
def test_nbytes_counts_codes_and_scales(name, shape, nbytes):
    assert quantized(name, *shape).nbytes == nbytes


@pytest.mark.parametrize("name", tq.FORMATS)
def test_a_tensor_holds_little_more_than_its_nbytes(name, request):
    if name == "tq1_0":
        request.applymarker(pytest.mark.xfail(reason="each trit is held in two bits", strict=True))
    rows, chosen = quantized(name, 2, 4096), np.zeros(1024, int)
    rows[chosen]  # compiling allocates too
    tracemalloc.start()
    try:
        w = rows[chosen]
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    if name in IQ_TYPES:
        assert 8 * held <= IQ_TYPES[name] * 1024 * 4096
    else:
        assert held <= (1.2 if name.endswith("_k") else 1.1) * w.nbytes


def test_tensors_are_immutable():
    x = weights(2, 32)
    w = tq.quantize(x, "q4_0")
    before = w.dequantize().copy()
    x[:], w.dequantize()[:] = 0, 0
    assert_same(w.dequantize(), before)
    assert copy.copy(w) is copy.deepcopy(w) is w.to("cpu") is w
    with pytest.raises(AttributeError):
        w.shape = (64,)
    with pytest.raises(TypeError):
        w[0] = 1


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64, "bfloat16"])
def test_dequantize_rounds_once(dtype):
    w = quantized("nvfp4", 300, 1000)
    assert w.dequantize(dtype).dtype == dtype
    assert_same(w.dequantize(dtype), w.dequantize().astype(dtype))


@pytest.mark.parametrize("dtype", [np.int8, complex, "text", ">f4"])
def test_dequantize_refuses_other_dtypes(dtype):
    with pytest.raises(TypeError, match="dequantize: cannot decode"):
        quantized("q4_0", 32).dequantize(dtype)


def test_numpy_expands_a_tensor_only_when_asked():
    w = quantized("q4_0", 3, 32)
    assert_same(np.asarray(w.T), w.dequantize().T)
    assert (np.asarray(w).dtype, np.asarray(w, np.float64).dtype) == (np.float32, np.float64)
    with pytest.raises(ValueError, match="copy"):
        np.asarray(w, copy=False)
    with pytest.raises(TypeError):
        np.ones(32) + w


@pytest.mark.parametrize("shape", [(256,), (2, 3, 256), (2, 1, 3, 2, 256)])
@pytest.mark.parametrize("name", ["q4_k", "nvfp4", "int8"])
def test_any_rank(name, shape):
    x = weights(*shape)
    flat = tq.quantize(x.reshape(-1, 256), name).dequantize()
    assert_same(tq.quantize(x, name).dequantize(), flat.reshape(shape))


def test_transposed_views():
    w = quantized("q4_0", 2, 3, 64)
    values = w.dequantize()
    for view, expected in [(w.T, values.T), (w.mT, values.mT), (w.T.mT, values.T.mT)]:
        assert (view.shape, view.fact) == (expected.shape, w.fact)
        assert_same(view.dequantize(), expected)
    assert w.T.T.tobytes() == w.mT.mT.tobytes() == w.tobytes()
    for method in (w.T.tobytes, w.mT.parts):
        with pytest.raises(ValueError, match="transposed"):
            method()
    with pytest.raises(ValueError, match="two axes"):
        _ = w[0, 0].mT


def test_tobytes_needs_interleaved_blocks():
    with pytest.raises(ValueError, match=r"parts\(\)"):
        quantized("int4", 32).tobytes()


MASK = np.arange(3 * 19).reshape(3, 19) % 4 == 0
KEYS = [
    at[1], at[-1, -2], at[()], at[...], at[:, 8:16], at[::-1, 3::5], at[:, 5:5], at[None],
    at[:, None, 2], at[[2, 0, 2]], at[[]], at[:, [[18, 0], [-1, 7]]],
    at[[0, 2], [1, 3]], at[[0, 2], None, [1, 3]], at[MASK], at[MASK[:, 0]], at[:, MASK[0]],
    at[np.uint8(1), np.array(2)], at[True], at[..., 256:], at[..., :256], at[1, 2:9, -256:],
    at[MASK, 256:512], at[..., 256:256], at[..., :9999], at[[1], ..., :512],
]  # fmt: skip


@every_kind
def test_indexing_follows_numpy(name):
    w = quantized(name, 3, 19, 768)
    for key in KEYS:
        chosen = w[key]
        assert_same(chosen.dequantize(), w.dequantize()[key])
        again = tq.from_parts(chosen.format, **chosen.parts()._asdict())
        assert_same(again.dequantize(), chosen.dequantize())
    assert_same(w[..., None].dequantize(), w.dequantize()[..., None])


@every_kind
def test_indexing_a_transposed_view(name):
    w = quantized(name, 3, 19, 512)
    for key in (at[:, 4], at[256:], at[..., 1], at[:256, [3, 1], [0, 2]], at[:, MASK.T]):
        assert_same(w.T[key].dequantize(), w.dequantize().T[key])
    for key in (at[1], at[[0, 2], :, [1, 3]], at[0, 256:, [1, 3]], at[..., ::2]):
        assert_same(w.mT[key].dequantize(), w.dequantize().mT[key])


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_rows_gather_as_for_an_embedding(name):
    w, tokens = quantized(name, 70, 256), np.random.default_rng(0).integers(0, 70, (3, 200))
    assert_same(w[tokens].dequantize(), w.dequantize()[tokens])


def test_iteration_gives_rows():
    w = quantized("q4_0", 3, 32)
    assert b"".join(row.tobytes() for row in w) == w.tobytes()


def test_a_slice_may_end_in_the_short_block():
    w = quantized("int4", 3, 300)
    assert_same(w[:, 128:].dequantize(), w.dequantize()[:, 128:])


def test_whole_tiles_keep_their_format():
    w = quantized("fp8_block", 300, 256)
    assert w[128:].format == w.format
    assert w[64:].format == tq.Format("e4m3", 128, "f32")


@pytest.mark.parametrize(
    ("name", "key", "error", "message"),
    [
        ("q4_0", at[:, 3], IndexError, "only slices"),
        ("q4_0", at[..., [0, 1]], IndexError, "only slices"),
        ("q4_0", at[np.ones((4, 256), bool)], IndexError, "only slices"),
        ("q4_0", at[0, :, 0], IndexError, "3 indices"),
        ("q4_0", at[4], IndexError, "out of bounds"),
        ("q4_0", at[[0, -5]], IndexError, "out of bounds"),
        ("q4_0", at[0.5], IndexError, "integers"),
        ("q4_0", at[:, 16:48], ValueError, "blocks of 32"),
        ("q4_0", at[:, :40], ValueError, "blocks of 32"),
        ("q4_0", at[:, ::-1], ValueError, "takes no step"),
        ("q4_k", at[:, :32], ValueError, "blocks of 256"),
        ("ggml_nvfp4", at[:, :16], ValueError, "blocks of 64"),
    ],
)
def test_bad_indices_are_refused(name, key, error, message):
    with pytest.raises(error, match=message):
        quantized(name, 4, 256)[key]


@pytest.mark.parametrize("axis", [0, 1, -2])
@every_kind
def test_concatenating_rows_is_lossless(name, axis):
    shapes = [(size, 5, 256) if axis == 0 else (2, size, 256) for size in (3, 0, 40, 1)]
    pieces = [quantized(name, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    expected = np.concatenate([piece.dequantize() for piece in pieces], axis)
    joined = tq.concatenate(pieces, axis)
    assert_same(joined.dequantize(), expected)
    assert_same(tq.from_parts(joined.format, **joined.parts()._asdict()).dequantize(), expected)
    assert_same(tq.concatenate((p.mT for p in pieces), -1 if axis else 0), expected.mT)


@every_kind
def test_concatenating_undoes_slicing(name):
    w = quantized(name, 30, 768)
    assert contents(tq.concatenate([w[:, :256], w[:, :0], w[:, 256:]], axis=-1)) == contents(w)
    assert_same(tq.concatenate([w[:24], w[24:]]), w)


def test_joined_rows_keep_their_own_tensor_scales_in_a_product():
    pieces = [tq.quantize(weights(5, 64) * size, "nvfp4") for size in (1, 1000)]
    x = gaussian(2, 64)
    assert_same(x @ tq.concatenate(pieces).T, np.hstack([x @ piece.T for piece in pieces]))


@pytest.mark.parametrize(
    ("first", "second", "axis", "message"),
    [
        (("q4_0", 2, 32), ("q8_0", 2, 32), 0, "must agree"),
        (("q4_0", 2, 32), ("q4_0", 2, 64), 0, "must agree"),
        (("q4_0", 2, 32), ("q4_0", 32), 0, "must agree"),
        (("q4_0", 2, 32), ("q4_0", 2, 32), 2, "no axis 2"),
        (("int4", 2, 100), ("int4", 2, 128), 1, "short block"),
        (("int8", 2, 32), ("int8", 2, 64), 1, "spans each row"),
        (("nvfp4", 2, 32), ("nvfp4", 2, 64), 1, "spans each row"),
    ],
)
def test_lossy_concatenations_are_refused(first, second, axis, message):
    with pytest.raises(ValueError, match=f"concatenate: .*{message}"):
        tq.concatenate([quantized(*first), quantized(*second, seed=1)], axis)


def test_concatenate_needs_tensors_that_lie_alike():
    w = quantized("q4_0", 32, 32)
    with pytest.raises(ValueError, match="at least one"):
        tq.concatenate([])
    with pytest.raises(TypeError, match="ndarray"):
        tq.concatenate([w, w.dequantize()])
    with pytest.raises(ValueError, match="transposition"):
        tq.concatenate([w, w.T])


def test_unknown_devices_are_refused():
    with pytest.raises(ValueError, match="no device is called 'tpu'"):
        quantized("q4_0", 32).to("tpu")
