"""The operations that a back end lends to the decoders, which therefore import no compiler."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.layout.fields import Field
from tilequant_kernels.layout.numbers import FloatFormat

Lanes = Any  # a scalar, an array or a SIMD tile
Words = Any  # some 32-bit words in a GPU thread's registers
Decoder = Callable[[Lanes], Lanes]
Instruction = Callable[..., Any]


class Ops(NamedTuple):
    """What portable code needs beyond operators. Floats are float32; integers are bit patterns."""

    jit: Callable[[Any], Any]
    to_float: Callable[[Lanes], Lanes]
    from_bits: Callable[[Lanes], Lanes]
    from_half: Callable[[Lanes], Lanes]
    maximum: Callable[[Lanes, Lanes], Lanes]
    table: Callable[[np.ndarray], Decoder]  # makes a look-up in linked float32 values
    linked: Callable[[np.ndarray], Decoder]  # likewise, for one index that all lanes share
    to_bits: Callable[[Lanes], Lanes]  # sign-extended
    truncate: Callable[[Lanes], Lanes]
    above: Callable[[Lanes, Lanes, Lanes, Lanes], Lanes]  # `c if a > b else d`, of floats
    converters: Mapping[Field, Decoder] = MappingProxyType({})  # they replace portable decoders
    pair_converters: Mapping[Field, Decoder] = MappingProxyType({})  # from two bytes to two floats


NUMPY = Ops(
    jit=lambda function: function,
    to_float=lambda integer: np.asarray(integer).astype(np.float32),
    from_bits=lambda bits: np.asarray(bits).astype(np.uint32).view(np.float32),
    from_half=lambda bits: np.asarray(bits).astype(np.uint16).view(np.float16).astype(np.float32),
    maximum=np.maximum,
    table=lambda values: values.take,
    linked=lambda values: values.take,
    to_bits=lambda value: np.asarray(value, np.float32).view(np.int32).astype(np.int64),
    truncate=lambda value: np.asarray(value).astype(np.int64),
    above=lambda a, b, c, d: np.where(a > b, c, d),
)


class SimdOps(NamedTuple):
    """What the SIMD forms need. They decode a K pack: four byte codes in each 32-bit lane.

    Decoded to floats, a pack becomes a tile whose row `i` is byte `i` of every lane.

    byte_table(table)    makes a look-up of up to 16 bytes, by one byte shuffle
    column_table(codes)  makes a look-up of up to 16 float32 levels. None if there are no shuffles.
    columns_in(bits)     makes a function that spreads a pack over four rows of such integers
    signed_columns       from a pack of int8 to four rows of float32
    """

    ops: Ops
    byte_table: Callable[[np.ndarray], Decoder]
    column_table: Callable[[Any], Decoder] | None
    columns_in: Callable[[int], Decoder]
    signed_columns: Decoder


class InlinePtx(NamedTuple):
    """The makers of device functions. cuda/intrinsics/ptx.py describes them."""

    jit: Callable[[Any], Any]
    asm: Callable[..., Instruction]
    on_each_half: Callable[[str, str], Instruction]
    from_half: Instruction  # float16 bits to float32


class PtxOps(NamedTuple):
    """What the PTX forms need. They decode a strand to registers that each hold two halves.

    number               the halves' type: F16 or BF16
    lane_bits            how far apart the layout puts the codes of one vector in a word
    vector_reader(bits)  makes `read_vector(strand, index)`, which fills lanes of that width
    """

    gpu_has_fp8: bool
    number: FloatFormat
    lane_bits: int
    inline: InlinePtx
    vector_reader: Callable[[int], Instruction]
    and_xor: Instruction  # (a & b) ^ c, in one lop3
    bit_select: Instruction  # a where c has ones, and b elsewhere, in one lop3
    permute_bytes: Instruction  # prmt: each nibble of c picks one of the eight bytes of a and b
    fma: Instruction  # on pairs of halves
    from_float16: Instruction  # a pair of float16 to a pair of `number`
    linked: Callable[[np.ndarray], Decoder]  # makes a look-up in linked uint32 values

    def pair(self, value: float) -> int:
        return pair_bits(value, self.number)


BOTH_HALVES = 0x10001  # 16 bits times this fill both halves of a word


def pair_bits(value: float, number: FloatFormat) -> int:
    """A word with `value` in both halves."""
    return int(np.array(value).astype(number.dtype).view(np.uint16)) * BOTH_HALVES
