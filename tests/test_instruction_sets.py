"""A few formats that between them reach all the code that depends on the instruction set.

Run these again with NUMBA_CPU_NAME and NUMBA_CPU_FEATURES naming another processor.
"""

import hashlib
import os

import llvmlite.binding as llvm
import numpy as np
import pytest

import tilequant as tq
from support import (
    EVERY_FORMAT,
    assert_as_exact_as_q8_0,
    assert_close,
    assert_same,
    contents,
    reference_product,
    threads,
    with_outliers,
)
from tilequant_kernels.cpu.gemm import loops
from tilequant_kernels.cpu.gemm.params import NO_GEMM_PARAMS
from tilequant_kernels.cpu.intrinsics.isa import ISAS
from tilequant_kernels.cpu.intrinsics.njit import optimized
from tilequant_kernels.cpu.runtime import loader

pytestmark = pytest.mark.cpu_kernels


def scrambled(*shape):
    """Numbers in [-1, 1) that depend on no library's generator."""
    data = hashlib.shake_128(b"tilequant").digest(2 * int(np.prod(shape)))
    return (np.frombuffer(data, "<i2") / np.float32(1 << 15)).reshape(shape)


def any_codes(name, n, k):
    """Every finite code under ordinary scales, with no encoder to compile."""
    format, random = EVERY_FORMAT[name], np.random.default_rng(0)
    if format.layout:
        blocks = random.integers(0, 256, (n * k // 256, format.layout.nbytes), np.uint8)
        scales = np.float16(random.uniform(0.5, 2, (len(blocks), 2))).view(np.uint8)
        blocks[:, -4:] = blocks[:, :4] = scales  # the K types keep them at one end or the other
        return tq.frombuffer(blocks, format, (n, k))
    codes = random.integers(0, 1 << format.scheme.field.bits, (n, k), np.uint8)
    if format.value == "e4m3":
        codes[codes & 0x7F == 0x7F] = 0
    grid = format._scales_shape((n, k))
    return tq.from_parts(
        format,
        codes.astype(int) - format.scheme.codes().sign_bit if format.value[0] == "q" else codes,
        2.0 ** random.integers(-2, 3, grid),
        zeros=random.integers(0, 256, grid) if format.zero_point else None,
        tensor_scale=0.3 if format.tensor_scale else None,
    )


@pytest.mark.parametrize(
    ("name", "activations"),
    [
        ("q2_k", None),  # offsets, two levels and spans of 16
        ("q2_k", "int8"),
        ("q4_0", "int8"),  # sums that fit 16 bits
        ("int4", "int8"),  # several scales of `x` to a block
        ("q6_k", "int8"),  # and several blocks to a scale of `x`
        ("q4_k", "int8"),  # offsets on the matrix unit
        ("int8", "int8"),  # sums that do not, with -128; a scale for the row
        ("u8-zero", "int8"),
        ("nvfp4", None),  # a byte shuffle
        ("nvfp4", "int8"),
        ("nf4", None),  # a codebook of floats, by shuffles
        ("u5-codebook", None),  # and by a gather
        ("mxfp8", None),  # placement
    ],
)
def test_products(name, activations):
    k = 768 if EVERY_FORMAT[name].layout else 555
    w = tq.quantize(scrambled(70, k), name) if name == "q4_0" else any_codes(name, 70, k)
    for m in (1, 2, 3, 5, 7, 11, 19, 23, 53, 300):
        x, bias = np.rint(127 * scrambled(m, k)), scrambled(70)
        x[:, ::16] = 127  # rounding to int8 now changes nothing
        x[m // 2] = -127
        with threads(3):
            y = tq.matmul(x, w.T, bias=bias, activations=activations)
        assert_close(y, reference_product(x, w) + bias)
        with threads(1):
            assert_same(tq.matmul(x, w.T, bias=bias, activations=activations), y)
    for uneven in (with_outliers(m, k) for m in (1, 5, 53)):
        y = tq.matmul(uneven, w.T, activations=activations)
        assert_as_exact_as_q8_0(y, uneven, w)
    x[3, 40] = np.nan
    y = tq.matmul(x, w.T, activations=activations)
    assert_same(np.isnan(y), np.broadcast_to(np.arange(300)[:, None] == 3, y.shape))


def test_the_largest_int8_sums():
    ends = {"q4_0": [0, 15], "int2": [-2, 1], "int4": [-8, 7], "int8": [-128, 127]}
    for name, codes in ends.items():
        scales = np.ones(tq.FORMATS[name]._scales_shape((2, 512)))
        w = tq.from_parts(name, np.repeat(codes, 512).reshape(2, 512), scales)
        for m in (2, 64):
            x = np.resize(np.float32([[127] * 512, [-127] * 512]), (m, 512))
            assert_same(tq.matmul(x, w.T, activations="int8"), reference_product(x, w))


@pytest.mark.parametrize(
    ("isa", "instruction"), [("amx", "tdpbssd"), ("avxvnni", "{vex}\tvpdpbusd")]
)
def test_instruction_sets_that_may_be_absent_compile(isa, instruction):
    if not loader._target()[0].startswith("x86_64") or "NUMBA_CPU_NAME" in os.environ:
        pytest.skip("needs x86's assembler, and only once")
    loader._machine()
    features = ",".join(f"+{name}" for name in ISAS[isa].needs)
    machine = llvm.Target.from_default_triple().create_target_machine("x86-64", features)
    scheme = tq.FORMATS["q4_0"].scheme
    task = loops.multiply_int8(
        scheme, scheme.field, ISAS[isa], *ISAS[isa].mr_choices(scheme, True)[:2]
    )
    assert instruction in machine.emit_assembly(optimized(task, NO_GEMM_PARAMS, "task", machine))


def test_every_float16_scale():
    scales = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[:, None]
    w = tq.from_parts("q4_0", np.full((len(scales), 32), 9), scales)
    with np.errstate(invalid="ignore"):
        assert_same(w.dequantize()[:, :1], scales)


@pytest.mark.parametrize("decode", ["byte", "placed"])
def test_every_e4m3_code(decode):
    codes = np.arange(256, dtype=np.uint8)[:, None]
    codes = codes[codes[:, 0] & 0x7F != 0x7F] if decode == "placed" else codes
    w = tq.from_parts("mxfp8", codes, np.ones(codes.shape))
    expected = codes.view(tq.layout.E4M3.dtype)
    assert_same(w.dequantize(), expected)
    for m in (1, 19):
        assert_same(tq.matmul(np.ones((m, 1)), w.T, decode=decode), expected.repeat(m, 1).T)


@pytest.mark.parametrize(
    ("name", "method", "digest"),
    [
        ("q4_0", None, "ec75b726e00515fb"),
        ("nvfp4", None, "8c6623aa46f08b9a"),
        ("q4_k", "search", "00505c403662c7ea"),
    ],
)
def test_encoders_give_the_same_bytes_everywhere(name, method, digest):
    x = scrambled(40, 512)
    x = np.ldexp(x * x * x, np.arange(40)[:, None] // 2 - 14)
    w = tq.quantize(x, name, method=method)
    assert hashlib.sha256(contents(w)).hexdigest()[:16] == digest


@pytest.mark.skipif(os.environ.get("NUMBA_CPU_NAME") != "generic", reason="runs on the host's set")
def test_asking_for_a_generic_processor_is_obeyed():
    assert tq.devices()[0].isa == "generic"


@pytest.mark.parametrize(
    ("has_dot_product", "chosen_features", "isa"),
    [(True, None, "neon"), (False, None, "generic"), (True, "", "generic")],
)
def test_an_arm_host_gets_neon_though_llvm_omits_its_dot_product(
    monkeypatch, has_dot_product, chosen_features, isa
):
    graviton2 = "aarch64-unknown-linux-gnu", "neoverse-n1", "+aes,+crc,+fp-armv8,+lse,+neon,-sve"
    monkeypatch.setattr(loader.numba_compat, "host_target", lambda: graviton2)
    monkeypatch.setattr(loader, "_target", loader._target.__wrapped__)
    monkeypatch.setattr(loader, "_has_arm_dot_product", lambda: has_dot_product)
    monkeypatch.setattr(loader.numba.config, "CPU_FEATURES", chosen_features)
    assert loader.host_isa.__wrapped__().name == isa
