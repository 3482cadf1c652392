"""What `quantize` promises for every format: zeros, extremes, strides, methods and refusals."""

import tracemalloc

import numpy as np
import pytest

import tilequant as tq
from support import (
    BF16,
    ENCODABLE,
    EVERY_FORMAT,
    STRIDES,
    assert_same,
    columns_for,
    contents,
    gaussian,
    relative_error,
    threads,
    weights,
)

every_format = pytest.mark.parametrize("name", ENCODABLE)

# One of each kind of search: signed, offset, nested, codebook, coarse scale, zero point, tile.
SEARCHED = [
    "q4_0", "q5_0", "q4_1", "q8_0", "q2_0_t", "q4_k", "q3_k", "iq4_nl", "ggml_mxfp4", "ggml_nvfp4",
    "mxfp4", "nvfp4", "nf4", "int8", "u3-zero", "u6-zero-two-levels", "u2-zero-tile", "fp8_block",
    "q1_0",
]  # fmt: skip
UNCLIPPED = ["q4_0", "q4_1", "tq2_0", "q4_k", "q6_k", "iq4_nl", "ggml_mxfp4", "ggml_nvfp4", "mxfp4"]


def encode(x, name, **options):
    return tq.quantize(x, EVERY_FORMAT[name], **options)


def squared_errors(x, name, **options):
    return (encode(x, name, **options).dequantize().astype(np.float64) - x) ** 2


def has_finite_scales(w):
    _, scales, _, tensor_scale = w.parts()
    grids = [*(scales if isinstance(scales, tuple) else [scales]), np.float32(tensor_scale or 1)]
    return all(np.isfinite(grid.astype(np.float32)).all() for grid in grids)


def check_zero_blocks(name, **options):
    x = np.zeros((3, 512), np.float32)
    w = encode(x, name, **options)
    assert has_finite_scales(w)
    assert_same(w.dequantize(), x)
    x[1, 300] = -0.75
    w = encode(x, name, **options)
    assert has_finite_scales(w)
    assert w.dequantize()[1, 300] < 0
    assert not w.dequantize()[::2].any()
    assert not w.dequantize()[1, :256].any()


def check_extremes(name, **options):
    """Whatever is accepted is finite, and is no further from the data than zero is."""
    signs = [np.tile([1, -1], 128), np.ones(256), -np.ones(256), np.linspace(-0.3, 1, 256)]
    for size in (3.4e38, 3e38, 1e38, 1e30, 1e9, 1e7, 6e5, 6e4, 1e-7, 1e-30, 1e-38, 1e-40, 1e-45):
        for pattern in signs:
            x = np.float32(size * pattern)
            try:
                w = encode(x, name, **options)
            except ValueError as error:
                assert "cannot hold" in str(error)
                assert size > 1
            else:
                assert has_finite_scales(w), size
                assert np.isfinite(w.dequantize()).all(), size
                assert size < 1 or relative_error(w.dequantize(), x) < 1, size


@every_format
def test_zero_blocks_stay_zero(name):
    check_zero_blocks(name)


@every_format
def test_extreme_data_is_refused_or_finite(name):
    check_extremes(name)


@pytest.mark.parametrize(("name", "value"), [("q4_0", 6e5), ("q8_0", 1e7), ("int4", 6e5)])
def test_an_overflowing_scale_names_the_value_and_a_format_that_holds_it(name, value):
    x = np.full((1, 32), value, np.float32)
    with pytest.raises(ValueError, match="int8") as refusal:
        tq.quantize(x, name)
    assert f"{value:g}" in str(refusal.value)
    assert relative_error(tq.quantize(x, "int8").dequantize(), x) < 1e-6


def test_the_advice_works_at_the_top_of_float32():
    x = np.full(32, np.finfo(np.float32).max)
    with pytest.raises(ValueError, match="Use mxfp4 with method='floor'"):
        tq.quantize(x, "mxfp4", method="up")
    assert np.isfinite(tq.quantize(x, "mxfp4", method="floor").dequantize()).all()
    with pytest.raises(ValueError, match="Scale them down"):
        tq.quantize([1e300], "mxfp4")


@every_format
def test_values_that_are_not_finite_are_refused_by_position(name):
    for value in (np.nan, -np.nan, np.inf, -np.inf, 1e300):
        x = weights(2, 3, 256).astype(np.float64)
        x[1, 2, 77] = value
        with pytest.raises(ValueError, match=r"x\[1, 2, 77\] is .* finite"):
            encode(x, name)


@every_format
def test_strides_change_nothing(name):
    for layout, arrange in STRIDES.items():
        x = arrange(weights(5, columns_for(name, 70)))
        assert contents(encode(x, name)) == contents(encode(np.array(x, "f", order="C"), name)), (
            layout
        )


@every_format
def test_input_dtypes_change_nothing(name):
    x = np.round(gaussian(5, 256) * 8) / 8  # exact in each, and so are the sums of a block
    for given in (x.astype(np.float16), x.astype(BF16), x.astype(np.float64), x.tolist()):
        assert contents(encode(given, name)) == contents(encode(x, name))


@every_format
def test_the_thread_count_changes_nothing(name):
    x = weights(150, 1024)
    with threads(1):
        alone = contents(encode(x, name))
    with threads(3):
        assert contents(encode(x, name)) == alone


@every_format
def test_empty_tensors(name):
    for shape in [(0, 256), (3, 0), (0, 0), (0,), (2, 0, 256), (0, 2, 256)]:
        w = encode(np.zeros(shape), name)
        assert w.shape == w.dequantize().shape == w.parts().codes.shape == shape


def test_a_strided_stack_is_read_in_order():
    x = weights(64, 5, 40, 16).transpose(3, 2, 1, 0)
    assert contents(encode(x, "q4_0")) == contents(encode(x.copy(), "q4_0"))


@pytest.mark.parametrize("name", UNCLIPPED)
def test_up_never_clips(name):
    x = weights(64, 512)
    x[0], x[1] = abs(x[0]) + 1, -abs(x[1]) - 1
    w = encode(x, name, method="up")
    parts = w.parts()._asdict()
    levels = range(3 if name == "tq2_0" else 1 << w.format.scheme.field.bits)
    choices = np.sort(
        [
            tq.from_parts(name, **{**parts, "codes": np.full(x.shape, level)}).dequantize()
            for level in levels
        ],
        axis=0,
    )
    slack = 1e-6 * abs(choices).max(axis=0)
    assert (choices[0] - slack <= x).all()
    assert (x <= choices[-1] + slack).all()
    assert (abs(w.dequantize() - x) <= abs(choices - x).min(axis=0) + slack).all()


@pytest.mark.parametrize("name", SEARCHED)
def test_search_is_never_worse_than_the_default(name):
    shape = 24, columns_for(name, 500)
    uniform = np.random.default_rng(0).uniform(0.5, 1, shape).astype(np.float32)
    axis = None if isinstance(EVERY_FORMAT[name].block, tuple) else 1
    for x in (weights(*shape), gaussian(*shape).round(), uniform, weights(*shape) * 1e-4):
        default, searched = (squared_errors(x, name, method=m).sum(axis) for m in (None, "search"))
        # The search compares its errors in float32.
        assert (searched <= default * (1 + 1e-5)).all()


@pytest.mark.parametrize(
    ("name", "ratio"), [("q4_0", 0.95), ("q5_0", 0.95), ("mxfp4", 0.97), ("nvfp4", 0.88)]
)
def test_search_gains_what_it_promises(name, ratio):
    x = gaussian(128, 1024) * weights(128, 1)
    default, searched = (squared_errors(x, name, method=m).sum() for m in (None, "search"))
    assert np.sqrt(searched / default) <= ratio


@pytest.mark.parametrize("name", SEARCHED)
def test_importance_lowers_the_weighted_error(name):
    x = weights(24, 512)
    importance = np.random.default_rng(1).lognormal(0, 2, 512)
    importance[:40] = 0
    plain = squared_errors(x, name, method="search") @ importance
    weighted = squared_errors(x, name, method="search", importance=importance) @ importance
    assert weighted.sum() < plain.sum()


@pytest.mark.parametrize("name", SEARCHED)
def test_search_keeps_zeros_and_survives_extremes(name):
    check_zero_blocks(name, method="search")
    check_extremes(name, method="search")
    with pytest.raises(ValueError, match="finite"):
        encode(np.full(256, np.nan), name, method="search")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize("name", ["q4_0", "nvfp4"])
def test_quantizing_needs_little_extra_memory(name, dtype):
    x = np.tile(weights(64, 4096).astype(dtype), (32, 1))
    tq.quantize(x, name)  # compiling allocates too
    tracemalloc.start()
    try:
        w = tq.quantize(x, name)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1.1 * w.nbytes
    assert peak - w.nbytes < 0.1 * (x.nbytes + w.nbytes)


def test_names_take_any_letter_case():
    assert tq.quantize(np.ones(32), "Q4_0").format is tq.FORMATS["q4_0"]


ROW = np.ones((2, 32), np.float32)


@pytest.mark.parametrize(
    ("x", "format", "options", "error", "message"),
    [
        (ROW, "q40", {}, ValueError, "Did you mean 'q4_0'"),
        (ROW, 4, {}, TypeError, "a format is a name"),
        (np.ones((2, 40)), "q4_0", {}, ValueError, r"multiple of 32.*\(2, 40\).*Pad.*64"),
        (ROW, "q4_k", {}, ValueError, "multiple of 256"),
        (1.0, "int8", {}, ValueError, "at least one axis"),
        (ROW.astype(int), "q4_0", {}, TypeError, "int64.*float32"),
        (ROW.astype(complex), "q4_0", {}, TypeError, "complex128"),
        (None, "q4_0", {}, TypeError, "float32"),
        ("weights", "q4_0", {}, TypeError, "float32"),
        ([[1.0], [1.0, 2.0]], "int8", {}, ValueError, "rectangular"),
        (np.ma.masked_array(ROW), "q4_0", {}, TypeError, "mask"),
        (ROW, "q4_0", {"method": "best"}, ValueError, "'up', 'search'"),
        (ROW, "q4_0", {"method": "floor"}, ValueError, "no method 'floor'"),
        (ROW, "q4_0", {"importance": np.ones(32)}, ValueError, "method='search'"),
    ],
)
def test_bad_input_is_refused(x, format, options, error, message):
    with pytest.raises(error, match=f"quantize: .*{message}"):
        tq.quantize(x, format, **options)


@pytest.mark.parametrize("importance", [[1] * 31, ROW, [-1] * 32, [0] * 32, [np.nan] * 32, "all"])
def test_bad_importance_is_refused(importance):
    with pytest.raises(ValueError, match="quantize: importance"):
        tq.quantize(ROW, "q4_0", method="search", importance=importance)


def test_a_quantized_tensor_is_not_rounded_again_unasked():
    with pytest.raises(TypeError, match="dequantize"):
        tq.quantize(tq.quantize(ROW, "q4_0"), "q8_0")


@pytest.mark.parametrize(
    ("data", "format", "shape", "error", "message"),
    [
        (bytes(17), "q4_0", (32,), ValueError, "takes 18 bytes, but got 17"),
        (bytes(18), "q4_0", (31,), ValueError, "multiple of 32"),
        (bytes(18), "q4_0", (-1, 32), ValueError, "negative"),
        (bytes(18), "q4_0", (32.0,), TypeError, "integers"),
        (bytes(18), "int4", (32,), ValueError, "from_parts"),
        (np.zeros(9, np.float16), "q4_0", (32,), TypeError, "raw bytes"),
        ("text", "q4_0", (32,), TypeError, "bytes"),
    ],
)
def test_frombuffer_refuses(data, format, shape, error, message):
    with pytest.raises(error, match=f"frombuffer: .*{message}"):
        tq.frombuffer(data, format, shape)
