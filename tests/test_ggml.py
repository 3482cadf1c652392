"""The GGML formats against gguf."""

import hashlib

import gguf
import numpy as np
import pytest

import tilequant as tq
from support import (
    BF16,
    IQ_TYPES,
    assert_close,
    assert_same,
    gaussian,
    padded_row,
    relative_error,
    weights,
)

ENCODED = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "tq1_0", "tq2_0", "ggml_mxfp4"]
DECODED = [*ENCODED, "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "ggml_nvfp4"]
each_decoded = pytest.mark.parametrize("name", [*DECODED, *IQ_TYPES])


def type_of(name):
    return gguf.GGMLQuantizationType[name.removeprefix("ggml_").upper()]


def their_values(blocks, name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, type_of(name))


def random_blocks(name, rows, columns):
    values, nbytes = gguf.GGML_QUANT_SIZES[type_of(name)]
    return np.random.default_rng(0).integers(0, 256, (rows, columns // values * nbytes), np.uint8)


@each_decoded
def test_random_bytes_decode_as_gguf_decodes_them(name):
    blocks = random_blocks(name, 131, 1280)
    assert_same(tq.frombuffer(blocks, name, (131, 1280)).dequantize(), their_values(blocks, name))


@pytest.mark.parametrize("name", IQ_TYPES)
def test_every_entry_of_a_grid_is_found_again(name):
    blocks = random_blocks(name, 2048, 256)  # 32 times the indices that the largest grid has
    assert tq.frombuffer(blocks, name, (2048, 256)).tobytes() == blocks.tobytes()


@each_decoded
def test_bytes_come_back_as_they_went_in(name):
    blocks = random_blocks(name, 37, 512)
    again = tq.frombuffer(blocks.tobytes(), name, (37, 512)).tobytes()
    if name == "tq1_0":  # 256 bytes spell 243 numbers, so only the values survive
        again = np.frombuffer(again, np.uint8).reshape(blocks.shape)
        assert_same(their_values(again, name), their_values(blocks, name))
    else:
        assert again == blocks.tobytes()


def ties():
    """Multiples of a quarter step, under peaks that make each format's step a power of two."""
    random = np.random.default_rng(1)
    rows = []
    for low, high in [(-8, 8), (-16, 16), (-127, 127), (0, 15), (0, 31), (-1, 1), (-6, 6)]:
        row = random.integers(4 * low, 4 * high + 1, (16, 32)) / 4
        row[:, 5], row[:, 9] = low, high
        rows += [row.reshape(-1), -row.reshape(-1)]
    return np.float32(rows)


def zero_blocks():
    x = np.zeros((3, 512), np.float32)
    x[1, 40], x[2, 300] = 1.5, -0.3
    return x


def below_powers_of_two():
    powers = np.float32(2.0) ** np.arange(-12, 13, dtype=np.float32)
    peaks = (powers.view(np.int32)[:, None] - np.arange(8, dtype=np.int32)).view(np.float32)
    assert np.float32(7.9999995) in peaks
    return peaks.reshape(-1, 1) * np.linspace(1, -0.5, 256, dtype=np.float32)


DATA = {
    "gaussian": lambda: gaussian(67, 768),
    "bfloat16": lambda: weights(67, 768).astype(BF16),
    "float16": lambda: weights(67, 768).astype(np.float16),
    "ties": ties,
    "zero blocks": zero_blocks,
    "constant": lambda: np.float32([[1], [-2.5], [1e-3]]) * np.ones(256, np.float32),
    "below powers of two": below_powers_of_two,
    "subnormal scales": lambda: gaussian(9, 256) * np.geomspace(1e-9, 1e-3, 9, dtype="f")[:, None],
    "several bands": lambda: gaussian(300, 1024),
}


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("name", ENCODED)
def test_bytes_equal_ggufs(name, data):
    x = DATA[data]()
    with np.errstate(all="ignore"):
        theirs = gguf.quantize(x.astype(np.float32), type_of(name))
    ours = np.frombuffer(tq.quantize(x, name).tobytes(), np.uint8)
    assert_same(ours.reshape(theirs.shape), theirs)


@pytest.mark.parametrize("name", sorted(set(DECODED) - set(ENCODED)))
def test_gguf_reads_what_only_we_can_encode(name):
    x = gaussian(9, 512)
    w = tq.quantize(x, name)
    values = their_values(np.frombuffer(w.tobytes(), np.uint8).reshape(9, -1), name)
    assert_same(values, w.dequantize())
    assert_close(values, x, tolerance=1.8 / 2**w.format.scheme.field.bits)


# gguf has no codec for these two. The digests are from the ggml in llama-cpp-python 0.3.38.
DIGESTS = {  # decoded, encoded
    "q1_0": ("156a0bf7c6380783", "dc9a9df931f54da7"),
    "q2_0": ("9756142ecabde637", "f5c8fa0c11115d0d"),
}


def digest(array):
    return hashlib.sha256(array).hexdigest()[:16]


def scrambled_blocks(count):
    blocks = np.frombuffer(hashlib.shake_128(b"ggml").digest(18 * count), np.uint8)
    blocks = blocks.reshape(count, 18).copy()
    blocks[:, 1] &= 0xFB  # no NaN scales, whose bits ggml does not promise
    blocks[:2, :2] = [[0, 0], [0, 0x80]]  # both zeros
    return blocks


def awkward_values():
    """Ties, both zeros, zero blocks, and scales that are subnormal in float16."""
    steps = np.frombuffer(hashlib.shake_128(b"ggml").digest(2 * 12 * 512), "<i2").reshape(12, 512)
    rough = np.ldexp(steps / np.float32(3), -3 * np.arange(12)[:, None])
    return np.vstack([rough, (steps % 5 - 2) * np.float32(-0.25), zero_blocks()])


@pytest.mark.parametrize("name", ["q1_0", "q2_0"])
def test_the_types_that_gguf_lacks_decode_and_encode_as_ggml_does(name):
    blocks = scrambled_blocks(512)
    w = tq.frombuffer(blocks, name, (512, tq.FORMATS[name].block))
    assert w.tobytes() == blocks.tobytes()
    encoded = tq.quantize(awkward_values(), name).tobytes()
    assert (digest(w.dequantize()), digest(encoded)) == DIGESTS[name]


# Of `ggml_quantize_chunk` from ggml-python 0.0.45 on `weights(64, 1024)`. CI has no C build of it.
GGML_ERRORS = {
    "q2_k": 0.32565,
    "q3_k": 0.17223,
    "q4_k": 0.08117,
    "q5_k": 0.04104,
    "q6_k": 0.02077,
    "iq4_nl": 0.08606,
    "iq4_xs": 0.08686,
}


@pytest.mark.parametrize("name", GGML_ERRORS)
def test_the_default_error_is_no_higher_than_that_of_ggmls_encoder(name):
    x = weights(64, 1024)
    assert relative_error(tq.quantize(x, name).dequantize(), x) <= GGML_ERRORS[name]


def test_nvfp4_scales_round_as_ggmls_do():
    peaks = np.float32([0.005, 6 * 1.0625, 6 * 255, 6 * 256, *np.geomspace(1e-3, 2688, 396)])
    w = tq.quantize(np.repeat(peaks, 16), "ggml_nvfp4")
    assert_same(w.parts().scales, gguf.quants.NVFP4.fp32_to_ue4m3(peaks / np.float32(6)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("mxfp4", [6, 0, 1, 1, 2, 2, 4, 4]), ("ggml_mxfp4", [6, 0, 0.5, 1, 1.5, 2, 3, 4])],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_fp4_ties(name, expected, sign):
    x = sign * padded_row([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert_same(tq.quantize(x, name).dequantize(), sign * padded_row(expected))


def test_only_ocp_writes_a_negative_zero():
    x = padded_row([6, -0.1])
    assert tq.quantize(x, "mxfp4").parts().codes[0, 1] == 8
    assert tq.quantize(x, "ggml_mxfp4").parts().codes[0, 1] == 0


def test_only_ggml_rounds_the_logarithm():
    x = padded_row([7.9999995])
    assert tq.quantize(x, "ggml_mxfp4").tobytes()[0] == 128
    assert tq.quantize(x, "mxfp4").parts().scales.view(np.uint8)[0, 0] == 127


def test_frombuffer_copies():
    data = bytearray(tq.quantize(gaussian(2, 32), "q4_0").tobytes())
    w = tq.frombuffer(data, "q4_0", (2, 32))
    before = bytes(data)
    data[:] = bytes(len(data))
    assert w.tobytes() == before
