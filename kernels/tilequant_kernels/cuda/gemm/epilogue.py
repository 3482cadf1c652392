"""The epilogue: what turns a finished sum into a value of the result. Every GEMM kernel uses it.

It has two halves, so that a kernel can start the loads long before its sums are ready:

    load_addend  reads what one column of the result needs from memory, for all its rows
    finish       does the arithmetic, in float32. It also runs on sums that are never stored.

`step_applier` then adds the fused steps. `simt.py` calls these for each value, and
`accumulators.py` for each of a lane's fragments. Those two know the row, so they load the gates and
the residual. The simulator runs this module too, so it may use only `intrinsics/portable.py`.
"""

from collections.abc import Callable

import numpy as np

from tilequant_kernels.cuda.intrinsics.portable import device, fma, load_float
from tilequant_kernels.planning.problem import PADDING

from .configs import Steps
from .functions import FUNCTIONS
from .params import GemmParams, MBlock


@device
def reads_memory(params: GemmParams) -> bool:
    """If so, a kernel that starts early must wait for the previous one before `load_addend`."""
    return params.bias != 0


@device
def load_addend(params: GemmParams, m_block: MBlock, column: int) -> np.float32:
    """The column's bias. Rows that have no matrix sum nothing, and get their zero or NaN here."""
    if m_block.matrix < 0:
        return np.float32(0 if m_block.matrix == PADDING else np.nan)
    if params.bias and 0 <= column < params.n:
        index = m_block.matrix * params.bias_pitch + column * params.bias_stride
        return load_float(params.bias, index, params.bias_kind)
    return np.float32(-0.0)  # which changes no value, not even a zero's sign


@device
def finish(total: np.float32, scale: np.float32, addend: np.float32) -> np.float32:
    """`scale` is whatever the mainloop left out: the channel scales, over any prescale."""
    return fma(total, scale, addend)


def step_applier(steps: Steps) -> Callable[[np.float32, np.float32, np.float32], np.float32]:
    """Make `apply(finished value, its gate, its residual)`. It ignores those that it lacks."""
    function, has_gate, has_residual = (
        FUNCTIONS[steps.function],
        bool(steps.gate),
        bool(steps.residual),
    )

    @device
    def apply(value: np.float32, gate: np.float32, residual: np.float32) -> np.float32:
        value = function(gate) * value if has_gate else function(value)
        return value + residual if has_residual else value

    return apply
