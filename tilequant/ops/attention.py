"""`attention`, and the checks of its options."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from tilequant.core.buffer_base import BufferBase
from tilequant.interop.operand import Operand

from . import attention_call, attention_on_gpu, dispatch
from .attention_checks import OP, Cache, Settings
from .fusion import PAIRS

_FLAGS, _LARGEST_SCALE = bool | np.bool_, 1e38


def attention(
    q: Any,
    k: Cache,
    v: Cache,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    append: tuple[Any, Any] | None = None,
    rotary: Any = None,
    interleaved: bool = False,
    activations: str | None = None,
) -> Any:
    """`softmax(scale * q @ k.mT) @ v`, over keys and values that stay packed.

    q            (..., H, T, D), as is the result. D is at most 256.
    k, v         buffers or quantized tensors of (..., G, S, D), in any two formats. G divides H.
    scale        `1 / sqrt(D)` by default
    causal       hides later keys. The last query has the position of the last key, S - 1.
    window       hides the keys that are this many positions away, or more
    append       `(new_k, new_v)`, each (..., G, T, D), is added to the buffers first
    rotary       (D / 2,) frequencies, which turn `q` and `new_k` by position times frequency
    interleaved  makes `rotary` pair neighbours, and not `i` with `i + D / 2`
    activations  lets a GPU round a float32 `q` to 16 bits, and so use its tensor cores

    >>> keys, values = (tq.Buffer("q8_0", (2, 4096, 64)) for _ in range(2))
    >>> new = np.ones((2, 5, 64))
    >>> tq.attention(np.ones((8, 5, 64)), keys, values, append=(new, new), causal=True).shape
    (8, 5, 64)
    >>> len(keys)
    5
    """
    dispatch.checked_options(OP, activations, None)
    settings = _checked_settings(scale, causal, window, interleaved, bool(activations))
    run = attention_call.run if getattr(k, "device", "cpu") == "cpu" else attention_on_gpu.run
    queries = Operand(OP, "q", q)
    frequencies = None if rotary is None else Operand(OP, "rotary", rotary)
    if append is None:
        return run(queries, k, v, settings, frequencies, [])
    if not isinstance(append, PAIRS) or len(append) != 2:
        raise TypeError(f"{OP}: append is a pair, (new_k, new_v), but got {type(append).__name__}.")
    if not (isinstance(k, BufferBase) and isinstance(v, BufferBase)) or k is v:
        raise TypeError(f"{OP}: to append, k and v must each be a Buffer of its own.")
    new = [Operand(OP, "new_k", append[0]), Operand(OP, "new_v", append[1])]
    first, second = (k, v) if id(k) < id(v) else (v, k)  # one order, so no two threads deadlock
    with first._lock, second._lock:
        return run(queries, k, v, settings, frequencies, new)


def _checked_settings(
    scale: Any, causal: Any, window: Any, interleaved: Any, may_round: bool
) -> Settings:
    if not (isinstance(causal, _FLAGS) and isinstance(interleaved, _FLAGS)):
        raise TypeError(
            f"{OP}: causal and interleaved are True or False, but got {type(causal).__name__} and "
            f"{type(interleaved).__name__}."
        )
    if scale is not None and not (isinstance(scale, Real) and abs(float(scale)) < _LARGEST_SCALE):
        raise ValueError(
            f"{OP}: scale must be a Python or NumPy number under 1e38, but got {scale!r}."
        )
    if window is not None:
        if isinstance(window, bool) or not isinstance(window, Integral) or int(window) < 1:
            raise ValueError(f"{OP}: window is an integer, from 1 up, but got {window!r}.")
        window = int(window)
    return Settings(
        None if scale is None else float(scale), bool(causal), window, bool(interleaved), may_round
    )
