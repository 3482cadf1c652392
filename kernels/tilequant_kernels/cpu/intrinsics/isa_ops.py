"""The vector operations that depend on the instruction set, each with a portable fallback."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from tilequant_kernels.codec.decoders.forms import Codes
from tilequant_kernels.codec.decoders.ops import Ops, SimdOps

from .isa import DotKind, Isa
from .njit import inline
from .primitives import (
    I8,
    I16,
    I32,
    Definition,
    Value,
    Vec,
    bit_width,
    broadcast,
    by_column,
    call,
    fill,
    primitive,
    recast,
    shuffle,
    tile_of,
    tile_primitive,
)
from .tables import Table, linked
from .vec import above, convert, maximum, signed_bytes, transpose_bytes

_BYTE_SHUFFLES = {  # by the registers' bits
    512: "llvm.x86.avx512.pshuf.b.512",
    256: "llvm.x86.avx2.pshuf.b",
    128: "llvm.aarch64.neon.tbl1.v16i8",
}


def _per_register(b: Any, isa: Isa, emit: Callable[..., Value], *values: Value) -> Value:
    """Apply `emit` to each register-sized piece of equally wide values, and join the results."""
    pieces = bit_width(values[0].type) // isa.register_bits

    def piece(value: Value, index: int) -> Value:
        size = value.type.count // pieces
        return shuffle(b, value, value, range(index * size, (index + 1) * size))

    parts = [emit(*(piece(value, index) for value in values)) for index in range(pieces)]
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        parts = [shuffle(b, parts[at], parts[at + 1], lanes) for at in range(0, len(parts), 2)]
    return parts[0]


def _as_words(b: Any, value: Value) -> Value:
    return b.zext(value, ir.VectorType(I32, value.type.count))


# Look-ups.


def _gather(b: Any, table: Table, element: Any, indices: Value) -> Value:
    result = ir.VectorType(element, indices.type.count)(ir.Undefined)
    for lane in map(I32, range(indices.type.count)):
        index = b.zext(b.extract_element(indices, lane), I32)
        result = b.insert_element(result, table.load(b, element, index), lane)
    return result


def _byte_entries(isa: Isa, entries: np.ndarray, is_linked: bool = False) -> Table:
    """Sixteen bytes, repeated to fill a register."""
    sixteen = np.resize(entries.astype(np.uint8), 16)
    return Table(np.resize(sixteen, max(16, isa.register_bits // 8)), is_linked)


def _look_up_bytes(b: Any, isa: Isa, table: Table, indices: Value) -> Value:
    if isa.name == "generic":
        return _gather(b, table, I8, indices)

    def emit(piece: Value) -> Value:
        entries = table.load(b, piece.type, I32(0))
        return call(b, _BYTE_SHUFFLES[isa.register_bits], piece.type, entries, piece)

    return _per_register(b, isa, emit, indices)


def byte_table(isa: Isa, entries: np.ndarray) -> Callable[..., Any]:
    """Make `look_up(codes)` for byte codes and up to 16 byte entries."""
    table = _byte_entries(isa, entries)

    @primitive
    def look_up(codes: Vec) -> Definition:
        return codes, lambda b, row, indices: _look_up_bytes(b, isa, table, indices)

    return look_up


def _interleave(b: Any, x: Value, y: Value, half: int) -> Value:
    """Alternate the lanes of one half of every 16 bytes, which is one instruction anywhere."""
    count, group = x.type.count, 128 // bit_width(x.type.element)
    starts = range(half * group // 2, count, group)
    lanes = (at + lane + side for at in starts for lane in range(group // 2) for side in (0, count))
    return recast(b, shuffle(b, x, y, lanes), ir.IntType(2 * bit_width(x.type.element)))


def _permuted(b: Any, isa: Isa, table: Table, words: Value) -> Value:
    """One 512-bit register holds all 16 floats, and a permute reads each lane's low four bits."""
    entries = table.load(b, ir.VectorType(ir.FloatType(), 16), I32(0))
    permute = functools.partial(call, b, "llvm.x86.avx512.permvar.sf.512", entries.type, entries)
    return _per_register(b, isa, permute, words)


def _columns_by_permutes(b: Any, isa: Isa, tables: list[Table], codes: Value) -> list[Value]:
    words = recast(b, codes, I32)
    return [_permuted(b, isa, tables[0], b.lshr(words, words.type(8 * at))) for at in range(4)]


def _byte_planes(b: Any, isa: Isa, tables: list[Table], indices: Value) -> list[Value]:
    """Each byte of the floats is a shuffle of its own, which beats a gather."""
    return [_look_up_bytes(b, isa, table, indices) for table in tables]


def _columns_by_four_planes(b: Any, isa: Isa, tables: list[Table], codes: Value) -> list[Value]:
    indices = shuffle(b, codes, codes, by_column(codes.type.count))
    found, columns = _byte_planes(b, isa, tables, indices), []
    for half in (0, 1):
        low, high = (_interleave(b, found[at], found[at + 1], half) for at in (0, 2))
        columns += [_interleave(b, low, high, quarter) for quarter in (0, 1)]
    return columns


def _columns_by_two_planes(b: Any, isa: Isa, tables: list[Table], codes: Value) -> list[Value]:
    """For floats whose low halves are zero: a 32-bit lane holds the high halves of two columns."""
    by_pair = (at & -15 | at // 2 % 4 * 4 | at // 8 % 2 * 2 for at in range(codes.type.count))
    found, columns = _byte_planes(b, isa, tables, shuffle(b, codes, codes, by_pair)), []
    for half in (0, 1):
        pair = recast(b, _interleave(b, found[2], found[3], half), I32)
        columns += [b.shl(pair, pair.type(16)), b.and_(pair, pair.type(0xFFFF0000))]
    return columns


def column_table(isa: Isa, known: Codes) -> Callable[..., Any]:
    """Make `look_up(codes)`: row `i` is the float32 level for byte `i` of each 32-bit lane.

    Up to 16 levels.
    """
    levels = np.resize(known.levels, 16).astype("<f4")
    if isa.register_bits == 512:
        find, tables = _columns_by_permutes, [Table(levels, known.is_codebook)]
    else:
        find = _columns_by_two_planes if known.fits_bfloat16 else _columns_by_four_planes
        planes = levels.view(np.uint8).reshape(-1, 4).T
        tables = [_byte_entries(isa, plane, known.is_codebook) for plane in planes]

    @tile_primitive
    def look_up(codes: Vec) -> Definition:
        result = Vec(types.float32, codes.lanes // 4, 4)

        def emit(b: Any, tile: Value) -> Value:
            columns = find(b, isa, tables, b.extract_value(tile, 0))
            return tile_of(b, [b.bitcast(column, result.llvm) for column in columns])

        return result, emit

    return look_up


# The portable vocabulary. Codes may come in lanes of any width up to 32 bits.


def _lanewise(dtype: Any, emit: Callable[[Any, Value, Any], Value]) -> Callable[..., Any]:
    """An operation on tiles or on scalars, from `emit(builder, vector, result type)`."""

    @primitive
    def operation(x: Any) -> Definition:
        if isinstance(x, Vec):
            result = Vec(dtype, x.lanes, x.rows)
            return result, lambda b, row, value: emit(b, value, result.llvm)
        is_float = isinstance(x, types.Float)
        single = Vec(types.float32 if is_float else types.int32, 1).llvm

        def emit_scalar(b: Any, row: int, value: Value) -> Value:
            answer = emit(b, fill(b, single, value), Vec(dtype, 1).llvm)
            return b.extract_element(answer, I32(0))

        return dtype, emit_scalar

    return operation


_to_floats = functools.partial(_lanewise, types.float32)


def _hardware_half(b: Any, bits: Value, floats: Any) -> Value:
    halves = b.trunc(bits, ir.VectorType(I16, floats.count))
    return b.fpext(recast(b, halves, ir.HalfType()), floats)


def _software_half(b: Any, bits: Value, floats: Any) -> Value:
    """Without hardware support, `fpext` calls a routine that the JIT lacks, and aborts."""
    half = _as_words(b, bits)
    word = half.type
    magnitude = b.and_(half, word(0x7FFF))
    is_special = b.icmp_signed(">=", magnitude, word(0x7C00))
    rebias = b.select(is_special, word(255 - 31 << 23), word(127 - 15 << 23))
    normal = b.add(b.shl(magnitude, word(13)), rebias)
    subnormal = b.bitcast(b.fmul(b.sitofp(magnitude, floats), floats(2.0**-24)), word)
    unsigned = b.select(b.icmp_signed("<", magnitude, word(0x400)), subnormal, normal)
    return b.bitcast(b.or_(unsigned, b.shl(b.and_(half, word(0x8000)), word(16))), floats)


@functools.cache
def vector_ops(isa: Isa) -> Ops:
    def table(values: np.ndarray) -> Callable[..., Any]:
        fits_a_register = isa.register_bits == 512 and len(values) <= 16
        entries = Table(np.resize(values, max(16, len(values))), is_linked=True)

        def look_up(b: Any, codes: Value, floats: Any) -> Value:
            if fits_a_register and floats.count % 16 == 0:
                return _permuted(b, isa, entries, _as_words(b, codes))
            return _gather(b, entries, floats.element, codes)

        return _to_floats(look_up)

    return Ops(
        jit=inline,
        to_float=_to_floats(lambda b, codes, floats: b.sitofp(_as_words(b, codes), floats)),
        from_bits=_to_floats(lambda b, bits, floats: b.bitcast(bits, floats)),
        from_half=_to_floats(_software_half if isa.name == "generic" else _hardware_half),
        maximum=maximum,
        table=table,
        linked=linked,
        to_bits=_lanewise(types.int32, lambda b, floats, words: b.bitcast(floats, words)),
        truncate=_lanewise(types.int32, lambda b, floats, words: b.fptosi(floats, words)),
        above=above,
    )


@functools.cache
def simd_ops(isa: Isa) -> SimdOps:
    """What the decoders' SIMD forms are written in."""

    def columns_in(bits: int) -> Callable[..., Any]:
        lane = types.Integer.from_bitwidth(bits)
        return inline(lambda pack: convert(transpose_bytes(pack), lane))

    return SimdOps(
        vector_ops(isa),
        byte_table=functools.partial(byte_table, isa),
        column_table=None if isa.name == "generic" else functools.partial(column_table, isa),
        columns_in=columns_in,
        signed_columns=inline(lambda pack: convert(signed_bytes(pack), types.float32)),
    )


# Byte dot products. Each emitter adds four products to each 32-bit lane of `sums`.


def _pin(b: Any, value: Value) -> Value:
    """An empty asm statement. Without it LLVM reassociates chains of adds, and spills."""
    return b.asm(ir.FunctionType(value.type, [value.type]), "", "=x,0", [value], True)


def _pair_products(b: Any, unsigned: Value, signed: Value) -> Value:
    return call(b, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), unsigned, signed)


def _add_pairs(b: Any, pairs: Value) -> Value:
    return call(b, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), pairs, pairs.type(1))


def _dot_vnni(b: Any, sums: Value, w: Value, x: Value) -> Value:
    # Older LLVMs take the bytes as words, and newer ones upgrade that spelling.
    words = recast(b, w, I32), recast(b, x, I32)
    # The 256-bit intrinsic gives AVX-VNNI's encoding where that is what the target has.
    return call(b, f"llvm.x86.avx512.vpdpbusd.{bit_width(sums.type)}", sums.type, sums, *words)


def _dot_narrow(b: Any, sums: Value, w: Value, x: Value) -> Value:
    """A lane holds two wrapping int16 sums: of bytes 0 and 1, and of bytes 2 and 3."""
    return recast(b, _pin(b, b.add(recast(b, sums, I16), _pair_products(b, w, x))), I32)


def _dot_signed(b: Any, sums: Value, w: Value, x: Value) -> Value:
    """Move each weight's sign to its activation, which is never -128."""
    magnitudes, flipped = (call(b, "llvm.x86.avx2.psign.b", w.type, value, w) for value in (w, x))
    return _pin(b, b.add(sums, _add_pairs(b, _pair_products(b, magnitudes, flipped))))


def _dot_sdot(b: Any, sums: Value, w: Value, x: Value) -> Value:
    return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, w, x)


def _dot_portable(b: Any, sums: Value, w: Value, x: Value) -> Value:
    def halves(value: Value, element: Any) -> tuple[Value, Value]:
        lanes = recast(b, value, element)
        half = lanes.type(element.width // 2)
        return b.ashr(b.shl(lanes, half), half), b.ashr(lanes, half)

    pairs = b.add(*map(b.mul, halves(w, I16), halves(x, I16)))
    return b.add(sums, b.add(*halves(pairs, I32)))


_DOTS = {
    "vnni": _dot_vnni,
    "narrow": _dot_narrow,
    "signed": _dot_signed,
    "sdot": _dot_sdot,
    "portable": _dot_portable,
}


@functools.cache
def byte_dot(isa: Isa, kind: DotKind) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Make `dot4(sums, weights, activations)`, and `dot4_total(sums)` to read the int32 result."""

    @primitive
    def dot4(sums: Vec, weights: Vec, activations: Vec) -> Definition:
        def emit(b: Any, row: int, total: Value, w: Value, x: Value) -> Value:
            dot = functools.partial(_DOTS[kind], b)
            return _per_register(b, isa, dot, total, recast(b, w, I8), recast(b, x, I8))

        return broadcast(sums, weights, activations), emit

    @primitive
    def dot4_total(sums: Vec) -> Definition:
        def emit(b: Any, row: int, total: Value) -> Value:
            if kind != "narrow":
                return total
            return _per_register(b, isa, functools.partial(_add_pairs, b), recast(b, total, I16))

        return sums, emit

    return dot4, dot4_total
