"""tract's panels: `r` rows interleaved, so that a kernel reads one column of them together."""

import operator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tilequant.convert.block_bytes import as_bytes, layout_of
from tilequant.core.facts import BlockQuantFact, checked_shape
from tilequant.core.format import Format
from tilequant.core.presets import as_format
from tilequant.core.tensor_base import require_quantized
from tilequant.interop import host_arrays
from tilequant.tensor import QuantizedTensor, assemble
from tilequant_kernels.layout.blocks import Bits
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.storage.base import Band, bands

from .from_arrays import frombuffer
from .quantize import quantize

_FORMATS = ("q4_0", "q8_1", "q2_0_t")


@dataclass(frozen=True, init=False, repr=False)
class PackedFormat:
    """A panel has one chunk for each block along K: `r` headers, and codes column by column.

    zip            each run of `2 * zip` rows alternates between its halves, for codes only
    scales_at_end  puts a chunk's headers after its codes

    >>> packed = PackedFormat("q4_0", r=4, zip=2)
    >>> w = tq.quantize(np.indices((5, 64), float)[0], "q4_0")  # each row holds its number
    >>> data = packed.pack(w)
    >>> len(data), packed.row_order.tolist(), packed.unpack(data, w.shape).tobytes() == w.tobytes()
    (288, [0, 2, 1, 3], True)
    >>> panel, row = packed.extract_panel(data, w.shape, 1), packed.extract_row(data, w.shape, 3)
    >>> panel.shape, panel[0].tolist(), row.shape, float(row[0])
    ((64, 4), [4.0, 4.0, 4.0, 4.0], (64,), 3.0)
    """

    format: Format
    r: int
    zip: int
    scales_at_end: bool

    def __init__(
        self, format: str | Format, r: int, zip: int = 0, scales_at_end: bool = False
    ) -> None:
        format, r, zip = as_format("PackedFormat", format), operator.index(r), operator.index(zip)
        if format.name not in _FORMATS:
            raise ValueError(f"PackedFormat: needs one of {', '.join(_FORMATS)}, but got {format}.")
        is_nibbles = format.scheme.field.bits == 4
        if zip < 0 or (zip and not is_nibbles):
            raise ValueError(f"PackedFormat: only q4_0 zips, but {format} got zip={zip}. Use 0.")
        multiple = 2 * zip or 1 + is_nibbles
        if r < 1 or r % multiple:
            raise ValueError(
                f"PackedFormat: {format} with zip={zip} needs r to be a positive multiple of "
                f"{multiple}, but got {r}."
            )
        vars(self).update(format=format, r=r, zip=zip, scales_at_end=bool(scales_at_end))

    @property
    def row_order(self) -> np.ndarray:
        """The panel's rows, in the order that each column lists their codes."""
        rows = np.arange(self.r)
        return rows.reshape(-1, 2, self.zip).swapaxes(1, 2).reshape(-1) if self.zip else rows

    def pack(self, tensor: QuantizedTensor) -> bytes:
        """Each group's panels in turn. A short panel is filled with copies of its first row."""
        require_quantized("pack", "tensor", tensor)
        if tensor.format != self.format:
            raise ValueError(f"pack: {self} needs a {self.format} tensor, but got {tensor!r}.")
        tensor._require_stored_order("pack")
        fact = PackedBlockQuantFact(self, tensor.shape)
        row = np.arange(fact.panels_per_group * self.r)
        row = np.where(row < fact.group_rows, row, row // self.r * self.r)
        rows = (np.arange(tensor.fact.num_groups)[:, None] * fact.group_rows + row).reshape(-1)
        pieces = (tensor._storage.read(rows[band]) for band in bands(len(rows), fact.k, self.r))
        return b"".join(self._to_chunks(band).tobytes() for band in pieces)

    def unpack(self, data: Any, shape: tuple[int, ...]) -> QuantizedTensor:
        """The inverse of `pack`."""
        fact = PackedBlockQuantFact(self, shape)
        panels = fact._panels_of("unpack", data)

        def band_of(band: slice) -> Band:
            panel, lane = fact.locate(np.arange(band.start, band.stop))
            codes, scale_tensors = self._from_chunks(panels[panel[0] : panel[-1] + 1])
            rows = (panel - panel[0]) * self.r + lane
            return Band(codes[rows], tuple(scales[rows] for scales in scale_tensors))

        return assemble(BlockQuantFact(self.format, fact.shape), "cpu", band_of)

    def extract_panel(
        self, data: Any, shape: tuple[int, ...], panel: int, dtype: DTypeLike = np.float32
    ) -> np.ndarray:
        """The values of one panel, shape (k, r). Panels are numbered through all groups."""
        fact = PackedBlockQuantFact(self, shape)
        panels = fact._panels_of("extract_panel", data)
        chosen = panels[_within("extract_panel", "panel", panel, len(panels))]
        return self.unpack(chosen, (self.r, fact.k)).dequantize(dtype).T

    def extract_row(
        self, data: Any, shape: tuple[int, ...], row: int, dtype: DTypeLike = np.float32
    ) -> np.ndarray:
        """The values of one row, shape (k,). Rows are numbered through all groups."""
        fact = PackedBlockQuantFact(self, shape)
        panel, lane = fact.locate(_within("extract_row", "row", row, prod(fact.shape[:-1])))
        return self.extract_panel(data, shape, panel, dtype)[:, lane]

    def _sections(self, chunks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The headers and the codes of uint8 [chunks, bytes]."""
        size = self.r * sum(scales.dtype.itemsize for scales in self.format.scheme.scale_tensors)
        if self.scales_at_end:
            return chunks[:, -size:], chunks[:, :-size]
        return chunks[:, :size], chunks[:, size:]

    def _to_chunks(self, band: Band) -> np.ndarray:
        layout, blocks = layout_of("pack", self.format, ""), band.scale_tensors[0].shape[1]
        panels = len(band.codes) // self.r
        chunks = np.zeros((panels * blocks, self.r * layout.nbytes), np.uint8)
        headers, stream = self._sections(chunks)
        by_row = np.stack(band.scale_tensors, -1).reshape(
            panels, self.r, blocks, len(band.scale_tensors)
        )
        headers.view("<u2")[:] = by_row.swapaxes(1, 2).reshape(len(chunks), headers.shape[1] // 2)
        codes = band.codes.reshape(panels, self.r, blocks, layout.values)[:, self.row_order]
        columns = codes.transpose(0, 2, 3, 1).reshape(len(chunks), layout.values * self.r)
        Bits(0, self.format.scheme.field.bits).write(stream, columns)
        return chunks

    def _from_chunks(self, panels: np.ndarray) -> Band:
        layout, (count, blocks, chunk_bytes) = layout_of("unpack", self.format, ""), panels.shape
        headers, stream = self._sections(panels.reshape(-1, chunk_bytes))
        columns = np.zeros((count * blocks, layout.values * self.r), np.uint8)
        Bits(0, self.format.scheme.field.bits).read(stream, columns)
        codes = columns.reshape(count, blocks, layout.values, self.r).transpose(0, 3, 1, 2)
        rows, kinds = count * self.r, len(self.format.scheme.scale_tensors)
        scale_tensors = (
            headers.view("<u2").reshape(count, blocks, self.r, kinds).transpose(3, 0, 2, 1)
        )
        return Band(
            codes[:, np.argsort(self.row_order)].reshape(rows, blocks * layout.values),
            tuple(scale_tensors.reshape(kinds, rows, blocks)),
        )

    def __repr__(self) -> str:
        zipped = f"Z{self.zip}" if self.zip else ""
        return f"Packed{self.format.name.upper()}[{self.r}]{zipped}{'Se' * self.scales_at_end}"


@dataclass(frozen=True, repr=False)
class PackedBlockQuantFact:
    """A packed format and a shape. Allocate `padded_nbytes`: `nbytes` leaves short panels short.

    >>> fact = PackedBlockQuantFact(PackedFormat("q4_0", 4), (5, 64))
    >>> fact, fact.nbytes, fact.padded_nbytes
    (PackedQ4_0[4]([5, 64]), 180, 288)
    >>> fact.k, fact.group_rows, fact.panels_per_group, fact.locate(4)
    (64, 5, 2, (1, 0))
    """

    packed_format: PackedFormat
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.packed_format, PackedFormat):
            raise TypeError(f"PackedBlockQuantFact: {self.packed_format!r} is no PackedFormat.")
        format = self.packed_format.format
        vars(self).update(shape=checked_shape("PackedBlockQuantFact", format, self.shape))

    @property
    def k(self) -> int:
        """The length of a row."""
        return self.shape[-1]

    @property
    def group_rows(self) -> int:
        """The rows of one matrix."""
        return prod(self.shape[-2:-1])

    @property
    def panels_per_group(self) -> int:
        """The panels of one matrix, counting a short last one."""
        return ceil_div(self.group_rows, self.packed_format.r)

    @property
    def nbytes(self) -> int:
        """The size of the rows that exist."""
        return self.packed_format.format._nbytes(self.shape)

    @property
    def padded_nbytes(self) -> int:
        """The size of whole panels, as `pack` writes them."""
        rows = self.panels_per_group * self.packed_format.r
        return self.packed_format.format._nbytes((*self.shape[:-2], rows, self.k))

    def locate(self, row: Any) -> tuple[Any, Any]:
        """The panel that holds a flat row, and the row's place in it."""
        group, within = divmod(row, self.group_rows)
        panel, lane = divmod(within, self.packed_format.r)
        return group * self.panels_per_group + panel, lane

    def _panels_of(self, op: str, data: Any) -> np.ndarray:
        """`data` as uint8 [panels, blocks, bytes of a chunk]."""
        raw, layout = as_bytes(op, data), layout_of(op, self.packed_format.format, "")
        if raw.size != self.padded_nbytes:
            raise ValueError(f"{op}: {self} takes {self.padded_nbytes} bytes, but got {raw.size}.")
        panels = prod(self.shape[:-2]) * self.panels_per_group
        return raw.reshape(panels, self.k // layout.values, self.packed_format.r * layout.nbytes)

    def __repr__(self) -> str:
        return f"{self.packed_format}({list(self.shape)})"


def _within(op: str, what: str, index: int, count: int) -> int:
    if not 0 <= operator.index(index) < count:
        raise ValueError(f"{op}: there are {count} of them, so there is no {what} {index}.")
    return operator.index(index)


def extract_value(
    data: Any, format: str | Format, offset: int, dtype: DTypeLike = np.float32
) -> Any:
    """One value of interleaved (not panelled) blocks, by its flat offset. It decodes one block.

    >>> float(extract_value(tq.quantize(np.arange(32.0) - 16, "q4_0").tobytes(), "q4_0", 2))
    -14.0
    """
    format, raw = as_format("extract_value", format), as_bytes("extract_value", data)
    layout = layout_of("extract_value", format, instead="indexing")
    values = raw.size // layout.nbytes * layout.values
    BlockQuantFact(format, (values,))._require_nbytes("extract_value", raw.size)
    block, within = divmod(_within("extract_value", "value", offset, values), layout.values)
    held = raw[block * layout.nbytes :][: layout.nbytes]
    return frombuffer(held, format, (layout.values,)).dequantize(dtype)[within]


def simulate_precision_loss(x: ArrayLike, format: str | Format) -> np.ndarray:
    """`x` quantized along its last axis and decoded again, in its own shape and dtype.

    >>> simulate_precision_loss(np.float16([6, 1.4, 0.2]), "mxfp4")
    array([6. , 1.5, 0. ], dtype=float16)
    """
    values = host_arrays.as_floats("simulate_precision_loss", "x", x)
    return quantize(values, format).dequantize(values.dtype.name)
