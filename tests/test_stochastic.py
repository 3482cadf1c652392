"""Stochastic rounding is unbiased, and repeats for a seed."""

import numpy as np
import pytest

import tilequant as tq
from small_numbers import COMPILED, FLOATS, INTEGERS, every_value
from support import CUSTOM, EVERY_FORMAT, assert_same, contents, gaussian, threads, weights
from tilequant import Format
from tilequant_kernels.codec.decoders import NUMPY
from tilequant_kernels.codec.encode.rounding import stochastic_rounder

# One for each rule that chooses scales, and for each kind of level.
FORMATS = {
    **{name: EVERY_FORMAT[name] for name in ("int4", "nvfp4", "nf4", "q4_k", "u2-zero-tile")},
    "e3m0": COMPILED["e3m0"],
}
COPIES = 2000


def drawn(x, format="int4", rng=0):
    return tq.quantize(x, format, method="stochastic", rng=rng)


def assert_unbiased(format):
    """Rows of both signs and of each alone. Their extremes are where a scale would clip."""
    rows = weights(4, 256)
    rows[1], rows[2], rows[3] = -rows[0], abs(rows[2]) + 0.1, -abs(rows[3])
    got = drawn(np.tile(rows, (COPIES, 1)), format).dequantize().reshape(COPIES, 4, 256)
    low, high = np.float64(got.min(axis=0)), np.float64(got.max(axis=0))
    assert (high > low).mean() > 0.5
    # Hoeffding's bound for two outcomes, at 1e-7. A second outcome may be too rare to be seen.
    gaps = np.where(high > low, high - low, (high - low).max(axis=1, keepdims=True) / 10)
    misses = abs(got.mean(axis=0, dtype=float) - rows)
    np.testing.assert_array_less(misses, 2.9 * gaps / COPIES**0.5)


@pytest.mark.parametrize("name", FORMATS)
def test_the_mean_of_many_roundings_is_the_value(name):
    assert_unbiased(FORMATS[name])


@pytest.mark.parametrize("value", [*FLOATS, *INTEGERS, "codebook"])
def test_each_neighbour_gets_its_share_of_the_draws(value):
    """By the kernel's source, run on NumPy with evenly spaced draws."""
    format = CUSTOM["u5-codebook"] if value == "codebook" else Format(value, 32, "f32")
    levels = np.float32(format.codebook) if format.codebook else every_value(value)
    ranked = np.unique(levels[np.isfinite(levels)])[int(value[-1] == "s") :]
    low, high = ranked[:-1, None], ranked[1:, None]
    code = stochastic_rounder(format.scheme, NUMPY)
    draws = (np.arange(64, dtype=np.float32) + 0.5) / 64
    for share in 0, 1 / 8, 1 / 2, 3 / 4, 1:
        got = levels[code(low + (high - low) * np.float32(share), np.float32(0), draws)]
        assert ((got == low) | (got == high)).all()
        assert ((got == high).mean(axis=1) == share).all()


def test_values_on_the_grid_stay():
    x = np.float32([[*range(-8, 8)] * 8, [0] * 128]) / 4
    assert_same(drawn(x).dequantize(), x)


def test_a_seed_repeats_whatever_the_threads_and_the_strides():
    x = gaussian(1500, 200)
    with threads(1):
        first = contents(drawn(x, rng=7))
    with threads(2):
        assert contents(drawn(np.asfortranarray(x), rng=np.random.default_rng(7))) == first
    assert contents(drawn(x, rng=8)) != first


def test_a_generator_moves_on_by_one_draw_for_each_value():
    x, random = gaussian(2, 5, 200), np.random.default_rng(7)
    apart = [drawn(matrix, rng=random).dequantize() for matrix in x]
    assert_same(drawn(x, rng=7).dequantize(), apart)


def test_no_seed_draws_afresh():
    assert contents(drawn(gaussian(4, 128), rng=None)) != contents(
        drawn(gaussian(4, 128), rng=None)
    )


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("int4", {"method": None, "rng": 0}, ValueError, "Use method='stochastic'"),
        ("int4", {"rng": "seed"}, TypeError, "rng is a seed"),
        ("int4", {"rng": -1}, ValueError, "rng is a seed"),
        ("int4", {"hessian": np.eye(32)}, ValueError, "hessian guides a search"),
        ("int4", {"importance": np.ones(32)}, ValueError, "importance weighs a search"),
        (Format("u1", 32, "f16", zero_point=True), {}, ValueError, "both sides of zero"),
        (Format("u1", 32, "f16", codebook=[0, 1]), {}, ValueError, "both sides of zero"),
    ],
)
def test_what_could_not_be_unbiased_or_seeded_is_refused(format, options, error, message):
    with pytest.raises(error, match=f"quantize: .*{message}"):
        tq.quantize(np.ones(32), format, **{"method": "stochastic", **options})


@pytest.mark.parametrize(("value", "message"), [(np.nan, "must be finite"), (1e7, "cannot hold")])
def test_values_are_still_checked(value, message):
    with pytest.raises(ValueError, match=message):
        drawn([1, value])
