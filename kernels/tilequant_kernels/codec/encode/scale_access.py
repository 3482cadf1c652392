"""Reads and writes one block's scales, zero point and offset while it is encoded, on any device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilequant_kernels.codec.block_scales import Reader, scale_readers
from tilequant_kernels.codec.decoders import decoder
from tilequant_kernels.codec.decoders.ops import Ops
from tilequant_kernels.codec.scheme import Scheme
from tilequant_kernels.jit.params import WHOLE_ROW

from .recipes import superblock_length


class Block(NamedTuple):
    """`length` values from `column` of `row`. `number` counts the band's superblocks.

    `params` has the addresses of the `scale_tensors`, and the `tensor_scale_bits`.
    """

    params: Any
    row: int
    column: int
    length: int
    number: Any


class ScaleAccess:
    """Makes the readers and writers of each scale tensor, from a target's `load` and `store`."""

    def __init__(self, scheme: Scheme, ops: Ops, load: Callable, store: Callable) -> None:
        self.scheme, self.ops, self._load, self._store = scheme, ops, load, store

    def _locator(self, position: int) -> Callable[[Block], int]:
        scales, superblock = self.scheme.scale_tensors[position], superblock_length(self.scheme)
        size, length = scales.dtype.itemsize, scales.block or WHOLE_ROW
        per_block = (superblock or WHOLE_ROW) // length

        @self.ops.jit
        def locate(block: Block) -> int:
            index = block.number * per_block + block.column // length % per_block
            return block.params.scale_tensors[position] + size * index

        return locate

    def get(self, position: int) -> Reader:
        locate, Code, load = self._locator(position), self._type(position), self._load
        return self.ops.jit(lambda block: np.int64(load(Code, locate(block))))

    def put(self, position: int) -> Callable[[Block, int], None]:
        locate, Code, store = self._locator(position), self._type(position), self._store
        return self.ops.jit(lambda block, code: store(Code(code), locate(block)))

    def _type(self, position: int) -> type:
        return self.scheme.scale_tensors[position].dtype.type

    def line(self) -> Callable[[Block], tuple[np.float32, np.float32, np.float32]]:
        """Make `line(block)`: (step, zero, offset). A value is `(level - zero) * step + offset`."""
        scheme, ops = self.scheme, self.ops
        scale, zero, offset, _ = scale_readers(
            scheme, lambda slot: self.get(scheme.group_scales[slot]), ops
        )
        if 0 in scheme.channel_scales:  # products leave it to the epilogue, but encoders need it
            code, decode = self.get(0), decoder(scheme.scale_tensors[0].field, ops)
            scale = ops.jit(lambda block: decode(code(block)))
        from_bits, unit = ops.from_bits, np.float32(scheme.unit)

        @ops.jit
        def line(block: Block) -> tuple[np.float32, np.float32, np.float32]:
            step = scale(block) * from_bits(block.params.tensor_scale_bits) * unit
            # An absent offset is -0.0, and subtracting that would lose the sign of a zero.
            return step, zero(block), offset(block) + np.float32(0)

        return line
