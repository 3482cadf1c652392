"""Tensors to and from the interleaved block bytes of GGML and tract."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from tilequant.core.facts import BlockQuantFact, fact_for
from tilequant.core.format import Format
from tilequant.core.presets import as_format
from tilequant.core.raw_rows import RawRows
from tilequant.core.tensor_base import TensorBase, packed
from tilequant.interop import host_arrays
from tilequant_kernels.layout.blocks import BlockLayout
from tilequant_kernels.storage.base import Band, bands
from tilequant_kernels.storage.repacking import RawArray


def pack_bytes(data: Any, format: str | Format, shape: Sequence[int]) -> TensorBase:
    """The work of `frombuffer`."""
    layout_of("frombuffer", as_format("frombuffer", format), instead="from_parts")
    fact, raw = fact_for("frombuffer", format, shape), as_bytes("frombuffer", data)
    fact._require_nbytes("frombuffer", raw.size)
    return packed(fact, "cpu", block_reader(fact, raw))


def block_reader(fact: BlockQuantFact, raw: np.ndarray) -> RawRows:
    layout = cast(BlockLayout, fact.format.layout)
    rows = raw.reshape(fact.m, fact.format._nbytes((fact.k,)))
    dtypes = np.dtype(np.uint8), *(scales.dtype for scales in fact.format.scheme.scale_tensors)

    def band_of(chosen: slice) -> Band:
        codes, *scale_tensors = layout.split(rows[chosen], dtypes)
        return Band(codes, tuple(scale_tensors))

    return RawRows(band_of, lambda chosen: [RawArray(rows[chosen], layout.bit_map)])


def blocks_of(format: Format, band: Band) -> np.ndarray:
    return cast(BlockLayout, format.layout).join((band.codes, *band.scale_tensors))


def to_bytes(tensor: TensorBase) -> bytes:
    layout_of("tobytes", tensor.format, instead="parts()")
    tensor._require_stored_order("tobytes")
    pieces = map(tensor._read, bands(tensor.fact.m, tensor.fact.k))
    return b"".join(blocks_of(tensor.format, band).tobytes() for band in pieces)


def layout_of(op: str, format: Format, instead: str) -> BlockLayout:
    if format.layout is None:
        raise ValueError(
            f"{op}: needs a format of interleaved blocks, such as q4_0, but {format} keeps its "
            f"scales apart from its codes. Use {instead}."
        )
    return format.layout


def as_bytes(op: str, data: Any) -> np.ndarray:
    if isinstance(data, np.ndarray) or host_arrays.is_torch(data):
        array = host_arrays.as_numpy(op, "data", data)
        if array.dtype.kind not in "iu" or not array.dtype.isnative:
            raise TypeError(
                f"{op}: data must be raw bytes, but holds {array.dtype}. "
                "For values use quantize; for blocks, .view(np.uint8)."
            )
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(
            f"{op}: data must be bytes or a uint8 array, but got {type(data).__name__}."
        ) from None
    return np.frombuffer(view if view.c_contiguous else view.tobytes(), np.uint8)
