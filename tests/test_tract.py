"""tract's block formats: facts, bytes, panels and single values."""

import struct

import numpy as np
import pytest

import tilequant as tq
from support import assert_same, gaussian
from tilequant.layout import (
    BlockQuantFact,
    PackedBlockQuantFact,
    PackedFormat,
    extract_value,
    simulate_precision_loss,
)

NAMES = "q4_0", "q8_1", "q2_0_t"
SIZES = {"q4_0": (2, 4, 18), "q8_1": (4, 8, 36), "q2_0_t": (2, 2, 10)}  # header, code bits, block


def bit_stream(codes, bits):
    number = sum((int(code) % (1 << bits)) << bits * at for at, code in enumerate(codes))
    return number.to_bytes(len(codes) * bits // 8, "little")


def round_away(t):
    return np.trunc(t.astype(np.float64) + np.copysign(0.5, t))


def reference_block(name, given):
    """The header, the codes in natural order, and the values."""
    x = given.astype(np.float32)
    peak = x[abs(x).argmax()]
    d = {"q4_0": peak / -8, "q8_1": peak / 127, "q2_0_t": abs(x).cumsum()[-1] / 32}[name]
    t, header = x * (1 / d if d else np.float32(0)), struct.pack("<e", d)
    if name == "q4_0":
        codes, zero = np.minimum(15, np.trunc(t + np.float32(8.5))), 8
    elif name == "q8_1":
        codes, zero = round_away(t), 0
        header += struct.pack("<e", sum(given, start=given.dtype.type(0)))
    else:
        codes, zero = round_away(t).clip(-1, 1) + 1, 1
    return header, codes, np.float32(codes - zero) * np.float16(d)


def reference_bytes(name, x):
    data = b""
    for block in x.reshape(-1, 32):
        header, codes, _ = reference_block(name, block)
        order = codes.reshape(2, 16).T.reshape(-1) if name == "q4_0" else codes
        data += header + bit_stream(order, SIZES[name][1])
    return data


def reference_panels(name, x, r, zip, scales_at_end):
    order = list(range(r))
    if zip:
        runs = range(0, r, 2 * zip)
        order = [run + at + half for run in runs for at in range(zip) for half in (0, zip)]
    data = b""
    for group in x.reshape(-1, *x.shape[-2:]):
        for first in range(0, len(group), r):
            rows = [group[row if row < len(group) else first] for row in range(first, first + r)]
            for start in range(0, x.shape[-1], 32):
                blocks = [reference_block(name, row[start : start + 32]) for row in rows]
                headers = b"".join(block[0] for block in blocks)
                codes = [blocks[row][1][column] for column in range(32) for row in order]
                stream = bit_stream(codes, SIZES[name][1])
                data += stream + headers if scales_at_end else headers + stream
    return data


def test_facts():
    fact = BlockQuantFact("q4_0", (2, 64, 128))
    assert (fact.num_groups, fact.m, fact.k, fact.nbytes) == (2, 128, 128, 9216)
    assert repr(fact) == "Q4_0([2, 64, 128])"
    assert {fact} == {BlockQuantFact(tq.FORMATS["q4_0"], [2, 64, 128])}
    assert fact != BlockQuantFact("q4_0", (128, 128))
    assert fact != BlockQuantFact("iq4_nl", (2, 64, 128))
    for shape, m in [((32,), 1), ((3, 32), 3)]:
        assert (BlockQuantFact("q8_1", shape).num_groups, BlockQuantFact("q8_1", shape).m) == (1, m)


def test_each_group_is_one_range_of_bytes():
    x = gaussian(3, 5, 64)
    w = tq.quantize(x, "q4_0")
    assert w.tobytes()[w.fact.group_bytes(1)] == tq.quantize(x[1], "q4_0").tobytes()
    with pytest.raises(ValueError, match="group 3"):
        w.fact.group_bytes(3)


@pytest.mark.parametrize("shape", [(), (2, 33), (-1, 32)])
def test_impossible_facts_are_refused(shape):
    with pytest.raises(ValueError, match="shape"):
        BlockQuantFact("q4_0", shape)
    with pytest.raises(ValueError, match="shape"):
        PackedBlockQuantFact(PackedFormat("q4_0", 4), shape)


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("q4_0", "00 40 80 91 91 a2", "f7 f8"),
        ("q8_1", "08 b0 00 cc 7f 77", "91 89"),
        ("q2_0_t", "00 48 00 00 00 54", "55 aa aa aa"),
    ],
)
def test_expected_bytes(name, start, end):
    data = tq.quantize(np.arange(32.0) - 16, name).tobytes()
    assert len(data) == SIZES[name][2]
    assert data.startswith(bytes.fromhex(start))
    assert data.endswith(bytes.fromhex(end))


def test_a_zero_block_of_q4_0():
    assert tq.quantize(np.zeros(32), "q4_0").tobytes().hex() == "0080" + "88" * 16


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", NAMES)
def test_bytes_and_values_equal_the_reference(name, dtype):
    halves = np.arange(32) - 15.5
    ties = [[*halves[:-2], 127, -127], [*halves[:-2], -127, 127], [0.5, -0.5, 1.5, -1.5] * 8]
    x = np.vstack([gaussian(40, 32), ties, np.zeros((1, 32))]).astype(dtype)
    values = np.stack([reference_block(name, block)[2] for block in x]).astype(dtype)
    assert tq.quantize(x, name).tobytes() == reference_bytes(name, x)
    assert_same(tq.frombuffer(reference_bytes(name, x), name, x.shape).dequantize(dtype), values)

    simulated = simulate_precision_loss(x.reshape(2, 11, 64), name)
    assert simulated.dtype == dtype
    assert_same(simulated, values.reshape(2, 11, 64))


def test_decoding_ignores_the_sum_in_q8_1():
    data = bytes.fromhex("003c" + "ff7f" + "02" * 32)
    w = tq.frombuffer(data, "q8_1", (32,))
    assert_same(w.dequantize(), np.full(32, 2))


def test_requantizing_ternary_zeros_shrinks_the_scale():
    once = simulate_precision_loss(np.float32([2, 0] * 16), "q2_0_t")
    assert (once[0], simulate_precision_loss(once, "q2_0_t")[0]) == (1, 0.5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", [*NAMES, "q4_k"])
def test_one_value_by_offset(name, dtype):
    w = tq.quantize(gaussian(2, 256), name)
    values = [extract_value(w.tobytes(), name, offset, dtype) for offset in range(0, 512, 7)]
    assert values[0].dtype == dtype
    assert_same(values, w.dequantize(dtype).reshape(-1)[::7])
    for offset in (-1, 512):
        with pytest.raises(ValueError, match=f"no value {offset}"):
            extract_value(w.tobytes(), name, offset)
    with pytest.raises(ValueError, match="bytes"):
        extract_value(w.tobytes()[:-1], name, 0)


PANELS = [
    ("q4_0", 2, 0), ("q4_0", 6, 0), ("q4_0", 8, 4), ("q4_0", 8, 2), ("q4_0", 32, 16),
    ("q8_1", 1, 0), ("q8_1", 3, 0), ("q2_0_t", 1, 0), ("q2_0_t", 3, 0), ("q2_0_t", 8, 0),
]  # fmt: skip


@pytest.mark.parametrize("shape", [(8, 32), (2, 11, 96)])
@pytest.mark.parametrize("scales_at_end", [False, True])
@pytest.mark.parametrize(("name", "r", "zip"), PANELS)
def test_panels(name, r, zip, scales_at_end, shape):
    x, packed = gaussian(*shape), PackedFormat(name, r, zip, scales_at_end)
    w = tq.quantize(x, name)
    data = packed.pack(w)
    assert data == reference_panels(name, x, r, zip, scales_at_end)
    assert len(data) == PackedBlockQuantFact(packed, shape).padded_nbytes
    assert packed.unpack(data, shape).tobytes() == w.tobytes()

    groups = w.dequantize().reshape(-1, *shape[-2:])
    panels = [group[first : first + r] for group in groups for first in range(0, shape[-2], r)]
    for number, rows in enumerate(panels):
        filled = np.vstack([rows, *[rows[0]] * (r - len(rows))])
        assert_same(packed.extract_panel(data, shape, number), filled.T)
    for number, row in enumerate(w.dequantize(np.float16).reshape(-1, shape[-1])):
        assert_same(packed.extract_row(data, shape, number, np.float16), row)


@pytest.mark.parametrize("shape", [(3, 101, 2048), (64,), (0, 32), (3, 0), (0, 3, 32)])
def test_panels_are_lossless_for_any_shape(shape):
    w, packed = tq.quantize(gaussian(*shape), "q4_0"), PackedFormat("q4_0", 6, 3)
    again = packed.unpack(packed.pack(w), shape)
    assert (again.shape, again.tobytes()) == (shape, w.tobytes())


def test_zip_alternates_between_halves():
    assert PackedFormat("q4_0", 8, 4).row_order.tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def test_packed_facts():
    fact = PackedBlockQuantFact(PackedFormat("q4_0", 4), (5, 64))
    assert (fact.nbytes, fact.padded_nbytes, repr(fact)) == (180, 288, "PackedQ4_0[4]([5, 64])")
    assert {fact} == {PackedBlockQuantFact(PackedFormat("Q4_0", 4, 0, False), [5, 64])}
    assert fact != PackedBlockQuantFact(PackedFormat("q4_0", 4, 2), (5, 64))
    assert fact != PackedBlockQuantFact(PackedFormat("q4_0", 4), (1, 5, 64))
    zipped = PackedBlockQuantFact(PackedFormat("q4_0", 32, 16, True), (64, 128))
    assert repr(zipped) == "PackedQ4_0[32]Z16Se([64, 128])"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("q4_0", 3), "multiple of 2"),
        (("q4_0", 12, 4), "multiple of 8"),
        (("q8_1", 0), "positive"),
        (("q8_1", 8, 4), "only q4_0"),
        (("q2_0_t", 8, 4), "only q4_0"),
        (("q4_k", 8), "q4_0, q8_1, q2_0_t"),
    ],
)
def test_impossible_panels_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        PackedFormat(*arguments)


def test_panels_check_their_data():
    packed, w = PackedFormat("q4_0", 4), tq.quantize(gaussian(5, 64), "q4_0")
    with pytest.raises(ValueError, match="288 bytes, but got 180"):
        packed.unpack(w.tobytes(), w.shape)
    with pytest.raises(ValueError, match="no panel 2"):
        packed.extract_panel(packed.pack(w), w.shape, 2)
    with pytest.raises(ValueError, match="no row 5"):
        packed.extract_row(packed.pack(w), w.shape, 5)
    with pytest.raises(ValueError, match="transposed"):
        packed.pack(w.T)
    with pytest.raises(ValueError, match="needs a q8_1 tensor"):
        PackedFormat("q8_1", 4).pack(w)
    with pytest.raises(TypeError, match="but got ndarray"):
        packed.pack(w.dequantize())
