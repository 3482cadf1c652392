"""A field's decoder, as an object that Python, `@njit` and `@cuda.jit` can all call."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types
from numba.extending import NativeValue, lower_builtin, register_model, unbox

from tilequant_kernels.codec.decoders import decode_array, decoder
from tilequant_kernels.codec.decoders.ops import Lanes
from tilequant_kernels.jit import numba_compat
from tilequant_kernels.jit.cache import digest
from tilequant_kernels.jit.float_mode import in_default_mode
from tilequant_kernels.layout.fields import Field

from . import traced
from .tensor_type import traced_integers


def _code_at(field: Field, word: Lanes, position: Lanes) -> Lanes:
    return word >> position * field.bits & (1 << field.bits) - 1


@dataclass(frozen=True)
class FieldDecoder:
    """`decode(word, position)`. In Python, both may be arrays."""

    field: Field

    @in_default_mode
    def __call__(self, word: Any, position: Any) -> Any:
        words, positions = np.asarray(word), np.asarray(position)
        if not {words.dtype.kind, positions.dtype.kind} <= {"i", "u"}:
            raise TypeError(
                f"decode: needs an integer word and position, but got {words.dtype} and "
                f"{positions.dtype}."
            )
        if (strays := positions[(positions < 0) | (positions >= self.field.per_word)]).size:
            raise IndexError(
                f"decode: a word of {self.field} has positions 0 to {self.field.per_word - 1}, "
                f"but got {strays[0]}."
            )
        codes = _code_at(self.field, words.astype(np.int64), positions.astype(np.int64))
        return decode_array(self.field, codes)[()]


_fields: dict[str, Field] = {}


class DecoderType(numba_compat.callable_type()):  # type: ignore[misc]
    """Like `TensorType`, it holds only its name, which has a digest of our source."""

    def call_result(self, arguments: Any) -> Any:
        fits = len(arguments) == 2 and all(isinstance(one, types.Integer) for one in arguments)
        return types.float32 if fits else None


@functools.cache
def decoder_type(field: Field, version: str) -> DecoderType:
    _fields[name := f"decoder({field}, {digest(version)})"] = field
    return DecoderType(name)


@register_model(DecoderType)
class _DecoderModel(numba_compat.PrimitiveModel):
    def __init__(self, manager: Any, kind: DecoderType) -> None:
        super().__init__(manager, kind, traced.I64)  # never read: the type says everything


@unbox(DecoderType)
def _unbox(kind: DecoderType, given: Any, c: Any) -> Any:
    return NativeValue(traced.I64(0))


def _constant(context: Any, builder: Any, kind: DecoderType, given: Any) -> Any:
    """Numba's cache ignores globals, so it would go on decoding a field that has been changed."""
    if not traced.is_for_gpu(builder):
        numba_compat.forbid_caching(builder)
    return traced.I64(0)


numba_compat.define_constant(DecoderType, _constant)


@lower_builtin(DecoderType, DecoderType, types.Integer, types.Integer)
def _decode(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    field = _fields[signature.args[0].name]
    word, position = traced_integers(context, builder, signature, arguments)
    is_inside = (position >= 0) & (position < field.per_word)
    number = decoder(field, traced.TRACED)(_code_at(field, word, position * is_inside))
    return traced.where(is_inside, number, np.nan).value
