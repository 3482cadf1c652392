"""Which weights the 8-bit tensor cores can take, and how. It needs no compiler, so planners ask."""

from typing import Literal

import numpy as np

from tilequant_kernels.codec.encode.recipes import has_power_scales
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.cuda.gemm.configs import XType
from tilequant_kernels.cuda.storage.layout import BLOCK_K
from tilequant_kernels.layout.fields import Quant
from tilequant_kernels.layout.numbers import E4M3, E5M2

Conversion = Literal["codes", "levels", "values"]


def conversion_to_8bit(scheme: Scheme, x_type: XType) -> Conversion | None:
    """What becomes the bytes. The tensor cores sum a whole K block before any scale is applied.

    codes   the block has one scale, and moving bits makes the bytes
    levels  the block has one scale, and each level converts exactly
    values  finer scales are powers of two, which move into each byte's exponent

    None if the weights would have to be rounded again. With outliers among them, that passes the
    error that `activations=` allows.
    """
    field, block = scheme.field, scheme.scale_tensors[0].block
    if scheme.group_size(BLOCK_K) == BLOCK_K and not scheme.is_affine:
        is_centred = scheme.codes().are_integers and scheme.codes().bias == 1 << field.bits - 1
        if x_type == "int8" and is_centred and field.bits in (4, 8):
            return "codes"
        if x_type == "fp8" and field in (Quant(E4M3), Quant(E5M2)):
            return "codes"
        if x_type == "fp8" and _are_e4m3(scheme.levels):
            return "levels"
    if x_type == "int8" or block is None or block > BLOCK_K:
        return None
    if not has_power_scales(scheme) or scheme.codes().are_integers:
        return None
    return "values" if field == Quant(E5M2) or _are_e4m3(scheme.levels) else None


def _are_e4m3(levels: np.ndarray) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array_equal(levels.astype(E4M3.dtype).astype(np.float32), levels, equal_nan=True)
