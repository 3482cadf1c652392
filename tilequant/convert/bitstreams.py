"""Rows of codes as streams of bits, lowest first: code `i` starts at bit `i * bits`."""

import numpy as np

from tilequant_kernels.codec.packing import pack_codes, unpack_codes
from tilequant_kernels.layout.counting import ceil_div

_GROUP = 8  # codes, which fill `bits` bytes of a 64-bit word


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Unsigned codes [..., K] to bytes [..., ceil(K * bits / 8)]."""
    *leading, columns = codes.shape
    if 8 % bits == 0:
        stream = pack_codes(codes, bits).view(np.uint8)
    else:
        words = np.zeros((*leading, groups := ceil_div(columns, _GROUP)), "<u8")
        for slot in range(_GROUP):
            part = codes[..., slot::_GROUP]
            words[..., : part.shape[-1]] |= part.astype("<u8") << slot * bits
        stream = words[..., None].view(np.uint8)[..., :bits].reshape(*leading, groups * bits)
    return np.ascontiguousarray(stream[..., : ceil_div(columns * bits, 8)])


def unpack(words: np.ndarray, bits: int, columns: int) -> np.ndarray:
    """The first `columns` codes of each row of `words`, which may be of any little-endian type."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        return unpack_codes(stream, bits)[..., :columns]
    leading, groups = stream.shape[:-1], ceil_div(columns, _GROUP)
    widened = np.zeros((*leading, groups, 8), np.uint8)
    for byte in range(bits):
        part = stream[..., byte : groups * bits : bits]
        widened[..., : part.shape[-1], byte] = part
    codes = np.empty((*leading, groups * _GROUP), np.uint8)
    for slot in range(_GROUP):
        codes[..., slot::_GROUP] = widened.view("<u8")[..., 0] >> slot * bits & (1 << bits) - 1
    return codes[..., :columns]
