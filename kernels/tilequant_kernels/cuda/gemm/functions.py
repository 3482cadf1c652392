"""The epilogue's nonlinearities. They keep NaN, and never divide: `sm90/kernel.py` says why."""

import numpy as np

from tilequant_kernels.cuda.intrinsics.portable import device, exp2, fma, reciprocal
from tilequant_kernels.jit.unroll import unroll
from tilequant_kernels.planning.functions import GELU_CUBIC, GELU_LINEAR, LOG2_E, TAIL_CORRECTION

_ZERO, _HALF, _ONE, _THREE = map(np.float32, (0, 0.5, 1, 3))
_DEGREE = len(TAIL_CORRECTION) - 1


@device
def _times_sigmoid(x: np.float32, of: np.float32) -> np.float32:
    return x * reciprocal(_ONE + exp2(of * -LOG2_E))


@device
def _gelu(x: np.float32) -> np.float32:
    t, correction = _THREE * reciprocal(_THREE + abs(x)), TAIL_CORRECTION[0]
    for power in unroll(_DEGREE):
        correction = fma(correction, t, TAIL_CORRECTION[power + 1])
    tail = t * exp2(fma(x * x, -LOG2_E * _HALF, correction))
    return x * (_ONE - tail if x > 0 else tail)


FUNCTIONS = {
    None: device(lambda x: x),
    "relu": device(lambda x: _ZERO if x < 0 else x),
    "gelu": _gelu,
    "gelu_tanh": device(lambda x: _times_sigmoid(x, x * fma(x * x, GELU_CUBIC, GELU_LINEAR))),
    "silu": device(lambda x: _times_sigmoid(x, x)),
}
