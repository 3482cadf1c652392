"""Interleaved blocks: where GGML's and tract's formats keep each bit of a block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilequant_kernels.jit.lock_free import cached_property

from .bit_maps import CODES, BitMap, entry_bits, traced


@dataclass(frozen=True)
class Bits:
    """`width` bits of successive numbers, from bit `low` of each, starting at byte `at`.

    Numbers step through `run` bytes, then return for the next `width` bits of those bytes.
    `first` and `count` select some of the numbers, and `shift` skips a byte's lowest bits.
    """

    at: int
    width: int
    run: int = 1
    low: int = 0
    shift: int = 0
    first: int = 0
    count: int | None = None

    def _slots(self, numbers: np.ndarray, blocks: np.ndarray) -> Iterator[tuple]:
        """For each slot of a byte: its numbers, their bytes, and its lowest bit."""
        count = self.count or numbers.shape[1]
        slots = min(8 // self.width, count // self.run)
        runs = count // slots // self.run
        chosen = numbers[:, self.first :][:, :count].reshape(len(blocks), runs, slots, self.run)
        held = blocks[:, self.at :][:, : runs * self.run].reshape(len(blocks), runs, self.run)
        for slot in range(slots):
            yield chosen[:, :, slot], held, self.shift + slot * self.width

    def read(self, blocks: np.ndarray, numbers: np.ndarray) -> None:
        for part, held, bit in self._slots(numbers, blocks):
            part |= ((held >> bit) & (1 << self.width) - 1).astype(part.dtype) << self.low

    def write(self, blocks: np.ndarray, numbers: np.ndarray) -> None:
        for part, held, bit in self._slots(numbers, blocks):
            held |= ((part >> self.low) & (1 << self.width) - 1).astype(np.uint8) << bit


class WordBits(NamedTuple):
    """`width` bits of successive numbers, from bit `low` of each, in fields that may cross bytes.

    Little-endian words of `size` bytes start at byte `at`, and follow every `stride` bytes. Each
    has `per_word` fields, the first at bit `shift` and the others every `pitch` bits. Without a
    stride or a pitch there are no gaps.
    """

    at: int
    size: int
    width: int
    per_word: int = 1
    shift: int = 0
    low: int = 0
    stride: int | None = None
    pitch: int | None = None

    def _slots(self, numbers: np.ndarray, blocks: np.ndarray) -> Iterator[tuple]:
        """For each field of a word: its numbers, their words, and its lowest bit."""
        step, count = (self.stride or self.size) // self.size, numbers.shape[1] // self.per_word
        span = blocks[:, self.at :][:, : ((count - 1) * step + 1) * self.size]
        words = span.view(f"<u{self.size}")[:, ::step]
        for slot in range(self.per_word):
            bit = self.shift + slot * (self.pitch or self.width)
            yield numbers[:, slot :: self.per_word], words, bit

    def read(self, blocks: np.ndarray, numbers: np.ndarray) -> None:
        for part, words, bit in self._slots(numbers, blocks):
            part |= ((words >> bit) & (1 << self.width) - 1).astype(part.dtype) << self.low

    def write(self, blocks: np.ndarray, numbers: np.ndarray) -> None:
        for part, words, bit in self._slots(numbers, blocks):
            words |= ((part >> self.low) & (1 << self.width) - 1).astype(words.dtype) << bit


@dataclass(frozen=True)
class Trits:
    """`run` bytes, each a base-3 fraction of 256. Digit `d` of byte `j` is number `d*run + j`."""

    at: int
    run: int
    digits: int
    first: int

    def _digit(self, numbers: np.ndarray, digit: int) -> np.ndarray:
        return numbers[:, self.first + digit * self.run :][:, : self.run]

    def read(self, blocks: np.ndarray, numbers: np.ndarray) -> None:
        held = blocks[:, self.at :][:, : self.run]
        for digit in range(self.digits):
            self._digit(numbers, digit)[:] = (held * 3**digit).astype(np.uint16) * 3 >> 8

    def write(self, blocks: np.ndarray, numbers: np.ndarray) -> None:
        digits = (self._digit(numbers, digit).astype(np.uint16) for digit in range(self.digits))
        fraction = sum(value * 3 ** (4 - place) for place, value in enumerate(digits))
        blocks[:, self.at :][:, : self.run] = (fraction * 256 + 242) // 243


def _looking_up(pieces: list[Trits], bit_map: BitMap) -> BitMap:
    """With codes that are base-3 digits. A table gives all ten of two neighbouring bytes."""
    digits = np.zeros((256, 5), np.uint8)
    Trits(0, 1, 5, 0).read(np.arange(256, dtype=np.uint8)[:, None], digits)
    lowest = np.array([0, 2, 4, 6, 16])  # the second byte's are 8 higher, as a strand has them
    of_byte = (digits << lowest).sum(axis=1, dtype=np.uint32)
    table = (of_byte[:, None] << 8 | of_byte).reshape(-1)
    held = np.concatenate([np.arange(piece.at, piece.at + piece.run) for piece in pieces])
    codes = np.empty((1, sum(piece.run * piece.digits for piece in pieces), 2), np.int32)
    for piece in pieces:
        digit, byte = np.divmod(np.arange(piece.digits * piece.run)[:, None], piece.run)
        index, half = np.divmod(held.searchsorted(piece.at + byte), 2)
        bits = entry_bits(index, 8 * half + lowest[digit] + np.arange(2))
        codes[0, piece.first :][: len(bits)] = bits
    indices = (8 * held[:, None] + np.arange(8)).astype(np.int32).reshape(1, -1, 16)
    return BitMap(bit_map.nbits, {**bit_map.arrays, CODES: codes}, indices, table)


Place = tuple[Bits | WordBits | Trits, ...]  # all the bits of the codes, or of one scale tensor


def half(at: int) -> Place:
    """One little-endian 16-bit number."""
    return Bits(at, 8), Bits(at + 1, 8, low=8)


@dataclass(frozen=True)
class BlockLayout:
    """A block of `values` values in `nbytes` bytes.

    `places` locates the codes and then each of the scale tensors; `counts` says how many
    numbers each has in a block.
    """

    values: int
    nbytes: int
    places: tuple[Place, ...]
    counts: tuple[int, ...]

    @cached_property
    def _checked_places(self) -> tuple[Place, ...]:
        """Checked at the first use, since checking every format would slow the import."""
        claims = np.zeros((self.nbytes, 8), int)
        for place, count in zip(self.places, self.counts, strict=True):
            for piece in place:
                block = np.zeros((1, self.nbytes), np.uint8)
                if isinstance(piece, Trits):
                    block[:, piece.at :][:, : piece.run] = 0xFF
                else:
                    piece.write(block, np.full((1, count), 0xFFFF, np.uint16))
                claims += np.unpackbits(block.T, axis=1)
        if faulty := np.flatnonzero((claims != 1).any(axis=1)).tolist():
            raise ValueError(f"Bytes {faulty} of the block have bits claimed twice, or never.")
        return self.places

    @cached_property
    def bit_map(self) -> BitMap:
        """What `split` does, for kernels to follow."""
        return self._trace()

    def _trace(self) -> BitMap:
        fields = [np.dtype(np.uint16)] * len(self.places)
        arrays = traced(lambda rows: BlockLayout.split(self, rows, fields), self.nbytes)
        bit_map = BitMap(8 * self.nbytes, dict(enumerate(arrays)))
        if trits := [piece for piece in self.places[CODES] if isinstance(piece, Trits)]:
            return _looking_up(trits, bit_map)
        return bit_map

    def require_held(self, arrays: Sequence[np.ndarray]) -> None:
        """Refuse numbers that fit their fields, but that `join` could not store.

        The message is worded to follow the format's name.
        """
        if isinstance(self.places[0][0], Trits) and (largest := arrays[0].max(initial=0)) > 2:
            raise ValueError(f"has only codes 0 to 2, but got {largest}.")

    def split(self, rows: np.ndarray, dtypes: Sequence[np.dtype]) -> list[np.ndarray]:
        """uint8 [rows, blocks * nbytes] to the codes and scale tensors, each [rows, width]."""
        blocks, across = rows.reshape(-1, self.nbytes), rows.shape[1] // self.nbytes
        arrays = []
        for place, count, dtype in zip(self._checked_places, self.counts, dtypes, strict=True):
            numbers = np.zeros((len(blocks), count), dtype)
            for piece in place:
                piece.read(blocks, numbers)
            arrays.append(numbers.reshape(len(rows), across * count))
        return arrays

    def join(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """The inverse of `split`."""
        rows, across = len(arrays[0]), arrays[0].shape[1] // self.counts[0]
        blocks = np.zeros((rows * across, self.nbytes), np.uint8)
        for place, count, numbers in zip(self._checked_places, self.counts, arrays, strict=True):
            for piece in place:
                piece.write(blocks, numbers.reshape(-1, count))
        return blocks.reshape(rows, across * self.nbytes)
