"""`from_parts` and `frombuffer`: tensors from codes that were quantized elsewhere."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from tilequant.convert.block_bytes import pack_bytes
from tilequant.convert.parts import pack_parts
from tilequant.core.format import Format
from tilequant.tensor import QuantizedTensor, as_public


def from_parts(
    format: str | Format,
    codes: ArrayLike,
    scales: Any,
    *,
    zeros: ArrayLike | None = None,
    tensor_scale: ArrayLike | None = None,
) -> QuantizedTensor:
    """A tensor from codes of shape (..., K), one for each value, and the scale of each block.

    Nothing is rounded: a number that the format cannot hold is refused. Small floats may come
    as their uint8 bits. `Parts` gives the shapes and types.

    >>> tq.from_parts("int4", [[-8, 7]], [[0.5]]).dequantize()
    array([[-4. ,  3.5]], dtype=float32)
    """
    return as_public(pack_parts(format, codes, scales, zeros, tensor_scale))


def frombuffer(data: Any, format: str | Format, shape: Sequence[int]) -> QuantizedTensor:
    """A tensor of `shape` (in values) from the blocks of a GGML or tract format.

    `data` is bytes or an array of them. It is copied, so it may change afterwards.

    >>> tq.frombuffer(bytes.fromhex("003c" + "9a" * 16), "q4_0", (32,)).dequantize()[[0, 16]]
    array([2., 1.], dtype=float32)
    """
    return as_public(pack_bytes(data, format, shape))
