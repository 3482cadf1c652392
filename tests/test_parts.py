"""Parts become values as docs/custom-formats.md says."""

import math

import ml_dtypes
import numpy as np
import pytest

import tilequant as tq
from support import quantized

K = 256
ZEROS = {"q4_0": 8, "q5_0": 16, "q3_k": 4, "q6_k": 32}
ZEROS |= dict.fromkeys(["tq1_0", "tq2_0", "q2_0", "q2_0_t"], 1)
UNITS = {"mxint8": 1 / 64, "iq3_s": 2}
UNITS |= dict.fromkeys(["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s"], 1 / 4)
SUBTRACTING = "q2_k", "q4_k", "q5_k"
SMALL_FLOATS = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
SCALE_BYTES = {"ggml_mxfp4": ml_dtypes.float8_e8m0fnu, "ggml_nvfp4": ml_dtypes.float8_e4m3fn}


@pytest.mark.parametrize("name", tq.FORMATS)
def test_the_manuals_formula(name):
    format, w = tq.FORMATS[name], quantized(name, 3, K)
    codes, scales, _, tensor_scale = w.parts()
    if format.codebook:
        codes = np.take(format.codebook, codes)
    levels = codes.view(SMALL_FLOATS.get(format.value, codes.dtype)).astype(float)
    levels = (levels - ZEROS.get(name, 0)) * UNITS.get(name, 1)

    scales = scales if isinstance(scales, tuple) else (scales,)
    grids = [
        grid.view(SCALE_BYTES.get(name, grid.dtype)).astype(float).repeat(K // grid.shape[1], 1)
        for grid in (scales[:1] if name == "q8_1" else scales)
    ]
    count = len(grids) // 2 if format.offset else len(grids)
    values = levels * math.prod(grids[:count]) * (tensor_scale or 1)
    if format.offset:
        values += math.prod(grids[count:]) * (-1 if name in SUBTRACTING else 1)
    np.testing.assert_allclose(w.dequantize(), values, rtol=1e-6, atol=1e-6)
