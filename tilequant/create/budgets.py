"""Spends a budget of bits: what each format would cost a matrix, and which each should get."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import isfinite, prod
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilequant.core.facts import BlockQuantFact
from tilequant.core.format import Format
from tilequant.core.presets import FORMATS, fitting

from .quantize import quantize

_SAMPLED_ROWS = 48
# A format joins the first family that has it. q4_1 and q5_1 serve rows that K-quants do not fit.
_GGML = "q2_k q3_k iq4_xs q4_k iq4_nl q4_0 q4_1 q5_k q5_0 q5_1 q6_k q8_0"
_FAMILIES = _GGML, "mxfp4 mxfp6_e2m3 mxfp8", "nvfp4 fp8_e4m3", "nf4 int8"


class Sensitivity(NamedTuple):
    """An error `e` at `[i, j]` adds about `rows[i] * columns[j] * e ** 2` to the model's loss.

    With no `rows`, each matrix counts alike, by its relative error.
    """

    rows: np.ndarray | None = None
    columns: np.ndarray | None = None


class Offer(NamedTuple):
    nbytes: int
    loss: float


Offers = dict[Format, Offer]
Key = TypeVar("Key")


def checked_bits(op: str, bits: Any) -> float:
    if isinstance(bits, bool) or not isinstance(bits, Real):
        raise TypeError(f"{op}: bits is a number, such as 4.5, but got {type(bits).__name__}.")
    if not (isfinite(bits) and float(bits) > 0):
        raise ValueError(f"{op}: bits must be finite and above zero, but is {bits}.")
    return float(bits)


def family_of(format: Format) -> list[Format]:
    """`format` and those that the same programs run."""
    relatives: Iterable[Format]
    if format.layout:
        relatives = map(FORMATS.__getitem__, _GGML.split())
    elif format.name in ("int2", "int4", "int8"):
        finer = (Format(FORMATS["int4"].value, block, "f16") for block in (64, 32))
        relatives = FORMATS["int2"], FORMATS["int4"], *finer, FORMATS["int8"]
    elif named := next((one for one in _FAMILIES if format.name in one.split()), None):
        relatives = map(FORMATS.__getitem__, named.split())
    elif format.name.startswith(("mx", "fp8")):
        relatives = family_of(FORMATS["mxfp4" if format.name[0] == "m" else "nvfp4"])[:-1]
    else:
        relatives = _other_widths(format)
    return [*dict.fromkeys([format, *relatives])]


def _other_widths(format: Format) -> list[Format]:
    if format.codebook is not None:
        return [FORMATS["int8"]]
    values = {
        "u": [f"u{bits}" for bits in (2, 3, 4, 5, 6, 8)],
        "q": [f"q{bits}{format.value[-1]}" for bits in (2, 3, 4, 5, 6, 8)],
        "e": ["e2m0", "e2m1", "e2m2", "e2m3", "e4m3"],
    }
    options = {name: getattr(format, name) for name in ("tensor_scale", "zero_point", "offset")}
    return [Format(one, format.block, format.scale, **options) for one in values[format.value[0]]]


def offers_for(
    rows_at: Callable[[np.ndarray], np.ndarray],
    shape: tuple[int, ...],
    formats: Iterable[Format],
    sensitivity: Sensitivity,
) -> Offers:
    """Each format that can hold a matrix, tried on the rows that matter most to the loss.

    `rows_at` gives the float32 rows with some flat indices.
    """
    rows, columns = sensitivity
    shares = np.cumsum(np.ones(prod(shape[:-1])) if rows is None else rows, dtype=np.float64)
    marks = (np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS * shares[-1]
    sample, offers = rows_at(np.searchsorted(shares, marks)), {}
    weights = np.ones(shape[-1]) if columns is None else columns
    energy = (np.square(sample, dtype=np.float64) @ weights).mean()
    unit = shares[-1] if rows is not None else 1 / energy if energy else 0
    for format in formats:
        if fitting(format, shape[-1]) == format:
            with contextlib.suppress(ValueError):  # its values are too large, or not finite
                w = quantize(sample, format, method="search", importance=weights)
                squares = np.square(w.dequantize() - sample, dtype=np.float64)
                nbytes = BlockQuantFact(format, shape).nbytes
                offers[format] = Offer(nbytes, unit * (squares @ weights).mean())
    return offers


def together(each: Sequence[Offers]) -> Offers:
    """For matrices that must have one format."""
    shared = [format for format in each[0] if all(format in offers for offers in each)]
    return {
        format: Offer(*map(sum, zip(*(offers[format] for offers in each), strict=True)))
        for format in shared
    }


def spend(
    op: str, bits: float, values: int, fixed: int, each: Mapping[Key, Offers]
) -> dict[Key, Format]:
    """A format from each, for a model of `values` numbers whose other tensors take `fixed` bytes.

    From the smallest, it takes again and again the change that fits and gains most for its bytes.
    """
    table = np.full((len(each), max(map(len, each.values()), default=1), 2), np.inf)
    for line, offers in zip(table, each.values(), strict=True):
        line[: len(offers)] = [*offers.values()]
    sizes, losses, at = table[..., 0], table[..., 1], np.arange(len(each))
    chosen = np.lexsort((losses, sizes))[:, 0]
    if (least := 8 * (fixed + sizes[at, chosen].sum()) / max(values, 1)) > bits:
        raise ValueError(
            f"{op}: {bits:g} bits for each weight are too few. With all that stays as it is, the "
            f"smallest formats of this family need {np.ceil(least * 100) / 100:g}."
        )
    while each:
        room = bits * values / 8 - fixed - sizes[at, chosen].sum()
        growths, gains = sizes - sizes[at, chosen, None], losses[at, chosen, None] - losses
        if not (is_open := (growths <= room) & (gains > 0)).any():
            break
        worth = np.divide(gains, growths.clip(1), np.zeros(gains.shape), where=is_open)
        matrix, format = np.unravel_index(worth.argmax(), worth.shape)
        chosen[matrix] = format
    return {key: [*each[key]][one] for key, one in zip(each, chosen, strict=True)}
