"""Files of one large random layer, in each packing that the loading benchmarks read."""

import functools

import numpy as np

import packed_files
import tilequant as tq
from support import INTERLEAVED, quantized

NAME = "layer.weight"
_DISTINCT_ROWS = 96  # encoding takes far longer than loading, so rows repeat


def repeated(format, shape):
    """A tensor, and the maker of the float weights in some of its rows."""
    few = quantized(format, _DISTINCT_ROWS, shape[1])
    rows = np.arange(shape[0]) % _DISTINCT_ROWS
    return few[rows], lambda chosen: few.dequantize()[rows[chosen]]


def _ours(file, format, folder, shape):
    w, weights = repeated(format, shape)
    tq.save(folder / file, {NAME: w})
    return folder / file, weights


WRITERS = {
    **{
        f"gguf-{name}": functools.partial(_ours, "w.gguf", name)
        for name in [*INTERLEAVED, "nvfp4"]
        if name != "q2_0_t"  # tract's
    },
    **{
        f"safetensors-{name}": functools.partial(_ours, "w.safetensors", name)
        for name in ["int2", "int4", "int8", "nf4", "mxfp4", "nvfp4", "mxfp6_e2m3", "mxfp8"]
    },
    "gptq-4": functools.partial(packed_files.gptq, is_symmetric=True),
    "gptq-4-zeros": packed_files.gptq,
    "gptq-4-by-32": functools.partial(packed_files.gptq, group=32),
    "gptq-4-desc_act": functools.partial(packed_files.gptq, is_scattered=True),
    "gptq-3": functools.partial(packed_files.gptq, bits=3),
    "gptq-8": functools.partial(packed_files.gptq, bits=8),
    "awq-4": packed_files.awq,
    "compressed-4": packed_files.compressed_tensors,
}


def check(w, weights):
    rows = np.linspace(0, len(w) - 1, 9, dtype=int)
    np.testing.assert_array_equal(np.asarray(w[rows]), weights(rows))
