"""Finds the tensors that no layout claimed, but that could change a layer's values.

Beside a quantized weight, everything is suspect unless it is known to be harmless. Elsewhere it
is the other way round, since float models have parameters of every name.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import takewhile
from math import prod

import numpy as np

from tilequant.files.entries import Entry, type_name

_NEVER_SCALES = re.compile(
    r"(|[qkv]_|expert_|(\w+\.)?e_score_correction_)bias|tid2eid|weight_shape"
)
# Beside a weight whose own scale was found, these are the KV cache's or left from calibration.
_OTHER_SCALES = re.compile(
    r"embed_scale|(q|k|v|kv|prob)_(scale|zero_point)|\w+_quantizer\._amax|\w+_observer\..*"
)
_FOR_ACTIVATIONS = re.compile(
    r"(input|output|act|(input_|output_)?activation)_(global_)?(scale(_inv|_ub)?|zero_point|a?max)"
    r"|scale_input"
)
_MOST_FUSED = 4  # projections in one matrix, each of which may have an activation scale

_ONLY_IN_QUANTIZED_LAYERS = re.compile(
    r"(qweight|qzeros|weight_(packed|scale(_\w{1,16})?|global_scale|zero_point|codebook)|_scale_inv"
    r"|weight\.(absmax|quant_map|_scale)|pre_quant_scale|svdquant_lora_[ab]"
    r"|(^|\.)(SCB|scale_weight|comfy_quant|smooth_scale|smooth_factor))$"
)
_SCALE = r"scales?|zeros?|zero_points?|offsets?|absmax|amax|codebooks?|lut|exponents?|biases|su[hv]"
_IS_SCALE = re.compile(rf"_?({_SCALE})", re.IGNORECASE)
_MENTIONS_SCALE = re.compile(rf"(^|[._])q?({_SCALE}|sf)($|[._\d])", re.IGNORECASE)
_NAMES_CODES = re.compile(r"weight|codes|packed|quant|qdata|trellis|^_data$|^w_q$", re.IGNORECASE)
_SCALE_AT_AN_END = re.compile(rf"^({_SCALE})[._/]|[._/]({_SCALE}|s)$", re.IGNORECASE)
# AutoAWQ divides an activation function's result by its `.scales`.
_NAMES_TRANSFORM = re.compile(r"hadamard|rotation|smooth|(^|[._])rot($|[._\d])|\.scales$")
_NAMES_BUFFER = re.compile(r"mask|bias|index|indices|ids$|idx$")


def is_for_activations(name: str) -> bool:
    """Whether it only says how another program rounds a layer's input, or its cache."""
    parts = name.split(".")
    endings = parts[-1], ".".join(parts[-2:])
    return any(one.fullmatch(end) for one in (_OTHER_SCALES, _FOR_ACTIVATIONS) for end in endings)


class Leftovers:
    """The entries that are part of no layer. Names are sorted, to find a layer's neighbours."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries, self._names = entries, sorted(entries)

    def beside(self, prefix: str, matrices: int = 1, is_scaled: bool = True) -> Iterator[str]:
        """Those under a layer's `prefix` that could matter, for a stack of `matrices`.

        Unless the layer `is_scaled` already, any scale but its input's may be its own.
        """
        # A parameter such as `experts.down_proj` has no module of its own.
        is_bare = prefix[-1:] not in ("", ".", "_")
        for start in (f"{prefix}_", f"{prefix}.") if is_bare else (prefix,):
            for name in self._starting(start):
                suffix = name.removeprefix(start)
                is_elsewhere = not prefix and "." in suffix and not suffix.startswith("weight")
                if not is_elsewhere and not self._is_harmless(name, suffix, matrices, is_scaled):
                    yield name

    def codes(self) -> Iterator[tuple[str, str | None]]:
        """Each matrix that may be codes, with a tensor that may scale it.

        A matrix of FP8, and any `weight` or `kernel`, is given even if it has none.
        """
        candidates = [name for name, entry in self._entries.items() if _may_be_codes(name, entry)]
        # By module, and by first word unless the scale has no other: `q_scale` is `q_weight`'s.
        scales: dict[tuple[str, str], str] = {}
        by_owner: dict[str, str] = {}  # `fc_scale` and `scales.fc` are named after `fc`
        for name in self._names if candidates else ():
            module, _, leaf = name.rpartition(".")
            if (rest := _SCALE_AT_AN_END.sub("", name, 1)) != name:
                by_owner.setdefault(rest, name)
            if _MENTIONS_SCALE.search(leaf) and not self._is_harmless(name, leaf):
                owner = "" if _IS_SCALE.fullmatch(leaf) else _first_word(leaf)
                scales.setdefault((module, owner), name)
        for name in candidates:
            module, _, leaf = name.rpartition(".")
            entry, namesake = self._entries[name], by_owner.get(name)
            if leaf in ("weight", "kernel"):
                near = self.beside(name.removesuffix(leaf), prod(entry.shape[:-2]), is_scaled=False)
                others = (other for other in near if other != name)
                yield name, next(others, namesake or by_owner.get(module))
                continue
            own = (at for at in self.beside(name) if _MENTIONS_SCALE.search(at[len(name) :]))
            owner = _first_word(leaf) if _NAMES_CODES.search(leaf) else ""
            scale = next(own, namesake or scales.get((module, owner)) or scales.get((module, "")))
            if scale or type_name(entry).startswith("float8"):
                yield name, scale

    def transforms(self) -> Iterator[str]:
        """Those named as quantizers' transforms are, which may be shared among layers."""
        return filter(_NAMES_TRANSFORM.search, self._names)

    def quantizer_parts(self) -> Iterator[str]:
        """Those whose names only quantizers use, whatever the weight beside them holds."""
        for name in filter(_ONLY_IN_QUANTIZED_LAYERS.search, self._names):
            if not _FOR_ACTIVATIONS.fullmatch(name.rpartition(".")[2]):
                yield name

    def _starting(self, start: str) -> Iterator[str]:
        places = range(bisect_left(self._names, start), len(self._names))
        return takewhile(lambda name: name.startswith(start), map(self._names.__getitem__, places))

    def _is_harmless(
        self, name: str, suffix: str, matrices: int = 1, is_scaled: bool = True
    ) -> bool:
        if _FOR_ACTIVATIONS.fullmatch(suffix) and (is_scaled or not suffix.startswith("output")):
            # One for each channel would not only round the input or output, but rescale it.
            return prod(self._entries[name].shape) <= _MOST_FUSED * matrices
        return bool(
            _NEVER_SCALES.fullmatch(suffix) or (is_scaled and _OTHER_SCALES.fullmatch(suffix))
        )


def _first_word(leaf: str) -> str:
    return leaf.lstrip("_").partition("_")[0]


def _may_be_codes(name: str, entry: Entry) -> bool:
    if not isinstance(entry, np.ndarray) or entry.dtype == bool:
        return False
    leaf = name.rpartition(".")[2]
    is_byte_matrix = entry.itemsize == 1 and entry.ndim > 1
    is_packed = entry.dtype.kind in "iu" and entry.ndim > 0 and _NAMES_CODES.search(leaf)
    return bool(is_byte_matrix or is_packed) and not (
        _NAMES_BUFFER.search(leaf) or _MENTIONS_SCALE.search(leaf)
    )
