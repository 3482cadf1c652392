"""Fields and packing: words, decoders, device dispatch, lifts and roles."""

import numpy as np
import pytest

from support import assert_same
from tilequant.layout import (
    BF16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    F16,
    F32,
    Q2F,
    Q2S,
    Q4F,
    Q4S,
    Q8F,
    Q8S,
    UE4M3,
    UE8M0,
    ConvertedE2M1,
    Device,
    Field,
    Float,
    Fp8,
    Index,
    Packing,
    Placed,
    Quant,
)

INTEGERS = Q8F, Q8S, Q4F, Q4S, Q2F, Q2S
SMALL_FLOATS = E2M1, E2M3, E3M2, E4M3, E5M2
FLOAT_FIELDS = [
    *map(Quant, SMALL_FLOATS),
    *(Placed(format, lifted) for format in SMALL_FLOATS for lifted in (True, False)),
    ConvertedE2M1(),
    *map(Fp8, (E4M3, E5M2, UE8M0)),
]
FIELDS = [
    *map(Quant, INTEGERS),
    *map(Index, range(1, 9)),
    *FLOAT_FIELDS,
    *map(Float, (F16, BF16, F32)),
]


def decode(field, codes):
    """Each code is alone in its word."""
    return Packing(field).unpack(np.uint32(codes)[:, None], 1)[:, 0]


@pytest.mark.parametrize(
    ("field", "bits", "per_word", "strategy"),
    [
        (Quant(Q8F), 8, 4, "sign-extended"),
        (Quant(Q4S), 4, 8, "sign-extended"),
        (Quant(Q2F), 2, 16, "sign-extended"),
        (Index(1), 1, 32, "unsigned"),
        (Index(3), 3, 10, "unsigned"),
        (Index(7), 7, 4, "unsigned"),
        (Quant(E2M1), 4, 8, "reinterpreted"),
        (ConvertedE2M1(), 4, 8, "converted"),
        (Placed(E2M1), 4, 8, "placed"),
        (Placed(E4M3), 8, 4, "placed"),
        (Quant(E5M2), 8, 4, "byte"),
        (Fp8(UE8M0), 8, 4, "byte"),
        (Float(BF16), 16, 2, "bits"),
        (Float(F32), 32, 1, "bits"),
    ],
)
def test_widths_and_strategies(field, bits, per_word, strategy):
    assert (field.bits, field.per_word, field.strategy) == (bits, per_word, strategy)


def test_lines():
    packed, plain = Packing(Quant(Q4S)), Packing.plain(np.int8)
    assert (packed.factor, packed.elements(16), packed.values(2)) == (8, 2, 16)
    assert (plain.factor, plain.elements(16), plain.values(2)) == (1, 16, 2)
    assert_same(packed.unpack([0xFEDCBA98], 2), [-8, -7])


@pytest.mark.parametrize(
    ("field", "word", "values"),
    [
        (Quant(Q8F), 0x80FF017F, [127, 1, -1, -128]),
        (Quant(Q8S), 0x80FF017F, [127, 1, -1, -128]),
        (Quant(Q4F), 0xFEDCBA98, range(-8, 0)),
        (Index(4), 0xFEDCBA98, range(8, 16)),
        (Quant(Q2S), 0xE4, [0, 1, -2, -1]),
        (Quant(E2M1), 0x76543210, [0, 0.5, 1, 1.5, 2, 3, 4, 6]),
        (Quant(E2M1), 0x8, [-0.0]),
        (Quant(E4M3), 0x7E08B801, [2.0**-9, -1, 2.0**-6, 448]),
        (Quant(E5M2), 0xFC7C7B01, [2.0**-16, 57344, np.inf, -np.inf]),
        (Fp8(UE8M0), 0xFF807F00, [2.0**-127, 1, 2, np.nan]),
        (Float(F16), 0xC0003C00, [1, -2]),
        (Float(BF16), 0xC0003F80, [1, -2]),
        (Float(F32), 0x3FC00000, [1.5]),
    ],
)
def test_expected_words(field, word, values):
    assert_same(Packing(field).unpack([word], len(values)), values)
    assert Packing(field).pack(np.float32(values)).tolist() == [word]


def test_values_never_straddle_words_and_unused_bits_are_zero():
    assert Packing(Index(3)).pack([7] * 11).tolist() == [2**30 - 1, 7]


@pytest.mark.parametrize("field", FLOAT_FIELDS, ids=str)
def test_every_code_equals_ml_dtypes(field):
    codes = np.arange(1 << field.bits, dtype=np.uint8)
    expected = codes.view(field.format.dtype).astype(np.float32)
    if isinstance(field, Placed) and field.format == E4M3:
        expected[[0x7F, 0xFF]] = 480, -480  # why a tensor with NaN is never placed
    with np.errstate(invalid="ignore"):
        values = decode(field, codes) * np.float32(field.lift)
    assert_same(values, expected)
    assert_same(np.signbit(values[values == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("format", [F16, BF16])
def test_every_half_decodes(format):
    codes = np.arange(1 << 16, dtype=np.uint16)
    with np.errstate(invalid="ignore"):
        assert_same(decode(Float(format), codes), codes.view(format.dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("format", "bias", "smallest", "largest"),
    [
        (E2M1, 1, 0.5, 6),
        (E4M3, 7, 2.0**-9, 448),
        (E5M2, 15, 2.0**-16, 57344),
        (UE8M0, 127, 2.0**-127, 2.0**127),
    ],
)
def test_float_ranges(format, bias, smallest, largest):
    values = decode(Fp8(format) if format.bits == 8 else Quant(format), range(1 << format.bits))
    positive = values[np.isfinite(values) & (values > 0)]
    assert (format.bias, format.largest) == (bias, largest)
    assert (positive.min(), positive.max()) == (smallest, largest)


def test_integer_ranges():
    assert [(format.lowest, format.largest) for format in INTEGERS] == [
        (-128, 127), (-127, 127), (-8, 7), (-7, 7), (-2, 1), (-1, 1),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("format", "lift", "code", "half", "subnormals"),
    [(E2M1, 16384, 0x7, 0x0E00, 1), (E4M3, 256, 0x7E, 0x3F00, 7), (E5M2, 1, 0x7B, 0x7B00, 3)],
)
def test_placement(format, lift, code, half, subnormals):
    unlifted, sign = Placed(format, lifted=False), 1 << format.bits - 1
    assert (unlifted.lift, Packing(unlifted).lift) == (lift, lift)
    placed = decode(unlifted, [code, code | sign]).astype(np.float16)
    assert placed.view(np.uint16).tolist() == [half, half | 0x8000]
    assert (decode(unlifted, range(1, code)) < 2.0**-14).sum() == subnormals


@pytest.mark.parametrize("field", FIELDS, ids=str)
def test_only_placed_fields_have_a_lift_to_leave(field):
    if isinstance(field, Placed):
        assert field.placed() == Placed(field.format, lifted=False)
        assert Placed(field.format, lifted=True).lift == 1
    else:
        assert field.placed() == field
        assert field.lift == 1


@pytest.mark.parametrize("field", FIELDS, ids=str)
def test_writing_ignores_the_read_strategy(field):
    codes = np.random.default_rng(0).integers(0, 1 << field.bits, 3 * 45)
    x = decode(Quant(field.format) if isinstance(field, Placed) else field, codes).reshape(3, 45)
    x[np.isnan(x)] = 1
    packing = Packing(field)
    assert packing.pack(x).shape == (3, packing.elements(45))
    assert_same(packing.unpack(packing.pack(x), 45) * packing.lift, x)


def test_which_fields_hold_e2m1():
    assert {field for field in FIELDS if field.holds_e2m1} == {
        Quant(E2M1), ConvertedE2M1(), Placed(E2M1, True), Placed(E2M1, False),
    }  # fmt: skip


def test_of_float():
    for format in (E4M3, E5M2, UE8M0):
        assert Field.of_float(format) == Fp8(format)
    for format in (F16, BF16, F32):
        assert Field.of_float(format) == Float(format)


@pytest.mark.parametrize(
    ("device", "changes"),
    [
        (Device(), {}),
        (Device(converts_e2m1_pairs=True), {Quant(E2M1): ConvertedE2M1()}),
        (Device(emulated=(E2M1,), converts_e2m1_pairs=True), {Quant(E2M1): Placed(E2M1, True)}),
        (
            Device(emulated=(E4M3, E5M2)),
            {Quant(E4M3): Placed(E4M3, True), Quant(E5M2): Placed(E5M2, True)},
        ),
    ],
)
def test_device_dispatch(device, changes):
    for field in FIELDS:
        assert field.read_on(device) == changes.get(field, field)
        assert Packing(field).read_on(device) == Packing(changes.get(field, field))
    plain = Packing.plain(E4M3.dtype)
    assert plain.read_on(device) == plain.placed() == plain
    assert plain.lift == 1


@pytest.mark.parametrize(
    ("packing", "value", "scale"),
    [
        (Packing(Quant(Q4F)), Q4F, None),
        (Packing(Quant(E4M3)), E4M3, None),
        (Packing(Placed(E5M2, False)), E5M2, None),
        (Packing(ConvertedE2M1()), E2M1, None),
        (Packing(Fp8(E4M3)), None, UE4M3),
        (Packing(Fp8(UE8M0)), None, UE8M0),
        *((Packing(Float(format)), None, format) for format in (F16, BF16, F32)),
        *((Packing.plain(format.dtype), None, format) for format in (F16, BF16, F32, UE8M0)),
        (Packing(Index(4)), None, None),
        (Packing(Fp8(E5M2)), None, None),
        (Packing.plain(np.int8), Q8S, None),
        (Packing.plain(E4M3.dtype), E4M3, UE4M3),
        (Packing.plain(E5M2.dtype), E5M2, None),
        (Packing.plain(np.uint8), None, None),
        (Packing.plain(np.float64), None, None),
    ],
)
def test_roles(packing, value, scale):
    for role, expected in (("value_format", value), ("scale_format", scale)):
        if expected is None:
            with pytest.raises(ValueError, match=r"quantization target|cannot hold scales"):
                getattr(packing, role)
        else:
            assert getattr(packing, role) == expected
    if scale:
        assert Field.of_scale(scale).scale_format == scale


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (Placed, Q4S),
        (Float, E4M3),
        (Float, Q8F),
        (Fp8, E2M1),
        (Quant, F16),
        (Index, 0),
        (Index, 9),
        (Field.of_scale, E5M2),
    ],
)
def test_impossible_fields_are_refused(make, argument):
    with pytest.raises(ValueError, match=str(argument)):
        make(argument)


@pytest.mark.parametrize(
    ("packing", "value"),
    [
        (Packing(Quant(Q4S)), 8),
        (Packing(Quant(E2M1)), 2.5),
        (Packing(Quant(E2M1)), np.nan),
        (Packing(Index(2)), -1),
        (Packing(Float(F16)), 1e6),
        (Packing.plain(np.int8), 0.5),
    ],
)
def test_values_off_the_grid_are_refused(packing, value):
    with pytest.raises(ValueError, match="is not a value of"):
        packing.pack([value])


def test_reading_past_the_words_is_refused():
    with pytest.raises(ValueError, match="holds 8"):
        Packing(Quant(Q4S)).unpack([0], 9)
    with pytest.raises(TypeError, match="takes a field"):
        Packing(4)
