"""A quantized layer that is stored as several arrays, and what the readers of such layers share."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilequant.convert.parts import scales_reader
from tilequant.core.facts import BlockQuantFact
from tilequant.core.format import Block, Format
from tilequant.core.presets import FORMATS
from tilequant.core.raw_rows import RawRows
from tilequant.files.entries import Entry, Opaque, Packed, quoted
from tilequant_kernels.layout.counting import ceil_div
from tilequant_kernels.storage.base import Band
from tilequant_kernels.storage.repacking import RawArray

from .settings import Settings
from .stored_codes import StoredCodes

Shape = tuple[int, ...]
FLOATS = "float16", "bfloat16", "float32"
E8M0 = "uint8", "float8_e8m0fnu"


class Layer(NamedTuple):
    """The arrays whose names begin with `prefix`, and the quantization `settings` for them."""

    entries: Mapping[str, Entry]
    prefix: str
    settings: Settings

    @property
    def method(self) -> str:
        return self.settings.method

    def has(self, suffix: str, *dtypes: str) -> bool:
        found = self.entries.get(self.prefix + suffix)
        is_typed = isinstance(found, np.ndarray) and found.dtype.name in dtypes
        return is_typed or (found is not None and not dtypes)

    def array(self, suffix: str, *dtypes: str, shape: Shape | None = None, rank: int = 0) -> Any:
        """It must have one of any `dtypes`, any `shape` given, and at least `rank` axes."""
        name, found = quoted(self.prefix + suffix), self.entries.get(self.prefix + suffix)
        if found is None:
            raise ValueError(f"its part {name} is missing.")
        if isinstance(found, Opaque):
            raise found.refusal()
        assert isinstance(found, np.ndarray)
        if not self.has(suffix, *dtypes):
            raise ValueError(f"{name} holds {found.dtype}, but must hold {' or '.join(dtypes)}.")
        if len(found.shape) < rank or shape not in (None, found.shape):
            wanted = f"{rank} axes or more" if shape is None else f"shape {shape}"
            raise ValueError(f"{name} has shape {found.shape}, but must have {wanted}.")
        return found


def count(settings: Mapping[str, Any], *keys: str) -> int:
    """The first of these settings that is present."""
    value = next((settings[key] for key in keys if key in settings), None)
    if type(value) is not int:
        raise ValueError(f"the config's {keys[0]} is {quoted(value)}, not a whole number.")
    return value


def scale_name(scales: np.ndarray) -> str:
    return "ue8m0" if scales.dtype.name in E8M0 else scales.dtype.name


def blocked(shape: Shape, scales: np.ndarray, tiles: Iterable[Any]) -> tuple[Block, np.ndarray]:
    """The block that these scales belong to, and the scales in the shape of its grid.

    An edge block may be short, so shapes alone cannot tell. `tiles` are the config's candidates.
    """
    *stack, rows, columns = shape
    fitting = {
        (tile[0], tile[1])
        for tile in tiles
        if isinstance(tile, list | tuple) and [type(n) is int and n > 0 for n in tile] == [True] * 2
        if scales.shape == (*stack, ceil_div(rows, tile[0]), ceil_div(columns, tile[1]))
    }
    if len(fitting) == 1:
        return fitting.pop(), scales
    padded = scales.reshape(scales.shape + (1,) * (len(shape) - scales.ndim))
    if scales.size == 1:
        return "tensor", scales.reshape((1,) * len(shape))
    if padded.shape in ((*stack, rows, 1), (*stack, 1, 1)):
        return "row", np.broadcast_to(padded, (*stack, rows, 1))
    raise ValueError(
        f"scales of shape {scales.shape} fit no one block size in the config, for shape {shape}."
    )


def configured_tiles(settings: Settings) -> list[Any]:
    groups = settings.choices("group_size") + settings.choices("q_group_size")
    tiles = settings.choices("weight_block_size") + settings.choices("block_structure")
    return tiles + [(1, size) for size in groups]


def packed_from(
    format: Format, shape: Shape, codes: np.ndarray | StoredCodes, *scale_tensors: np.ndarray
) -> Packed:
    """`codes` may be the words of plain `StoredCodes`. `scale_tensors` go in the scheme's order."""
    format = next((named for named in FORMATS.values() if named == format), format)
    if isinstance(stored := codes, np.ndarray):
        stored = StoredCodes.of(stored, format.scheme.field.bits, shape[-1])
    fact = BlockQuantFact(format, shape)
    scales_of = scales_reader(fact, scale_tensors)

    def band_of(rows: slice) -> Band:
        return Band(stored.unpacked(rows), scales_of(rows))

    def arrays_of(rows: slice) -> list[RawArray]:
        return [stored.raw(rows), *(RawArray.of(*pair) for pair in enumerate(scales_of(rows), 1))]

    return Packed(fact, RawRows(band_of, arrays_of) if stored.can_stay_raw else band_of)
