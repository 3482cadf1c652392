"""Seeded products of every kind, each checked against float64 on independently decoded weights.

    python tests/random_products.py 100000 [FORMAT ...]

Set NUMBA_CPU_NAME and NUMBA_CPU_FEATURES to run another instruction set's kernels.
"""

import random
import sys

import gguf
import numpy as np

import tilequant as tq
from support import (
    BF16,
    ELEMENTS,
    EVERY_FORMAT,
    STRIDES,
    TOLERANCES,
    columns_for,
    quantized_like,
    threads,
    weights,
)
from tilequant.ops.dispatch import strategies
from transformer_support import APPENDABLE, FUNCTIONS, attention_reference, fused_reference

SIZES = 1, 1, 2, 3, 5, 7, 12, 15, 16, 17, 23, 31, 32, 33, 49, 65, 130
DEPTHS = 1, 15, 16, 31, 32, 33, 96, 127, 129, 255, 256, 257, 544, 1025
KINDS = (
    "along",
    "along",
    "along",
    "left",
    "across",
    "stack",
    "routes",
    "row ends",
    "k ends",
    "conv",
    "fused",
    "attention",
)


def decoded(w):
    """In float64, by gguf or from the parts. No kernel decodes anything."""
    format, kind = w.format, w.format.name.removeprefix("ggml_").upper()
    if format.layout and format.name not in ("q8_1", "q1_0", "q2_0", "q2_0_t"):
        data = np.frombuffer(w.tobytes(), np.uint8).reshape(*w.shape[:-1], -1)
        return gguf.dequantize(data, gguf.GGMLQuantizationType[kind]).astype(float)

    def spread(grid):
        rows, columns = format.block if isinstance(format.block, tuple) else (1, format.block)
        grid = (
            grid.astype(float)
            .repeat(rows, -2)
            .repeat(columns if isinstance(columns, int) else 1, -1)
        )
        return grid[..., : w.shape[-2], : w.shape[-1]]

    codes, scales, zeros, tensor_scale = w.parts()
    scales, *others = scales if isinstance(scales, tuple) else [scales]
    levels = codes.view(ELEMENTS.get(format.value, codes.dtype)).astype(float)
    levels = np.take(format.codebook, codes) if format.codebook else levels
    levels = {"q2_0": levels - 1, "q2_0_t": levels - 1, "mxint8": levels / 64}.get(
        format.name, levels
    )
    levels -= 0 if zeros is None else spread(zeros)
    return levels * spread(scales) * (tensor_scale or 1) + (
        spread(others[0]) if format.offset else 0
    )


class Case:
    """`place` puts each array where the product will find it."""

    def __init__(self, seed, names, device="cpu", kinds=None, place=np.array):
        self.chance, self.numbers = random.Random(seed), np.random.default_rng(seed)
        pick, self.seed, self.device, self.place = self.chance.choice, seed, device, place
        kinds = kinds or KINDS
        self.name, self.kind, self.threads = pick(names), pick(kinds), pick([1, 2, 3, 8])
        self.m, self.n, self.k = pick(SIZES), pick(SIZES), columns_for(self.name, pick(DEPTHS))
        self.dtype = np.dtype(pick(["f4", "f4", "f8", "f2", BF16] if device == "cpu" else ["f2"]))
        self.layout, self.options = pick([None] * len(STRIDES) + [*STRIDES]), {}
        if self.kind in ("along", "left", "stack", "routes", "row ends"):
            field = EVERY_FORMAT[self.name].scheme.field
            decodes = strategies(field, tq.devices()[device != "cpu"])
            self.options = {"activations": pick([None, "int8"]), "decode": pick([None, *decodes])}

    def __repr__(self):
        shown = ["seed", "name", "kind", "m", "n", "k", "dtype", "layout", "options", "threads"]
        return ", ".join(f"{key}={getattr(self, key)}" for key in shown)

    def floats(self, *shape):
        """Rounding to int8 changes none of them, so every path has the same tolerance."""
        x = self.numbers.integers(-127, 128, (int(np.prod(shape[:-1])), shape[-1]))
        x[:, ::16] = 127
        x = self.place((x / 64).astype(self.dtype))
        is_unswappable = self.dtype == BF16 and self.layout == "big-endian"
        if self.layout and x.size and not is_unswappable:
            x = STRIDES[self.layout](x[:, ::-1].copy() if self.layout == "reversed" else x)
        return x.reshape(shape)

    def weights(self, *shape):
        values = self.place(weights(*shape, seed=self.seed))
        w = quantized_like(values, EVERY_FORMAT[self.name], self.seed)
        dense = decoded(w)
        assert np.linalg.norm(w.dequantize() - dense) <= 1e-6 * np.linalg.norm(dense), self
        return w.to(self.device), dense

    def run(self):
        """The result, and the float operand and weights of a float64 reference with it."""
        m, n, k, options = self.m, self.n, self.k, self.options
        if self.kind == "conv":
            return self._convolution()
        if self.kind == "fused":
            return self._fused()
        if self.kind == "attention":
            return *self._attention(), np.zeros(1), np.zeros(1)  # its own size is the yardstick
        stack = (3,) * (self.kind in ("stack", "routes", "row ends"))
        (w, dense), x = (
            self.weights(*stack, n, k),
            self.floats(m, n if self.kind == "across" else k),
        )
        exact = x.astype(float)
        match self.kind:
            case "along":
                bias = self.floats(n)
                out = self.place(np.empty((m, n), x.dtype.name if x.itemsize == 2 else "f4"))
                y = tq.matmul(x, w.T, bias=bias, out=out, **options)
                return y, exact @ dense.T + bias.astype(float), exact, dense
            case "left":
                return tq.matmul(w, x.T, **options), dense @ exact.T, exact, dense
            case "across":
                return x @ w, exact @ dense, exact, dense.T
            case "stack":
                return tq.matmul(x, w.mT, **options), exact @ dense.mT, exact, dense
            case "routes":
                routes = self.place(self.numbers.integers(-1, 3, (m, 2)))
                expected = (exact @ dense.mT)[routes, np.arange(m)[:, None]] * (routes >= 0)[
                    ..., None
                ]
                return tq.routed_matmul(x, w.mT, routes, **options), expected, exact, dense
        length = m if self.kind == "row ends" else k
        ends = self.place(np.sort(self.numbers.integers(0, length + 1, 3)))
        chosen = np.searchsorted(ends, np.arange(length), "right") == np.arange(3)[:, None]
        if self.kind == "row ends":
            expected = (exact * chosen[..., None] @ dense.mT).sum(0)
        else:
            expected = exact * chosen[:, None] @ dense.T
        return tq.grouped_matmul(x, w.mT, ends, **options), expected, exact, dense

    def _convolution(self):
        taps, stride, padding = (self.chance.randint(*span) for span in ((1, 3), (1, 2), (0, 2)))
        channels = columns_for(self.name, self.k % 70 + 1)
        (w, dense), x = self.weights(self.n, taps, channels), self.floats(2, self.m + 2, channels)
        padded = np.pad(x.astype(float), ((0, 0), (padding, padding), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, taps, 1)[:, ::stride].mT
        rows, filters = windows.reshape(*windows.shape[:2], -1), dense.reshape(self.n, -1)
        return tq.conv(x, w, stride=stride, padding=padding), rows @ filters.T, rows, filters

    def _fused(self):
        m, n, k, pick = self.m, self.n, self.k, self.chance.choice
        (w, dense), x = self.weights(n, k), self.floats(m, k)
        steps = {
            "norm": pick([None, (self.floats(k), 0.01)]),
            "function": pick([None, *FUNCTIONS]),
            "bias": self.floats(n),
            "residual": self.floats(m, n),
        }
        gate, dense_gate = pick([(None, None), (w.T, dense.T)])
        expected = fused_reference(x, dense.T, gate=dense_gate, **steps)
        return tq.matmul(x, w.T, gate=gate, **steps), expected, x.astype(float), dense

    def _attention(self):
        """Over tensors, or over buffers to which it appends the last keys."""
        pick, size = self.chance.choice, columns_for(self.name, 2 * (self.k % 128 + 1))
        groups, queries, keys = pick([1, 3]), self.m, self.m + pick([0, self.n, 7 * self.n])
        q = self.floats(groups * pick([1, 2, 5]), queries, size)
        options = {
            "scale": 2 / size,
            "causal": pick([False, True]),
            "window": pick([None, None, *SIZES]),
            "rotary": pick([None, self.place(self.numbers.random(size // 2))]),
            "interleaved": pick([False, True]),
        }
        if self.name in APPENDABLE and pick([False, True]):
            format, shape = EVERY_FORMAT[self.name], (groups, keys, size)
            caches = [tq.Buffer(format, shape, device=self.device) for _ in "kv"]
            for cache in caches:
                cache.append(self.floats(groups, keys - queries, size))
            new = [self.floats(groups, queries, size) for _ in "kv"]
            y = tq.attention(q, *caches, append=new, **options)
            return y, attention_reference(q, *(decoded(one.tensor) for one in caches), **options)
        w, dense = self.weights(groups, keys, size)
        return tq.attention(q, w, w, **options), attention_reference(q, dense, dense, **options)

    def check(self):
        with threads(self.threads):
            y, expected, x, dense = self.run()
        # A few sums can cancel by chance, so the yardstick is at least their usual size.
        usual = np.linalg.norm(x) * np.linalg.norm(dense) / np.sqrt(dense.shape[-1])
        assert y.dtype.name == (self.dtype.name if self.dtype.itemsize == 2 else "float32"), self
        assert y.shape == expected.shape, self
        error = np.linalg.norm(y.astype(float) - expected)
        assert error <= TOLERANCES[y.dtype.name] * max(np.linalg.norm(expected), usual), self


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        Case(seed, sys.argv[2:] or list(EVERY_FORMAT)).check()
    print(f"{seed + 1} cases passed on {tq.devices()[0].isa}")
