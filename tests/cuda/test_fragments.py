"""On a GPU: every decoder to tensor-core fragments equals the portable form, on every code."""

from typing import NamedTuple

import numpy as np
import pytest

import tilequant as tq
from decoder_cases import CASES, assert_fragments, every_code_in_every_slot, packed
from gpu_support import BFLOAT16, to_device
from tilequant_kernels.cuda.gemm.configs import Variant
from tilequant_kernels.cuda.storage.layout import TileLayout

pytestmark = pytest.mark.gpu


class Arrays(NamedTuple):
    words: int
    registers: int


def decoder_for(gpu, name, dtype):
    from tilequant_kernels.cuda.gemm.dequant.fragments import fragment_decoder

    scheme, field = CASES[name]
    return fragment_decoder(gpu, scheme, Variant(field, dtype))


def decode_strands(gpu, name, dtype):
    """A thread for each strand."""
    from numba import cuda

    from tilequant_kernels.cuda.intrinsics.portable import load, registers, store_four
    from tilequant_kernels.cuda.runtime.kernel import Kernel
    from tilequant_kernels.jit.unroll import unroll

    decode, count = decoder_for(gpu, name, dtype).decode, CASES[name][1].bits
    blank = (np.uint32(0),) * count

    def kernel(arrays):
        thread, strand = cuda.blockIdx.x * 32 + cuda.threadIdx.x, registers(blank)
        for at in unroll(count):
            strand[at] = load(np.uint32, arrays.words + 4 * (count * thread + at))
        for step in unroll(4):
            store_four(arrays.registers + 16 * (4 * thread + step), decode(strand, step))

    return Kernel(kernel, Arrays(0, 0), 32)


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_every_code_in_every_slot(name, dtype):
    from tilequant_kernels.cuda.runtime.current import runtime

    (scheme, field), gpu = CASES[name], tq.devices()[1]
    if gpu.capability < 80 or (field.strategy == "converted" and not gpu.converts_e2m1_pairs):
        pytest.skip("this card lacks the instructions")
    codes = np.resize(every_code_in_every_slot(field.bits), (256, 32))
    arrays = (
        to_device(packed(TileLayout.of(scheme).strand, codes)),
        to_device(np.zeros((256, 16), "u4")),
    )
    with runtime.using(gpu.name):
        addresses = Arrays(*(array.__cuda_array_interface__["data"][0] for array in arrays))
        runtime.launcher(gpu, decode_strands, name, dtype.name)(addresses, 256 // 32)
    decoder = decoder_for(gpu, name, dtype.name)
    assert_fragments(decoder, arrays[1].copy_to_host(), codes, scheme, field, dtype)
