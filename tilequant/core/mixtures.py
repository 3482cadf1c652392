"""A format for each matrix of a model: one for all, a llama.cpp recipe, or a mapping of patterns.

The recipes follow `llama_tensor_get_type_impl` in llama.cpp's src/llama-quant.cpp, at f5e6915c2,
without its exceptions for single architectures.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tilequant_kernels.jit.compiler_thread import imported

from .format import Format
from .presets import FORMATS, as_format

# Each recipe's `llama_ftype`, which a GGUF records.
RECIPES = {
    "q3_k_s": 11, "q3_k_m": 12, "q3_k_l": 13, "q4_k_s": 14, "q4_k_m": 15,
    "q5_k_s": 16, "q5_k_m": 17,
}  # fmt: skip
_PARTS = {
    "values": ("ATTN_V", "ATTN_QKV", "ATTN_KV_B"),
    "keys": ("ATTN_K",),
    "output": ("ATTN_OUT",),
    "down": ("FFN_DOWN", "FFN_DOWN_EXP", "FFN_DOWN_SHEXP"),
}
_IN_A_LAYER = re.compile(r"(?:^|\.)(\d+)\.(.+?)(?:\.weight)?$")
_LAYERS_OF_70B = 80
EVERYTHING = "*"
SHORTEST_ROW = 32  # under this, scales would outweigh what the codes save


class Choice(NamedTuple):
    """`is_default` unless a pattern of its own chose it. `reason` explains a recipe's exception."""

    format: Format | None
    is_default: bool = True
    reason: str | None = None

    @property
    def rank(self) -> tuple[bool, float]:
        """Between the names of a tied matrix, the highest decides."""
        return not self.is_default, self.format.bits_per_weight if self.format else 0


class Mixture:
    """In a mapping, the first pattern that matches decides. With None, or none, floats stay."""

    def __init__(self, op: str, given: Any) -> None:
        rules = given if isinstance(given, Mapping) else {EVERYTHING: given}
        if not rules or not all(isinstance(pattern, str) for pattern in rules):
            raise TypeError(f"{op}: a mapping takes patterns for names, such as '*', to formats.")
        self._rules: dict[str, Format | str | None] = {}
        for pattern, one in rules.items():
            if isinstance(one, str) and one.lower() in RECIPES:
                self._rules[pattern] = one.lower()
            else:
                self._rules[pattern] = None if one is None and given else as_format(op, one)

    @property
    def patterns(self) -> list[str]:
        return [pattern for pattern in self._rules if pattern != EVERYTHING]

    @property
    def formats(self) -> list[Format]:
        """Those that are named, and each recipe's main one."""
        chosen = filter(None, self._rules.values())
        return [FORMATS[one[:-2]] if isinstance(one, str) else one for one in chosen]

    @property
    def recipe(self) -> str | None:
        return one if isinstance(one := self._rules.get(EVERYTHING), str) else None

    def pins(self, choice: Choice) -> bool:
        """Whether a budget must leave it: it is an exception to a format for all the rest."""
        return not choice.is_default and self._rules.get(EVERYTHING) is not None

    def choices(self, names: Iterable[str], experts: int = 0) -> dict[str, Choice]:
        """For all of a model's matrices, in torch's or llama.cpp's names."""
        has_recipe = any(isinstance(one, str) for one in self._rules.values())
        places = {name: _place_of(name) if has_recipe else ("", 0) for name in names}
        layers = {
            part: sorted({layer for own, layer in places.values() if own == part})
            for part in ("", *_PARTS)
        }
        choices = {}
        for name, (part, layer) in places.items():
            pattern = next((one for one in self._rules if matches(name, one)), None)
            rule = None if pattern is None else self._rules[pattern]
            if isinstance(rule, str):
                main, own = rule[:-2], layers[part]
                chosen = _exception(rule, part, own.index(layer), len(own), experts) or main
                reason = None if chosen == main else f"{rule} gives this layer more bits"
                choices[name] = Choice(FORMATS[chosen], True, reason)
            else:
                choices[name] = Choice(rule, pattern == EVERYTHING)
        return choices


def matches(name: str, pattern: str) -> bool:
    """A pattern takes a whole name, or all that is inside what it names."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


@functools.cache
def _parts_by_ending() -> dict[str, str]:
    """What follows a layer's number, in all the names that gguf knows for each part."""
    gguf, endings = imported("gguf"), {}
    for part, kinds in _PARTS.items():
        for kind in map(gguf.MODEL_TENSOR.__getitem__, kinds):
            for name in gguf.TENSOR_NAMES[kind], *gguf.TensorNameMap.block_mappings_cfg[kind]:
                endings[name.partition("{bid}.")[2]] = part
    return endings


def _place_of(name: str) -> tuple[str, int]:
    if not (match := _IN_A_LAYER.search(name)):
        return "", 0
    ending = re.sub(r"(?<=experts)\.\d+", "", match[2])
    return _parts_by_ending().get(ending, ""), int(match[1])


def _exception(recipe: str, part: str, layer: int, layers: int, experts: int) -> str | None:
    # The first and last eighths of the layers, and every third between them.
    eighth = layers // 8
    is_favoured = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
    match part, recipe:
        case "values" | "keys", _ if experts == 8:
            return "q8_0"
        case "values" | "down", "q4_k_m" | "q5_k_m" if is_favoured:
            return "q6_k"
        case "values", _ if layers == _LAYERS_OF_70B:
            return "q5_k"
        case "values", "q3_k_m":
            return "q5_k" if layer < 2 else "q4_k"
        case "values", "q4_k_s" if layer < 4:
            return "q5_k"
        case "down", "q3_k_m":
            return "q5_k" if layer < layers // 16 else "q4_k"
        case "down", "q4_k_s" if layer < eighth:
            return "q5_k"
        case "output", _ if experts == 8:
            return None if recipe == "q3_k_l" else "q5_k"
        case "output", "q3_k_m":
            return "q4_k"
        case "values" | "down" | "output", "q3_k_l":
            return "q5_k"
    return None
