"""Float64 references for the fused products and attention."""

import math

import numpy as np

import tilequant as tq
from support import ENCODABLE, EVERY_FORMAT, rounded_as_q8_0

APPENDABLE = [
    name
    for name, format in EVERY_FORMAT.items()
    if name in ENCODABLE and not format.tensor_scale
    if format.block == "row" or isinstance(format.block, int)
]

_erfc = np.vectorize(math.erfc, otypes=[float])
FUNCTIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    # (1 + tanh(u)) / 2, in a form that does not cancel.
    "gelu_tanh": lambda x: x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def filled_buffer(name, rows):
    buffer = tq.Buffer(EVERY_FORMAT[name], rows.shape)
    buffer.append(rows)
    return buffer


def exact(array):
    return np.asarray(array).astype(float)


def fused_reference(
    a, b, *, bias=0, norm=None, function=None, gate=None, residual=0, activations=None
):
    a, function = exact(a), FUNCTIONS.get(function, lambda x: x)
    if norm is not None:
        a = a * exact(norm[0]) / np.sqrt(np.mean(a * a, -1, keepdims=True) + norm[1])
    if activations:
        a = rounded_as_q8_0(a)
    sums = a @ exact(b) + exact(bias)
    with np.errstate(over="ignore"):
        result = function(sums) if gate is None else function(a @ exact(gate)) * sums
    return result + exact(residual)


def rotated(x, first, frequencies, interleaved=False):
    """Each pair of columns is a complex number, turned by its position times its frequency."""
    x, half = exact(x), len(frequencies)
    real, imaginary = np.s_[..., ::2], np.s_[..., 1::2]
    if not interleaved:
        real, imaginary = np.s_[..., :half], np.s_[..., half:]
    angles = np.outer(first + np.arange(x.shape[-2]), exact(frequencies))
    turned = (x[real] + 1j * x[imaginary]) * np.exp(1j * angles)
    x[real], x[imaginary] = turned.real, turned.imag
    return x


def attention_reference(
    q, k, v, *, scale=None, causal=False, window=None, rotary=None, interleaved=False, **_
):
    """`k` and `v` have every row, and `k` is already turned."""
    q, k, v = map(exact, (q, k, v))
    (heads, queries, size), keys = q.shape[-3:], k.shape[-2]
    if rotary is not None:
        q = rotated(q, keys - queries, rotary, interleaved)
    k, v = (one.repeat(heads // k.shape[-3], -3) for one in (k, v))
    scores = q @ k.mT * (size**-0.5 if scale is None else scale)
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    scores[..., ((behind < 0) & causal) | (abs(behind) >= (window or np.inf))] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v
