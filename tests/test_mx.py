"""The OCP MX formats against gfloat, their elements against ml_dtypes, and NVFP4."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

import tilequant as tq
from support import BF16, ELEMENTS, assert_same, gaussian, padded_row, weights

MX = {
    "mxfp4": gfloat.formats.format_info_mxfp4_e2m1,
    "mxfp6_e2m3": gfloat.formats.format_info_mxfp6_e2m3,
    "mxfp6_e3m2": gfloat.formats.format_info_mxfp6_e3m2,
    "mxfp8": gfloat.formats.format_info_mxfp8_e4m3,
    "mxfp8_e5m2": gfloat.formats.format_info_mxfp8_e5m2,
    "mxint8": gfloat.formats.format_info_mxint8,
}
MX_FLOATS = [name for name in MX if name != "mxint8"]


def scale_bytes(w):
    return w.parts().scales.view(np.uint8)


def grid_of(name):
    format = tq.FORMATS[name]
    codes = np.arange(1 << format.scheme.field.bits, dtype=np.uint8)
    return codes, codes.view(ELEMENTS[format.value]).astype(np.float32)


@pytest.mark.parametrize("name", MX)
def test_encoding_equals_gfloats(name):
    sizes = np.float32([[0], [2.0**-135], [2.0**-120], [1e-20], [1e-3], [1], [957], [1e30]])
    rounded = weights(12, 32).astype(BF16).astype(np.float32)
    x = np.vstack([gaussian(8, 32) * sizes, rounded, padded_row([7.9999995, -7.9999995])])
    expected = [
        gfloat.quantize_block(MX[name], block, gfloat.compute_scale_amax)
        for block in x.astype(np.float64)
    ]
    assert_same(tq.quantize(x, name).dequantize(), np.float32(expected))


@pytest.mark.parametrize("name", MX)
def test_decoding_equals_gfloats(name):
    codes = np.resize(np.arange(1 << MX[name].element_bits, dtype=np.uint8), (16, 32))
    scales = np.uint8([0, 1, 90, 126, 127, 128, 134, 200] + [127] * 7 + [255])[:, None]
    expected = [list(gfloat.decode_block(MX[name], r)) for r in np.hstack([scales, codes]).tolist()]
    w = tq.from_parts(name, codes.view(np.int8) if name == "mxint8" else codes, scales)
    assert_same(w.dequantize(), np.float32(expected))


@pytest.mark.parametrize("name", MX_FLOATS)
def test_every_element_decodes_as_in_ml_dtypes(name):
    codes, expected = grid_of(name)
    values = tq.from_parts(name, codes[:, None], np.ones((len(codes), 1))).dequantize()[:, 0]
    assert_same(values, expected)
    assert_same(np.signbit(values[values == 0]), [False, True])


@pytest.mark.parametrize("name", MX_FLOATS)
def test_elements_round_as_in_ml_dtypes(name):
    grid = grid_of(name)[1]
    grid = np.unique(grid[np.isfinite(grid)])
    middles = (grid[1:] + grid[:-1]) / 2
    beside = [np.nextafter(middles, np.float32(side)) for side in (-np.inf, np.inf)]
    probes = np.concatenate([grid, middles, *beside, np.float32([0.0, -0.0])])
    x = np.stack([probes, np.full_like(probes, grid[-1])], axis=1)  # the peak pins the scale at 1
    expected = probes.astype(ELEMENTS[tq.FORMATS[name].value]).view(np.uint8)
    assert_same(tq.quantize(x, name).parts().codes[:, 0], expected)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (None, [127, 127, 127, 127]),
        ("floor", [127, 127, 127, 127]),
        ("up", [127, 127, 128, 128]),
        ("even", [127, 127, 127, 128]),
        ("ceil", [127, 128, 128, 128]),
    ],
)
def test_fp4_scale_modes(method, expected):
    w = tq.quantize(np.float32([[4], [5], [-6.5], [7]]), "mxfp4", method=method)
    assert scale_bytes(w)[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("method", "expected"),
    [("floor", [576, 896, 896]), ("up", [576, 960, 1024]), ("even", [576, 896, 1024])],
)
def test_fp8_scale_modes(method, expected):
    x = np.float32([[600], [957], [1000]]) * np.ones(32, np.float32)
    assert tq.quantize(x, "mxfp8", method=method).dequantize()[:, 0].tolist() == expected


@pytest.mark.parametrize("data", [gaussian(33, 160), weights(33, 160).astype(BF16)])
def test_nvfp4_follows_nvidias_recipe(data):
    x = data.astype(np.float32)
    x[3, 16:32], x[4, :16] = 0, x[4, :16] * 1e-7
    blocks = x.reshape(33, 10, 16)
    g = abs(x).max() / np.float32(2688)
    wanted = abs(blocks).max(axis=-1) / (6 * g)
    scales = np.where(wanted == 0, 1, wanted.clip(2.0**-9, 448)).astype(ml_dtypes.float8_e4m3fn)
    step = scales.astype(np.float32)[..., None] * g
    codes = (blocks / step).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)

    w = tq.quantize(x, "nvfp4")
    assert w.parts().tensor_scale == g
    assert_same(w.parts().scales, scales)
    assert_same(w.parts().codes, codes.view(np.uint8).reshape(x.shape))
    assert_same(w.dequantize(), (codes.astype(np.float32) * step).reshape(x.shape))


def test_nvfp4_multiplies_by_its_tensor_scale():
    w = tq.from_parts("nvfp4", np.full((1, 16), 7), [[448.0]], tensor_scale=1 / 2688)
    assert_same(w.dequantize(), np.ones((1, 16)))
