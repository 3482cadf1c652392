"""Any `eXmY` and any signed integer of up to 8 bits, against gfloat."""

import pickle
import re

import gfloat
import numpy as np
import pytest

import tilequant as tq
from small_numbers import (
    COMPILED,
    FLOATS,
    INTEGERS,
    assert_same_bits,
    every_value,
    hard_cases,
    info_of,
    rounded,
)
from support import (
    BF16,
    INT8_TOLERANCE,
    assert_close,
    assert_same,
    contents,
    gaussian,
    reference_product,
    relative_error,
    weights,
)
from tilequant import Format
from tilequant.ops.dispatch import strategies
from tilequant_kernels.codec.decoders import NUMPY, decode_array
from tilequant_kernels.codec.encode.rounding import nearest
from tilequant_kernels.cuda.gemm.dequant.eligible_8bit import conversion_to_8bit


@pytest.mark.parametrize("value", FLOATS + INTEGERS)
def test_every_code_has_gfloats_value(value):
    stored, expected = Format(value, 32, "f32").scheme.field, every_value(value)
    for field in strategies(stored, tq.devices()[0]).values():
        kept = np.isfinite(expected) | (field == stored)  # placing is not used on E4M3's NaN
        assert_same_bits(decode_array(field, np.arange(len(expected)))[kept], expected[kept])


@pytest.mark.parametrize("value", FLOATS + INTEGERS)
def test_rounding_is_gfloats(value):
    """By the source that every device compiles, run on NumPy."""
    t, (level, code) = hard_cases(value), nearest(Format(value, 32, "f32").scheme, NUMPY)
    expected = rounded(value, t)
    assert_same(level(t), expected)
    assert_same(every_value(value)[code(t, np.float32(0))], expected)
    if value in FLOATS:
        assert_same_bits(every_value(value)[code(t, np.float32(0))], expected)


@pytest.mark.parametrize("value", COMPILED)
def test_the_kernels_round_and_decode_as_gfloat_does(value):
    top = np.float32(rounded(value, np.float32([1e38]))[0])
    t = hard_cases(value).clip(-top, top)
    x = np.stack([t, np.full_like(t, top)], axis=1)  # which makes each scale one
    assert_same(tq.quantize(x, COMPILED[value]).dequantize(), rounded(value, x))


def test_the_floor_method_makes_gfloats_mx_blocks():
    scale = gfloat.formats.format_info_ocp_e8m0
    block = gfloat.BlockFormatInfo("mx", info_of("e3m0"), 32, scale)
    x = weights(24, 32).astype(BF16).astype(np.float64)
    expected = [gfloat.quantize_block(block, row, gfloat.compute_scale_amax) for row in x]
    assert_same(tq.quantize(x, COMPILED["e3m0"], method="floor").dequantize(), expected)


@pytest.mark.parametrize("value", ["e3m0", "e7m0", "q3s"])
def test_products(value):
    w = tq.quantize(weights(40, 200), COMPILED[value])
    for x in gaussian(1, 200), gaussian(33, 200):
        assert_close(x @ w.T, reference_product(x, w))


def test_int8_activations_meet_levels_in_quarters():
    x, w = gaussian(3, 200), tq.quantize(weights(40, 200), COMPILED["e3m0"])
    assert tq.explain(x, w.T, activations="int8").activations == "int8"
    assert_close(tq.matmul(x, w.T, activations="int8"), reference_product(x, w), INT8_TOLERANCE)


def test_a_search_and_a_hessian_each_gain():
    x, format = weights(32, 128), COMPILED["e3m0"]
    inputs = gaussian(256, 128) @ (np.eye(128, dtype=np.float32) + gaussian(128, 128, seed=1) / 8)
    ways = {}, {"method": "search"}, {"hessian": inputs.T @ inputs}
    plain, searched, guided = (tq.quantize(x, format, **way).dequantize() for way in ways)
    assert relative_error(searched, x) < relative_error(plain, x)
    exact = inputs @ x.T
    assert relative_error(inputs @ guided.T, exact) < relative_error(inputs @ searched.T, exact)


@pytest.mark.parametrize("value", COMPILED)
def test_parts_pickles_and_files_keep_every_bit(value, tmp_path):
    w = tq.quantize(weights(5, 77), COMPILED[value])
    tq.save(tmp_path / "w.safetensors", {"w": w})
    loaded = tq.load(tmp_path / "w.safetensors")["w"]
    rebuilt = tq.from_parts(w.format, **w.parts()._asdict())
    for again in loaded, rebuilt, pickle.loads(pickle.dumps(w)):
        assert (again.format, contents(again)) == (w.format, contents(w))
    assert w.nbytes == 5 * -(-77 * info_of(value).k // 8) + w.parts().scales.nbytes


def test_a_buffer_holds_what_quantize_gives():
    x, buffer = weights(5, 64), tq.Buffer(COMPILED["e3m0"], (2, 64))
    buffer.append(x[:2])
    buffer.append(x[2:])
    assert contents(buffer.tensor) == contents(tq.quantize(x, COMPILED["e3m0"]))


def test_from_parts_takes_values_and_rounds_none():
    values = every_value("e3m0")
    w = tq.from_parts(COMPILED["e3m0"], values, [1.0])
    assert w.parts().codes.tolist() == [*range(16)]
    for wrong in 3.0, 32.0, np.nan:
        with pytest.raises(ValueError, match=f"holds {wrong}, which is not a finite E3M0"):
            tq.from_parts(COMPILED["e3m0"], [wrong], [1.0])


@pytest.mark.parametrize(
    ("value", "dtype", "kernel"),
    [
        ("e7m0", np.float16, "plain"),
        ("e7m0", BF16, "mma.sync"),
        ("e7m0", np.float32, "mma.sync"),
        ("e3m0", np.float16, "mma.sync"),
        ("e2m2", np.float16, "mma.sync"),
        ("q3s", np.float16, "mma.sync"),
    ],
)
def test_tensor_cores_take_all_but_levels_that_float16_would_lose(value, dtype, kernel):
    w = tq.quantize(weights(32, 128), COMPILED[value])
    assert tq.explain(np.zeros((1, 128), dtype), w.T, target="sm_90").kernel == kernel


@pytest.mark.parametrize("block", [32, "row"])
@pytest.mark.parametrize(
    ("value", "fits"),
    [("e3m0", True), ("e4m2", True), ("e0m4", True), ("e2m4", False), ("e5m0", False)],
)
def test_fp8_tensor_cores_take_only_levels_that_e4m3_holds(value, fits, block):
    assert bool(conversion_to_8bit(Format(value, block, "ue8m0").scheme, "fp8")) == fits


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("int3", Format("q3f", 128, "f16")),
        ("Q5S", Format("q5s", 128, "f16")),
        ("int1", Format("u1", 128, "f16", codebook=[-1, 1])),
        ("uint5", Format("u5", 128, "f16", zero_point=True)),
        ("fp5_e2m2", Format("e2m2", "row", "f32")),
        ("float8_e3m4", Format("e3m4", "row", "f32")),
        ("e3m0", Format("e3m0", "row", "f32")),
        ("fp6", Format("e2m3", "row", "f32")),
        ("mxint4", Format("q4f", 32, "ue8m0")),
        ("mxfp4_e3m0", Format("e3m0", 32, "ue8m0")),
    ],
)
def test_an_unknown_name_shows_the_format_that_makes_it(name, format):
    with pytest.raises(ValueError, match="no format is named") as refusal:
        tq.quantize(np.ones(32), name)
    assert eval(re.search(r"(Format\(.*\)) makes it", str(refusal.value))[1]) == format


@pytest.mark.parametrize("name", ["int9", "uint0", "fp5_e4m3", "e8m0", "e0m0", "fp1", "mx", ""])
def test_a_name_that_no_format_fits_shows_none(name):
    with pytest.raises(ValueError, match="no format is named") as refusal:
        tq.quantize(np.ones(32), name)
    assert "Format(" not in str(refusal.value)
