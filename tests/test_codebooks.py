"""A codebook's values are data: codebooks of one kind share their compiled kernels."""

import ml_dtypes
import numpy as np
import pytest

import tilequant as tq
from support import TOLERANCES, assert_same, relative_error
from tilequant_kernels.codec.stand_ins import with_stand_ins
from tilequant_kernels.cpu.runtime import loader

VALUES = np.random.default_rng(0).standard_normal((20, 128), np.float32)


def book(seed, bits=4, scale=1, dtype=np.float32):
    levels = np.sort(np.random.default_rng(seed).standard_normal(1 << bits)) * scale
    return levels.astype(dtype).astype(np.float32)


def scheme_of(levels):
    return tq.Format(f"u{len(levels).bit_length() - 1}", 32, "f32", codebook=levels).scheme


def check(levels, method):
    """Against NumPy: the scale that clips nothing, the nearest levels, and their product."""
    format = tq.Format(f"u{len(levels).bit_length() - 1}", 32, "f32", codebook=levels)
    w = tq.quantize(VALUES, format, method=method)
    codes, scales = w.parts()[:2]
    steps, blocks = scales.repeat(32, axis=1), VALUES.reshape(20, -1, 32)
    if method is None:
        assert_same(scales, np.maximum(blocks.min(2) / levels.min(), blocks.max(2) / levels.max()))
    misses = abs((VALUES / steps)[..., None] - levels)
    np.testing.assert_allclose(abs(VALUES / steps - levels[codes]), misses.min(2), rtol=1e-5)
    assert_same(w.dequantize(), levels[codes] * steps)
    exact = VALUES.astype(float) @ (levels[codes] * steps).T
    assert relative_error(VALUES @ w.T, exact) < TOLERANCES["float32"]
    return relative_error(w.dequantize(), VALUES)


@pytest.mark.parametrize(
    ("bits", "dtype", "order"),
    [(4, np.float32, 1), (3, ml_dtypes.bfloat16, -1), (6, np.float32, 1)],
)
def test_a_second_codebook_compiles_nothing_and_disturbs_no_other(monkeypatch, bits, dtype, order):
    first, second = book(1, bits, 1, dtype)[::order], book(2, bits, 300, dtype)[::order]
    check(first, None)
    monkeypatch.delattr(loader, "optimized")
    check(second, None)
    check(first, None)


@pytest.mark.parametrize("levels", [book(3, scale=50), np.sinh(np.linspace(-2, 2, 16, dtype="f"))])
def test_a_search_with_shared_code_gains_as_much_at_any_scale(levels):
    searched = check(levels, "search")
    assert searched < 0.97 * check(levels, None)
    assert check(levels / 64, "search") == pytest.approx(searched, rel=1e-5)


def test_only_a_gpu_tells_codebooks_apart_by_their_size():
    small, large = scheme_of(book(1)), scheme_of(book(2, scale=9))
    assert len({*with_stand_ins((small, large), keeps_scale=False)}) == 1
    shared = with_stand_ins((small, large, scheme_of(book(1) * 1.001)), keeps_scale=True)
    assert shared[0] == shared[2] != shared[1]


@pytest.mark.parametrize("levels", [np.arange(16) * 3 - 20, 2.0 ** np.arange(-8, 8), [-0.5, 31.5]])
def test_tables_of_bytes_keep_their_own_kernels(levels):
    scheme = scheme_of(np.float32(levels))
    assert with_stand_ins((scheme,), keeps_scale=False) == (scheme,)
