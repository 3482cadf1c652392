"""A checkpoint's weights as the commands see them: which to quantize, and their values."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from tilequant.core.facts import BlockQuantFact
from tilequant.core.indexing import regrouped
from tilequant.create.host_source import HostSource
from tilequant.files.entries import Entry, Packed
from tilequant.interop import host_arrays
from tilequant.tensor import assemble
from tilequant_kernels.storage.base import Band

SHORTEST_ROW = 32  # under this, scales would outweigh what the codes save
# Matrices that are not multiplied, routers, and what llama.cpp can run only as floats.
NOT_WEIGHTS = (
    "*bias*", "*norm*", "*scale*", "*conv1d*", "*shortconv.conv*", "*ffn_gate_inp*", "*.ssm_a",
    "position_embd.*", "token_types.*", "*attn_rel_b*", "*time_mix_[!kvrgo]*",
    "*time_mix_[vg][0-9]*", "*.gate.weight", "*router*",
)  # fmt: skip


class Choice(NamedTuple):
    """The patterns of `--include` and `--exclude`."""

    include: Sequence[str]
    exclude: Sequence[str]

    def require_matches(self, names: Sequence[str]) -> None:
        for pattern in (*self.include, *self.exclude):
            if not any(fnmatchcase(name, pattern) for name in names):
                raise ValueError(
                    f"no tensor's whole name matches {pattern!r}. Use * for any text, and "
                    "`tilequant inspect` to see the names."
                )

    def passes_over(self, name: str, entry: Entry) -> bool:
        """Whether only the default choice leaves this matrix out."""
        is_eligible = self._replace(include=["*"]).takes(name, entry)
        return is_eligible and not self.include and not self.takes(name, entry)

    def takes(self, name: str, entry: Entry) -> bool:
        def matches(patterns: Sequence[str]) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in patterns)

        is_float = isinstance(entry, np.ndarray) and entry.dtype.name in host_arrays.FLOAT_NAMES
        if not (is_float or isinstance(entry, Packed)) or len(entry.shape) < 2 or 0 in entry.shape:
            return False
        is_usual = stored_shape(entry)[-1] >= SHORTEST_ROW and not matches(NOT_WEIGHTS)
        return (matches(self.include) if self.include else is_usual) and not matches(self.exclude)


def stored_shape(entry: Entry) -> tuple[int, ...]:
    return entry.fact.shape if isinstance(entry, Packed) else entry.shape


class _DecodedSource(HostSource):
    """Decodes a band at a time, since the whole in float32 would dwarf the file's own tensors."""

    def __init__(self, entry: Packed) -> None:
        self._entry, self.shape, self.dtype = entry, entry.fact.shape, host_arrays.FLOAT32

    def is_ready(self) -> bool:
        return False

    def values(self, rows: slice) -> np.ndarray:
        fact, band_of, _, order = self._entry
        shape = rows.stop - rows.start, fact.k
        band = BlockQuantFact(regrouped(fact.format, shape, np.arange(shape[0])), shape)

        def part_of(part: slice) -> Band:
            return band_of(slice(rows.start + part.start, rows.start + part.stop))

        return assemble(band, "cpu", part_of, order=order).dequantize()


def source_of(entry: Entry) -> HostSource:
    return _DecodedSource(entry) if isinstance(entry, Packed) else HostSource(np.asarray(entry))
