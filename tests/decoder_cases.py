"""A scheme and a field for each strategy, at each code width that takes another path."""

import numpy as np

import tilequant as tq
from tilequant.layout import Device
from tilequant.ops.dispatch import strategies
from tilequant_kernels.codec.decoders import NUMPY, level_decoder

FORMATS = {
    **{value: tq.Format(value, "row", "f32") for value in ("q2f", "q4f", "q8f")},
    **{value: tq.Format(value, "row", "f32") for value in ("e2m1", "e2m3", "e3m2", "e4m3", "e5m2")},
    **{value: tq.Format(value, "row", "f32") for value in ("q3f", "q7f")},
    **{value: tq.Format(value, "row", "f32") for value in ("e1m0", "e3m0", "e0m4", "e3m4", "e5m1")},
    **{f"u{bits}": tq.Format(f"u{bits}", "row", "f32", zero_point=True) for bits in range(1, 9)},
    **{name: tq.FORMATS[name] for name in ("q4_0", "q6_k", "tq2_0", "iq4_nl", "nf4")},
    "book1": tq.Format("u1", "row", "f32", codebook=[-1, 1]),
    "book3": tq.Format("u3", "row", "f32", codebook=np.sinh(np.linspace(-9, 9, 8)) * 1e3),
    "book5": tq.Format("u5", "row", "f32", codebook=np.linspace(-1, 2, 32)),
}
EVERY_STRATEGY = Device(converts_e2m1_pairs=True)
CASES = {
    f"{name}-{strategy}": (format.scheme, field.placed())
    for name, format in FORMATS.items()
    for strategy, field in strategies(format.scheme.field, EVERY_STRATEGY).items()
}


def portable_levels(scheme, field):
    """Of every code, by the portable form. tests/test_fields.py checks that against ml_dtypes."""
    with np.errstate(invalid="ignore"):
        levels = level_decoder(scheme.codes(field), NUMPY)(np.arange(1 << field.bits, dtype="u4"))
        return levels.astype(float) * field.lift - scheme.implicit_zero


def every_code_in_every_slot(bits):
    """[codes, 32]. Neighbouring slots differ, so that reading the wrong one shows."""
    return np.add.outer(np.arange(1 << bits), np.arange(32) * 5 + np.arange(32) // 4) % (1 << bits)


def packed(strand, codes):
    """The words of [..., 32] codes, from the order that `codec/strands.py` draws and `Packing`."""
    words = []
    for plane in strand.planes:
        vectors = plane.packing.factor // strand.codes_per_vector
        order = np.arange(32).reshape(-1, vectors, strand.codes_per_vector).swapaxes(1, 2).ravel()
        words.append(
            plane.packing.pack(codes[..., order] >> plane.low_bit & (1 << plane.width) - 1)
        )
    return np.concatenate(words, axis=-1)


def assert_fragments(decoder, registers, codes, scheme, field, dtype):
    """`registers` is uint32 [len(codes), 16]. Only a codebook's entries may have been rounded."""
    with np.errstate(invalid="ignore"):
        got = np.ascontiguousarray(registers).view(dtype).astype(float)
        got *= decoder.post_scale * decoder.lift
    expected = portable_levels(scheme, field)
    if scheme.codebook:
        expected = (expected / decoder.post_scale).astype(dtype).astype(float) * decoder.post_scale
    np.testing.assert_array_equal(got, expected[codes])
