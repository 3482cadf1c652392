"""The "bits" strategy: 16- and 32-bit floats, as scales are. It has only a portable form."""

from tilequant_kernels.layout.fields import Field, Float
from tilequant_kernels.layout.numbers import BF16, F16

from .forms import Forms
from .ops import Decoder, Ops


def portable(field: Field, ops: Ops) -> Decoder:
    from_bits = ops.from_bits
    if field == Float(BF16):
        return ops.jit(lambda code: from_bits(code << 16))
    return ops.from_half if field == Float(F16) else from_bits


FORMS = Forms(portable)
