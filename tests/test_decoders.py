"""Each strategy's SIMD and PTX forms equal its portable form, on every code.

Here the PTX forms run on instructions emulated in NumPy. tests/cuda/test_fragments.py runs them on
a GPU, with those that need the hardware's own conversions.
"""

from typing import NamedTuple

import numpy as np
import pytest
from numba.types import uint8

from decoder_cases import CASES, assert_fragments, every_code_in_every_slot, packed, portable_levels
from support import assert_same
from tilequant.layout import BF16, F16
from tilequant_kernels.codec import decoders
from tilequant_kernels.codec.decoders.ops import InlinePtx, PtxOps
from tilequant_kernels.codec.strands import Strand, vector_reader
from tilequant_kernels.cpu.intrinsics.isa_ops import simd_ops
from tilequant_kernels.cpu.intrinsics.njit import inline
from tilequant_kernels.cpu.intrinsics.primitives import Vec
from tilequant_kernels.cpu.intrinsics.vec import load, store
from tilequant_kernels.cpu.runtime import pool
from tilequant_kernels.cpu.runtime.loader import address_of, compiled, host_isa, pack_params
from tilequant_kernels.cuda.storage.layout import TileLayout

ON_THE_CPU = [name for name in CASES if "converted" not in name]
BIAS = 3


class Arrays(NamedTuple):
    codes: int
    floats: int
    levels: int


def decode_packs(name, isa):
    """Task `i` decodes the `i`-th K pack of each lane: to floats, and if it can, to bytes."""
    (scheme, field), simd, nr = CASES[name], simd_ops(isa), isa.nr
    codes, Pack = scheme.codes(field), Vec(uint8, 4 * nr)
    to_floats = decoders.column_decoder(codes, simd).decode
    to_bytes = decoders.byte_decoder(codes, BIAS, simd) if codes.as_bytes else inline(lambda x: x)

    @inline
    def task(arrays, index):
        pack = load(Pack, arrays.codes + 4 * nr * index)
        store(to_floats(pack), arrays.floats + 16 * nr * index, 4 * nr)
        store(to_bytes(pack), arrays.levels + 4 * nr * index)

    return task


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("name", ON_THE_CPU)
def test_the_simd_forms(name):
    (scheme, field), isa = CASES[name], host_isa()
    every = np.resize(every_code_in_every_slot(field.bits).ravel(), (512, isa.nr, 4)).astype("u1")
    floats, levels = np.empty((len(every), 4, isa.nr), np.float32), np.empty(every.shape, np.int8)
    arrays = Arrays(*map(address_of, (every, floats, levels)))
    pool.run(compiled(decode_packs, arrays, name, isa), pack_params(arrays), len(every), 1)

    codes, expected = scheme.codes(field), portable_levels(scheme, field)[every]
    unit = decoders.column_decoder(codes, simd_ops(isa)).unit
    with np.errstate(invalid="ignore"):
        assert_same(floats.swapaxes(1, 2).astype(float) * unit * field.lift, expected)
    if codes.as_bytes:
        assert_same((levels - np.int8(BIAS)) * codes.as_bytes.unit, expected)


def word(value):
    return np.asarray(value, np.int64) & 0xFFFFFFFF


def permute_bytes(a, b, selectors):
    """`prmt.b32`, as the PTX manual defines it. No form may use a selector's fourth bit."""
    eight, selectors = word(a) | word(b) << 32, word(selectors)
    assert not (selectors & 0x8888).any()
    return sum((eight >> 8 * (selectors >> 4 * at & 7) & 0xFF) << 8 * at for at in range(4))


def emulated(strand, number):
    def floats(pairs, dtype=number.dtype):
        with np.errstate(invalid="ignore"):
            return np.atleast_1d(word(pairs)).astype("u4").view(dtype).astype(float).reshape(-1, 2)

    def pairs(values):
        with np.errstate(invalid="ignore"):
            return word(values.astype(number.dtype).view("u4")[:, 0])

    def jit(function):
        return function

    def reader(lane_bits):
        return vector_reader(Strand(strand.bits, lane_bits), lambda words, at: words[at], jit)

    return PtxOps(
        gpu_has_fp8=False,
        number=number,
        lane_bits=strand.lane_bits,
        inline=InlinePtx(jit, None, None, None),
        vector_reader=reader,
        and_xor=lambda a, b, c: word(a) & word(b) ^ word(c),
        bit_select=lambda a, b, c: word(a) & c | word(b) & ~c,
        permute_bytes=permute_bytes,
        fma=lambda a, b, c: pairs(floats(a) * floats(b) + floats(c)),
        from_float16=lambda halves: pairs(floats(halves, np.float16)),
        linked=lambda values: values.tolist().__getitem__,
    )


WITHOUT_PTX = "book5-unsigned", *(name for name in CASES if name.endswith("-byte"))


@pytest.mark.parametrize("number", [F16, BF16], ids=str)
@pytest.mark.parametrize("name", ON_THE_CPU)
def test_the_ptx_forms(name, number):
    scheme, field = CASES[name]
    strand, codes = TileLayout.of(scheme).strand, every_code_in_every_slot(field.bits)
    decoder = decoders.ptx_fragment_decoder(scheme.codes(field), emulated(strand, number))
    assert (decoder is None) == (name in WITHOUT_PTX)  # on a card without FP8
    if decoder:
        words = word(packed(strand, codes).T)
        registers = np.array([one for step in range(4) for one in decoder.decode(words, step)])
        assert_fragments(decoder, registers.T.astype("u4"), codes, scheme, field, number.dtype)
