"""Every value type of up to 8 bits, as gfloat describes it, and the formats that tests compile."""

import gfloat
import gfloat.formats
import numpy as np

from tilequant import Format

FLOATS = [f"e{x}m{bits - 1 - x}" for bits in range(2, 9) for x in range(bits)]
INTEGERS = [f"q{bits}{kind}" for bits in range(2, 9) for kind in "fs"]
# One for each way to decode: looked up, placed, widened and sign-extended.
COMPILED = {
    "e3m0": Format("e3m0", 32, "ue8m0"),
    "e2m2": Format("e2m2", 32, "f16"),
    "e7m0": Format("e7m0", 32, "f32"),
    "q3s": Format("q3s", 64, "f16"),
}


def info_of(value):
    """gfloat's integers are fixed point: see `unit_of`."""
    if value in ("e4m3", "e5m2"):
        return getattr(gfloat.formats, f"format_info_ocp_{value}")
    is_integer = value[0] == "q"
    x, y = (0, int(value[1]) - 1) if is_integer else (int(value[1]), int(value[3]))
    return gfloat.FormatInfo(
        value,
        k=1 + x + y,
        precision=1 + y,
        bias=2 ** (x - 1) - 1 if x else 0,
        is_signed=True,
        domain=gfloat.Domain.Finite,
        has_nz=not is_integer,
        num_high_nans=0,
        has_subnormals=True,
        is_twos_complement=is_integer,
    )


def unit_of(value):
    """Our level, for gfloat's 1."""
    return 2.0 ** (int(value[1]) - 2) if value[0] == "q" else 1.0


def every_value(value):
    info = info_of(value)
    numbers = [gfloat.decode_float(info, code).fval for code in range(1 << info.k)]
    return np.float32(numbers) * np.float32(unit_of(value))


def rounded(value, t):
    """To nearest, with ties to even, and saturating."""
    info, unit = info_of(value), unit_of(value)
    inside = np.clip(np.float64(t) / unit, -info.max if value[-1] == "s" else info.min, info.max)
    if value[0] == "q":  # gfloat's arrays would hold the most negative integer to -max
        return np.float32([gfloat.round_float(info, one) * unit for one in inside.flat]).reshape(
            t.shape
        )
    return np.float32(gfloat.round_ndarray(info, inside))


def hard_cases(value):
    """Every level and every tie, the float32 on either side of each, and some that saturate."""
    levels = np.unique(every_value(value))
    levels = levels[np.isfinite(levels)]
    marks = np.concatenate([levels, levels[1:] / 2 + levels[:-1] / 2, 3 * levels[[0, -1]]])
    return np.concatenate([marks, *(np.nextafter(marks, np.float32(to)) for to in (-1e38, 1e38))])


def assert_same_bits(got, expected):
    """It tells the two zeros apart."""
    np.testing.assert_array_equal(got, expected)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got)[is_number], np.signbit(expected)[is_number])
