"""`Format`, the "up" method against a NumPy reference, and parts."""

import ml_dtypes
import numpy as np
import pytest

import tilequant as tq
from support import (
    CUSTOM,
    ELEMENTS,
    EVERY_FORMAT,
    SYMMETRIC,
    UNSIGNED,
    assert_same,
    columns_for,
    contents,
    padded_row,
    quantized,
    weights,
)
from tilequant import Format

RANGES = {
    "q8f": (-128, 127), "q4f": (-8, 7), "q2f": (-2, 1),
    "q8s": (-127, 127), "q4s": (-7, 7), "q2s": (-1, 1),
    "e2m1": (-6, 6), "e4m3": (-448, 448), "e5m2": (-57344, 57344),
}  # fmt: skip
SCALES = {
    "f16": (np.float16, np.arange(0x7C00, dtype=np.uint16)),
    "bf16": (ml_dtypes.bfloat16, np.arange(0x7F80, dtype=np.uint16)),
    "ue4m3": (ml_dtypes.float8_e4m3fn, np.arange(0x7F, dtype=np.uint8)),
    "ue8m0": (ml_dtypes.float8_e8m0fnu, np.arange(0xFF, dtype=np.uint8)),
}


def every_scale(scale):
    dtype, codes = SCALES[scale]
    return codes.view(dtype).astype(np.float32)


def round_up(wanted, scale):
    if scale == "f32":
        return wanted
    return every_scale(scale).take(np.searchsorted(every_scale(scale), wanted), mode="clip")


def tile_of(format, shape):
    named = {"row": (1, shape[1]), "tensor": shape}.get(format.block, format.block)
    return named if isinstance(named, tuple) else (1, named)


def spread(grid, format, shape):
    """One number for each block, repeated for each value."""
    rows, columns = tile_of(format, shape)
    return grid.repeat(rows, 0).repeat(columns, 1)[: shape[0], : shape[1]]


def reference_up(x, format):
    (low, high), peaks = RANGES[format.value], abs(x)
    for axis, size in enumerate(tile_of(format, x.shape)):
        peaks = np.maximum.reduceat(peaks, range(0, x.shape[axis], size), axis)
    wanted, g = peaks / np.float32((high - low) / 2), np.float32(1)
    if format.tensor_scale:
        g = wanted.max() / every_scale(format.scale)[-1]
    scales = round_up(wanted / g, format.scale)
    step = spread(scales * g, format, x.shape)
    t = np.divide(x, step, out=np.zeros_like(x), where=step > 0).clip(low, high)
    levels = t.astype(ELEMENTS[format.value]) if format.value in ELEMENTS else np.rint(t)
    return scales, levels.astype(np.float32) * step


@pytest.mark.parametrize("shape", [(7, 200), (200, 1000), (1, 1)])
@pytest.mark.parametrize(
    "name", [*SYMMETRIC, "int2", "int4", "int8", "fp8_e4m3", "fp8_e5m2", "fp8_block"]
)
def test_up_equals_the_reference(name, shape):
    x, format = weights(*shape), EVERY_FORMAT[name]
    x[1:2] = 0
    x[2:3] *= 1e-6
    scales, values = reference_up(x, format)
    w = tq.quantize(x, format)
    assert_same(w.parts().scales, scales)
    assert_same(w.dequantize(), values)


@pytest.mark.parametrize(
    ("name", "wanted", "stored"),
    [
        ("e5m2-32-ue4m3", [1.01, 1e-5, 448, 0], [1.125, 2.0**-9, 448, 0]),
        ("q2s-16-ue8m0", [1.1, 1, 0, 2.0**-140], [2, 1, 2.0**-127, 2.0**-127]),
        ("q8f-48-f16", [1.0001, 1e-10, 65504], [1 + 2.0**-10, 2.0**-24, 65504]),
        ("q4s-64-bf16", [1.0001, 2.0**-140], [1 + 2.0**-7, 2.0**-133]),
    ],
)
def test_scales_round_up(name, wanted, stored):
    low, high = RANGES[CUSTOM[name].value]
    x = np.float32(wanted)[:, None] * np.float32((high - low) / 2)
    assert_same(tq.quantize(x, CUSTOM[name]).parts().scales[:, 0], stored)


def test_a_saturated_scale_is_refused_rather_than_clipping():
    with pytest.raises(ValueError, match="cannot hold"):
        tq.quantize([500.0 * 57344], CUSTOM["e5m2-32-ue4m3"])


def test_ties_go_to_even():
    w = tq.quantize([7, 0.5, 1.5, 2.5, -0.5, -1.5, -6.5, -7], CUSTOM["q4s-64-bf16"])
    assert w.parts().codes.tolist() == [7, 0, 2, 2, 0, -2, -6, -7]


def test_an_all_zero_tensor_has_tensor_scale_one_and_zero_codes():
    parts = tq.quantize(np.zeros((2, 32)), CUSTOM["e2m1-16-two-levels"]).parts()
    assert parts.tensor_scale == 1
    assert not parts.codes.any()


def test_an_outlier_can_zero_the_blocks_under_ue4m3():
    x = padded_row([1e9] + [0] * 15 + [1])
    assert tq.quantize(x, CUSTOM["e2m1-16-two-levels"]).dequantize()[0, 16] == 0


@pytest.mark.parametrize("name", [*UNSIGNED, "nf4"])
def test_unsigned_codes_are_the_nearest_and_mean_what_the_parts_say(name):
    x, format = weights(19, 200), EVERY_FORMAT[name]
    x[0], x[1] = abs(x[0]) + 1, -abs(x[1]) - 1
    w = tq.quantize(x, format)
    codes, scales, zeros, g = w.parts()
    scales, *offsets = scales if format.offset else [scales]
    step = spread(scales.astype(np.float32) * (g or 1), format, x.shape)[..., None]
    counts = np.arange(1 << int(format.value[1]), dtype=np.float32)
    if format.offset:
        choices = counts * step + spread(np.float32(offsets[0]), format, x.shape)[..., None]
    elif format.zero_point:
        choices = (counts - spread(zeros, format, x.shape)[..., None]) * step
    else:
        choices = np.float32(format.codebook) * step
    assert_same(w.dequantize(), np.take_along_axis(choices, codes[..., None], -1)[..., 0])
    miss = abs(w.dequantize() - x)
    assert (miss <= abs(choices - x[..., None]).min(axis=-1) + 1e-4 * step[..., 0]).all()
    assert (miss <= 0.5001 * abs(np.diff(choices)).max(axis=-1)).all()


def test_nf4_scales_are_the_peaks_and_zero_is_code_seven():
    x = weights(3, 128)
    x[0] = 0
    codes, scales, *_ = tq.quantize(x, "nf4").parts()
    assert_same(scales, abs(x).reshape(3, 2, 64).max(axis=-1))
    assert (codes[0] == 7).all()


def test_tiles_do_not_reach_across_a_stack():
    x, format = weights(3, 4, 70), CUSTOM["u2-zero-tile"]
    expected = [tq.quantize(matrix, format).dequantize() for matrix in x]
    assert_same(tq.quantize(x, format).dequantize(), expected)
    assert tq.quantize(x, format).parts().scales.shape == (3, 1, 5)


@pytest.mark.parametrize("leading", [(), (37,), (2, 5), (0,)])
@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_parts_round_trip(name, leading):
    w = quantized(name, *leading, columns_for(name, 300))
    again = tq.from_parts(w.format, **w.parts()._asdict())
    assert w.parts().codes.shape == w.shape
    assert contents(again) == contents(w)
    assert_same(again.dequantize(), w.dequantize())


def test_from_parts_takes_a_short_last_block_and_partial_tiles():
    scales = np.float32([[1, 2], [3, 4]])
    w = tq.from_parts("fp8_block", np.full((192, 130), 0x38), scales)
    assert_same(w.dequantize(), spread(scales, w.format, w.shape))


def test_from_parts_takes_small_floats_as_values_and_row_scales_as_a_vector():
    codes = np.float32([[1, -448], [0.5, 2]]).astype(ml_dtypes.float8_e4m3fn)
    assert_same(tq.from_parts("fp8_e4m3", codes, [1.0, 2.0]).dequantize(), [[1, -448], [1, 4]])


def test_symmetric_codes_decode_as_full_ones():
    assert_same(tq.from_parts(CUSTOM["q4s-64-bf16"], [-8, 7], [1.0]).dequantize(), [-8, 7])


def test_parts_are_copies():
    w = quantized("int4", 2, 128)
    before = contents(w)
    for part in w.parts()[:2]:
        part[...] = 0
    assert contents(w) == before


@pytest.mark.parametrize(
    ("format", "codes", "scales", "options", "error", "message"),
    [
        ("int4", [[8]], [[1.0]], {}, ValueError, "-8 to 7"),
        ("mxfp4", [[16]], [[1.0]], {}, ValueError, "0 to 15"),
        ("int4", [[1.5]], [[1.0]], {}, TypeError, "integers"),
        ("int4", [[1]], [[1.0, 2.0]], {}, ValueError, r"shape \(1, 1\)"),
        ("int4", [[1]], [[0.1]], {}, ValueError, "F16.*astype"),
        ("int4", [[1]], [[1e6]], {}, ValueError, "F16.*within its range"),
        ("int4", [[1]], [[np.nan]], {}, ValueError, "F16.*within its range"),
        ("mxfp4", [[1]], [[3.0]], {}, ValueError, "UE8M0"),
        ("mxfp4", [[1]], [[127]], {}, ValueError, "UE8M0.*as uint8"),
        ("int4", [[1]], [[1.0]], {"zeros": [[0]]}, ValueError, "no use for zeros"),
        ("nvfp4", [[1]], [[1.0]], {}, ValueError, "needs tensor_scale"),
        (CUSTOM["u3-zero"], [[1]], [[1.0]], {}, ValueError, "needs zeros"),
        (CUSTOM["u3-zero"], [[1]], [[1.0]], {"zeros": [[8]]}, ValueError, "0 to 7"),
        ("q4_1", [[1] * 32], [[1.0]], {}, ValueError, "tuple"),
        ("tq1_0", [[3] * 256], [[1.0]], {}, ValueError, "0 to 2"),
    ],
)
def test_from_parts_refuses(format, codes, scales, options, error, message):
    with pytest.raises(error, match=f"from_parts: .*{message}"):
        tq.from_parts(format, codes, scales, **options)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("q1s", 32, "f16"), {}, "not a value type. Use one of q2f to q8f"),
        (("e8m0", 32, "f16"), {}, "not a value type.*a sign is one more bit"),
        (("u9", 32, "f16"), {"zero_point": True}, "not a value type"),
        (("q4s", 32, "e5m2"), {}, "not a scale type"),
        (("q4s", 0, "f16"), {}, "not a block"),
        (("q4s", 32.0, "f16"), {}, "not a block"),
        (("q4s", "column", "f16"), {}, "not a block"),
        (("q4s", (2, 2, 32), "f16"), {}, "not a block"),
        (("q4s", 24, "f16"), {}, "multiple of 16"),
        (("u4", 32, "f16"), {}, "offset=True or a codebook"),
        (("u4", 32, "ue8m0"), {"offset": True}, "an offset needs"),
        (("e2m1", 32, "f16"), {"zero_point": True}, "integer codes"),
        (("u1", 32, "f16"), {"zero_point": True, "codebook": [0, 1]}, "Choose one"),
        (("u2", 32, "f16"), {"codebook": [0, 1, 2]}, "codebook of 4"),
        (("u1", 32, "f16"), {"codebook": [0, np.nan]}, "finite"),
        (("u1", 32, "f16"), {"codebook": [0, 0]}, "not all zero"),
        (("u1", 32, "f16"), {"codebook": ["a", "b"]}, "real numbers"),
        (("q4s", "tensor", "f16"), {"tensor_scale": True}, "already has one scale"),
        (("q4s", 32, "f32"), {"tensor_scale": True}, "underflow"),
        (("q4s", 32, "bf16"), {"tensor_scale": True}, "underflow"),
        (("q4s", 32, "ue8m0"), {"tensor_scale": True}, "underflow"),
    ],
)
def test_impossible_formats_are_refused(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        Format(*arguments, **options)


def test_flags_are_not_numbers():
    with pytest.raises(TypeError, match="True or False"):
        Format("u4", 32, "f16", zero_point=8)


def test_formats_are_immutable_values():
    format = Format("q4s", 32, "bf16")
    assert {format} == {Format("Q4S", (1, 32), "bfloat16"), Format("q4s", [1, 1, 32], "BF16")}
    assert format != Format("q4f", 32, "bf16")
    assert repr(format) == "Format('q4s', 32, 'bf16')"
    assert len(set(tq.FORMATS.values())) == len(tq.FORMATS)
    with pytest.raises(AttributeError):
        format.block = 64
    with pytest.raises(TypeError):
        tq.FORMATS["mine"] = format


def test_the_named_formats_and_their_sizes():
    assert {name: round(f.bits_per_weight, 2) for name, f in tq.FORMATS.items()} == {
        "q4_0": 4.5, "q4_1": 5, "q5_0": 5.5, "q5_1": 6, "q8_0": 8.5, "q8_1": 9, "q2_k": 2.62,
        "q3_k": 3.44, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.56, "iq4_nl": 4.5, "iq4_xs": 4.25,
        "tq1_0": 1.69, "tq2_0": 2.06, "ggml_mxfp4": 4.25, "ggml_nvfp4": 4.5, "q2_0_t": 2.5,
        "mxfp4": 4.25, "mxfp6_e2m3": 6.25, "mxfp6_e3m2": 6.25, "mxfp8": 8.25, "mxfp8_e5m2": 8.25,
        "mxint8": 8.25, "nvfp4": 4.5, "nf4": 4.5, "int2": 2.12, "int4": 4.12, "int8": 8,
        "fp8_e4m3": 8, "fp8_e5m2": 8, "fp8_block": 8, "q1_0": 1.12, "q2_0": 2.25, "iq1_s": 1.56,
        "iq1_m": 1.75, "iq2_xxs": 2.06, "iq2_xs": 2.31, "iq2_s": 2.56, "iq3_xxs": 3.06,
        "iq3_s": 3.44,
    }  # fmt: skip
