"""`tilequant.jit` on the CPU. Each function compiles once for each format and kind of view."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numba
import numpy as np
import pytest

import tilequant as tq
from support import (
    CHECKPOINTS,
    EVERY_FORMAT,
    assert_close,
    assert_same,
    columns_for,
    gaussian,
    output_of,
    quantized,
    start_python,
    threads,
)
from tilequant import jit, layout
from tilequant.layout import Float, Fp8, Index, Placed, Quant


@numba.njit(nogil=True)
def times(a, b):
    return a @ b


@numba.njit
def value_at(w, i, j):
    return jit.value(w, i, j)


@numba.njit
def row_of(w, i, out):
    return jit.row(w, i, out)


@numba.njit(parallel=True)
def in_parallel(x, w, picks, out):
    for at in numba.prange(len(picks)):
        out[at] = (x[at] @ w.T)[0] + jit.value(w, picks[at], 0)


def each_value(read, w):
    return np.array([read(w, i, j) for i, j in np.ndindex(w.shape)]).reshape(w.shape)


def exact(w):
    return w.dequantize().astype(np.float64)


@pytest.fixture(scope="module")
def w():
    return quantized("q4_0", 70, 96)


@pytest.fixture(scope="module")
def reordered():
    return tq.load(CHECKPOINTS / "vectors" / "gptq-v1-4bit")["layer.weight"]


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_python_reads_each_value_of_every_format(name):
    w = quantized(name, 35, columns_for(name, 290))
    rows, columns = np.random.default_rng(0).integers(0, w.shape, (40, 2)).T
    found = [jit.value(w, i, j) for i, j in zip(rows, columns, strict=True)]
    assert {type(one) for one in found} == {np.float32}
    assert_same(found, w.dequantize()[rows, columns])


@pytest.mark.parametrize("name", ["q4_0", "q5_k", "nvfp4", "nf4", "fp8_block", "u3-zero"])
def test_compiled_code_reads_each_value(name):
    w = quantized(name, 35, columns_for(name, 290))
    assert each_value(value_at, w).astype("f").tobytes() == w.dequantize().tobytes()


def test_values_of_views_narrow_matrices_and_reordered_columns(w, reordered):
    for one in w.T, reordered, reordered.T, quantized("q4_0", 3, 2080):
        assert_same(each_value(value_at, one), one.dequantize())
        assert value_at(one, -1, -3) == jit.value(one, -1, -3) == one.dequantize()[-1, -3]


@pytest.mark.parametrize("index", [(70, 0), (0, 96), (-71, 0), (0, -97), (1 << 62, 0)])
def test_an_index_out_of_bounds_is_refused(w, index):
    for read in value_at, jit.value:
        with pytest.raises(IndexError, match="out of bounds"):
            read(w, *index)
        with pytest.raises(IndexError, match="out of bounds"):
            read(w.T, *index[::-1])


@pytest.mark.parametrize("decode_row", [row_of, jit.row])
def test_rows(w, reordered, decode_row):
    for one, dtype in (w, "f"), (w.T, "d"), (reordered, "f"):
        for i in 0, 31, -1:
            out = np.full(one.shape[1] + 1, 7, dtype)
            assert_same(decode_row(one, i, out[:-1]), one.dequantize()[i])
            assert out[-1] == 7
    with pytest.raises(ValueError, match="out needs 96 values, but has 95"):
        decode_row(w, 0, np.empty(95, "f"))
    with pytest.raises(IndexError, match="out of bounds"):
        decode_row(w, 70, np.empty(96, "f"))


@pytest.mark.parametrize("m", [0, 1, 3, 40, 1 + 251, 300])
def test_products_give_the_bits_that_python_gives(w, m):
    x = gaussian(m, 96)
    for count in 1, 3:
        with threads(count):
            assert_close(got := times(x, w.T), x @ exact(w).T)
        assert got.dtype == np.float32
        assert_same(got, x @ w.T)


def test_products_either_way_and_on_either_side(w, reordered):
    grad = gaussian(5, 70)
    assert_close(times(grad, w), grad @ exact(w))
    assert_close(times(w, gaussian(96)), exact(w) @ gaussian(96))
    assert_close(times(w.T, grad.T), exact(w).T @ grad.T)
    for one in reordered, reordered.T:
        x = gaussian(5, len(one))
        assert_close(times(x, one), x @ exact(one))


def test_x_may_have_any_layout_and_real_dtype(w):
    x = gaussian(96, 4, 3).astype(np.float64).T[:, ::-2]
    assert_close(times(x, w.T), x @ exact(w).T)


def test_shapes_that_do_not_match_are_refused(w):
    with pytest.raises(ValueError, match=r"\(2, 96\) and \(70, 96\) do not match.*x @ w.T"):
        times(gaussian(2, 96), w)
    with pytest.raises(ValueError, match=r"\(70, 96\) and \(95,\) do not match"):
        times(w, gaussian(95))


def test_what_cannot_compile_says_why(w):
    stack = quantized("q4_0", 2, 4, 32)
    calls = {
        "two axes": lambda: value_at(stack, 0, 0),
        "two integers": lambda: value_at(w, 0.5, 0),
        "real numbers": lambda: times(np.ones(96, complex), w.T),
        "writable float vector": lambda: row_of(w, 0, np.empty(96, int)),
        "Pass it as an argument": numba.njit(lambda: w.shape),
    }
    for advice, call in calls.items():
        with pytest.raises(numba.TypingError, match=advice):
            call()


def test_attributes_and_returned_views():
    stack = quantized("q4_0", 2, 4, 32)
    *facts, view = numba.njit(lambda w: (w.shape, w.T.shape, w.ndim, len(w), w.T))(stack)
    assert facts == [(2, 4, 32), (32, 4, 2), 3, 2]
    assert_same(view.dequantize(), stack.dequantize().T)


def test_a_buffers_rows_so_far():
    index, x = tq.Buffer("q4_0", (32, 96)), gaussian(2, 96)
    for seed in range(3):
        index.append(gaussian(20, 96, seed=seed))
        assert_close(times(x, index.tensor.T), x @ exact(index.tensor).T)
        with pytest.raises(IndexError):
            value_at(index.tensor, len(index), 0)


def test_inside_prange():
    w, x, picks = quantized("q4_0", 512, 1024), gaussian(200, 1024), np.arange(200)
    with threads(3):  # so that Numba's threads compete for our workers
        in_parallel(x, w, picks, out := np.empty(200))
    assert_close(out, x @ exact(w)[0] + exact(w)[picks, 0])


@pytest.mark.parametrize("stray", [0, 199])
def test_no_refusal_is_lost_inside_prange(w, stray):
    """Numba itself drops those of every thread but the first."""
    picks = np.where(np.arange(200) == stray, 70, 0)
    with pytest.raises((IndexError, ValueError), match="index"):
        in_parallel(gaussian(200, 96), w, picks, np.empty(200))


_PICKING = """
import numba, numpy as np, tilequant as tq
from tilequant import jit

@numba.njit(parallel=True)
def pick(tensors, ids):
    values = np.empty(len(ids))
    for i in numba.prange(len(ids)):
        values[i] = jit.value(tensors[0], ids[i], 0)
    return values

w, ids = tq.quantize(np.ones((4, 64)), "int8"), np.array([0, 1, 2, 99])
try:
    pick((w,), ids)
except ValueError as error:
    print(error)

import logging, sys
logging.basicConfig(stream=sys.stdout)
pick(numba.typed.List([w]), ids)
"""


def test_nor_by_the_first_array_that_is_returned_nor_by_a_container():
    """Numba imports modules to box its first array, which would clear a pending exception."""
    raised, logged = output_of(start_python(_PICKING, NUMBA_NUM_THREADS=2)).splitlines()
    assert raised.startswith("A shape or an index did not fit")
    assert logged.startswith("ERROR:tilequant:A shape or an index did not fit")


def test_a_tensor_from_an_objmode_block(w):
    kind = numba.typeof(w)

    @numba.njit
    def corner():
        with numba.objmode(made=kind):
            made = tq.quantize(np.full((2, 96), 3.0), "q4_0")
        return jit.value(made, 0, 0)

    assert corner() == 3


def test_threads_share_a_tensor_without_the_lock():
    w, x = quantized("q4_0", 512, 1024), gaussian(400, 1024)
    expected = x @ exact(w).T
    with threads(3), ThreadPoolExecutor(4) as executor:  # more counts of rows than are kept
        for got in executor.map(lambda m: times(x[:m], w.T), range(1, 400)):
            assert_close(got, expected[: len(got)])


def test_memory_outlasts_a_call_and_no_more():
    def lose_the_memory():
        w._handle.laid_out(taps=2)  # as a convolution would
        gc.collect()
        was_alive.append(memory() is not None)

    @numba.njit
    def after_a_repack(x, view):
        with numba.objmode():
            lose_the_memory()
        return x @ view

    w, x, was_alive = quantized("q4_0", 70, 96), gaussian(2, 96), []
    expected, memory = x @ exact(w).T, weakref.ref(w._storage)
    assert_close(after_a_repack(x, w.T), expected)
    assert was_alive == [True]
    assert memory() is None
    assert_close(times(x, w.T), expected)


def _every(dtype):
    return (
        np.arange(1 << ml_dtypes.finfo(dtype).bits)
        .astype(f"u{np.dtype(dtype).itemsize}")
        .view(dtype)
    )


NUMBERS = {
    Index(3): np.arange(8),
    Quant(layout.Q4F): np.r_[0:8, -8:0],
    Quant(layout.E2M1): _every(ml_dtypes.float4_e2m1fn),
    Placed(layout.E3M2): _every(ml_dtypes.float6_e3m2fn),
    Quant(layout.E4M3): _every(ml_dtypes.float8_e4m3fn),
    Fp8(layout.UE8M0): _every(ml_dtypes.float8_e8m0fnu),
    Float(layout.F16): _every(np.float16),
}


@numba.njit
def decode_each(decode, words, position, out):
    for at in range(len(words)):
        out[at] = decode(words[at], position)


@pytest.mark.parametrize("field", NUMBERS, ids=str)
def test_decoders_read_every_code_in_every_position(field):
    with np.errstate(invalid="ignore"):
        decode, expected = jit.decoder(field), NUMBERS[field].astype(np.float32)
    codes, out = np.arange(len(expected), dtype=np.uint32), np.empty_like(expected)
    for position in range(field.per_word):
        words = ~(~codes % len(codes) << position * field.bits) if field.bits < 16 else codes
        words = words << 16 * position if field.bits == 16 else words  # among other bits
        decode_each(decode, words, position, out)
        for got in out, decode(words, position):
            assert np.array_equal(got, expected, equal_nan=True)
            assert (np.signbit(got) == np.signbit(expected))[expected == 0].all()
    for position in -1, field.per_word:
        decode_each(decode, codes, position, out)
        assert np.isnan(out).all()
        with pytest.raises(IndexError, match="has positions 0 to"):
            decode(0, position)


def test_a_decoder_needs_a_field():
    with pytest.raises(TypeError, match=r"such as Quant\(E2M1\)"):
        jit.decoder(tq.FORMATS["mxfp4"])
    with pytest.raises(ValueError, match="not a value type"):
        jit.decoder("mxfp4")
    assert jit.decoder("u4")(0xF7, 1) == 15


CACHED = """
import json, sys, warnings
import numba, numpy as np, tilequant as tq
tq.__version__ = sys.argv[1]
from tilequant import jit

@numba.njit(cache=True)
def use(x, w, decode):
    return (x @ w.T)[0], jit.value(w, 0, 1), jit.row(w, 0, x.copy())[1], decode(15, 0)

decode = jit.decoder(eval(sys.argv[2], vars(tq.layout)))

@numba.njit(cache=True)
def from_a_global():
    return decode(15, 0)

x, values = np.ones(64, "f"), np.random.default_rng(len(sys.argv[2])).standard_normal((8, 64))
for name in sys.argv[3:]:
    w = tq.quantize(values, name)
    dense = w.dequantize()
    assert use(x, w, decode) == ((x @ w.T)[0], dense[0, 1], dense[0, 1], decode(15, 0))
with warnings.catch_warnings(record=True) as caught:
    assert from_a_global() == decode(15, 0) and "Cannot cache" in str(caught[0].message)
print(json.dumps([len(use.stats.cache_hits), len(use.stats.cache_misses)]))
"""


def test_numbas_cache_serves_only_the_same_format_and_version(tmp_path):
    (script := tmp_path / "script.py").write_text(CACHED)

    def hits_and_misses(*arguments):
        return json.loads(output_of(start_python(script, *arguments, NUMBA_CACHE_DIR=tmp_path)))

    assert hits_and_misses("1", "Index(4)", "q4_0") == [0, 1]
    assert hits_and_misses("1", "Index( 4)", "q8_0", "q4_0") == [1, 1]
    assert hits_and_misses("2", "Quant(E2M1)", "q4_0") == [0, 1]
