"""What every strategy's module takes and gives, and the pieces that their PTX forms share."""

from collections.abc import Callable, Mapping
from math import frexp
from typing import NamedTuple

import numpy as np

from tilequant_kernels.layout.fields import Field, Index, Minifloat, Placed
from tilequant_kernels.layout.numbers import F16

from .ops import Decoder, Instruction, Ops, PtxOps, SimdOps, Words

Fragment = tuple[int, int, int, int]
DecodeFragment = Callable[[Words, int], Fragment]


class ByteLevels(NamedTuple):
    """Levels as int8: `level = table[code] * unit`."""

    table: np.ndarray
    unit: float


class Codes(NamedTuple):
    """A matrix's codes, as a kernel reads them.

    field          it also says which strategy reads them
    levels         float32, for every code: its number, less `implicit_zero`
    is_codebook    whether the levels are arbitrary numbers that must be looked up
    """

    field: Field
    levels: np.ndarray
    is_codebook: bool
    implicit_zero: int

    @property
    def are_integers(self) -> bool:
        """If so, `level == (code ^ sign_bit) - bias`."""
        return self.field.strategy in ("unsigned", "sign-extended") and not self.is_codebook

    @property
    def sign_bit(self) -> int:
        return 0 if isinstance(self.field, Index) else 1 << (self.field.bits - 1)

    @property
    def bias(self) -> int:
        return self.sign_bit + self.implicit_zero

    @property
    def peak_level(self) -> float:
        return float(abs(self.levels[np.isfinite(self.levels)]).max())

    @property
    def fits_bfloat16(self) -> bool:
        return not (self.levels[np.isfinite(self.levels)].view(np.uint32) & 0xFFFF).any()

    @property
    def spans_past_float16(self) -> bool:
        """Whether no power of two brings every level into float16, as with six exponent bits."""
        return isinstance(self.field, Minifloat) and self.field.format.exponent_bits > 5

    @property
    def as_bytes(self) -> ByteLevels | None:
        """None unless the levels are small integers that arithmetic or one byte shuffle finds."""
        if isinstance(self.field, Placed) or not (self.are_integers or self.field.bits <= 4):
            return None
        for unit in (1.0, 0.5, 0.25) if isinstance(self.field, Minifloat) else (1.0, 0.5):
            if np.isin(self.levels / unit, np.arange(-128, 128)).all():
                return ByteLevels((self.levels / unit).astype(np.int64), unit)
        return None

    @property
    def codebook_scale(self) -> float:
        """Divided by this power of two, a codebook lies within one, and so fits in float16."""
        return 2.0 ** frexp(self.peak_level)[1] if self.is_codebook else 1.0


class ColumnDecoder(NamedTuple):
    """`decode(pack)` gives float32 that are the levels once multiplied by `unit` and the lift."""

    decode: Decoder
    unit: float = 1.0


class FragmentDecoder(NamedTuple):
    """`decode(strand, step)` gives the A operand of a strand's `step`-th MMA.

    Registers 0 and 2 hold the lane's first row, and 1 and 3 its second. A level is the decoded
    half times `post_scale` times `lift`. The first can wait, and multiply the finished sum. The
    second is so large that the sum would underflow float32, so it must be applied before the MMA.
    """

    decode: DecodeFragment
    post_scale: float = 1.0
    lift: float = 1.0


class ScalarDecoders(NamedTuple):
    """By field: from one code to a float32, and from two byte codes to two."""

    single: Mapping[Field, Decoder]
    pair: Mapping[Field, Decoder]


class Forms(NamedTuple):
    """A strategy's decoders. Where a faster form is absent or gives None, the portable one runs."""

    portable: Callable[[Field, Ops], Decoder]
    simd_floats: Callable[[Codes, SimdOps], ColumnDecoder | None] | None = None
    simd_bytes: Callable[[Codes, int, SimdOps], Decoder] | None = None
    ptx_fragments: Callable[[Codes, PtxOps], FragmentDecoder | None] | None = None


def by_register(register: Callable[[Words, int], int], jit: Callable) -> DecodeFragment:
    """A fragment decoder, from `register(strand, index)` for each of a strand's 16 registers."""

    @jit
    def decode(strand: Words, step: int) -> Fragment:
        at = 4 * step
        first, second = register(strand, at), register(strand, at + 1)
        return first, second, register(strand, at + 2), register(strand, at + 3)

    return decode


def from_neighbouring_nibbles(in_order: DecodeFragment, ptx: PtxOps) -> DecodeFragment:
    """For a decoder that pairs nibbles 0 and 1 of a word, where the layout pairs 0 and 4."""
    permute_bytes = ptx.permute_bytes

    @ptx.inline.jit
    def decode(strand: Words, step: int) -> Fragment:
        a, b, c, d = in_order(strand, step)
        first, second = permute_bytes(a, c, 0x5410), permute_bytes(a, c, 0x7632)
        return first, second, permute_bytes(b, d, 0x5410), permute_bytes(b, d, 0x7632)

    return decode


def from_float16(float16: DecodeFragment, ptx: PtxOps) -> DecodeFragment:
    """For a decoder that gives only float16. No small float loses a bit in bfloat16."""
    convert = ptx.from_float16

    @ptx.inline.jit
    def decode(strand: Words, step: int) -> Fragment:
        a, b, c, d = float16(strand, step)
        return convert(a), convert(b), convert(c), convert(d)

    return float16 if ptx.number == F16 else decode


def single_converter(convert_pair: Instruction, from_half: Instruction, jit: Callable) -> Decoder:
    """The hardware converts two codes at once. This keeps the first."""
    return jit(lambda code: from_half(convert_pair(code)))
