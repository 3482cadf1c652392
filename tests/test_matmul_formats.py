"""Products on the CPU, format by format: accuracy, tails, special values and strategies."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilequant as tq
from support import (
    BF16,
    ELEMENTS,
    EVERY_FORMAT,
    INT8_TOLERANCE,
    IQ_TYPES,
    TOLERANCES,
    assert_close,
    assert_same,
    columns_for,
    gaussian,
    padded_row,
    quantized,
    reference_product,
    threads,
)
from tilequant.layout import BlockQuantFact
from tilequant.tensor import assemble
from tilequant_kernels.cpu.gemm.planning import pieces_per_x_panel
from tilequant_kernels.storage.base import Band

# Each compiles for seconds, so a format is left out if these already reach all of its parts.
MULTIPLIED = [
    "q4_0", "q4_1", "q5_0", "q8_1", "q2_k", "q3_k", "q4_k", "q6_k", "iq4_xs", "tq2_0", "ggml_mxfp4",
    "ggml_nvfp4", "mxfp4", "mxfp6_e3m2", "mxfp8", "mxint8", "nvfp4", "nf4", "int4", "int8",
    "fp8_e5m2", "fp8_block", "u1-codebook", "u3-zero", "u4-zero-row", "u5-codebook", "u8-zero",
]  # fmt: skip
ROUNDED = [
    "q4_0", "q4_1", "q2_k", "q4_k", "q6_k", "iq4_xs", "ggml_mxfp4", "mxfp4", "mxint8", "nvfp4",
    "int4", "int8", "u3-zero", "u4-zero-row", "u8-zero",
]  # fmt: skip
KERNELS = [(name, None) for name in MULTIPLIED] + [(name, "int8") for name in ROUNDED]
every_kernel = pytest.mark.parametrize(("name", "activations"), KERNELS)
FUSED_AND_STAGED = 1, 19, 53


def tolerance_of(activations):
    return INT8_TOLERANCE if activations else TOLERANCES["float32"]


def on_int8_grid(m, k, seed=0):
    """Activations that rounding to int8 does not change, so that no fault hides in its error."""
    x = np.random.default_rng(seed).integers(-127, 128, (m, k)).astype(np.float32)
    x[:, ::16] = 127
    return x / 64


@every_kernel
def test_products_are_within_tolerance(name, activations):
    w = quantized(name, 150, columns_for(name, 700))
    for m in (1, 2, 7, 12, 31, 300):
        x = gaussian(m, w.shape[1], seed=m)
        y = tq.matmul(x, w.T, activations=activations)
        assert y.dtype == np.float32
        assert_close(y, reference_product(x, w), tolerance_of(activations))
    assert tq.explain(x, w.T, activations=activations).activations == (activations or "float32")


@pytest.mark.parametrize(
    ("name", "activations"),
    [
        *((name, "int8") for name in (*IQ_TYPES, "q1_0", "q2_0")),
        *((name, None) for name in ("iq1_s", "iq2_xs", "iq3_s")),  # one of each code width
    ],
)
def test_ggmls_narrowest_types(name, activations):
    w = quantized(name, 150, 768)
    for m in (1, 2, 7, *FUSED_AND_STAGED[1:]):
        x = on_int8_grid(m, 768)
        x[1:2] = 127 / 64 * np.sign(w[0].dequantize())  # the largest sums
        assert_close(tq.matmul(x, w.T, activations=activations), reference_product(x, w))
    assert tq.explain(x, w.T, activations=activations).activations == (activations or "float32")


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BF16], ids=str)
@pytest.mark.parametrize("name", MULTIPLIED)
def test_half_precision_products(name, dtype):
    w, x = quantized(name, 40, 512), gaussian(19, 512).astype(dtype)
    assert (x @ w.T).dtype == dtype
    assert_close(x @ w.T, reference_product(x, w), TOLERANCES[dtype.name])


@every_kernel
def test_tails_touch_nothing_beyond_them(name, activations):
    for k in {columns_for(name, k) for k in (1, 32, 47, 96, 544)}:
        for m, n in [(1, 1), (3, 7), (19, 555)]:
            w = quantized(name, n, k)
            around_x, around_y = (np.full((m + 2, size), np.nan, np.float32) for size in (k, n))
            x, y = around_x[1:-1], around_y[1:-1]
            x[:] = on_int8_grid(m, k)
            tq.matmul(x, w.T, activations=activations, out=y)
            assert_close(y, reference_product(x, w))
            assert np.isnan(around_y[[0, -1]]).all()


@every_kernel
def test_nan_and_infinity_reach_their_own_rows_only(name, activations):
    w, x = quantized(name, 37, columns_for(name, 70)), gaussian(19, columns_for(name, 70))
    clean = tq.matmul(x, w.T, activations=activations)
    x[0, 0], x[5, -1], x[13, 33], x[17, 3] = np.nan, np.inf, -np.inf, -np.nan
    y, is_spoilt = tq.matmul(x, w.T, activations=activations), ~np.isfinite(x).all(axis=1)
    assert not np.isfinite(y[is_spoilt]).any()
    assert_same(y[~is_spoilt], clean[~is_spoilt])


@every_kernel
def test_zeros_give_exact_zeros(name, activations):
    zero = tq.quantize(np.zeros((5, 256)), EVERY_FORMAT[name])
    for m in FUSED_AND_STAGED:
        assert not tq.matmul(gaussian(m, 256), zero.T, activations=activations).any()
        w = quantized(name, 5, 256)
        assert not tq.matmul(np.zeros((m, 256)), w.T, activations=activations).any()


@every_kernel
def test_zero_sizes(name, activations):
    for m, n, k in [(0, 5, 256), (3, 0, 256), (3, 5, 0), (19, 5, 0), (0, 0, 0)]:
        bias = np.arange(n, dtype=np.float32)
        y = tq.matmul(gaussian(m, k), quantized(name, n, k).T, bias=bias, activations=activations)
        assert_same(y, np.broadcast_to(bias, (m, n)))


@every_kernel
def test_the_thread_count_changes_no_bit(name, activations):
    w = quantized(name, 555, 768)
    for x in (gaussian(m, 768) for m in FUSED_AND_STAGED):
        results = set()
        for count in (1, 2, 5):
            with threads(count):
                results.add(tq.matmul(x, w.T, activations=activations).tobytes())
        assert len(results) == 1


@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize(("name", "k"), [("q4_1", 9024), ("int4", 9001)])
def test_threads_that_share_the_packing_of_long_rows_change_no_bit(name, k, activations):
    assert pieces_per_x_panel(1, 3 * k, 16) > 3
    w, ends = quantized(name, 150, k), np.array([700, 701, k])
    in_group = np.searchsorted(ends, np.arange(k), "right") == np.arange(3)[:, None, None]
    for x in (gaussian(m, k) for m in (1, 3, 19)):
        results = set()
        for count in (1, 3, 16):
            with threads(count):
                y = tq.matmul(x, w.T, activations=activations)
                by_depth = tq.grouped_matmul(x, w.T, ends)
                results.add(y.tobytes() + by_depth.tobytes())
        assert len(results) == 1
        assert_close(y, reference_product(x, w), tolerance_of(activations))
        assert_close(by_depth, reference_product(x * in_group, w))


@every_kernel
def test_very_large_and_very_small_activations(name, activations):
    w = quantized(name, 37, 256)
    for size in (2.0**-80, 2.0**80):
        x = on_int8_grid(19, 256) * np.float32(size)
        assert_close(tq.matmul(x, w.T, activations=activations), reference_product(x, w))


@pytest.mark.parametrize("name", ROUNDED)
def test_int8_sums_do_not_overflow(name):
    signs = np.float32([[1], [-1]]) * np.ones(256, np.float32)
    w = tq.quantize(signs, EVERY_FORMAT[name])
    y = tq.matmul(3000 * signs, w.T, activations="int8")
    assert_close(y, reference_product(3000 * signs, w))


@pytest.mark.parametrize(("name", "reach"), [("iq2_s", 43), ("iq3_xxs", 31)])
def test_int16_sums_on_each_side_of_their_limit(name, reach):
    """AVX2 sums these levels in int16 only while `x` is light enough. Here they all peak."""
    scheme = tq.FORMATS[name].scheme
    codes = np.full((2, 256), scheme.codebook.index(reach), np.uint8)
    codes[1] = scheme.codebook.index(-reach)
    ones = [np.ones((2, one.width(256)), one.dtype) for one in scheme.scale_tensors]
    ones[-1][:] = np.float16(1).view(np.uint16)
    w = assemble(BlockQuantFact(name, codes.shape), "cpu", lambda _: Band(codes, tuple(ones)))
    x = np.arange(128, dtype=np.float32)[:, None] * np.ones(256, np.float32)
    x[:, 0] = 127
    for got in (
        tq.matmul(x, w.T, activations="int8"),
        np.stack([tq.matmul(row, w.T, activations="int8") for row in x]),
    ):
        np.testing.assert_allclose(got, reference_product(x, w), rtol=1e-5)


@pytest.mark.parametrize("m", FUSED_AND_STAGED)
def test_huge_weights_and_tiny_activations_under_int8(m):
    w, x = tq.quantize(gaussian(5, 256) * 2.0**120, "mxfp4"), on_int8_grid(m, 256) * 2.0**-100
    assert_close(tq.matmul(x, w.T, activations="int8"), reference_product(x, w))


def test_narrow_intermediates():
    w = tq.quantize(np.ones((1, 32)), "q4_1")
    assert tq.matmul(np.full(32, 3000.0), w.T, activations="int8")[0] == pytest.approx(96000)


STRATEGIES = [
    ("mxfp4", "reinterpreted"), ("mxfp4", "placed"), ("mxfp8", "byte"), ("mxfp8", "placed"),
    ("fp8_e5m2", "byte"), ("fp8_e5m2", "placed"), ("mxfp6_e3m2", "byte"), ("mxfp6_e3m2", "placed"),
]  # fmt: skip


def every_code(name):
    format = tq.FORMATS[name]
    codes = np.arange(1 << format.scheme.field.bits, dtype=np.uint8)
    return codes, codes.view(ELEMENTS[format.value]).astype(np.float32)


@pytest.mark.parametrize(("name", "decode"), STRATEGIES)
def test_every_strategy_reads_every_finite_code_in_every_column(name, decode):
    codes, values = every_code(name)
    finite = codes[np.isfinite(values)]
    matrix = np.stack([np.roll(finite, column) for column in range(32)], axis=1)
    w, identity = tq.from_parts(name, matrix, np.ones((len(matrix), 1))), np.eye(32)
    assert tq.explain(identity, w.T, decode=decode).decode == decode
    assert_same(tq.matmul(identity, w.T, decode=decode), values[matrix].T)
    assert_same([tq.matmul(row, w.T, decode=decode) for row in identity], values[matrix].T)


@pytest.mark.parametrize(("name", "decode"), [*STRATEGIES[2:6], ("mxfp8", None)])
def test_special_codes_survive_every_strategy(name, decode):
    codes, values = every_code(name)
    w = tq.from_parts(name, codes[:, None], np.ones((256, 1)))
    for m in FUSED_AND_STAGED:
        assert_same(tq.matmul(np.ones((m, 1)), w.T, decode=decode), np.tile(values, (m, 1)))


@pytest.mark.parametrize(
    ("name", "one", "options"),
    [
        ("mxfp4", 2, {}),
        ("mxfp4", 2, {"decode": "placed"}),
        ("mxfp4", 2, {"activations": "int8"}),
        ("mxfp6_e3m2", 12, {}),
        ("mxfp8", 0x38, {}),
        ("mxint8", 64, {}),
        ("ggml_mxfp4", 2, {}),
    ],
)
def test_the_ends_of_e8m0(name, one, options):
    codes = np.repeat(padded_row([one]).astype(np.uint8), 3, axis=0)
    w = tq.from_parts(name, codes, np.uint8([[0], [134], [255]]))
    expected = [2.0**-127, 128, np.inf if name == "ggml_mxfp4" else np.nan]
    assert_same(w.dequantize()[:, 0], expected)
    for m in FUSED_AND_STAGED:
        y = tq.matmul(np.repeat(padded_row([1]), m, axis=0), w.T, **options)
        np.testing.assert_allclose(y, np.tile(expected, (m, 1)), rtol=1e-6)


def test_ggmls_last_scale_is_a_number():
    w = tq.from_parts("ggml_mxfp4", padded_row([1]).astype(np.uint8), np.uint8([[255]]))
    assert w.dequantize()[0, 0] == (padded_row([1]) @ w.T)[0, 0] == 2.0**127


def test_a_scale_that_the_lift_would_overflow():
    w = tq.from_parts("mxfp8", np.full((1, 32), 0x38), [[2.0**120]])
    for m in FUSED_AND_STAGED:
        assert_same(np.ones((m, 32)) @ w.T, np.full((m, 1), 2.0**125))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"decode": decode}) for name, decode in STRATEGIES),
        ("nvfp4", {}),
        ("mxfp4", {"activations": "int8"}),
    ],
)
def test_flush_to_zero_changes_nothing(name, options):
    torch = pytest.importorskip("torch")
    values = gaussian(37, 128) * np.tile(np.geomspace(1, 1e-10, 32), 4)  # reaches subnormal codes
    x = np.vstack([np.eye(128), gaussian(1, 128)])

    def results():
        w = tq.quantize(values, name)
        return w.dequantize(), tq.matmul(x, w.T, **options), tq.matmul(x[-1], w.T, **options)

    with threads(1):  # the setting belongs to the calling thread
        expected = results()
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush")
        try:
            flushed = results()
        finally:
            torch.set_flush_denormal(False)
    for got, wanted in zip(flushed, expected, strict=True):
        assert_same(got, wanted)


def test_a_format_that_no_kernel_has_heard_of_takes_the_tuned_path():
    format = tq.Format("u3", 80, "bf16", codebook=[-9, -5, -2, 0, 1, 3, 6, 11])
    w, known = tq.quantize(gaussian(70, 200), format), quantized("q4_0", 70, 224)
    for m, activations in [(1, None), (64, None), (64, "int8")]:
        x = gaussian(m, 200, seed=1)
        ours = tq.explain(x, w.T, activations=activations)
        theirs = tq.explain(gaussian(m, 224), known.T, activations=activations)
        assert (ours.isa, ours.kernel) == (tq.devices()[0].isa, theirs.kernel)
        assert ours.activations == theirs.activations
        y = tq.matmul(x, w.T, activations=activations)
        assert_close(y, reference_product(x, w), tolerance_of(activations))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    kernel=st.sampled_from(KERNELS),
    batch=st.lists(st.integers(0, 7), max_size=2),
    n=st.integers(0, 140),
    k=st.integers(0, 600),
    count=st.integers(1, 4),
    seed=st.integers(0, 1000),
)
def test_any_shape(kernel, batch, n, k, count, seed):
    (name, activations), k = kernel, columns_for(kernel[0], k)
    w, bias = quantized(name, n, k, seed=seed), gaussian(n, seed=seed)
    x = on_int8_grid(int(np.prod(batch)), k, seed).reshape(*batch, k)
    with threads(count):
        y = tq.matmul(x, w.T, bias=bias, activations=activations)
    assert y.shape == (*batch, n)
    # A lone output may cancel to nothing, so measure against the size of its terms.
    size = np.linalg.norm(x, axis=-1)[..., None] * np.linalg.norm(w.dequantize(), axis=-1)
    assert (abs(y - reference_product(x, w) - bias) <= 1e-6 * (size + abs(bias))).all()


def test_sparse_rows_under_a_zero_point_do_not_cancel():
    w = tq.quantize(np.eye(64, 4096), tq.Format("u4", "row", "f16", zero_point=True))
    x = np.random.default_rng(0).standard_normal((1, 4096), np.float32) + 3
    np.testing.assert_allclose(x @ w.T, x.astype(float) @ w.dequantize().T, rtol=1e-6)
