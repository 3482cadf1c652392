"""Data, tolerances and references that the tests share."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import tilequant as tq
import tilequant_kernels
from tilequant import Format

CHECKPOINTS = Path(__file__).parent / "checkpoints"
BF16 = np.dtype(ml_dtypes.bfloat16)
TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
INT8_TOLERANCE = 1.2e-2

INTERLEAVED = [name for name, format in tq.FORMATS.items() if format.layout]
SEPARATE = [name for name in tq.FORMATS if name not in INTERLEAVED]
# They have no encoder. Each is given with the most bits that a weight may take in memory.
IQ_TYPES = {
    **dict.fromkeys(["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s"], 3.6),
    **dict.fromkeys(["iq3_xxs", "iq3_s"], 4.6),
}
ELEMENTS = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}

# Kernels compile once for each format, so every file draws its custom formats from these.
SYMMETRIC = {
    "q4s-64-bf16": Format("q4s", 64, "bf16"),
    "q8f-48-f16": Format("q8f", 48, "f16"),
    "q2s-16-ue8m0": Format("q2s", 16, "ue8m0"),
    "e2m1-16-two-levels": Format("e2m1", 16, "ue4m3", tensor_scale=True),
    "e4m3-tensor": Format("e4m3", "tensor", "f32"),
    "q4f-tile-two-levels": Format("q4f", (3, 32), "f16", tensor_scale=True),
    "e5m2-32-ue4m3": Format("e5m2", 32, "ue4m3"),
}
UNSIGNED = {
    "u1-codebook": Format("u1", 32, "f16", codebook=[-1, 1]),
    "u2-zero-tile": Format("u2", (8, 16), "f32", zero_point=True),
    "u3-zero": Format("u3", 48, "bf16", zero_point=True),
    "u4-zero-row": Format("u4", "row", "f16", zero_point=True),
    "u5-codebook": Format("u5", 32, "f32", codebook=np.sinh(np.linspace(2, -2, 32))),
    "u6-zero-two-levels": Format("u6", 32, "ue4m3", zero_point=True, tensor_scale=True),
    "u7-zero": Format("u7", 64, "ue8m0", zero_point=True),
    "u4-offset": Format("u4", 64, "bf16", offset=True),
    "u3-offset-tile": Format("u3", (2, 32), "f32", offset=True),
    "u8-zero": Format("u8", 128, "f16", zero_point=True),
}
CUSTOM = {**SYMMETRIC, **UNSIGNED}
EVERY_FORMAT = {**tq.FORMATS, **CUSTOM}
ENCODABLE = [name for name in EVERY_FORMAT if name not in IQ_TYPES]


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weights(*shape, seed=0):
    """Heavy tails, and rows of unequal size, as trained layers have."""
    random = np.random.default_rng(seed)
    sizes = random.uniform(0.02, 0.2, (*shape[:-1], 1))
    return (random.standard_t(6, shape) * sizes).astype(np.float32)


def with_outliers(m, k, seed=0):
    """Activations like a transformer's: some columns are always large, and some values huge."""
    random = np.random.default_rng(seed)
    x = random.standard_t(4, (m, k)) * np.where(np.arange(k) % 150 == 7, 60, 1)
    x[::3, k // 3] *= 1000
    x[1::3] = np.maximum(x[1::3] - 2, 0)  # as after a ReLU, which leaves whole blocks of zeros
    return x.astype(np.float32)


def rounded_as_q8_0(x, block=32):
    """To int8 with one scale for every 32 values, as ggml does. These scales are not rounded."""
    blocks = np.pad(np.float64(x), [(0, 0), (0, -x.shape[1] % block)]).reshape(-1, block)
    peaks = abs(blocks).max(axis=1, keepdims=True)
    scales = np.where(peaks, peaks / 127, 1)
    return (np.rint(blocks / scales) * scales).reshape(len(x), -1)[:, : x.shape[1]]


def quantized_like(values, format, seed=0):
    """`values` in `format`. For an IQ type, random bytes of that shape under ordinary scales."""
    if format.name not in IQ_TYPES:
        return tq.quantize(values, format)
    size = values.size // 256, format.layout.nbytes
    blocks = np.random.default_rng(seed).integers(0, 256, size, np.uint8)
    top_of_scale = blocks[:, -1 if format.name == "iq1_m" else 1]
    top_of_scale[:] = top_of_scale & 0x8F | 0x10  # from 2**-11 to 2**-7, of either sign
    return tq.frombuffer(blocks, format, values.shape)


def quantized(name, *shape, seed=0):
    return quantized_like(weights(*shape, seed=seed), EVERY_FORMAT[name], seed)


def columns_for(name, wanted):
    """The first row length from `wanted` on that the format takes."""
    layout = EVERY_FORMAT[name].layout
    return wanted + -wanted % (layout.values if layout else 1)


def padded_row(values, length=32):
    row = np.zeros((1, length), np.float32)
    row[0, : len(values)] = values
    return row


def relative_error(got, expected):
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(got - expected) / (np.linalg.norm(expected) or 1)


def reference_product(x, w):
    return np.asarray(x, np.float64) @ w.dequantize().astype(np.float64).T


def assert_close(got, expected, tolerance=TOLERANCES["float32"]):
    assert got.shape == expected.shape
    assert relative_error(got, expected) < tolerance


def assert_as_exact_as_q8_0(got, x, w):
    """In each row of `x @ w.T`, give or take what float32 sums may err by."""
    exact, theirs = reference_product(x, w), reference_product(rounded_as_q8_0(x), w)
    size, error, their_error = np.linalg.norm([exact, got - exact, theirs - exact], axis=-1)
    np.testing.assert_array_less(error, their_error + TOLERANCES["float32"] * size)


def assert_same(got, expected):
    """Equal in shape and value, with NaN equal to NaN."""
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape
    np.testing.assert_array_equal(got.astype(np.float64), expected.astype(np.float64))


def contents(w):
    """Every stored bit."""
    if w.format.layout:
        return w.tobytes()
    return b"".join(np.asarray(part).tobytes() for part in w.parts() if part is not None)


def _unaligned(a):
    moved = np.zeros(a.nbytes + 1, np.uint8)[1:].view(a.dtype).reshape(a.shape)
    moved[...] = a
    return moved


def _read_only(a):
    return np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape)


# Each gives a matrix of the same shape that is laid out awkwardly.
STRIDES = {
    "every other row": lambda a: np.repeat(a, 2, axis=0)[::2],
    "every other column": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "transposed": lambda a: a.T.copy().T,
    "reversed": lambda a: a[:, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "read-only": _read_only,
    "unaligned": _unaligned,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
}


@contextlib.contextmanager
def threads(count):
    before = tq.get_num_threads()
    tq.set_num_threads(count)
    try:
        yield
    finally:
        tq.set_num_threads(before)


def start_python(code, *arguments, first_on_path=(), **environment):
    """A new interpreter, for text or a script, that imports the packages under test.

    None unsets a variable.
    """
    roots = [Path(package.__file__).parents[1] for package in (tq, tilequant_kernels)]
    path = os.pathsep.join(map(str, [*first_on_path, *roots]))
    merged = {**os.environ, "PYTHONPATH": path, **environment}
    return subprocess.Popen(
        [sys.executable, *["-c"] * isinstance(code, str), code, *arguments],
        env={name: str(value) for name, value in merged.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run_python(code, **options):
    return output_of(start_python(code, **options))
