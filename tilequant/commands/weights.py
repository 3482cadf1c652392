"""A checkpoint's weights as the commands see them: which to quantize, and their values."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilequant.core.facts import BlockQuantFact
from tilequant.core.indexing import regrouped
from tilequant.core.mixtures import SHORTEST_ROW
from tilequant.create.host_source import HostSource
from tilequant.files import Checkpoint
from tilequant.files.entries import Entry, Opaque, Packed
from tilequant.files.llama_cpp import Rules, is_left_everywhere, rules_for
from tilequant.interop import host_arrays
from tilequant.tensor import assemble
from tilequant_kernels.storage.base import Band

from .orientation import transposed_layers

# Matrices that are not multiplied, and routers.
NOT_WEIGHTS = (
    "*bias*", "*norm*", "*scale*", "*conv1d*", "*shortconv.conv*", "*ffn_gate_inp*", "*.ssm_a",
    "position_embd.*", "token_types.*", "*attn_rel_b*", "*time_mix_[!kvrgo]*",
    "*time_mix_[vg][0-9]*", "*.gate.weight", "*router*",
)  # fmt: skip


class Weight(NamedTuple):
    """A tensor of a checkpoint. One that `is_transposed` is stored as (..., K, N).

    FP8 that `is_for_ggml` holds values, since the converter omits only a scale of 1.
    """

    entry: Entry
    is_transposed: bool
    is_for_ggml: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Of `source`: the last axis is the one that blocks run along."""
        shape = self.entry.fact.shape if isinstance(self.entry, Packed) else self.entry.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed else shape

    def source(self) -> HostSource:
        if isinstance(self.entry, Packed):
            decoded = _DecodedSource(self.entry)
            return _TransposedSource(decoded, self.shape) if self.is_transposed else decoded
        array = np.asarray(self.entry)
        return HostSource(array.swapaxes(-1, -2) if self.is_transposed else array)

    def fault(self) -> str | None:
        """Why it cannot be quantized, whatever its name."""
        if isinstance(entry := self.entry, Opaque):
            return f"left as {entry.type}, which tilequant does not read"
        floats = host_arrays.FLOAT_NAMES | ({"float8_e4m3fn"} if self.is_for_ggml else set())
        if isinstance(entry, np.ndarray) and entry.dtype.name not in floats:
            return f"left as {entry.dtype.name}, which may be codes that lack their scales"
        return "left, since it is empty" if 0 in entry.shape else None


def matrices_of(model: Checkpoint, skips_damaged: bool = False) -> Iterator[tuple[str, Weight]]:
    """Each tensor of two axes or more, and each that cannot be read."""

    def entries() -> Iterator[tuple[str, Entry]]:
        for name in model:
            try:
                yield name, model._entry(name)
            except ValueError:
                if not skips_damaged:
                    raise

    # A program that runs a GGUF reads its shapes as they are stored, so they must not change.
    is_for_ggml = "general.architecture" in model.metadata or bool(rules_for(model, model.metadata))
    transposed = set() if is_for_ggml else transposed_layers(entries(), model.config)
    for name, entry in entries():
        if len(entry.shape) > 1 or isinstance(entry, Opaque):
            yield name, Weight(entry, name in transposed, is_for_ggml)


class Choice(NamedTuple):
    """The patterns of `--include` and `--exclude`."""

    include: Sequence[str]
    exclude: Sequence[str]

    def require_matches(self, names: Sequence[str]) -> None:
        for pattern in (*self.include, *self.exclude):
            if not any(fnmatchcase(name, pattern) for name in names):
                raise no_match(pattern)

    def rules_out(self, name: str) -> bool:
        is_included = not self.include or _matches(name, self.include)
        return not is_included or _matches(name, self.exclude)

    def reason_to_leave(self, name: str, weight: Weight, rules: Rules | None) -> str | None:
        """Other than the user's own patterns."""
        if fault := weight.fault():
            return fault
        if self.include or self.rules_out(name):
            return None
        if weight.shape[-1] < SHORTEST_ROW or _matches(name, NOT_WEIGHTS):
            return "left, by its name or its short rows; --include takes it"
        if rules.keeps_as_floats(name, weight.shape) if rules else is_left_everywhere(name):
            return "left, since llama.cpp may need it as floats; --include takes it"
        return None

    def takes(self, name: str, weight: Weight, rules: Rules | None) -> bool:
        return not (self.rules_out(name) or self.reason_to_leave(name, weight, rules))


def no_match(pattern: str) -> ValueError:
    return ValueError(
        f"no tensor's whole name matches {pattern!r}. Use * for any text, and "
        "`tilequant inspect` to see the names."
    )


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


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


class _TransposedSource(HostSource):
    """Holds one matrix of a stack at a time, decoded."""

    def __init__(self, stored: HostSource, shape: tuple[int, ...]) -> None:
        self.shape, self.dtype, k = shape, stored.dtype, shape[-1]
        self._matrix = lru_cache(1)(lambda at: stored.values(slice(at * k, (at + 1) * k)).T)

    def is_ready(self) -> bool:
        return False

    def values(self, rows: slice) -> np.ndarray:
        places = (divmod(row, self.shape[-2]) for row in range(rows.start, rows.stop))
        return np.stack([self._matrix(at)[row].copy() for at, row in places])
